"""The distillation loss and its gradient, on logits that are already there."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import densecl

from .timing import Comparison, Contender, Settings, check_same, race

SHAPES = [(8, 21, 512, 512), (4, 151, 256, 256), (8, 11, 24, 32)]
SMALL_SHAPES = [(2, 21, 64, 64)]


def compare(settings: Settings) -> Iterator[Comparison]:
    for shape in SMALL_SHAPES if settings.small else SHAPES:
        yield _compare(shape, settings)


def _compare(shape: tuple[int, ...], settings: Settings) -> Comparison:
    teacher = 3 * torch.randn(shape, device=settings.device)
    student = (teacher + torch.randn_like(teacher)).requires_grad_()
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"densecl": densecl.kl_divergence, "kl_div": _kl_div}
    if settings.compiled:
        losses["torch.compile"] = torch.compile(_kl_div, dynamic=False)
    wanted = _with_gradient(_kl_div, student, teacher)
    for name, loss in losses.items():
        check_same(name, _with_gradient(loss, student, teacher), wanted)
    contenders: dict[str, Contender] = {
        name: functools.partial(_with_gradient, loss, student, teacher) for name, loss in losses.items()
    }
    contenders["memory floor"] = functools.partial(torch.sub, student.detach(), teacher, out=wanted[1])
    comparison = race("distillation", "×".join(map(str, shape)), contenders, settings)
    comparison.time_ratio("kl_div", "densecl")
    comparison.time_ratio("torch.compile", "densecl")
    comparison.time_ratio("densecl", "memory floor")
    comparison.memory_ratio("densecl", "kl_div")
    return comparison


def _kl_div(student: Tensor, teacher: Tensor) -> Tensor:
    """With log_target, which is the quicker form."""
    total = F.kl_div(student.log_softmax(1), teacher.log_softmax(1), reduction="sum", log_target=True)
    return total / student[:, 0].numel()


def _with_gradient(loss: Callable[[Tensor, Tensor], Tensor], student: Tensor, teacher: Tensor) -> list[Tensor]:
    value = loss(student, teacher)
    return [value.detach(), *torch.autograd.grad(value, student)]
