"""Reading from a trace which weights decide the number of channels of an output."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from densecl._compat import own_buffers, own_parameters
from densecl._heads.info import HeadLayout
from densecl._heads.outputs import select_output
from densecl._heads.tracing.operations import LOG_SOFTMAXES, NORMALISATIONS, PERMUTATIONS, PRODUCTS, SOFTMAXES, WEIGHTED
from densecl._heads.tracing.tail import is_neutral
from densecl._heads.tracing.tape import Step
from densecl._heads.tracing.trace import SCORE_LAYERS, Trace, guessed_trace, is_inside
from densecl._isolation.copying import skeleton
from densecl._plugins.registry import inner_model, registry

UNKNOWN = HeadLayout(activation="unknown")


@dataclasses.dataclass
class Reading:
    """What a trace shows of one output. Paths are those of the traced module.

    Attributes:
        steps: Those between the last layers and the output, both included.
        channels, last: The output's channels if they are known, and whether they are its last dimension.
    """

    layout: HeadLayout
    steps: list[Step]
    channels: int | None
    last: bool


def width(layer: Any) -> int:
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels)


def count_channels(head: nn.Module, layout: HeadLayout) -> int | None:
    return (width(head.get_submodule(layout.layers[0])) - layout.trailing) // layout.rows if layout.layers else None


def stated_layout(model: nn.Module, path: str = "") -> HeadLayout | None:
    """Of the module at `path`: from an adapter or, for a single layer, from its class."""
    module, (prefix, inner) = model.get_submodule(path), inner_model(model)
    place = {"model": inner, "path": path.removeprefix(prefix).lstrip(".")}
    known: HeadLayout | None = registry().call("densecl_head_layout", module=module, **place)
    if known is None and isinstance(module, SCORE_LAYERS):
        return HeadLayout(layers=("",), scores="", channels_last=isinstance(module, nn.Linear))
    return known


def layout_of(model: nn.Module, name: str, output: str | int | None, path: str = "") -> HeadLayout:
    """As it is stated, or from a run of the module at `path` by itself."""
    if stated := stated_layout(model, path):
        return stated
    trace = guessed_trace(skeleton(model.get_submodule(path)))
    value = select_output(trace.returned, name, output) if trace else None
    step = trace.tape[value] if trace and isinstance(value, Tensor) else None
    return read_layout(trace, step).layout if trace and step else UNKNOWN


def twins(model: nn.Module, layers: Iterable[str]) -> tuple[str, ...]:
    """The layers that never run, but must keep the shape of these."""
    found = (registry().call("densecl_twins", model=model, layer=layer) or () for layer in layers)
    return tuple(dict.fromkeys(itertools.chain.from_iterable(found)))


def read_layout(trace: Trace, output: Step, *, axis: int = 1) -> Reading:
    """Walk back from `output` to the layers whose rows are its channels. `axis` is where those are expected."""

    def layer_of(step: Step) -> Any:
        module = trace.root.get_submodule(step.module)
        return module if step.name in WEIGHTED and isinstance(module, SCORE_LAYERS) else None

    def upsamples(step: Step) -> bool:  # a learned upsampling of scores
        layer = layer_of(step)
        return getattr(layer, "transposed", False) and layer.in_channels == layer.out_channels == output.shape[axis]

    steps = output.ancestry(lambda step: step.name in PRODUCTS and not upsamples(step))
    ends = [step for step in steps if step.name in PRODUCTS]
    activation = _activation(output)
    if not ends or not all(map(layer_of, ends)):
        return Reading(HeadLayout(activation=activation), steps, None, False)
    rows = max(width(layer_of(step)) for step in ends)
    ends = [step for step in ends if rows == 1 or width(layer_of(step)) > 1]  # not gates
    linear = isinstance(layer_of(ends[-1]), nn.Linear)
    channels, last = _channels(output, steps, rows, axis, linear=linear)
    if channels is None or any(width(layer_of(step)) != rows for step in ends):
        return Reading(HeadLayout(activation=activation), steps, None, False)
    mixers = dict.fromkeys(step.module for step in ends if step.sources[0] in steps and _is_square(layer_of(step)))
    layers = tuple(path for path in dict.fromkeys(step.module for step in ends) if path not in mixers)
    alone = len(ends) == 1 and all(step is ends[0] or is_neutral(step, classes=True) for step in steps)
    layout = HeadLayout(
        layers,
        tuple(mixers),
        scores=layers[0] if alone and len(trace.outputs[layers[0]]) == 1 else None,
        activation=activation,
        channels_last=last,
        channelwise=_channelwise(trace, [step for step in steps if step not in ends], rows),
        rows=rows // channels,
    )
    return Reading(layout, steps, channels, last)


def _is_square(layer: Any) -> bool:
    return width(layer) == (layer.in_features if isinstance(layer, nn.Linear) else layer.in_channels)


def _activation(output: Step) -> Any:
    if output.activation == "sigmoid":
        return "sigmoid"
    return "softmax" if output.activation or output.name in SOFTMAXES | LOG_SOFTMAXES else "none"


def _channels(output: Step, steps: list[Step], rows: int, axis: int, *, linear: bool) -> tuple[int | None, bool]:
    shape = next(step for step in output.chain() if step.activation != "decision" or len(step.sources) != 1).shape
    first, final = shape[axis] if len(shape) > axis else 1, shape[-1]
    if rows == 1 or rows in (first, final):
        moved = any(step.name in PERMUTATIONS for step in steps)
        return rows, final == rows and (first != rows or len(shape) == 2 or linear != moved) and (linear or moved)
    if len(shape) == 3 and len(steps[0].shape) == 3 and rows % final:  # one channel, unpacked and squeezed
        return 1, False
    packed = next((size for size in (first, final) if rows % size == 0), None)  # several pixels a token or a cell
    return packed, packed != first


def _channelwise(trace: Trace, steps: list[Step], rows: int) -> tuple[str, ...]:
    """The parameters and buffers that have one value for each row."""
    used = {each.untyped_storage() for step in steps for each in step.constants if isinstance(each, Tensor)}
    found = []
    for path in sorted({step.module for step in steps}):
        module = trace.root.get_submodule(path)
        normalises = any(step.module == path and step.name in NORMALISATIONS for step in steps)
        for name, tensor in (own_parameters(module) | own_buffers(module)).items():
            if tensor is None or rows == 1 or not tensor.numel() == rows == max(tensor.shape):
                continue
            if normalises or tensor.untyped_storage() in used:
                found.append(f"{path}.{name}".lstrip("."))
    return tuple(found)


def is_interleaved(trace: Trace, layout: HeadLayout, predict: Any) -> bool:
    """For layers with several rows a channel: whether their second row belongs to the second channel."""
    layer = trace.root.get_submodule(layout.layers[0])

    def nudge(module: nn.Module, args: Any, output: Tensor) -> None:
        output.select(-1 if isinstance(module, nn.Linear) else 1, 1).add_(100)

    with layer.register_forward_hook(nudge):
        moved = predict(Trace(trace.root, trace.inputs).returned) - predict(trace.returned)
    by_channel = (moved.movedim(-1, 1) if layout.channels_last else moved).transpose(0, 1).flatten(1)
    return int(torch.argmax(by_channel.amax(1))) == 1


def moved(layout: HeadLayout, source: str, target: str) -> HeadLayout | None:
    """`layout`, whose paths start at `source`, with paths that start at `target`. None if any lies outside that."""

    def move(path: str) -> str:
        return f"{source}.{path}".strip(".").removeprefix(target).lstrip(".")

    if not all(is_inside(f"{source}.{path}".strip("."), target) for path in layout.paths):
        return None
    groups: Any = {name: tuple(map(move, getattr(layout, name))) for name in ("layers", "mixers", "channelwise")}
    return dataclasses.replace(layout, scores=None if layout.scores is None else move(layout.scores), **groups)
