"""Checks for an update transform, beside those for a regularizer. They also take an automatic one's name."""

import torch
from torch import nn

from densecl._learner.learner import Learner
from densecl._plugins.registry import installed
from densecl.extend import Task, WeightPenalty
from densecl.testing.examples import (
    CLASSES,
    Subject,
    batches,
    consolidated,
)


def _after_a_task(subject: Subject) -> Learner:
    """An automatic transform is in every learner, so it gets a stiff weight penalty to act on."""
    kind = installed("regularizer").get(subject) if isinstance(subject, str) else None
    return consolidated(_Stiff if kind and kind.automatic else subject)


class _Stiff(WeightPenalty):
    def __init__(self) -> None:
        super().__init__(1e4)

    def measure(self, task: Task) -> dict[str, int]:
        return dict.fromkeys(task.parameters, 1)


def _steps(cl: Learner, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
    cl.attach(optimizer)
    for images, masks in 2 * batches("segmentation", 1):
        cl(images)
        optimizer.zero_grad()
        scaler.scale(cl.loss((masks + 1) % CLASSES)).backward()
        scaler.step(optimizer)
        scaler.update()


def same_under_loss_scaling(subject: Subject) -> None:
    """With a plain optimizer, and with a fused one, which unscales the gradients itself."""
    results = []
    for scaled, fused in [(False, False), (True, False), (True, True)]:
        cl = _after_a_task(subject)
        _steps(cl, torch.optim.SGD(cl.parameters(), 0.05, fused=fused), torch.amp.GradScaler("cpu", enabled=scaled))
        results.append(nn.utils.parameters_to_vector(cl.parameters()))
    assert all(torch.allclose(each, results[0], atol=1e-5) for each in results), "loss scaling changes the steps"


def leaves_other_weights_alone(subject: Subject) -> None:
    """Frozen weights stay, and a parameter outside the learner takes the optimizer's plain step."""
    cl, outsider = _after_a_task(subject), nn.Parameter(torch.zeros(2))
    frozen = cl.model.get_parameter("0.0.weight").requires_grad_(False)
    before, optimizer = frozen.clone(), torch.optim.SGD([*cl.parameters(), outsider], 0.05)
    cl.attach(optimizer)
    images, masks = batches("segmentation", 1)[0]
    cl(images)
    optimizer.zero_grad()
    (cl.loss((masks + 1) % CLASSES) + outsider.sum()).backward()
    optimizer.step()
    assert torch.equal(frozen, before), "a frozen weight has moved"
    assert torch.allclose(outsider, torch.tensor(-0.05)), "the step of a parameter outside the learner was changed"


TRANSFORM_CHECKS = (same_under_loss_scaling, leaves_other_weights_alone)
