"""Capacity for a grown head: modules whose outputs are added to the scores of its new classes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn

from densecl._heads.capacity import Capacity
from densecl._heads.info import HeadInfo


class Corrections(nn.ModuleList):
    """A `Capacity` for each time that a head grew with one. The old classes' scores get nothing added.

    Attributes:
        classes: The new classes of each.
    """

    def __init__(self, parts: Iterable[tuple[range, nn.Module]] = ()) -> None:
        parts = list(parts)
        super().__init__(part for _, part in parts)
        self.classes = [classes for classes, _ in parts]

    def parts(self) -> Iterator[tuple[range, Any]]:
        return zip(self.classes, self, strict=True)

    @property
    def shape(self) -> dict[str, Any]:
        """What a checkpoint needs to build them again."""
        return {"parts": [[each.start, each.stop, part.name, part.shape] for each, part in self.parts()]}

    def applied(self, head: HeadInfo, scores: Tensor, outputs: Iterable[Tensor]) -> Tensor:
        """The head's own `scores`, plus the parts' `outputs`."""
        for (classes, part), output in zip(self.parts(), outputs, strict=True):
            padding = classes.start, (head.channels or 0) - classes.stop
            if head.layout.channels_last:
                scores = scores + F.pad(output, padding)
                continue
            axes = len(part.head.get_submodule(head.layout.layers[0]).kernel_size)
            if isinstance(scores, fx.Proxy) or output.shape[2:] != scores.shape[2:]:
                output = F.interpolate(output, scores.shape[2:], mode=("linear", "bilinear", "trilinear")[axes - 1])
            scores = scores + F.pad(output, (0, 0) * axes + padding)
        return scores


class Corrected(Capacity):
    """A grown head and its corrections as one module, for `unwrap`."""

    def __init__(self, info: HeadInfo, head: nn.Module, corrections: Corrections) -> None:
        nn.Module.__init__(self)
        self.info, self.head, self.corrections = info, head, corrections
        self.features = next((part.features for _, part in corrections.parts() if part.features), None)

    def forward(self, maps: Any, *args: Any) -> Tensor:
        outputs = [part.forward(maps, *args) for part in self.corrections]
        return self.corrections.applied(self.info, self.head(*args), outputs)


def new_modules(added: nn.ModuleDict, head: HeadInfo) -> list[nn.Module]:
    """What has been added for the head's current task."""
    if head.origin != "model":
        return [] if head.consolidated else [added[head.name]]
    own: Any = added[head.name] if head.corrected and head.grown_from else Corrections()
    return [part for classes, part in own.parts() if classes.start >= head.grown_from]


def new_parameters(added: nn.ModuleDict, heads: Mapping[str, HeadInfo]) -> set[nn.Parameter]:
    """Those of the modules that have been added for tasks that have not ended."""
    return {each for head in heads.values() for module in new_modules(added, head) for each in module.parameters()}


def capacities(added: nn.Module) -> list[Capacity]:
    return [each for each in added.modules() if isinstance(each, Capacity)]
