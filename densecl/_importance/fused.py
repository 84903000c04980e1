"""The quadratic penalty as one autograd node.

In a plain `backward()`, the node gives autograd nothing and adds its gradient to every `.grad` in one pass,
once the model's own gradients are in. That needs no buffer. Whenever anyone could tell the difference
(`autograd.grad`, hooks on a parameter, DDP), it returns gradients like any other node.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import queue_callback

from densecl._common.errors import DenseCLError
from densecl._compat import has_gradient_hooks, version, writes_grad
from densecl._distributed.ranks import is_distributed
from densecl._distributed.shards import from_local, is_sharded, local, over_shards
from densecl._importance.pulls import Pull, Spring
from densecl._kernels import Backend, QuadraticKernel, Recycler, Term, backend, is_dense, portable


class _Group:
    """Trainable parameters that one kernel takes together."""

    def __init__(self, terms: list[Term], implementation: Backend) -> None:
        self.parameters = [term.weight for term in terms]
        self.terms = [_plain(term) for term in terms]
        self.kernel = implementation.Quadratic(self.terms)
        self.layouts = [(weight.stride(), weight.dtype) for weight, _, _ in self.terms]
        self.recycler = Recycler() if implementation is not portable and self.parameters[0].is_cpu else None

    def gradients(self, scale: Tensor, existing: Sequence[Tensor | None]) -> list[Tensor]:
        """Add the gradient to each existing tensor, and write it to new ones where there is none."""
        missing = [term.weight for term, output in zip(self.terms, existing, strict=True) if output is None]
        new = iter(self.recycler.empty_like(missing) if self.recycler and missing else map(torch.empty_like, missing))
        outputs = [next(new) if output is None else output for output in existing]
        self.kernel.gradient(outputs, [output is not None for output in existing], scale)
        return list(map(from_local, outputs, self.parameters, strict=False))

    def accumulate(self, scale: Tensor) -> None:
        before = [weight.grad for weight in self.parameters]
        usable = [grad if _laid_out(grad, layout) else None for grad, layout in zip(before, self.layouts, strict=True)]
        for weight, grad, output in zip(self.parameters, before, self.gradients(scale, usable), strict=True):
            if grad is None:
                weight.grad = output
            elif grad.is_sparse:
                weight.grad = output.add_(grad)
            elif grad is not output:
                grad.add_(output)


def _plain(term: Term) -> Term:
    return term._replace(weight=local(term.weight).detach())


def _laid_out(grad: Tensor | None, layout: tuple[tuple[int, ...], torch.dtype]) -> bool:
    strides, dtype = layout
    if grad is None or grad.is_sparse or grad.dtype != dtype:
        return False
    # A dimension of size 1, as in a 1×1 convolution, may have any stride.
    found = grad.stride()
    return found == strides or all(size == 1 or a == b for size, a, b in zip(grad.shape, found, strides, strict=True))


class _DiagonalPull(Pull):
    def __init__(self, groups: list[tuple[list[Term], QuadraticKernel]]) -> None:
        self._groups, self.terms = groups, [term for members, _ in groups for term in members]
        super().__init__([term.weight for term in self.terms])

    def springs(self, stiffness: float) -> list[Spring]:
        pairs = zip(self.terms, self._peaks, strict=True)
        return [Spring(stiffness, portable.importance_of(term), term.anchor, peak) for term, peak in pairs]

    def add_to(self, gradients: dict[int, Tensor], factor: float) -> None:
        for members, kernel in self._groups:
            terms = [term for term in members if id(term.weight) in gradients]
            outputs = [gradients[id(term.weight)] for term in terms]
            if [each.dtype for each in outputs] != [term.weight.dtype for term in members]:
                kernel = portable.Quadratic([term._replace(weight=local(term.weight)) for term in terms])
            kernel.gradient(
                outputs, [True] * len(outputs), torch.tensor(factor, dtype=members[0].anchor.dtype, device="cpu")
            )

    @functools.cached_property
    def _peaks(self) -> list[float]:
        importances = (term.importance for term in self.terms)
        return [1.0 if each is None or not each.numel() else float(each.max()) for each in importances]


class Plan:
    """The kernels for one quadratic, valid for as long as its parameters stay where they are."""

    def __init__(self, terms: list[Term], constant: float) -> None:
        self._signature = _signature([term.weight for term in terms])
        self._constant = constant
        self._frozen = [term for term in terms if not term.weight.requires_grad]
        grouped: dict[tuple[Any, ...], list[Term]] = {}
        for term in terms:
            if term.weight.requires_grad:
                part, weight = local(term.weight), cast(Any, term.weight)
                implementation = backend([part]) if is_dense(part) else portable
                split = is_sharded(weight) and (weight.device_mesh, weight.placements)
                grouped.setdefault((implementation, part.device, split), []).append(term)
        self.groups = [_Group(members, implementation) for (implementation, *_), members in grouped.items()]
        self.parameters = [weight for group in self.groups for weight in group.parameters]
        self.pull = _DiagonalPull(
            [(members, group.kernel) for members, group in zip(grouped.values(), self.groups, strict=True)]
        )
        self._device = terms[0].weight.device
        with torch.no_grad():  # the frozen parameters' part is worked out once, not at every step
            fixed = [over_shards(portable.Quadratic([_plain(term)]).value(), term.weight) for term in self._frozen]
        self._fixed = [torch.stack([each.to(self._device) for each in fixed]).sum()] if fixed else []

    def fits(self, weights: list[Tensor]) -> bool:
        return _signature(weights) == self._signature

    def value(self) -> Tensor:
        parts = [over_shards(group.kernel.value(), group.parameters[0]).to(self._device) for group in self.groups]
        return functools.reduce(Tensor.add, parts + self._fixed) + self._constant


def _signature(weights: list[Tensor]) -> list[object]:
    # A plan keeps the memory that it reads alive, so an equal address means the same memory.
    return [
        (id(weight), local(weight).data_ptr())
        if weight.requires_grad
        else (id(weight), version(weight), weight.device, weight.dtype)
        for weight in weights
    ]


def fused_penalty(plan: Plan, strength: float) -> Tensor:
    result: Tensor = _Penalty.apply(plan, strength, *plan.parameters)
    return result


class _Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, strength: float, *parameters: Tensor) -> Tensor:
        ctx.plan, ctx.strength, ctx.version = plan, strength, sum(map(version, parameters))
        return plan.value() * strength

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        plan: Plan = ctx.plan
        if ctx.version != sum(map(version, plan.parameters)):
            raise DenseCLError("The weights changed between penalty() and backward(). Call penalty() again.")
        slope = scale * (2 * ctx.strength)
        plan.pull.note_backward(scale, ctx.strength)
        if torch.is_grad_enabled():  # create_graph=True
            terms = plan.pull.terms
            return None, None, *(slope * portable.importance_of(t) * (t.weight - t.anchor) for t in terms)
        if writes_grad() and not is_distributed() and not any(map(has_gradient_hooks, plan.parameters)):
            queue_callback(functools.partial(_accumulate, plan, slope))
            return (None,) * (2 + len(plan.parameters))
        return (
            None,
            None,
            *(each for group in plan.groups for each in group.gradients(slope, [None] * len(group.terms))),
        )


def _accumulate(plan: Plan, slope: Tensor) -> None:
    for group in plan.groups:
        group.accumulate(slope)
