"""Distillation on the new images, recoloured to look like the old ones that are gone."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import densecl
from densecl.extend import Inputs, Network, evaluating, widened

from .distill import Distill

STEPS, IMAGES = 40, 8  # the style is fitted in a task's first steps, on so many images of each
WAVES, HEIGHT = 8, 0.2  # the cosines in a band's tone curve, and their unit as a share of the values' range
RATE, DECAYS = 0.04, (0.9, 0.999)  # of Adam
NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class Restyle(Distill):
    """Keeps each old head's output close to the teacher's, on images that are changed to suit its BatchNorm layers.

    Their stored statistics are all that a checkpoint knows of the old images. The change is a tone curve for each band
    and then a mix of the bands. It costs a second pass of the model. Without such layers, this is `distill`.
    """

    def __init__(self, strength: float = 1.0, **options: Any) -> None:
        super().__init__(strength, **options)
        self.style: dict[str, Tensor] = {}

    def task_end(self) -> None:
        self.style = {}

    def parameter_grown(self) -> None:
        self.style = {}  # the input may have more bands

    parameter_shrunk = parameter_grown

    def penalty(self, forward: densecl.Forward) -> Tensor:
        inputs, teacher = forward.inputs, forward.teacher_network
        images = inputs.images
        norms = [each for each in teacher.model.modules() if isinstance(each, NORMS) and each.running_var is not None]
        if not norms or not images.is_floating_point() or images.ndim < 4:
            return super().penalty(forward)
        self.style = {
            name: each.cpu() if name == "steps" else widened(each).to(images.device)
            for name, each in self.style.items()
        }
        if torch.is_grad_enabled() and int(self.style.get("steps", 0)) < STEPS:
            self._fit(forward, norms, inputs.rows(slice(IMAGES)))
        if self.style:
            forward = forward.on(self._styled(inputs, self.style["weights"]))
        return super().penalty(forward)

    def _styled(self, inputs: Inputs, weights: Tensor) -> Inputs:
        """`weights` has a row for each band: its waves, then what it takes from each band. Zeros change nothing."""
        images, (low, span) = inputs.images, self.style["range"]
        axis = _band_axis(images)
        pixels = widened(images).movedim(axis, -1)
        if pixels.shape[-1] != len(weights):  # some models take any number of dates there
            return inputs
        with torch.autocast(images.device.type, enabled=False):
            angles = math.pi * (pixels - low) / span
            curve = sum((wave * angles).cos() * weights[:, wave] / (1 + wave) for wave in range(WAVES))
            pixels = pixels + HEIGHT * span * curve
            pixels = pixels + pixels @ weights[:, WAVES:].T.to(pixels)
        styled = pixels.movedim(-1, axis).to(images.dtype).contiguous()
        return inputs.map(lambda each: styled if each is images else each)

    def _fit(self, forward: densecl.Forward, norms: list[Any], inputs: Inputs) -> None:
        """One step of Adam. All its state is tensors, so that a resumed run goes on where it was."""
        style = self.style = self.style or _fresh(inputs.images, forward.gathered)
        weights = style["weights"].detach().requires_grad_()
        teacher, quick = forward.teacher_network, self.network.autocast == torch.bfloat16  # float16 would underflow
        styled = self._styled(inputs, weights).cast(teacher.weight.dtype)
        with torch.autocast(teacher.device.type, torch.bfloat16, enabled=quick):
            _backpropagate_mismatch(teacher, norms, styled.map(Tensor.clone), forward.over_ranks)
        slope = torch.zeros_like(weights) if weights.grad is None else weights.grad
        slope = forward.over_ranks(slope).nan_to_num(0, 0, 0)
        steps, (fast, slow) = int(style["steps"]) + 1, DECAYS
        mean, square = style["mean"].lerp(slope, 1 - fast), style["square"].lerp(slope.square(), 1 - slow)
        step = mean / (1 - fast**steps) / ((square / (1 - slow**steps)).sqrt() + 1e-8)
        self.style = style | {
            "weights": style["weights"] - RATE * step,
            "mean": mean,
            "square": square,
            "steps": style["steps"] + 1,
        }


def _band_axis(images: Tensor) -> int:
    """Models take the bands first or last, and there are fewer of them than pixels in a row."""
    return -1 if images.shape[-1] < min(images.shape[1:-1]) else 1


def _fresh(images: Tensor, gathered: Callable[[Any], list[Any]]) -> dict[str, Tensor]:
    values = widened(images).nan_to_num(0, 0, 0)
    lows, highs = zip(*gathered((float(values.min()), float(values.max()))), strict=True)
    bands = images.shape[_band_axis(images)]
    style = {name: values.new_zeros(bands, WAVES + bands) for name in ("weights", "mean", "square")}
    extent = values.new_tensor([min(lows), max(highs) - min(lows) or 1])
    return style | {"range": extent, "steps": torch.zeros((), dtype=torch.long, device="cpu")}


def _backpropagate_mismatch(
    teacher: Network, norms: list[Any], inputs: Inputs, over_ranks: Callable[[Tensor], Tensor]
) -> None:
    """The mismatch is twice the KL divergence of each layer's input from its stored Gaussian, summed over layers."""
    terms: list[Tensor] = []

    def compare(norm: Any, args: tuple[Tensor, ...]) -> None:
        values = widened(args[0]).transpose(0, 1).flatten(1) - norm.running_mean[:, None]
        own = torch.stack([values.sum(1), values.square().sum(1), values.new_full((len(values),), values.shape[1])])
        total, squares, count = over_ranks(own) + (own - own.detach())
        stored, variance = norm.running_var + norm.eps, (squares / count - (total / count) ** 2).clamp_min(0)
        terms.append(((squares / count + norm.eps) / stored - 1 - ((variance + norm.eps) / stored).log()).mean())

    with contextlib.ExitStack() as stack, evaluating(teacher.root):
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(compare))
        teacher.run(inputs)
        if any(each.requires_grad for each in terms):  # with the hooks on, as a checkpoint runs its layers again
            torch.stack(terms).sum().backward()
