"""The progress bar of long passes."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal or in a notebook, and nothing in a log. Gives the function that advances it."""
    from rich.console import Console  # imported late to keep `import densecl` quick
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    visible = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not visible, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda count: bar.advance(task, count)
