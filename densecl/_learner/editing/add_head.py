"""Adding a head beside one that the model has."""

import dataclasses
from typing import Any

import torch
from torch import nn

from densecl._capture.network import Network
from densecl._capture.parallel import shard_like
from densecl._common.errors import DenseCLError, check_number
from densecl._common.tensors import digest
from densecl._heads.capacity import Capacity
from densecl._heads.declaring import check_head_name
from densecl._heads.graphs import without_activation
from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.kinds.lookup import head_kind
from densecl._heads.surgery import new_head
from densecl._heads.tracing.layout import count_channels, layout_of
from densecl._isolation.copying import plain_copy
from densecl._isolation.side_effects import evaluating
from densecl._learner.editing.capacity import CapacityRequest, build_capacity, site_at, warn_of_no_capacity
from densecl._learner.editing.undo import undone_on_failure


def add_checked_head(
    network: Network, name: str, channels: int, capacity: CapacityRequest | None, settings: dict[str, Any]
) -> None:
    """Add the head and try it, or change nothing. An automatic capacity that does not work is left out."""
    automatic, cause = capacity is not None and capacity.kind is None, "None suits this model."
    with undone_on_failure(network):
        add_head(network, name, channels, capacity=capacity, **settings)
        try:
            check_tail(network, name)
        except (DenseCLError, RuntimeError) as error:
            if not (automatic and network.heads[name].capacity) or isinstance(error, torch.OutOfMemoryError):
                raise
            del network.added[name], network.heads[name]
            add_head(network, name, channels, capacity=None, **settings)
            check_tail(network, name)
            cause = f"With one, the model fails: {error}"
    head = network.heads[name]
    if automatic and head.origin == "new" and not head.capacity and not head.rules.per_image:
        warn_of_no_capacity(name, cause)


def add_head(
    network: Network,
    name: str,
    channels: int,
    *,
    kind: str | None,
    like: str | None,
    copy: bool,
    module: nn.Module | None,
    capacity: CapacityRequest | None,
    detach: bool = False,
    **settings: Any,
) -> None:
    """`detach` says that a head with capacity leaves the shared layers alone. `settings` are fields of `HeadInfo`."""
    check_head_name(name)
    if name in network.heads and network.heads[name].removed:
        raise DenseCLError(
            f"{name!r} still names layers of the model's own, though that head was removed. Use another."
        )
    if name in network.heads:
        raise DenseCLError(f"There is a head named {name!r} already. Choose another name, or use add_classes.")
    if hasattr(network.added, name):
        raise DenseCLError(f"{name!r} is an attribute of torch's modules, so it cannot name a head.")
    check_number("channels", channels, 1, whole=True)
    template = network.located(like if like is not None else _only_place(network))
    while template.capacity and template.like and not copy:
        template = network.head(template.like)
    kind = kind or (template.kind if copy or template.rules.per_image else "segmentation")
    if capacity and capacity.kind and (copy or module is not None):
        raise DenseCLError("capacity= is for a new head, so it cannot be combined with copy=True or module=.")
    source, output = network.module(template.name), template.module_output
    if module is not None:
        if copy or not isinstance(module, nn.Module):
            raise DenseCLError("module= takes an nn.Module, and cannot be combined with copy=True.")
        origin, layout, output = "module", layout_of(module, name, None), None
    elif source is network.model:
        raise DenseCLError(
            f"Head {template.name!r} is the whole model, or is spread over it, so a head like it would share nothing. "
            "Name one layer or block in wrap(heads=...), or pass module=."
        )
    elif copy and template.corrected:
        raise DenseCLError(f"The new classes of head {template.name!r} have capacity, which cannot be copied.")
    elif copy:
        origin, layout, module = "copy", template.layout, plain_copy(source).requires_grad_()
        inherited = {"ignore_index": template.ignore_index, "background": template.background}
        settings = (inherited if kind == template.kind else {}) | settings
    else:
        origin, module = "new", without_activation(new_head(source, template, int(channels)), template)
        layout = _without_activation(template.layout, module, name, output)
        site = capacity and site_at(network, template, module, layout, int(channels), head_kind(kind))
        if capacity and site and (larger := build_capacity(site, capacity)) is not None:
            module, layout = larger, larger.layout
    size = template.channels if copy else count_channels(module, layout)
    if size not in (None, channels):
        raise DenseCLError(f"Head {name!r} is to have {channels} channels, but its module has {size}.")
    head = HeadInfo(
        name,
        template.path,
        layout,
        kind,
        channels=int(channels),
        output=output,
        origin=origin,  # type: ignore[arg-type]
        like=template.name,
        capacity=module.name if isinstance(module, Capacity) else None,
        detached=bool(settings.get("exact") or (isinstance(module, Capacity) and detach and not module.weak)),
        untrained=digest(module.parameters()),
        tail=template.tail if copy else "places",
        channels_last=layout.channels_last if origin == "module" else template.channels_last,
        declared=(template.declared[0], kind),
        **settings,
    )
    if sharded := network.hooks.table.sharded_modules():
        shard_like(module, sharded)
    network.added[name] = module.train(network.model.training)
    network.heads[name] = head
    network.hooks.refresh()


def _without_activation(layout: HeadLayout, module: nn.Module, name: str, output: str | int | None) -> HeadLayout:
    if layout.activation == "none" and layout.scores is not None:
        return layout
    seen = layout_of(module, name, output)
    return dataclasses.replace(seen, rows=layout.rows, interleaved=layout.interleaved) if seen.layers else layout


def check_tail(network: Network, name: str) -> None:
    """Raise now, and not at the first step, if the new head or what the model does after it fails."""
    direct = all(each.direct for each in network.heads.values() if each.origin == "model")
    if (network.heads[name].capacity or not direct) and not network.sharded and (example := network.example()):
        with torch.no_grad(), evaluating(network.root):
            network.run(example, [name])


def _only_place(network: Network) -> str:
    own = [name for name, head in network.heads.items() if head.origin == "model"]
    if len(own) > 1:
        raise DenseCLError(f"The model has several heads. Pass like= one of {own}.")
    return own[0]
