"""Progress bars: on a terminal, and never in a log."""

from collections.abc import Iterable

from rich.console import Console
from rich.markup import escape
from rich.progress import track


def shown[Each](items: Iterable[Each], label: str, total: int | None = None) -> Iterable[Each]:
    console = Console(stderr=True)
    return track(items, escape(label), total, console=console, transient=True, disable=not console.is_terminal)
