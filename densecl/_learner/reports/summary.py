"""What `repr(cl)` shows."""

from collections.abc import Iterable

from torch import Tensor

from densecl._capture.network import Network
from densecl._heads.info import HeadInfo
from densecl._learner.regularizers import Regularizers
from densecl._teacher.teacher import Teacher


def summarise(network: Network, regularizers: Regularizers, teacher: Teacher | None, current: str | None) -> str:
    count = sum(parameter.numel() for parameter in network.parameters.values())
    lines = [f"model: {type(network.model).__name__}, {count:,} parameters with all heads", "heads:"]
    lines += [f"  {name}: {_head(head, current)}" for name, head in network.heads.items() if not head.removed]
    lines += ["regularizers:" if regularizers else "regularizers: none"]
    lines += [f"  {each!r}: {_memory(regularizers.state_of(name).values())}" for name, each in regularizers.items()]
    if regularizers.reason:
        lines += [f"  chosen by densecl: {regularizers.reason}"]
    if bands := network.hooks.bands:
        lines += [f"input: {bands.count} bands, widened from {bands.widths[0]}"]
    if teacher:
        lines += [f"teacher: {_memory(teacher.network.root.state_dict().values())}"]
    if teacher and teacher.responses:
        lines += [f"responses: {_size(teacher.responses.nbytes)}, {teacher.responses!r}"]
    return "Learner(\n  " + "\n  ".join(lines) + "\n)"


def _head(head: HeadInfo, current: str | None) -> str:
    facts = [
        head.kind,
        head.channels and f"{head.channels} channel{'s' * (head.channels > 1)}",
        head.found and (f"found at {head.path!r}" if head.surveyed else "to be found at the first pass"),
        head.levels and f"{len(head.levels)} auxiliary level{'s' * (len(head.levels) > 1)}",
        head.capacity or (head.corrected and "new classes have capacity"),
        "exact" if head.exact else head.detached and "leaves the shared layers alone",
        head.grown_from and f"grown from {head.grown_from}",
        head.consolidated and "consolidated",
        head.name == current and "current",
    ]
    return ", ".join(str(fact) for fact in facts if fact)


def _memory(tensors: Iterable[Tensor]) -> str:
    return _size(sum(tensor.nbytes for tensor in tensors))


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e5 else f"{nbytes / 1e3:.1f} kB"
