"""Gradient episodic memory (Lopez-Paz and Ranzato)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import densecl
from densecl.extend import Update, task_gradient

from .examples import Example
from .memory import Memory
from .vectors import inner_products

NEGLIGIBLE = 1e-6  # of the Gram matrix's largest eigenvalue: float32 gradients tell no finer


class GEM(densecl.UpdateTransform):
    """Turns each step's gradient g as little as it takes to raise no old task's loss: ⟨g, g_task⟩ ≥ 0.

    Args:
        capacity: The most images to keep, over all tasks.
        batch: The images that give each task's gradient in a step.
        margin: The least multiple of each old gradient to add, whenever any is needed.
    """

    needs_batches = True
    shardable = False

    def __init__(self, capacity: int = 128, batch: int = 8, margin: float = 0.5) -> None:
        densecl.check_number("batch", batch, 1, whole=True)
        densecl.check_number("margin", margin)
        self.capacity, self.batch, self.margin = capacity, batch, margin
        self.memory = Memory(capacity)

    def task_end(self, task: densecl.Task) -> None:
        self.memory.add_task(task)

    def batches(self) -> Sequence[list[Example]]:
        """One for each constraint."""
        return [self.memory.draw(self.network, self.batch, task=task) for task in range(self.memory.tasks)]

    def transform_update(self, update: Update) -> None:
        weights = {name: each for name, each in update.parameters.items() if each.requires_grad}
        old = [self.memory.gradient(self.network, examples, weights) for examples in self.batches() if examples]
        # Without a weight penalty's pull: a stiff one is huge, and the projection would spread it over free weights.
        new = task_gradient(weights, update.optimizer)
        # At every step, and not only when g is turned: a fused optimizer needs the same gradients each time.
        for name in {name for gradient in old for name in gradient} - new.keys():
            weights[name].grad = torch.zeros_like(weights[name])
        products = inner_products(old, [new, *old]).numpy()
        if not (products[:, 0] < 0).any():
            return
        factors = multipliers(products[:, 1:], products[:, 0], self.margin)
        for factor, gradient in zip(factors.tolist(), old, strict=True):
            if factor and gradient:
                turned: list[Any] = [weights[name].grad for name in gradient]
                torch.foreach.add_(turned, list(gradient.values()), alpha=factor)


def multipliers(gram: np.ndarray, agreement: np.ndarray, margin: float) -> np.ndarray:
    """The v ≥ margin that minimises ½ vᵀ · gram · v + agreementᵀ v, so that g + Σ v_task g_task is the projection."""
    from scipy.optimize import nnls  # imported late, since every wrap loads this module

    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    values, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    kept = values > NEGLIGIBLE * values[-1]  # so that duplicate, opposite and zero gradients do no harm
    roots, basis = np.sqrt(values[kept]), vectors[:, kept].T
    linear = (agreement + margin * gram.sum(1)) / lengths
    # A faint ridge makes the answer the smallest, where opposite gradients would allow any size.
    system = np.vstack([roots[:, None] * basis, NEGLIGIBLE**0.5 * np.eye(len(gram))])
    beyond, _ = nnls(system, np.concatenate([-basis @ linear / roots, np.zeros(len(gram))]))
    result: np.ndarray = margin + beyond / lengths
    return result
