"""Making new heads like existing ones, and changing the number of channels of existing layers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from densecl._common.errors import DenseCLError
from densecl._compat import own_parameters
from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.tracing.layout import count_channels
from densecl._isolation.copying import plain_copy

# Attributes in which modules keep their number of classes or channels.
COUNTS = ("num_classes", "n_classes", "num_class", "n_class", "nclass", "classes", "num_labels", "n_cls")
COUNTS += ("out_channels", "out_chans", "out_features", "num_outputs", "output_channels")  # type: ignore[assignment]


class Grown(NamedTuple):
    """A parameter that has taken a smaller one's place. Along `axis`, the old rows now stand at `places`."""

    parameter: nn.Parameter
    axis: int
    places: Tensor

    @property
    def shifts(self) -> bool:
        return int(self.places[-1]) != len(self.places) - 1

    def arranged(self, padded: Tensor) -> Tensor:
        """`padded`, which has the old rows first, with those in their places."""
        size, places = self.parameter.shape[self.axis], self.places
        if padded.ndim <= self.axis or padded.shape[self.axis] != size or not self.shifts:
            return padded
        order = torch.cat([places, other_rows(places, size)]).argsort()
        return torch.empty_like(padded).copy_(padded.index_select(self.axis, order.to(padded.device)))


Replacements = dict[nn.Parameter, Grown]


def other_rows(rows: Tensor, size: int) -> Tensor:
    every = torch.arange(size, device="cpu")
    return every[~torch.isin(every, rows)]


def new_head(template: nn.Module, head: HeadInfo, channels: int) -> nn.Module:
    """A freshly initialised module shaped like `template`."""
    if not head.layout.layers or head.layout.predict:
        cause = "predicts through queries" if head.layout.predict else "does not end in convolutions or linear layers"
        raise DenseCLError(
            f"Head {head.name!r} {cause}, so densecl cannot make one like it. Pass copy=True, or a head of your own "
            "to add_head(..., module=...)."
        )
    return _fresh(template, head.layout, channels).requires_grad_()


@torch.no_grad()
def _fresh(template: nn.Module, layout: HeadLayout, channels: int) -> nn.Module:
    module, before = plain_copy(template), count_channels(template, layout) or 0
    for path in layout.layers + layout.mixers:
        _reshape(module.get_submodule(path), layout.size(channels), mixer=path in layout.mixers)
    for name in layout.channelwise:
        resize_vector(module, name, layout, before, channels)
    set_counts(module, layout, before, channels)
    for part in module.modules():
        if reset := getattr(part, "reset_parameters", None):
            reset()
    if layout.initialise:
        layout.initialise(module)
    return module


@torch.no_grad()
def resize(module: nn.Module, layout: HeadLayout, before: int, after: int) -> Replacements:
    """Change the channels of `module`'s layers, in place. Those that stay keep their weights and their values."""
    initialised = _fresh(module, layout, after) if layout.initialise else None
    sources, places = (layout.kept_rows(channels, min(before, after)) for channels in (before, after))
    replacements: Replacements = {}
    for path in layout.layers + layout.mixers:
        layer, mixer = module.get_submodule(path), path in layout.mixers
        alone = HeadLayout(layers=("",), rows=layout.rows, trailing=layout.trailing)
        fresh = initialised.get_submodule(path) if initialised else _fresh(layer, alone, after)
        if mixer and not initialised:
            _reshape(fresh, layout.size(after), mixer=True)
            fresh.reset_parameters()  # type: ignore[operator]
        for name, old in list(layer.named_parameters(recurse=False)):
            new: Any = fresh.get_parameter(name).requires_grad_(old.requires_grad)
            axis = row_axis(layer) if old.ndim > 1 else 0
            rows, kept = new.movedim(axis, 0), old.movedim(axis, 0)[sources]
            if mixer and old.ndim > 1:  # the old channels read nothing of the new ones
                rows[places] = 0
                rows, kept = rows[:, : kept.shape[1]], kept[:, : rows.shape[1]]
            rows[places] = kept
            # A new Parameter, because a graph that is still alive remembers the old one's shape.
            setattr(layer, name, new)
            replacements[old] = Grown(new, axis, places)
        for size in ("in_channels", "out_channels", "in_features", "out_features"):
            if hasattr(fresh, size):
                setattr(layer, size, getattr(fresh, size))
    for name in layout.channelwise:
        replacements |= resize_vector(module, name, layout, before, after)
    return replacements


def resize_vector(module: nn.Module, name: str, layout: HeadLayout, before: int, after: int) -> Replacements:
    """A parameter or buffer with a value for each row, such as a normalisation's. New rows get the old ones' mean."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    old: Tensor = getattr(owner, key)
    sources, places = (layout.kept_rows(channels, min(before, after)) for channels in (before, after))
    axis, size = old.shape.index(old.numel()), layout.size(after)
    values = old.mean().repeat(size)
    values[places] = old.flatten()[sources]
    values = values.view([size if each == axis else 1 for each in range(old.ndim)])
    set_vector_size(owner, old.numel(), size)
    if not isinstance(old, nn.Parameter):
        setattr(owner, key, values)
        return {}
    setattr(owner, key, new := nn.Parameter(values, old.requires_grad))
    return {old: Grown(new, axis, places)}


def set_vector_size(owner: nn.Module, before: int, after: int) -> None:
    for count in ("num_features", "num_parameters", "num_channels"):
        if getattr(owner, count, None) == before:
            setattr(owner, count, after)


def set_counts(root: nn.Module, layout: HeadLayout, before: int, after: int, names: Iterable[str] = COUNTS) -> None:
    """Change the attributes in which the modules around these layers keep the number of channels."""
    paths = [path.split(".") for path in layout.layers + layout.mixers if path]
    for path in {".".join(parts[:end]) for parts in paths for end in range(len(parts))}:
        attributes = vars(root.get_submodule(path))
        attributes |= {
            name: after for name in names if type(attributes.get(name)) is int and attributes[name] == before
        }


def row_axis(layer: nn.Module) -> int:
    """The dimension of a layer's weight that has a row for each output channel."""
    return 1 if getattr(layer, "transposed", False) else 0


def set_width(layer: nn.Module, rows: int, *, mixer: bool) -> None:
    """Make `layer` state that many rows, before it gets the weights for them."""
    if own_parameters(layer).get("weight") is None or getattr(layer, "groups", 1) != 1:
        raise DenseCLError(
            f"densecl cannot reshape the grouped or reparametrised layer {layer}. "
            "Pass a head of your own to add_head(..., module=...)."
        )
    sizes = "features" if isinstance(layer, nn.Linear) else "channels"
    setattr(layer, f"out_{sizes}", rows)
    if mixer:
        setattr(layer, f"in_{sizes}", rows)


def _reshape(layer: nn.Module, rows: int, *, mixer: bool) -> None:
    """Give `layer` uninitialised weights with that many rows."""
    set_width(layer, rows, mixer=mixer)
    weight = layer.get_parameter("weight")
    shape = list(weight.shape)
    shape[row_axis(layer)] = rows
    if mixer:
        shape[:2] = rows, rows
    channels_last = weight.ndim == 4 and not weight.is_contiguous()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    layer.weight = nn.Parameter(torch.empty(shape, dtype=weight.dtype, device=weight.device, memory_format=layout))
    if layer.bias is not None:
        layer.bias = nn.Parameter(weight.new_empty(rows))
