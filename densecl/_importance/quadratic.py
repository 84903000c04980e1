"""The sum of all tasks' quadratic weight penalties, merged into one."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from densecl._common.errors import DenseCLError, unknown
from densecl._common.tensors import sum_dtype
from densecl._distributed.shards import from_local, is_sharded, local, over_shards, whole
from densecl._importance.fused import Plan, fused_penalty
from densecl._importance.state import Named, State, check_growth, laid_like, matches
from densecl._isolation.hooks import eager
from densecl._kernels import Term, portable, zeros_like


class Quadratic(State):
    """Σ_i F_i (θ_i − anchor_i)² + constant, in time and memory that do not grow with the number of tasks.

    Importance F is given per parameter name, shaped like the parameter, or as the number 1.
    """

    def __init__(self) -> None:
        self._importance: dict[str, Tensor] = {}  # a name that is missing here has importance 1
        self._anchor: dict[str, Tensor] = {}
        self._constant = 0.0
        self._plan: Plan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": None}

    @property
    def importance(self) -> dict[str, Tensor]:
        """F, by parameter name."""
        return {name: self._importance_of(name) for name in self._anchor}

    @property
    def anchor(self) -> dict[str, Tensor]:
        """The weights that it pulls towards, by parameter name."""
        return dict(self._anchor)

    def _term(self, name: str, weight: Tensor) -> Term:
        """With this rank's part of the state."""
        return Term(weight, local(self._importance.get(name)), local(self._anchor[name]))

    def _importance_of(self, name: str) -> Tensor:
        anchor = self._anchor[name]
        return from_local(portable.importance_of(self._term(name, anchor)), anchor)

    @torch.no_grad()
    def add(self, importance: Mapping[str, Tensor | int], parameters: Named) -> None:
        """Add Σ F (θ − today's θ)². The sum of two quadratics is one, so earlier tasks lose nothing."""
        self.follow(parameters)
        importances, anchors, constant = dict(self._importance), dict(self._anchor), self._constant
        for name, new in _checked(importance, parameters).items():
            weight = parameters[name]
            if name not in anchors:
                anchors[name] = laid_like(weight, weight)
                importances |= {} if new is None else {name: laid_like(new, weight)}
                continue
            old = self._term(name, weight)
            importances[name], anchors[name] = (from_local(zeros_like(local(weight)), weight) for _ in range(2))
            new = local(laid_like(new, weight)) if new is not None and is_sharded(weight) else new
            parts = (portable.importance_of(old), portable.importance_of(old._replace(importance=new)), old.anchor)
            gaps = []
            for first, second, before, now, total, anchor in portable.blocks(
                *parts, *map(local, (weight, importances[name], anchors[name]))
            ):
                total.copy_(first + second)
                share, offset = torch.where(total > 0, first / total, 0), before - now
                anchor.copy_(now + share * offset)
                gaps.append((share * second * offset.square()).sum())
            constant += float(over_shards(torch.stack(gaps).sum(), weight))
        self._importance, self._anchor, self._constant, self._plan = importances, anchors, constant, None

    @torch.no_grad()
    def restart(self, importance: Mapping[str, Tensor | int], parameters: Named, decay: float = 0.0) -> None:
        """Anchor at today's weights, with `decay` times the importance so far plus the new."""
        self.follow(parameters)
        totals = _checked(importance, parameters)
        for name, old in self.importance.items() if decay else ():
            new = totals.get(name, 0)
            totals[name] = whole(old) * decay + (1 if new is None else new)
        self._importance = {name: laid_like(new, parameters[name]) for name, new in totals.items() if new is not None}
        self._anchor = {name: laid_like(parameters[name], parameters[name]) for name in totals}
        self._constant, self._plan = 0.0, None

    @eager
    def __call__(self, parameters: Named, strength: float = 1.0) -> Tensor:
        """`strength` times the quadratic, as one autograd node."""
        weights = self._weights(parameters)
        if not weights:
            return torch.zeros((), device="cpu")
        if self._plan is None or not self._plan.fits(weights):
            self.follow(parameters)
            with torch.inference_mode(False):
                self._plan = Plan([self._term(name, parameters[name]) for name in sorted(self._anchor)], self._constant)
        return fused_penalty(self._plan, strength)

    def _weights(self, parameters: Named) -> list[Tensor]:
        try:
            return [parameters[name] for name in sorted(self._anchor)]  # so that sums round alike after a load
        except KeyError as error:
            raise DenseCLError(
                f"The protected parameter {error} is no longer in the model. Change the model before wrap."
            ) from None

    @torch.no_grad()
    def follow(self, parameters: Named) -> None:
        """Rows that the parameters have gained get no importance."""
        importances, anchors = dict(self._importance), dict(self._anchor)
        for name, weight in zip(sorted(anchors), self._weights(parameters), strict=True):
            anchor = anchors[name]
            if matches(anchor, weight) and matches(importances.get(name, anchor), weight):
                continue
            check_growth(name, anchor, weight)
            if name in importances or anchor.shape != weight.shape:
                importances[name] = laid_like(self._importance_of(name), weight)
            anchors[name] = laid_like(anchor, weight)
            self._plan = None
        self._importance, self._anchor = importances, anchors

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"importance/{name}": tensor for name, tensor in self._importance.items()}
        state |= {f"anchor/{name}": tensor for name, tensor in self._anchor.items()}
        # As bytes, so that a framework that casts a checkpoint's floats does not round it.
        return state | {"constant": torch.tensor([self._constant], dtype=torch.float64, device="cpu").view(torch.uint8)}

    def load_state_dict(self, state: Named) -> None:
        groups: dict[str, dict[str, Tensor]] = {"importance": {}, "anchor": {}, "constant": {}}
        for key, tensor in state.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor
        self._constant = float(groups["constant"][""].view(torch.float64))
        self._importance, self._anchor, self._plan = groups["importance"], groups["anchor"], None


def _checked(importance: Mapping[str, Tensor | int], parameters: Named) -> dict[str, Tensor | None]:
    """The importances that are not all zero, with None for 1."""
    checked: dict[str, Tensor | None] = {}
    for name, values in importance.items():
        if name not in parameters:
            raise unknown("parameter", name, parameters)
        weight = parameters[name]
        if not weight.numel():
            continue
        if not isinstance(values, Tensor) and values == 1:
            checked[name] = None
            continue
        if not isinstance(values, Tensor) or values.shape != weight.shape:
            raise DenseCLError(f"The importance of {name} must be 1 or a tensor of shape {tuple(weight.shape)}.")
        values = whole(values)
        lowest, highest = map(float, values.aminmax())
        if not (lowest >= 0 and math.isfinite(highest)):
            raise DenseCLError(
                f"The importance (Fisher information) of {name} is {'negative' if lowest < 0 else 'not finite'}. "
                "Look for NaN or infinite values in the images, the targets and the weights."
            )
        if highest:
            checked[name] = values.to(weight.device, sum_dtype(weight.dtype))
    return checked
