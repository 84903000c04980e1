"""A head's tail: what the model does between the head's output and its own prediction."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from densecl._common.errors import DenseCLError
from densecl._common.tensors import widened
from densecl._heads.tracing.operations import (
    FIXED,
    GEOMETRIC,
    LOG_SOFTMAXES,
    REARRANGEMENTS,
    SCALINGS,
    SIGMOIDS,
    SOFTMAXES,
    SUMS,
    VALUE_MAPS,
)
from densecl._heads.tracing.tape import Step

SCORES, OUTPUT = "a head's scores", "a head's output"  # the names of marks on a tape


def is_output(step: Step) -> bool:
    return step.name == OUTPUT


def is_neutral(step: Step, *, classes: bool) -> bool:
    """Whether scores can be compared before this step just as well. For classes, that holds of a softmax too."""
    activates = step.name in SOFTMAXES | SIGMOIDS | LOG_SOFTMAXES or step.activation == "decision"
    return step.name in FIXED or (classes and activates)


def plain_mark(prediction: Step, *, classes: bool) -> Step | None:
    """The earliest mark of the head from which only neutral steps lead to `prediction`."""
    found = None
    for step in prediction.chain():
        if step.name == SCORES:
            return step
        if is_output(step) and found is None:
            found = step
        elif not is_neutral(step, classes=classes):
            break
    return found


def logits_of(step: Step, value: Tensor) -> Tensor:
    """The logits behind `value`, which `step` made. A mean of probabilities has none, so its logarithm serves."""
    if step.activation is None or not step.sources:
        return value
    source = step.sources[0]
    if step.name in SOFTMAXES | SIGMOIDS or step.activation == "decision":
        return value if source.value is None else logits_of(source, source.value)
    if is_pooled(step):
        return from_probabilities(value, independent=step.activation == "sigmoid")
    logits = logits_of(source, source.value)
    return step.again({source: logits}) if step.call else logits


def is_pooled(step: Step) -> bool:
    """Whether `step` holds probabilities that were averaged or interpolated after their activation."""
    if step.activation not in ("softmax", "sigmoid") or step.name in SOFTMAXES | SIGMOIDS:
        return False
    moves = step.name in REARRANGEMENTS or step.name in (SCORES, OUTPUT)
    return not moves or len(step.sources) > 1 or is_pooled(step.sources[0])


def from_probabilities(values: Tensor, *, independent: bool) -> Tensor:
    values = widened(values)
    limits = torch.finfo(values.dtype)
    return values.logit(limits.eps) if independent else values.clamp_min(limits.tiny).log()


def main_level(step: Step, value: Tensor, dimensions: int) -> tuple[Step, Tensor]:
    """Deep supervision may stack its levels along a new axis. This takes the one that `step` follows out again."""
    if value.ndim != dimensions + 1:
        return step, value
    stack = next((each for each in step.chain() if each.name == "stack" and len(each.shape) == value.ndim), None)
    if stack is None or stack.call is None:
        return step, value
    (members, *rest), options = stack.call[1]
    axis, place = options.get("dim", rest[0] if rest else 0), list(members).index(stack.sources[0])
    level = value.select(axis, place)
    if step is stack:
        return stack.sources[0], level
    call: Any = Tensor.select, ((step, axis, place), {}), 0
    return Step("select", tuple(level.shape), [step], step.heads, call, step.activation, value=level), level


def is_geometric(prediction: Step) -> bool:
    """Whether the tail does more to the places of values than to resize them."""
    steps = prediction.ancestry(is_output)
    return any(not is_output(step) and step.name not in FIXED and not maps_values(step) for step in steps)


def maps_values(step: Step) -> bool:
    """Whether `step` sets the range or the unit. Summing several passes, and dividing the sum, do not."""
    if step.name == "add":
        return len(step.sources) == 1
    averages = step.name in SCALINGS and step.sources[0].name in SUMS and not maps_values(step.sources[0])
    return (step.name in VALUE_MAPS or step.activation == "decision") and not averages


def replayed(prediction: Step, outputs: Mapping[Step, Tensor], head: str, *, whole: bool) -> Tensor:
    """The tail, run again from other `outputs` of its head. Unless `whole`, steps that map values are left out."""
    values = dict(outputs)
    for step in prediction.ancestry(is_output):
        if step in values:
            continue
        if not whole and step.sources and maps_values(step):
            values[step] = values[step.sources[0]]
            continue
        try:
            if step.call is None or not (whole or step.name in GEOMETRIC | SUMS | SCALINGS):
                raise RuntimeError("it is made for the old head's channels")
            values[step] = step.again(values)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise DenseCLError(
                f"After the layer that head {head!r} is modelled on, the model goes on with {step.name!r}, which "
                f"cannot be applied to the new head: {error}. Name a block that includes that step in wrap(heads=...)."
            ) from error
    return values[prediction]
