"""The `densecl` command. Each command imports what it needs, so that `--help` is instant."""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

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
    """List the installed regularizers with their options, and the model adapters."""
    with _plain_errors():
        import densecl

        found = densecl.plugins()
        typer.secho("Regularizers", bold=True)
        for name, regularizer in found.regularizers.items():
            summary = (inspect.getdoc(regularizer) or "").partition("\n")[0]
            options = [
                f"{option} (required)" if default is inspect.Parameter.empty else f"{option}={default!r}"
                for option, default in regularizer.options().items()
            ]
            typer.echo(f"  {typer.style(name, bold=True)} ({regularizer.__module__})")
            typer.echo(f"      {summary}\n      {', '.join(options)}")
        typer.secho("Adapters", bold=True)
        for name in found.adapters:
            typer.echo(f"  {name}")
        for name, cause in found.broken.items():
            typer.secho(f"Broken: {name}: {cause}", fg="red")


@app.command()
def speed(
    only: Annotated[
        list[str] | None, typer.Option(help="penalty, distillation, step or fisher. Repeatable. Default: all.")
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
        from .speed import run

        run(only, model, device, out, rounds=rounds, small=small, compiled=compiled)
