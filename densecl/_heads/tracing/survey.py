"""Finding out, by running a model, where its heads are and what belongs to them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from densecl._common.errors import DenseCLError
from densecl._common.inputs import Inputs
from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.outputs import all_outputs, select_output
from densecl._heads.tracing.layout import (
    UNKNOWN,
    Reading,
    is_interleaved,
    layout_of,
    moved,
    read_layout,
    stated_layout,
    twins,
    width,
)
from densecl._heads.tracing.operations import NONLINEARITIES, NORMALISATIONS, PRODUCTS, WEIGHTED
from densecl._heads.tracing.tail import is_neutral
from densecl._heads.tracing.tape import Step
from densecl._heads.tracing.trace import SCORE_LAYERS, Trace, guessed_trace, is_inside
from densecl._isolation.copying import skeleton
from densecl._plugins.registry import inner_model, registry

AUXILIARY = ("aux", "deep", "side", "ds")  # in the name of an output


def survey(model: nn.Module, heads: Mapping[str, HeadInfo], inputs: Inputs | None) -> tuple[Any, Inputs] | None:
    """The model's own heads as a run shows them, and the input of that run. None if the model could not be run."""
    copy = skeleton(model)
    if inputs is None:
        trace = guessed_trace(copy, registry().call("densecl_input_shape", model=inner_model(model)[1]))
    else:
        trace = _attempt(copy, inputs.rows(slice(2))) or _attempt(copy, inputs)
    if trace is None:
        return None
    awake = _attempt(copy, trace.inputs, training=True) or trace
    found = {name: head for name, head in heads.items() if head.origin == "model"}
    for name, head in found.items():
        others = [each.path for each in found.values() if each is not head and each.path]
        found[name] = dataclasses.replace(_surveyed(head, others, trace, awake), surveyed=True)
    return found, trace.inputs


def _attempt(model: nn.Module, inputs: Inputs, *, training: bool = False) -> Trace | None:
    with contextlib.suppress(Exception):  # the user's own pass will show what is wrong, if anything is
        return Trace(model, inputs, training=training)
    return None


def _surveyed(head: HeadInfo, others: list[str], asleep: Trace, awake: Trace) -> HeadInfo:
    if head.layout.predict:
        return head
    trace = asleep if head.found or asleep.outputs[head.path] else awake
    step = _prediction(trace, head, others)
    if step is None:
        return head
    whole = read_layout(trace, step)
    if whole.layout.rows > 1:
        interleaved = is_interleaved(trace, whole.layout, lambda returned: _usual(returned, head))
        whole.layout = dataclasses.replace(whole.layout, interleaved=interleaved)
    ends = [each.module for each in whole.steps if each.name in PRODUCTS]
    norms = [each.module for each in whole.steps if each.name in NORMALISATIONS | {"prelu"} and whole.layout.layers]
    path = (
        trace.home([*(whole.layout.layers + whole.layout.mixers or ends), *norms] or [""]) if head.found else head.path
    )
    layout = _own_layout(trace, head, path, whole.layout)
    channels = whole.channels or head.channels or _channels_of(step, trace.inputs)
    levels = _levels(asleep, awake, head, whole, [*others, *filter(None, [path])]) if whole.channels else []
    return dataclasses.replace(
        head,
        path=path,
        layout=layout,
        kind=_kind(head, step, whole, channels) if head.assumed else head.kind,
        channels=channels,
        channels_last=whole.last,
        rest=_rest(trace.root, path, layout, whole.layout, levels),
        levels=tuple(layer for each in levels if each.rows == 1 for layer in each.layers),
        direct=all(is_neutral(each, classes=False) for each in _after(step, trace.outputs[path])),
    )


def _usual(returned: Any, head: HeadInfo) -> Any:
    try:
        return select_output(returned, head.name, head.output if head.found or not head.path else None)
    except DenseCLError:
        if head.found:
            raise
        return None


def _prediction(trace: Trace, head: HeadInfo, others: list[str]) -> Step | None:
    """The model's output that descends from this head and from no other one or, failing that, the head's own."""
    usual = _usual(trace.returned, head)
    step = trace.tape[usual] if isinstance(usual, Tensor) else None
    if not head.found:
        own, foreign = set(trace.outputs[head.path]), {each for path in others for each in trace.outputs[path]}
        for step in filter(None, [step, *trace.outputs[""]]):  # noqa: B020
            reached = set(step.ancestry((own | foreign).__contains__))
            if reached & own and not reached & (foreign - own) and not step.joined:
                break
        else:
            step = trace.outputs[head.path][-1] if own and head.path in trace.single else None
    return step.sources[0] if step and step.name == "stack" else step


def _after(step: Step, outputs: list[Step]) -> list[Step]:
    return [each for each in step.ancestry(outputs.__contains__) if each not in outputs]


def _channels_of(step: Step, inputs: Inputs) -> int | None:
    if step.activation == "decision":
        return None
    return 1 if len(step.shape) == 1 or 2 < len(step.shape) == len(inputs.shape) - 1 else step.shape[1]


def _own_layout(trace: Trace, head: HeadInfo, path: str, whole: HeadLayout) -> HeadLayout:
    module, layout = trace.root.get_submodule(path), stated_layout(trace.root, path)
    if not path and not layout:
        return whole
    if not layout and path in trace.single and trace.outputs[path]:
        layout = moved(read_layout(trace, trace.outputs[path][-1]).layout, "", path) or UNKNOWN
    layout = layout or layout_of(trace.root, head.name, head.output, path)
    layout = dataclasses.replace(layout, layers=tuple(dict.fromkeys(layout.layers + twins(module, layout.layers))))
    if _covers(moved(layout, path, ""), whole):
        return dataclasses.replace(layout, rows=whole.rows, interleaved=whole.interleaved)
    return layout


def _covers(own: HeadLayout | None, whole: HeadLayout) -> bool:
    return (
        own is not None and set(own.layers + own.mixers) >= set(whole.layers) and set(own.mixers) >= set(whole.mixers)
    )


def _rest(model: nn.Module, path: str, own: HeadLayout, whole: HeadLayout, levels: list[HeadLayout]) -> Any:
    """What grows beside the head's own layers, or in their place."""
    inside = moved(own, path, "")
    assert inside
    if _covers(inside, whole):
        outside = tuple(name for name in whole.channelwise if name not in inside.channelwise)
        whole = HeadLayout(channelwise=outside, rows=own.rows, interleaved=own.interleaved)
    parts = [each for each in (whole, *levels) if each.paths]
    layers = [layer for each in (inside, *parts) for layer in each.layers]
    idle = tuple(each for each in twins(model, layers) if each not in layers)
    return (*parts, HeadLayout(idle, rows=own.rows, interleaved=own.interleaved)) if idle else tuple(parts)


def _levels(asleep: Trace, awake: Trace, head: HeadInfo, main: Reading, heads: list[str]) -> list[HeadLayout]:
    """Other outputs with the same classes: deep supervision, and auxiliary heads."""
    taken, names, found = set(main.layout.paths), {each.name for each in main.steps}, []
    dimensions = len(main.steps[-1].shape)
    for step in _other_outputs(asleep, awake, head):
        other = read_layout(awake, step, axis=2 if len(step.shape) > dimensions else 1)
        hidden = {each.name for each in other.steps} & (NONLINEARITIES | NORMALISATIONS) - names
        if other.channels != main.channels or hidden or len(step.shape) < dimensions:
            continue
        groups: Any = {
            name: tuple(each for each in getattr(other.layout, name) if each not in taken)
            for name in ("layers", "mixers", "channelwise")
        }
        if groups["layers"] and not any(is_inside(layer, path) for layer in groups["layers"] for path in heads):
            found.append(dataclasses.replace(other.layout, scores=None, interleaved=main.layout.interleaved, **groups))
            taken.update(other.layout.paths)
    return found


def _other_outputs(asleep: Trace, awake: Trace, head: HeadInfo) -> Iterator[Step]:
    """What the model returns, but for other tasks' named outputs; and layers that only a loss would read."""
    usual = _usual(asleep.returned, head)
    named = {key for key, _ in all_outputs(asleep.returned) if not any(each in key.lower() for each in AUXILIARY)}
    named -= {key for key, value in all_outputs(asleep.returned) if value is usual}
    returned = [(key, step) for key, value in all_outputs(awake.returned) if (step := awake.tape[value])]
    yield from (step for key, step in returned if key not in named)
    steps = awake.tape.steps or []
    readers = [step for step in steps if step.name in PRODUCTS | NONLINEARITIES | NORMALISATIONS]
    used: set[Step] = set()
    for step in [*(each for reader in readers for each in reader.sources), *(step for _, step in returned)]:
        used.update(step.ancestry(used.__contains__))
    for step in steps:
        layer = awake.root.get_submodule(step.module) if step.name in WEIGHTED and step not in used else None
        if isinstance(layer, SCORE_LAYERS) and width(layer) > 1:
            yield step


def _kind(head: HeadInfo, step: Step, whole: Reading, channels: int | None) -> str:
    spatial = step.shape[1:-1] if whole.last else step.shape[1 + (step.activation != "decision") :]
    exclusive: str = "segmentation" if any(size > 1 for size in spatial) else "classification"
    if not head.found and channels != 1:
        return exclusive if head.exclusive else head.kind
    if step.activation == "sigmoid" or (channels == 1 and step.activation):
        return "multilabel"
    residual = any(each.name in ("add", "sub") and "input" in [s.name for s in each.sources] for each in whole.steps)
    bounded = any(each.name in ("tanh", "normalize") for each in whole.steps[-3:]) and not step.activation
    return "regression" if channels == 1 or residual or bounded else exclusive
