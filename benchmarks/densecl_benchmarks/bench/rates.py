"""Choosing a method's learning rate on held-out training images."""

import dataclasses
import itertools
import math
import statistics
from dataclasses import dataclass

from ..data import TaskData
from .results import Results
from .run import Outcome, Run
from .scoring import ALL

WIDENINGS, FACTOR = 3, 3


@dataclass(frozen=True)
class Start:
    """A method on a network.

    Attributes:
        run: Still without its seed and rate.
        held_out: The tasks, with a fifth of each training split in place of the validation split.
        shared: The multiples of the learning rate for methods that have none of their own.
    """

    label: str
    run: Run
    held_out: tuple[TaskData, ...]
    shared: tuple[float, ...]

    def rates(self) -> list[float]:
        method, recipe = self.run.method, self.run.recipe
        first = method.trains == "together" and bool(method.rates or recipe.first_optimizer != recipe.optimizer)
        base = self.run.architecture.learning_rate(recipe, first=first)
        return sorted({base * factor for factor in method.rates or self.shared})

    def trial(self, rate: float, seed: int) -> Run:
        return dataclasses.replace(self.run, tasks=self.held_out, rate=rate, seed=seed, trial=True)

    def choose(self, seed: int, results: Results) -> tuple[float, dict[float, Outcome]]:
        """The best rate, and each trial's outcome. Shared rates are extended for as long as the best is at an end."""
        wanted = self.rates()
        tried: dict[float, Outcome] = {}
        if len(wanted) == 1:
            return wanted[0], {}
        for _ in range(1 if self.run.method.rates else 1 + WIDENINGS):
            tried |= {rate: self.trial(rate, seed).outcome(f"{self.label}, trying {rate:.2g}") for rate in wanted}
            best = max(sorted(tried), key=lambda rate: self._merit(tried[rate], results))
            wanted = [best / FACTOR] if best == min(tried) else [best * FACTOR] if best == max(tried) else []
        return best, dict(sorted(tried.items()))

    def _merit(self, outcome: Outcome, results: Results) -> float:
        """Ranks like the product of the tasks' last scores, whatever their units; or like the mIoU of a grown head.

        Fine-tuning is the measure of what can be learned, so for it only the new tasks count.
        """
        if outcome.diverged:
            return -math.inf
        if ALL in (last := outcome.scores[-1][0].measures):
            return last[ALL]
        unprotected = self.run.method.trains == "all" and not self.run.method.regularizers
        scores = [row[-1] for row in outcome.scores] if unprotected else outcome.scores[-1]
        shares = results.percentages((each.value for each in scores), itertools.repeat(1.0))[unprotected:]
        return statistics.fmean(math.log(share) if share > 0 else -1e9 for share in shares)
