"""EWC in the eigenbasis of each tensor's gradients, after EKFAC (George, Laurent, Bouthillier, Ballas and Vincent)."""

from collections.abc import Callable

import torch
from torch import Tensor

import densecl
from densecl.extend import add_up, gathered, whole, widened

from .eigenbasis import Basis, eigenbasis, sketches
from .rotated_quadratic import RotatedQuadratic, Term
from .rotation import sketch
from .softened import Softened


class EKFAC(densecl.Regularizer):
    """Holds the few combinations of weights that the old tasks depend on, and leaves the others free.

    The term is strength · Σ importance · (the change of the weights, in the rotated basis)².

    Args:
        samples: The most images to estimate it from. None is all of them.
        decay: None keeps every task's own anchor. A number anchors at the latest weights, and multiplies the
            importance of earlier tasks by that number whenever a task ends.
        temperature: Softens the classes' probabilities, so that pixels of which the model is sure count too.
            The surer it is of all pixels, the more loosely its weights are then held.
    """

    needs_batches = rests = True

    def __init__(
        self, strength: float = 1000.0, samples: int | None = 128, decay: float | None = None, temperature: float = 3.0
    ) -> None:
        super().__init__(strength)
        if samples is not None:
            densecl.check_number("samples", samples, 1, whole=True)
        if decay is not None:
            densecl.check_number("decay", decay, 0, 1)
        densecl.check_number("temperature", temperature, 1e-3)
        self.samples, self.decay, self.temperature = samples, decay, temperature
        self.quadratic = RotatedQuadratic()

    @property
    def anchor(self) -> dict[str, Tensor]:
        return {name: term.anchor for name, term in self.quadratic.terms.items()}

    @property
    def importance(self) -> dict[str, Tensor]:
        """The diagonal of the Fisher matrix that it stands for, keyed like `cl.named_parameters()`."""
        return {name: term.basis.carried(term.importance, Basis({})) for name, term in self.quadratic.terms.items()}

    def penalty(self, forward: densecl.Forward) -> Tensor:
        changes = {name: change.delta() for name, (change, _) in self.network.weight_changes().items()}
        quick = self.network.autocast == torch.bfloat16
        return self.strength * self.quadratic(forward.parameters, changes, quick=quick)

    @torch.no_grad()
    def parameter_grown(self, name: str, axis: int, places: Tensor) -> None:
        if term := self.quadratic.terms.get(name):
            grown = term.grown(self.network.parameters[name].shape, axis, places)
            self.quadratic.terms = self.quadratic.terms | {name: grown}

    @torch.no_grad()
    def parameter_shrunk(self, name: str, axis: int, places: Tensor) -> None:
        if term := self.quadratic.terms.get(name):
            self.quadratic.terms = self.quadratic.terms | {name: term.shrunk(axis, places)}

    def task_end(self, task: densecl.Task) -> None:
        self.quadratic.follow(self.network.parameters)
        if not task.has_batches:  # only the defaults allow that. Earlier tasks are now held at today's weights.
            terms = self.quadratic.terms
            self.quadratic.terms = {name: term._replace(anchor=self._now(name)) for name, term in terms.items()}
            return
        kept = 1.0 if self.decay is None else self.decay
        old = {name: term._replace(importance=kept * term.importance) for name, term in self.quadratic.terms.items()}
        bases = self._bases(task, old)
        importance = self._mean(task, 1, lambda name, slope: {0: bases[name].turn(slope).square()}, bases)
        # An adapter's matrices count as a change of their weight, where that is measured.
        parameters, changes = self.network.parameters, self.network.weight_changes().items()
        counted = {
            each for name, (_, own) in changes if name in importance for each in own if parameters[each].ndim > 1
        }
        terms = old | {
            name: self._merged(old.get(name), Term(self._now(name), importance[name][0].contiguous(), bases[name]))
            for name in sorted(importance.keys() - counted)
        }
        if not any(term.importance.any() for term in terms.values()):
            raise densecl.DenseCLError(f"No weight matters to head {task.head.name!r}, so the penalty would be zero.")
        self.quadratic.terms = terms

    @torch.no_grad()
    def _now(self, name: str) -> Tensor:
        weight = widened(whole(self.network.parameters[name])).clone(memory_format=torch.contiguous_format)
        changes = self.network.weight_changes()
        return weight.add_(changes[name][0].delta()) if name in changes else weight

    def _bases(self, task: densecl.Task, old: dict[str, Term]) -> dict[str, Basis]:
        """The eigenvectors of each mode's Gram matrix, summed over all tasks."""
        grams = self._mean(task, 0, lambda _, slope: sketches(slope))
        for name in grams.keys() & old.keys():
            for mode, values in grams[name].items():
                values += sketch(old[name].basis.root(old[name].importance, mode))
        return {name: eigenbasis(each) for name, each in grams.items()}

    def _mean(
        self,
        task: densecl.Task,
        draw: int,
        square: Callable[[str, Tensor], dict[int, Tensor]],
        only: dict[str, Basis] | None = None,
    ) -> dict[str, dict[int, Tensor]]:
        """The mean over images of `square`, a quadratic function of each tensor's gradient."""
        totals: dict[str, dict[int, Tensor]] = {}
        objective = Softened(task.head, self.temperature)

        def take(gradient: dict[str, Tensor]) -> None:
            for name, slope in gradient.items():
                if slope.numel() and (only is None or name in only):
                    own = totals.setdefault(name, {})
                    for key, values in square(name, widened(slope)).items():
                        own[key] = own[key].add_(values) if key in own else values

        images = task.group_gradients(objective, take, samples=self.samples, draw=draw, see=objective.see)
        factor = objective.doubt() / (images * task.head.rules.unit(task.spread) ** 2)
        for name in sorted(set().union(*gathered(set(totals)))):
            if name not in totals:  # no image of this rank reached it
                totals[name] = square(name, widened(torch.zeros_like(task.parameters[name])))
            for values in totals[name].values():
                if not add_up(values).mul_(factor).isfinite().all():
                    raise densecl.DenseCLError(
                        f"The importance (Fisher information) of {name} is not finite. "
                        "Look for NaN or infinite values in the images and the weights."
                    )
        return totals

    def _merged(self, old: Term | None, new: Term) -> Term:
        """The old importance is carried into the new basis. There, the sum of two quadratics is one."""
        if old is None:
            return new
        carried = old.basis.carried(old.importance, new.basis)
        total = carried + new.importance
        if self.decay is not None:
            return new._replace(importance=total)
        offset = new.basis.turn(old.anchor - new.anchor) * torch.where(total > 0, carried / total, 0)
        return Term(new.anchor + new.basis.back(offset), total, new.basis)
