"""What `repr(cl)` shows."""

import functools
from collections.abc import Iterable

from torch import Tensor

from ._heads import HeadInfo
from ._methods import Methods
from ._network import Network
from ._teacher import Teacher
from ._tensors import address


def summarise(network: Network, methods: Methods, teacher: Teacher | None, current: str | None) -> str:
    count = sum(parameter.numel() for parameter in network.parameters.values())
    lines = [f"model: {type(network.model).__name__}, {count:,} parameters with all heads", "heads:"]
    lines += [f"  {name}: {_head(head, current)}" for name, head in network.heads.items()]
    lines += ["regularizers:" if methods else "regularizers: none"]
    states = methods.call("state_dict")
    memory = functools.partial(_memory, set(map(address, network.parameters.values())))
    lines += [f"  {method!r}: {memory(states.get(name, {}).values())}" for name, method in methods.items()]
    if teacher:
        lines += [f"teacher: {memory(teacher.network.root.state_dict().values())}"]
    if teacher and teacher.responses:
        lines += [f"responses: {_size(teacher.responses.nbytes)}, {teacher.responses!r}"]
    return "Learner(\n  " + "\n  ".join(lines) + "\n)"


def _head(head: HeadInfo, current: str | None) -> str:
    facts = [
        head.kind,
        head.channels and f"{head.channels} channel{'s' * (head.channels > 1)}",
        head.found and (f"found at {head.path!r}" if head.surveyed else "to be found at the first pass"),
        head.levels and f"{len(head.levels)} auxiliary level{'s' * (len(head.levels) > 1)}",
        head.branch and "side branch",
        head.grown_from and f"grown from {head.grown_from}",
        head.consolidated and "consolidated",
        head.name == current and "current",
    ]
    return ", ".join(str(fact) for fact in facts if fact)


def _memory(students: set[int], tensors: Iterable[Tensor]) -> str:
    return _size(sum(tensor.nbytes for tensor in tensors if address(tensor) not in students))


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e5 else f"{nbytes / 1e3:.1f} kB"
