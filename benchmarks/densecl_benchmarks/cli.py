"""The `densecl` command. Each command imports what it needs, so that `--help` is instant."""

import contextlib
import inspect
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
            if word.startswith("-"):
                option = word if word in repeatable else None
                expanded += [] if option else [word]
            else:
                expanded += [f"{option}={value}" for value in word.split(",") if value] if option else [word]
        return super().parse_args(ctx, expanded)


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
        typer.Option(help="penalty, distillation, step, fisher, bookkeeping, methods, stacks or scale. Default: all."),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(help="unet, deeplab, pspnet or fcn8s. Repeatable. Default: all.")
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
