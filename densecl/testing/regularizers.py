"""Checks for a regularizer. Each takes its name, or a function that makes an instance."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from densecl._learner.learner import Learner
from densecl._learner.wrap import wrap
from densecl.testing.examples import (
    CLASSES,
    Subject,
    assert_same,
    batches,
    consolidated,
    learner,
    reloaded,
    train,
)


def finite_values(subject: Subject, kinds: Iterable[str] = ("segmentation", "regression", "classification")) -> None:
    """Over three tasks of each kind, with a batch in each that has no valid label."""
    for kind in kinds:
        cl = learner(subject, kind)
        for task in range(3):
            data = batches(kind, task)
            data.append((data[0][0], torch.full_like(data[0][1], torch.nan if kind == "regression" else 255)))
            if task:
                cl.add_head(f"task {task}", cl.heads["old"].channels or 0, kind)
            train(cl, data)
            cl.consolidate(data)
        assert all(weight.isfinite().all() for weight in cl.parameters()), f"the weights are not finite ({kind})"


def has_an_effect(subject: Subject) -> None:
    """A task that contradicts the old one ends with other weights than without the method."""
    cl = consolidated(subject)
    plain = wrap(copy.deepcopy(cl.model), {"old": cl.heads["old"].path}, ())
    plain.consolidate()
    for each in (cl, plain):
        train(each, 3 * [(images, (masks + 1) % CLASSES) for images, masks in batches("segmentation", 1)])
    pairs = zip(cl.parameters(), plain.parameters(), strict=True)
    assert any(not torch.allclose(*pair, atol=1e-7) for pair in pairs), "the method changed nothing"


def no_side_effects(subject: Subject) -> None:
    """Of `consolidate` and `penalty`; and a validation pass leaves the method's own state alone."""
    cl, data = learner(subject), batches("segmentation", 1)
    train(cl, data)
    cl.model.get_submodule("0.2").eval()
    before = _observable(cl)
    cl.consolidate(data)
    assert_same(_observable(cl), before, "consolidate changed")
    optimizer = torch.optim.SGD(cl.parameters(), 0.05)
    cl.attach(optimizer)
    cl(data[0][0])
    cl.penalty()
    assert_same(_observable(cl), before, "penalty changed")
    state = copy.deepcopy(cl.state_dict())
    with torch.no_grad():
        cl.eval()(data[1][0])
        cl.loss(data[1][1])
    assert_same(cl.state_dict(), state, "validation changed")


def head_growth(subject: Subject) -> None:
    """Twice, with the new classes learned each time."""
    cl = consolidated(subject)
    for new in (CLASSES, CLASSES + 2):
        cl.add_classes("old", 2)
        data = batches("segmentation", new, [0, new, new + 1])
        before = cl.model.get_parameter("1.weight")[new:].clone()
        train(cl, 2 * data)
        assert not torch.equal(cl.model.get_parameter("1.weight")[new:], before), "the new classes are held fast"
        cl.consolidate(data)
    assert all(weight.isfinite().all() for weight in cl.parameters()), "the weights are not finite"


def save_and_resume(subject: Subject) -> None:
    """From a file written in the middle of a task, to the same weights and state two tasks later."""
    cl, resumed, data = consolidated(subject), learner(subject), batches("segmentation", 2, [0, CLASSES])
    cl.add_classes("old", 1)
    train(cl, [*data, data[0]])
    reloaded(cl, resumed)
    for each in (cl, resumed):
        torch.manual_seed(1)
        train(each, 2 * data)
        each.consolidate(data)
        each.add_head("depth", 1, "regression")
        train(each, 2 * batches("regression", 3))
    assert_same(resumed.state_dict(), cl.state_dict(), "a resumed run has another")


def rollback(subject: Subject) -> None:
    """From a file written after new classes, a new head and a new band, to a learner that never had them."""
    cl, data = consolidated(subject), batches("segmentation", 2)
    untouched = copy.deepcopy(cl)
    cl.add_classes("old", 1)
    train(cl, batches("segmentation", 2, [0, CLASSES]))
    cl.add_head("depth", 1, "regression")
    cl.add_input(1)
    train(cl, [(torch.cat([images, depth], 1), depth) for images, depth in batches("regression", 3)])
    cl = reloaded(cl, learner(subject))
    cl.rollback()
    assert_same(cl.model.state_dict(), untouched.model.state_dict(), "rollback leaves another")
    for each in (cl, untouched):
        torch.manual_seed(1)
        train(each, data)
    torch.testing.assert_close(cl.model.state_dict(), untouched.model.state_dict(), msg="it then trains differently")


def removal(subject: Subject) -> None:
    """Of an old head and an old class, in the middle of a task. Training, saving and rollback go on without them."""
    cl, data = consolidated(subject), batches("segmentation", 2, [0, 2])
    cl.add_head("depth", 1, "regression")
    train(cl, batches("regression", 3))
    cl.consolidate(batches("regression", 3))
    before = _predictions(cl, data[0][0])["old"]
    cl.add_classes("old", 1)
    train(cl.train(), batches("segmentation", 2, [0, CLASSES]))
    cl.remove_head("depth")
    cl.remove_classes("old", [1])
    assert not any("depth" in name for name in cl.state_dict()), "state of the removed head is left"
    train(cl, data)
    cl = reloaded(cl, learner(subject))
    cl.rollback()
    torch.testing.assert_close(
        _predictions(cl, data[0][0]), {"old": before[:, [0, 2]]}, msg="rollback predicts differently"
    )
    train(cl.train(), data := batches("segmentation", 2, [0, 1]))
    cl.consolidate(data)


CHECKS = (finite_values, has_an_effect, no_side_effects, head_growth, save_and_resume, rollback, removal)


@torch.no_grad()
def _predictions(cl: Learner, images: Tensor) -> dict[str, Tensor]:
    found: dict[str, Tensor] = cl.eval()(images)
    return found


def _observable(cl: Learner) -> dict[str, Tensor]:
    found = dict(cl.model.state_dict())
    found |= {f"{name}.grad": each.grad for name, each in cl.named_parameters() if each.grad is not None}
    found["train flags"] = torch.tensor([module.training for module in cl.modules()])
    found["requires_grad"] = torch.tensor([each.requires_grad for each in cl.parameters()])
    return copy.deepcopy(found | {"the random state": torch.get_rng_state()})
