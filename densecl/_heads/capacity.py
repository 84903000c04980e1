"""Modules that a new head has for itself, so that the shared layers need not change for it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from densecl._heads.info import Features, HeadLayout
from densecl._heads.kinds.base import HeadKind
from densecl._heads.tracing.layout import moved
from densecl._plugins.registry import Extension


@dataclass(frozen=True)
class Site:
    """The place where a head is being added.

    Attributes:
        head: A new module, shaped like the model's own head.
        layout: How that module is built.
        channels: Its output channels.
        kind: What they mean.
        features: The encoder's feature maps, if they are known.
        shared: The number of weights in the shared layers.
    """

    head: nn.Module
    layout: HeadLayout
    channels: int
    kind: HeadKind
    features: Features | None
    shared: int


class Capacity(Extension, nn.Module):
    """A new head together with layers of its own. It runs whenever the model's head does, on the same arguments.

    A subclass defines `__init__(site, **shape)` and `forward(maps, *args)`, which returns the head's scores. For
    `unwrap`, `torch.fx` must be able to trace it in eval mode.

    Attributes:
        head: The plain head.
        layout: How the whole module is built. `add_score_layers` keeps it current.
        shape: The keyword arguments that build it again, as JSON can hold them. A checkpoint keeps these.
        features: The feature maps that it reads. In `forward`, `features.read(maps)` gives them.
        learning: Whether its task is being trained. It is False after `consolidate`, and while that measures it.
        automatic: Whether `add_head` and `add_classes` try it when no capacity is named.
        weak: Whether it is too little to learn a task by itself. It is tried last, and the shared layers train too.
    """

    role = "capacity"
    features: Features | None = None
    learning = weak = False

    @classmethod
    def plan(cls, site: Site) -> dict[str, Any] | None:
        """The `shape` to build at this site, or None if this capacity cannot serve there."""
        return {}

    def __init__(self, site: Site, **shape: Any) -> None:
        super().__init__()
        self.head, self.shape = site.head, shape
        inside: Any = moved(site.layout, "head", "")
        self.layout: HeadLayout = dataclasses.replace(
            inside, scores=None, initialise=_Initialiser(site.layout.initialise)
        )

    def add_score_layers(self, *paths: str) -> None:
        """Declare own layers that have a row for each output channel, so that `add_classes` grows them too."""
        self.layout = dataclasses.replace(self.layout, layers=self.layout.layers + paths)

    def initialise(self) -> None:
        """Change torch's default starting weights. It is called for a new head, and for the new rows of a grown one."""

    def parameter_groups(self, adaptive: bool) -> list[tuple[list[nn.Parameter], float]]:
        """Its parameters, each group with a factor for its steps. `adaptive` is True under Adam and its kin."""
        return [(list(self.parameters()), 1.0)]


@dataclasses.dataclass(frozen=True)
class _Initialiser:
    of_head: Callable[[nn.Module], None] | None

    @torch.no_grad()
    def __call__(self, capacity: Any) -> None:
        if self.of_head:
            self.of_head(capacity.head)
        capacity.initialise()
