"""Pixel-wise KL divergence and its gradient, without a full-size softmax."""

import functools
from typing import Any

import torch
from torch import Tensor

from densecl._common.errors import DenseCLError
from densecl._common.tensors import sum_dtype, widened
from densecl._isolation.hooks import eager
from densecl._kernels import backend, empty_like, portable


@eager
def kl_divergence(
    student: Tensor,
    teacher: Tensor,
    *,
    temperature: float = 1.0,
    multilabel: bool = False,
    valid: Tensor | None = None,
) -> Tensor:
    """The pixel-wise KL divergence between two sets of logits, in little memory.

    Args:
        student: Logits (N, C, ...). The gradient goes to them alone.
        teacher: Logits of the same shape.
        temperature: What both are divided by.
        multilabel: Take each channel as a yes-or-no question and sum over them, in place of a softmax.
        valid: An (N, ...) mask of the pixels that count.

    Returns:
        temperature² · the mean over pixels of KL(teacher ‖ student).

    Raises:
        DenseCLError: If the shapes or devices differ, or the temperature is not positive.

    Example:
        >>> logits = torch.randn(2, 5, 8, 8)
        >>> float(densecl.kl_divergence(logits, logits))
        0.0
    """
    pixels = student.shape[:1] + student.shape[2:]
    if student.ndim < 2 or not student.numel() or (teacher.shape, teacher.device) != (student.shape, student.device):
        raise DenseCLError(
            f"Student and teacher need (N, C, ...) logits of one shape on one device, not "
            f"{tuple(student.shape)} on {student.device} and {tuple(teacher.shape)} on {teacher.device}."
        )
    if valid is not None and valid.shape != pixels:
        raise DenseCLError(f"The mask must have shape {tuple(pixels)}, not {tuple(valid.shape)}.")
    if not temperature > 0:
        raise DenseCLError(f"temperature must be more than 0, not {temperature!r}.")
    ours, theirs = _by_pixel(student), _by_pixel(teacher.detach())
    weights = None
    if valid is not None:
        weights = valid.to(student.device, sum_dtype(student.dtype)).reshape(len(ours), -1).contiguous()
        weights = weights * (pixels.numel() / weights.sum().clamp_min(1))
    early = student.is_cpu and student.requires_grad and torch.is_grad_enabled()
    result: Tensor = _Divergence.apply(ours, theirs, weights, temperature, multilabel, early)
    return result


def _by_pixel(logits: Tensor) -> Tensor:
    """(N, C, P). A classifier's rows become the pixels of one image."""
    return logits.T[None] if logits.ndim == 2 else logits.flatten(2)


class _Divergence(torch.autograd.Function):
    """With `early`, the value's pass also writes the gradient, which on a CPU saves most of a second pass."""

    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        teacher: Tensor,
        weights: Tensor | None,
        temperature: float,
        multilabel: bool,
        early: bool,
    ) -> Tensor:
        ctx.save_for_backward(student, teacher, weights)
        ctx.temperature = temperature
        ctx.pixels = portable.sigmoid_pixels if multilabel else portable.softmax_pixels
        ctx.loop = (
            functools.partial(portable.softmax_divergence, pixels=ctx.pixels)
            if multilabel
            else backend([student, teacher]).softmax_divergence
        )
        ctx.factor = temperature / (student.shape[0] * student.shape[2])
        ctx.gradient = empty_like(student) if early else None
        total: Tensor = ctx.loop(student, teacher, weights, temperature, ctx.gradient, ctx.factor)
        return total * (temperature * ctx.factor)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        student, teacher, weights = ctx.saved_tensors
        gradient, ctx.gradient = ctx.gradient, None
        if torch.is_grad_enabled():  # create_graph=True
            _, slopes = ctx.pixels(widened(student) / ctx.temperature, widened(teacher) / ctx.temperature)
            gradient = slopes * (scale * ctx.factor) * (1 if weights is None else weights[:, None])
        elif gradient is None:
            gradient = empty_like(student)
            ctx.loop(student, teacher, weights, ctx.temperature, gradient, scale * ctx.factor)
        elif scale != 1:
            gradient *= scale
        return gradient, None, None, None, None, None
