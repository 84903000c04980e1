"""Keeping the regularizers' state in step with a network that has lost heads, classes or bands."""

from collections.abc import Callable, Collection, Iterator, Sequence

from torch import Tensor

from densecl._common.errors import PluginError
from densecl._heads.info import HeadInfo
from densecl._importance.quadratic import Quadratic
from densecl._importance.state import PerWeight, State
from densecl._learner.editing.cutting import Difference
from densecl._learner.regularizers import Regularizers

Edit = Callable[[str, Tensor], tuple[str, Tensor] | None]


def subject(key: str) -> str:
    """The parameter or head that a tensor of state belongs to."""
    return key.rpartition("/")[2]


def holder(regularizers: Regularizers, name: str, key: str) -> object:
    """The attribute that a tensor of state comes from."""
    return getattr(regularizers[name], key.partition("/")[0], None)


def rewrite(regularizers: Regularizers, name: str, edit: Edit) -> None:
    """Give each tensor of one regularizer's state another key or other values or, with None, drop it."""
    state = regularizers.state_of(name)
    edited = dict(filter(None, (edit(key, each) for key, each in state.items())))
    if edited.keys() != state.keys() or any(state[key] is not each for key, each in edited.items()):
        regularizers.load_state(name, edited)


def follow_tensors(regularizers: Regularizers, difference: Difference, *, strict: bool = True) -> None:
    """Without `strict`, state that cannot follow is left as it is, for the caller to replace."""
    shrinking, growing = (regularizers.implementing(hook) for hook in ("parameter_shrunk", "parameter_grown"))
    for name in regularizers:

        def edit(key: str, values: Tensor, name: str = name) -> tuple[str, Tensor] | None:
            parameter = difference.renamed.get(subject(key), subject(key))
            if parameter is None:
                return None
            key, cut = key.removesuffix(subject(key)) + parameter, difference.shrunk.get(parameter)
            if cut is None or (
                name in shrinking and not isinstance(holder(regularizers, name, key), Quadratic | PerWeight)
            ):
                return key, values
            if strict and name in growing and values.ndim and not cut.fits(values):
                raise PluginError(
                    f"{name!r} has state for {parameter} that cannot lose rows. It needs the hook parameter_shrunk."
                )
            return key, cut.applied(values)

        rewrite(regularizers, name, edit)
    for parameter, cut in difference.shrunk.items():
        for axis in cut.axes if cut.is_parameter else ():
            regularizers.call("parameter_shrunk", name=parameter, axis=axis, places=cut.places(cut.shape[axis]))


def follow_classes(regularizers: Regularizers, head: HeadInfo, kept: Sequence[int], heads: Collection[str]) -> None:
    """`head` is as it was, with all its classes."""
    sizes = head.channels, head.grown_from

    def rows(key: str, values: Tensor) -> tuple[str, Tensor]:
        return key, values[[old for old in kept if old < len(values)]] if values.ndim and len(
            values
        ) in sizes else values

    _edit_by_head(regularizers, head.name, heads, "classes_removed", rows)
    for state in _states(regularizers):
        state.classes_removed(head, kept)
    regularizers.call("classes_removed", head=head, kept=list(kept))


def follow_head(regularizers: Regularizers, head: HeadInfo, heads: Collection[str]) -> None:
    _edit_by_head(regularizers, head.name, heads, "head_removed", lambda key, values: None)
    for state in _states(regularizers):
        state.head_removed(head)
    regularizers.call("head_removed", head=head)


def _edit_by_head(regularizers: Regularizers, head: str, heads: Collection[str], hook: str, edit: Edit) -> None:
    """Edit that head's entry in each dict that is keyed by heads, unless its regularizer has the `hook`."""
    for name in regularizers.keys() - regularizers.implementing(hook):
        tables = {key: each for key, each in vars(regularizers[name]).items() if isinstance(each, dict)}
        keys = {f"{key}/{head}" for key, table in tables.items() if head in table and table.keys() <= set(heads)}
        if keys:
            rewrite(regularizers, name, lambda key, each, keys=keys: edit(key, each) if key in keys else (key, each))  # type: ignore[misc]


def _states(regularizers: Regularizers) -> Iterator[State]:
    return (
        each for regularizer in regularizers.values() for each in vars(regularizer).values() if isinstance(each, State)
    )
