"""A quadratic weight penalty that is diagonal in a rotated basis for each tensor."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import densecl
from densecl.extend import Pull, Spring, below, from_whole, local, whole, widened

from .eigenbasis import Basis
from .rotation import enlarged, fitted, sketch

Named = Mapping[str, Tensor]
CACHED = 2**20  # the most weights in a stack on a CPU, so that it stays in the cache


class Term(NamedTuple):
    """Σ importance · (basis.turn(weight − anchor))². The tensors are whole, also under FSDP."""

    anchor: Tensor
    importance: Tensor
    basis: Basis

    def to(self, like: Tensor) -> Term:
        return Term(self.anchor.to(like), self.importance.to(like), self.basis.to(like))

    def grown(self, shape: Sequence[int], axis: int, places: Tensor) -> Term:
        """New rows get no importance, and are not rotated."""
        padding = [each for old, new in zip(self.anchor.shape, shape, strict=True) for each in (new - old, 0)][::-1]
        anchor, importance = F.pad(self.anchor, padding), F.pad(self.importance, padding)
        every = torch.arange(shape[axis], device=places.device)
        order = torch.cat([places, every[~torch.isin(every, places)]]).argsort().to(anchor.device)
        orders = {mode: torch.arange(size, device=anchor.device) for mode, size in enumerate(shape[:2])} | {axis: order}
        rotations = {  # a layer that mixes the classes grows along both of these modes
            mode: enlarged(each, orders[mode]) if mode < 2 else each for mode, each in self.basis.rotations.items()
        }
        return Term(anchor.index_select(axis, order), importance.index_select(axis, order), Basis(rotations))

    def shrunk(self, axis: int, places: Tensor) -> Term:
        """Only the rows at `places` remain. Their mode gets a new rotation."""
        places = places.to(self.anchor.device)
        anchor = self.anchor.index_select(axis, places)
        if not self.basis.rotations:
            return Term(anchor, self.importance.index_select(axis, places), self.basis)
        rotations = dict(self.basis.rotations)
        if axis in rotations:
            rotations[axis] = fitted(sketch(self.basis.root(self.importance, axis)[places]))
        return Term(anchor, self.basis.carried(self.importance, Basis(rotations), {axis: places}), Basis(rotations))


class RotatedQuadratic(densecl.State):
    """`terms` has one for each parameter's name. Assign a new dict to change it."""

    def __init__(self) -> None:
        self.terms: dict[str, Term] = {}
        self._pull: _RotatedPull | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pull": None}

    def __call__(self, parameters: Named, changes: Mapping[str, Tensor], *, quick: bool) -> Tensor:
        """The sum over the terms whose weights can move.

        Args:
            changes: What adapters add to some of the parameters.
            quick: Turn in bfloat16.
        """
        if missing := self.terms.keys() - parameters.keys():
            raise densecl.DenseCLError(f"The protected parameter {min(missing)} is no longer in the model.")
        self.follow(parameters)
        weights = {name: parameters[name] for name in sorted(self.terms.keys() - changes.keys())}
        weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        if self._pull is None or not self._pull.fits(weights.values(), map(self.terms.get, weights)):
            with torch.inference_mode(False):
                self._pull = _RotatedPull(list(weights.values()), [self.terms[name] for name in weights])
            self.terms = self.terms | dict(zip(weights, self._pull.terms, strict=True))  # so as not to hold them twice
        parts = [_Sum.apply(self._pull, quick, *weights.values())] if weights else []
        with torch.autocast(next(iter(parameters.values())).device.type, enabled=False):
            for name in changes.keys() & self.terms.keys():
                anchor, importance, basis = self.terms[name]
                offset = whole(parameters[name]) - anchor + changes[name]
                parts.append((importance * basis.turn(offset).square()).sum())
        return functools.reduce(Tensor.add, parts) if parts else torch.zeros((), device="cpu")

    def follow(self, parameters: Named) -> None:
        moved = {}
        for name, term in self.terms.items():
            if name in parameters:
                weight = parameters[name]
                if (term.anchor.device, term.anchor.dtype) != (weight.device, _wide(weight)):
                    with torch.inference_mode(False):
                        moved[name] = term.to(torch.empty(0, device=weight.device, dtype=_wide(weight)))
        self.terms = self.terms | moved if moved else self.terms

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, (anchor, importance, basis) in self.terms.items():
            state |= {f"anchor/{name}": anchor, f"importance/{name}": importance}
            # The leading ones tell densecl that these have no row for each of the parameter's.
            state |= {f"basis{mode}/{name}": each[None, None] for mode, each in basis.rotations.items()}
        # Frameworks that save with safetensors would drop all but one of the views of a stack.
        return {
            key: (each.clone() if each.untyped_storage().nbytes() > each.nbytes else each).contiguous()
            for key, each in state.items()
        }

    def load_state_dict(self, state: Named) -> None:
        def basis(name: str) -> Basis:
            return Basis({mode: state[key][0, 0] for mode in range(3) if (key := f"basis{mode}/{name}") in state})

        anchors = below("anchor/", state)
        self.terms = {name: Term(anchor, state[f"importance/{name}"], basis(name)) for name, anchor in anchors.items()}


def _wide(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


class _Stack:
    """Terms that are worked out together: rotated ones of one shape, or any that are not rotated, end to end.

    Attributes:
        places: Their numbers among all terms.
        term: Has all their tensors.
    """

    def __init__(self, places: list[int], terms: list[Term]) -> None:
        self.places, self._shapes = places, [each.anchor.shape for each in terms]
        self._sizes, modes = [each.numel() for each in self._shapes], terms[0].basis.rotations
        basis = Basis({mode: torch.stack([each.basis.rotations[mode] for each in terms]) for mode in modes})
        self._rotated = bool(modes)
        anchor, importance = (
            self.joined([each.anchor for each in terms]),
            self.joined([each.importance for each in terms]),
        )
        self.term = Term(anchor, basis.turn(anchor).copy_(importance), basis)  # laid out like what it multiplies

    def joined(self, tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors) if self._rotated else torch.cat([each.reshape(-1) for each in tensors])

    def parts(self, joined: Tensor) -> Sequence[Tensor]:
        if self._rotated:
            return joined.unbind()
        return [part.view(shape) for part, shape in zip(joined.split(self._sizes), self._shapes, strict=True)]

    def views(self) -> Iterator[Term]:
        anchors, importances, rotations = (
            self.parts(self.term.anchor),
            self.parts(self.term.importance),
            self.term.basis.rotations,
        )
        for row, (anchor, importance) in enumerate(zip(anchors, importances, strict=True)):
            yield Term(anchor, importance, Basis({mode: each[row] for mode, each in rotations.items()}))

    def basis(self, *, quick: bool) -> Basis:
        return self._quick_basis if quick else self.term.basis

    @functools.cached_property
    def _quick_basis(self) -> Basis:
        return self.term.basis.to(self.term.anchor.new_empty(0, dtype=torch.bfloat16))


def _stacks(terms: list[Term]) -> Iterator[_Stack]:
    groups: dict[object, list[int]] = collections.defaultdict(list)
    for place, (anchor, _, basis) in enumerate(terms):
        shape = anchor.shape if basis.rotations or anchor.numel() > CACHED else None
        groups[
            anchor.device, anchor.dtype, shape, *((mode, each.shape) for mode, each in basis.rotations.items())
        ].append(place)
    for places in groups.values():
        anchor = terms[places[0]].anchor
        most = max(1, CACHED // anchor.numel()) if anchor.is_cpu else len(places)
        for together in itertools.batched(places, most, strict=False):
            yield _Stack(list(together), [terms[place] for place in together])


class _RotatedPull(Pull):
    """Its `terms` are views of its `stacks`."""

    def __init__(self, weights: list[Tensor], terms: list[Term]) -> None:
        super().__init__(weights)
        self.stacks = list(_stacks(terms))
        views = {place: term for each in self.stacks for place, term in zip(each.places, each.views(), strict=True)}
        self.terms = [views[place] for place in range(len(terms))]

    def fits(self, weights: Iterable[Tensor], terms: Iterable[Term | None]) -> bool:
        return list(map(id, [*weights, *terms])) == list(map(id, [*self.weights, *self.terms]))

    @functools.cached_property
    def _peaks(self) -> list[float]:
        return [float(term.importance.max()) for term in self.terms]

    def springs(self, stiffness: float) -> list[Spring]:
        pairs = zip(self.terms, self._peaks, strict=True)
        return [Spring(stiffness, term.importance, term.anchor, peak, term.basis) for term, peak in pairs]

    def add_to(self, gradients: dict[int, Tensor], factor: float) -> None:
        for weight, (anchor, importance, basis) in zip(self.weights, self.terms, strict=True):
            if id(weight) in gradients:
                slope = basis.back(importance * basis.turn(whole(weight) - anchor))
                gradients[id(weight)].add_(local(from_whole(slope, weight)), alpha=factor)


class _Sum(torch.autograd.Function):
    """One node for all tensors, which keeps one copy of the weights between the passes."""

    @staticmethod
    def forward(ctx: Any, pull: _RotatedPull, quick: bool, *weights: Tensor) -> Tensor:
        ctx.pull, ctx.quick, ctx.slopes, sums = pull, quick, [], []
        with torch.autocast(weights[0].device.type, enabled=False):
            for stack in pull.stacks:
                anchor, importance, basis = stack.term
                offset = stack.joined([whole(weights[place]) for place in stack.places]).to(anchor.dtype).sub_(anchor)
                offset = offset.bfloat16() if quick and basis.rotations else offset
                turned = stack.basis(quick=quick).turn(offset, spare=True)
                slope = importance * turned
                sums.append(widened(turned).mul_(slope).sum().to(weights[0].device))
                ctx.slopes.append(slope.to(turned.dtype))
        return torch.stack(sums).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        ctx.pull.note_backward(scale, 1.0)
        weights, twice = ctx.pull.weights, 2 * scale
        gradients: list[Tensor | None] = [None] * len(weights)
        with torch.autocast(scale.device.type, enabled=False):
            for stack, slope in zip(ctx.pull.stacks, ctx.slopes, strict=True):
                joined = widened(stack.basis(quick=ctx.quick).back(slope * twice.to(slope.device), spare=True))
                for place, part in zip(stack.places, stack.parts(joined.contiguous()), strict=True):
                    gradients[place] = from_whole(part, weights[place])
        return None, None, *gradients
