"""Taking heads, classes and bands out of one network, and what that did to its tensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._compat import fsdp_units
from densecl._distributed.shards import is_sharded
from densecl._heads.corrections import Corrections
from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.shrinking import Shrunk, shrink
from densecl._heads.stem import Bands
from densecl._heads.surgery import set_counts
from densecl._learner.editing.add_classes import check_resizable, finish_resizing, row_groups
from densecl._learner.editing.add_input import set_bands

Cuts = dict[Tensor, Shrunk]


class Difference(NamedTuple):
    """What an edit did to a network's tensors.

    Attributes:
        renamed: The new name of each that has one, or None if it is gone.
        shrunk: By new name.
    """

    renamed: dict[str, str | None]
    shrunk: dict[str, Shrunk]

    @classmethod
    def since(cls, before: Mapping[str, Tensor], network: Network, cuts: Cuts) -> Difference:
        names = {tensor: name for name, tensor in tensors_of(network).items()}
        now = {name: names.get(cuts[each].parameter if each in cuts else each) for name, each in before.items()}
        renamed = {old: new for old, new in now.items() if old != new and old.startswith("added.")}
        return cls(renamed, {names[each.parameter]: each for each in cuts.values() if each.parameter in names})

    def applied(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        named = {new: each for name, each in tensors.items() if (new := self.renamed.get(name, name))}
        return {name: self.shrunk[name].applied(each) if name in self.shrunk else each for name, each in named.items()}


def tensors_of(network: Network) -> dict[str, Tensor]:
    """Each parameter and buffer once."""
    return network.parameters | dict(network.root.named_buffers())


def cut_classes(network: Network, after: HeadInfo, kept: Sequence[int]) -> Cuts:
    """Leave a head only the channels `kept`. `after` describes it then."""
    head = network.head(after.name)
    groups = row_groups(network, head)
    check_resizable(network, head, groups, "lose classes")
    cuts = _cut_corrections(network, head.name, kept)
    for module, layout in groups:
        cuts |= shrink(module, layout, kept)
    after = dataclasses.replace(after, corrected=after.corrected and head.name in network.added)
    finish_resizing(network, after, groups, head.channels or 0)
    return cuts


def _cut_corrections(network: Network, name: str, kept: Sequence[int]) -> Cuts:
    if not isinstance(corrections := name in network.added and network.added[name], Corrections):
        return {}
    cuts: Cuts = {}
    parts: list[tuple[range, nn.Module]] = []
    for classes, part in corrections.parts():
        own, start = [old - classes.start for old in kept if old in classes], sum(old < classes.start for old in kept)
        if 0 < len(own) < len(classes):
            cuts |= shrink(part, part.layout, own)
            set_counts(part, part.layout, len(classes), len(own))
        parts += [(range(start, start + len(own)), part)] if own else []
    if parts:
        network.added[name] = Corrections(parts)
        network.added[name].training = corrections.training
    else:
        del network.added[name]
    return cuts


def cut_bands(network: Network, widths: tuple[int, ...]) -> Cuts:
    """Go back to an input that has had these `widths`, or none but its first."""
    bands = network.hooks.bands
    if bands is None or bands.widths == widths:
        return {}
    count, before = widths[-1] if widths else bands.widths[0], tensors_of(network)
    set_bands(network, bands.stem, count)
    network.hooks.bands = Bands(bands.stem, count, widths) if widths else None
    cuts: Cuts = {}
    for name, new in tensors_of(network).items():
        if axes := tuple(axis for axis, size in enumerate(before[name].shape) if size != new.shape[axis]):
            cuts[before[name]] = Shrunk(new, tuple(before[name].shape), axes, HeadLayout(), range(new.shape[axes[0]]))
    return cuts


def cut_head(network: Network, name: str) -> None:
    if name in network.added:
        module = network.added[name]
        if any(map(is_sharded, module.parameters())) and not fsdp_units([module]):
            raise DenseCLError(
                f"FSDP holds head {name!r} in one group with other layers. Remove it before fully_shard."
            )
        del network.added[name]
    left = without_head(network.heads, name)
    network.heads.clear()
    network.heads.update(left)
    network.hooks.refresh()


def without_head(heads: Mapping[str, HeadInfo], name: str) -> dict[str, HeadInfo]:
    """Heads that were modelled on that one now name its own template. One of the model's own stays, to feed others."""
    gone = heads.get(name)
    if gone is None:
        return dict(heads)
    if gone.origin == "model":
        idle = dataclasses.replace(gone, consolidated=False, pending=False, corrected=False, exact=False, held={})
        return {**heads, name: dataclasses.replace(idle, removed=True, grown_from=None)}

    def orphaned(head: HeadInfo) -> HeadInfo:
        return dataclasses.replace(head, like=gone.like, origin=gone.origin if head.origin == "copy" else head.origin)

    return {each: orphaned(head) if head.like == name else head for each, head in heads.items() if each != name}
