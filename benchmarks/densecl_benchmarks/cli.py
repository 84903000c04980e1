"""The `densecl` command. Each command imports what it needs, so that `--help` is instant."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

app = typer.Typer(
    help="Continual learning for segmentation and depth networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@contextlib.contextmanager
def _plain_errors(output: Path | None = None) -> Iterator[None]:
    """Show densecl's errors without a traceback. An `output` that has no folder fails before the work."""
    import densecl

    try:
        if output and not output.parent.is_dir():
            raise densecl.DenseCLError(f"Cannot write {output}: there is no folder {output.parent}.")
        yield
    except densecl.DenseCLError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error


@app.command()
def demo(
    out: Annotated[Path, typer.Option(dir_okay=False, help="The picture to write.")] = Path("densecl-demo.png"),
    steps: Annotated[int, typer.Option(min=1, help="Training steps for each task.")] = 300,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Learn two tasks on generated scenes, by fine-tuning and with densecl. Downloads nothing."""
    with _plain_errors(out):
        from .demo import run

        run(out, steps, seed)


@app.command()
def plugins() -> None:
    """List the installed regularizers with their options, and the other plugins."""
    with _plain_errors():
        import densecl

        found = densecl.plugins()
        typer.secho("Regularizers", bold=True)
        for name, regularizer in found.regularizers.items():
            options = [
                f"{option} (required)" if default is inspect.Parameter.empty else f"{option}={default!r}"
                for option, default in regularizer.options().items()
            ]
            typer.echo(f"  {typer.style(name, bold=True)} ({regularizer.__module__})")
            typer.echo(f"      {_summary(regularizer)}\n      {', '.join(options)}")
        automatic = {name: each for name, each in densecl.extend.installed("regularizer").items() if each.automatic}
        others = {"Head kinds": "head kind", "Capacities": "capacity"}
        groups = {title: densecl.extend.installed(role) for title, role in others.items()}
        for title, classes in (groups | {"Update transforms of every learner": automatic}).items():
            typer.secho(title, bold=True)
            for name, each in classes.items():
                typer.echo(f"  {typer.style(name, bold=True)} ({each.__module__})\n      {_summary(each)}")
        typer.secho("Adapters and other hooks", bold=True)
        for name in found.adapters:
            typer.echo(f"  {name}")
        for name, cause in found.broken.items():
            typer.secho(f"Broken: {name}: {cause}", fg="red")


def _summary(plugin: type) -> str:
    return (inspect.getdoc(plugin) or "").partition("\n")[0]


class _Lists(TyperCommand):
    """Lets a repeatable option take several values at once: --seeds 0 1 2, or --seeds 0,1,2."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeatable = {name for parameter in self.params if parameter.multiple for name in parameter.opts}
        expanded, option = [], None
        for word in args:
            if re.match(r"-(?![\d.])", word):
                option = word if word in repeatable else None
                expanded += [] if option else [word]
            else:
                expanded += [f"{option}={value}" for value in word.split(",") if value] if option else [word]
        return super().parse_args(ctx, expanded)


def _option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **limits)


@app.command(cls=_Lists)
def update(
    model: Annotated[
        str, typer.Argument(help="A save_pretrained folder, a hub name, an earlier --out, or package.module:function.")
    ],
    new: Annotated[Path, typer.Argument(metavar="NEW_DATA", help="A folder of images and masks.")],
    out: Annotated[Path, typer.Option(help="Gets the model, the learner's checkpoint and report.html.")],
    old: Annotated[Path | None, typer.Option(help="Images of the old task. They protect it better.")] = None,
    weights: Annotated[Path | None, typer.Option(help="A .safetensors, .pt, .pth or .ckpt file for MODEL.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: 40 epochs, within 200 to 2000 steps.")] = None,
    keep: Annotated[float | None, typer.Option(min=0, max=1, help="The old score's share to keep: 0.99.")] = None,
    new_classes: Annotated[bool, typer.Option("--new-classes", help="Grow the head by the masks' new ids.")] = False,
    new_head: Annotated[str | None, typer.Option(metavar="NAME", help="Add a head for the new data.")] = None,
    head: Annotated[str | None, typer.Option(help="Of several heads, the one to train, and that --old is for.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another update's result in --out.")] = False,
    classes: Annotated[Path | None, _option("Labels", "The new masks' class names, with any ids or colours.")] = None,
    void: Annotated[int | None, _option("Labels", "A mask value that does not count, beside 255.")] = None,
    old_void: Annotated[int | None, _option("Labels", "The same for --old, if it differs.")] = None,
    background: Annotated[str | None, _option("Labels", "The class that stands for old ones, or none.")] = None,
    reduce_labels: Annotated[bool | None, _option("Labels", "Whether 0 is void, and 1 the first class.")] = None,
    scale: Annotated[float | None, _option("Labels", "The value of one metre in depth maps.", min=1e-9)] = None,
    size: Annotated[list[int] | None, _option("Images", "Resize to this height and width.", min=1, max=8192)] = None,
    mean: Annotated[list[float] | None, _option("Images", "To subtract: one value, or one a band.")] = None,
    std: Annotated[list[float] | None, _option("Images", "To divide by.", min=1e-12)] = None,
    value_range: Annotated[
        tuple[float, float] | None, _option("Images", "The values that become 0 and 1. Others are clipped.", "--range")
    ] = None,
    standardise: Annotated[bool, _option("Images", "Use each image's own mean and spread.", "--standardise")] = False,
    bands: Annotated[list[int] | None, _option("Images", "The bands to use, counted from 1.", min=1)] = None,
    exif: Annotated[str | None, _option("Images", "How turned photos were labelled: upright or stored.")] = None,
    learning_rate: Annotated[float | None, _option("Training", "Default: the best of short trials.", min=0)] = None,
    batch: Annotated[int | None, _option("Training", "On each device. Default: 2 to 8, by size.", min=1)] = None,
    flip: Annotated[bool, _option("Training", "Mirror half of the images.", "--flip")] = False,
    bfloat16: Annotated[bool, _option("Training", "Train under autocast.", "--bfloat16")] = False,
    seed: Annotated[int, _option("Training", "Of the batches and of new weights.", min=0, max=2**32)] = 0,
    device: Annotated[str | None, _option("Training", "Default: a GPU if there is one.")] = None,
) -> None:
    """Teach a trained model a new domain, new classes or a new head. Run it again to resume."""
    given = dict(locals())
    with _plain_errors():
        from densecl.extend import needs_extra

        with needs_extra("update", "densecl update"):
            from .update import Options, update

        update(Options(**given))


@app.command(cls=_Lists)
def bench(
    scenario: Annotated[str, typer.Argument(help="A TOML file, or a built-in scenario such as new-domain-reduced.")],
    data: Annotated[Path, typer.Option(exists=True, file_okay=False, help="The folder that holds the tasks' folders.")],
    arch: Annotated[
        list[str] | None,
        typer.Option(help="fcn8s, plain-unet, dinov2 or an smp DECODER[:ENCODER]. Default: deeplabv3plus."),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(help="default, checkpoint, offline, multitask or any plugin, beside finetune and frozen."),
    ] = None,
    rates: Annotated[
        list[float] | None, typer.Option(help="Multiples of the learning rate to choose from. Default: 1 3 10.")
    ] = None,
    seeds: Annotated[list[int] | None, typer.Option(help="Default: 0.")] = None,
    order: Annotated[list[str] | None, typer.Option(help="Of the scenario's orders, only these.")] = None,
    preset: Annotated[str | None, typer.Option(help="thesis: its recipe, and its form of each method.")] = None,
    optimizer: Annotated[str | None, typer.Option(help="adamw or sgd, for the tasks after the first.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="For the tasks after the first.")] = None,
    precision: Annotated[str | None, typer.Option(help="float32, or bfloat16 for autocast.")] = None,
    weights: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A safetensors model that knows the first task.")
    ] = None,
    pretrained: Annotated[bool, typer.Option(help="Start from ImageNet weights.")] = True,
    holdout: Annotated[bool, typer.Option("--holdout", help="Score on a fifth of the training split.")] = False,
    forward_transfer: Annotated[bool, typer.Option(help="Also train each task alone, to measure it.")] = True,
    device: Annotated[str | None, typer.Option(help="Default: cuda if there is one.")] = None,
    out: Annotated[Path, typer.Option(file_okay=False, help="Holds runs and results.")] = Path("densecl-bench"),
) -> None:
    """Learn a scenario's tasks with each network, method and seed. Run it again to resume."""
    with _plain_errors():
        import densecl

        with densecl.extend.needs_extra("bench", "densecl bench"):
            from . import bench

        densecl.check_choice("preset", preset or "thesis", ["thesis"])
        recipe = {"optimizer": optimizer, "learning_rate": learning_rate, "precision": precision}
        options = bench.Options(
            data,
            out,
            architectures=arch or bench.Options.architectures,
            methods=method or (),
            rates=rates or (),
            seeds=seeds or bench.Options.seeds,
            orders=order or (),
            thesis=bool(preset),
            recipe={key: value for key, value in recipe.items() if value is not None},
            weights=weights,
            pretrained=pretrained,
            holdout=holdout,
            forward_transfer=forward_transfer,
            device=device,
        )
        bench.bench(scenario, options)


@app.command()
def render(
    meshes: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A folder of meshes for each class.")],
    out: Annotated[Path, typer.Argument(file_okay=False, help="Gets images, masks, depth maps and a scenario file.")],
    size: Annotated[int, typer.Option(min=16, max=2048, help="The pictures' height and width.")] = 64,
    distances: Annotated[int, typer.Option(min=1, max=100, help="Random camera distances for each view.")] = 20,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Render 36 views, 5° apart, of each mesh, for the rotation experiment. Run it again to resume."""
    with _plain_errors():
        from densecl.extend import needs_extra

        with needs_extra("render", "densecl render"):
            from .render import render

        count = render(meshes, out, size=size, distances=distances, seed=seed)
        typer.echo(f"Wrote the views of {count} meshes, and the scenario {out / 'rotation-meshes.toml'}")


@app.command(cls=_Lists)
def speed(
    only: Annotated[
        list[str] | None,
        typer.Option(help="penalty, distillation, step, fisher, bookkeeping, methods, stacks, scale or start."),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(help="unet, deeplab, pspnet, fcn8s, vit or unet3d. Default: all.")
    ] = None,
    device: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: cpu, and cuda if there is one.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The least number of timed runs of each contender.")] = 7,
    small: Annotated[bool, typer.Option("--small", help="Small images and few tasks, for a quick look.")] = False,
    compiled: Annotated[bool, typer.Option("--compile/--no-compile", help="The torch.compile peers.")] = True,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The JSON to write.")] = Path("densecl-speed.json"),
) -> None:
    """Measure time and peak memory side by side with Avalanche, plain PyTorch and the memory floor."""
    with _plain_errors(out):
        from densecl.extend import needs_extra

        with needs_extra("bench", "densecl speed"):
            from .speed import run

        run(only, model, device, out, rounds=rounds, small=small, compiled=compiled)
