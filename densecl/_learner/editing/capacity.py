"""Choosing and building the capacity of a new head, or of a head's new classes."""

import dataclasses
import inspect
import warnings
from typing import Any, NamedTuple

from torch import nn

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._heads.capacity import Capacity, Site
from densecl._heads.corrections import Corrections
from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.kinds.base import HeadKind
from densecl._heads.surgery import new_head
from densecl._isolation.copying import plain_copy, skeleton
from densecl._plugins.dispatch import blaming
from densecl._plugins.registry import installed, registry


class CapacityRequest(NamedTuple):
    """A capacity or its name, with None for any automatic one; and its shape, with None for what it plans."""

    kind: str | type[Capacity] | None = None
    shape: dict[str, Any] | None = None


def site_at(
    network: Network, like: HeadInfo, head: nn.Module, layout: HeadLayout, channels: int, kind: HeadKind
) -> Site:
    shared, features = sum(each.numel() for each in network.shared_parameters().values()), None
    if like.origin == "model":
        twin = plain_copy(network.model) if network.sharded else skeleton(network.model)
        features = registry().call("densecl_find_features", model=twin, head=like.path, example=network.example())
    return Site(head, layout, channels, kind, features, shared)


def build_capacity(site: Site, request: CapacityRequest) -> Capacity | None:
    """None if no capacity was named, and none of the automatic ones can serve."""
    named = request.kind if not isinstance(request.kind, str) else registry().find("capacity", request.kind)
    if named is not None and not (inspect.isclass(named) and issubclass(named, Capacity)):
        raise DenseCLError(f"capacity= takes a name or a subclass of densecl.Capacity, not {named!r}.")
    automatic = sorted((each for each in installed("capacity").values() if each.automatic), key=lambda each: each.weak)
    weight = next(site.head.parameters())
    for kind in [named] if named else automatic:
        with blaming(kind.name, "add_head"):
            if (shape := kind.plan(site) if request.shape is None else request.shape) is not None:
                made: Capacity = kind(site, **shape)
                if made.layout.initialise:
                    made.layout.initialise(made)
                return made.to(weight.device, weight.dtype)
    if named:
        raise DenseCLError(
            f"Capacity {named.name!r} cannot serve a {site.kind.name} head on this model. Choose another."
        )
    return None


def add_correction(network: Network, name: str, classes: range, request: CapacityRequest) -> Capacity:
    """Give these classes of one of the model's own heads a capacity, whose output is added to their scores."""
    head, layout = network.head(name), network.head(name).layout
    plain = layout.activation == "none" and layout.rows == 1 and not (layout.trailing or layout.predict)
    if not (plain and head.path and head.module_output is None):
        raise DenseCLError(f"Head {name!r} is not one module that returns plain scores, so it can take no capacity.")
    fresh = new_head(network.module(name), head, len(classes))
    part = build_capacity(site_at(network, head, fresh, layout, len(classes), head.rules), request)
    if part is None or (part.weak and not request.kind):
        raise DenseCLError(f"No capacity suits the new classes of head {name!r} on this model.")
    earlier = getattr(network.added, name, Corrections()).parts()
    network.added[name] = Corrections([*earlier, (classes, part)]).train(network.model.training)
    network.heads[name] = dataclasses.replace(head, corrected=True)
    network.hooks.refresh()
    return part


def warn_of_no_capacity(head: str, cause: str) -> None:
    warnings.warn(
        f"Head {head!r} gets no capacity of its own, so it may learn less. {cause} Describe the model's feature "
        "maps with the hook densecl_find_features or, in add_head, pass branch=False to accept that.",
        stacklevel=4,
    )
