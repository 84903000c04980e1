"""The errors densecl raises on purpose, and the checks that several modules share."""

import contextlib
import difflib
import math
import numbers
from collections.abc import Iterable, Iterator


class DenseCLError(Exception):
    """Base of every error raised on purpose. The message names the cause and the fix."""


class PluginError(DenseCLError):
    """A plugin failed or does not fit. The message names the plugin and the hook."""


class NotFinite(DenseCLError):
    """A network's weights or predictions hold NaN or infinite values."""


class MissingExtra(DenseCLError, ImportError):
    pass


@contextlib.contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Turn a failed import in the block into an error with the command that installs that extra of densecl."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(f'{what} needs {error.name}. In densecl\'s folder, run: pip install ".[{extra}]"') from error


def unknown(what: str, name: object, known: Iterable[object]) -> DenseCLError:
    """The error for a name that does not exist, with the nearest ones that do."""
    names = list(known)
    near = difflib.get_close_matches(str(name), list(map(str, names)), n=3, cutoff=0.5)
    message = f"Unknown {what} {name!r}."
    if near:
        message += f" Did you mean {' or '.join(map(repr, near))}?"
    if len(names) <= 20:
        message += f" Available: {', '.join(map(repr, names)) or 'none'}."
    return DenseCLError(message)


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    """Check an option that has a few possible values.

    Raises:
        DenseCLError: If `value` is not in `choices`. The message calls it `what`, and suggests the nearest.
    """
    names = list(choices)
    if value not in names:
        raise unknown(what, value, names)


def check_number(what: str, value: object, low: float = 0, high: float = math.inf, *, whole: bool = False) -> None:
    """Check a numeric option.

    Raises:
        DenseCLError: Unless `value` is a finite number from `low` to `high` and, with `whole`, an integer.
    """
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral if whole else numbers.Real)
        or not (math.isfinite(value) and low <= float(value) <= high)
    ):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise DenseCLError(f"{what} must be a {'whole ' if whole else ''}number {bounds}, not {value!r}.")
