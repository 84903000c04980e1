"""Checks for a head kind. Each takes its name."""

import torch
from torch import Tensor

from densecl._heads.kinds.base import Comparison, HeadKind
from densecl._heads.kinds.lookup import head_kind
from densecl._heads.losses import supervised_loss
from densecl._learner.evaluate import evaluate
from densecl._learner.learner import Learner
from densecl._learner.wrap import wrap
from densecl.testing.examples import (
    CLASSES,
    Batch,
    batches,
    reloaded,
    tiny_model,
    train,
)


def _case(name: str) -> tuple[Learner, list[Batch]]:
    """A learner whose head "new" is of that kind, and batches whose targets follow from the colours."""
    kind = head_kind(name)
    channels = kind.channels or (1 if kind.continuous else CLASSES)
    cl = wrap(tiny_model(per_image=kind.per_image))
    data = batches("classification" if kind.per_image else "segmentation", 1)
    cl.consolidate(data)
    cl.add_head("new", channels, name)
    if not kind.exclusive:
        colours = [(each.mean((2, 3)) if kind.per_image else each)[:, torch.arange(channels) % 3] for each, _ in data]
        targets = [(each / 2).exp() if kind.continuous else (each > 0).float() for each in colours]
        data = [(images, target) for (images, _), target in zip(data, targets, strict=True)]
    return cl, data


def _predictions(name: str) -> tuple[HeadKind, Tensor, Tensor]:
    cl, data = _case(name)
    first, second = (cl(images)["new"].detach() for images, _ in data)
    return head_kind(name), first.requires_grad_(), second


def loss_falls(name: str) -> None:
    """In training. For a batch with no valid target it is 0, with a finite gradient."""
    cl, data = _case(name)

    def loss(target: Tensor) -> Tensor:
        return supervised_loss(cl.heads["new"], cl(data[0][0])["new"], target)

    before = loss(data[0][1]).item()
    train(cl, 15 * data)
    assert loss(data[0][1]) < before, "training does not lower the loss"
    nothing = loss(torch.full_like(data[0][1], torch.nan, dtype=torch.float32))
    assert nothing == 0, "the loss of no valid target is not 0"
    slopes = torch.autograd.grad(nothing, list(cl.added.parameters()))
    assert all(each.isfinite().all() for each in slopes), "the gradient for no valid target is not finite"


def divergence_is_a_distance(name: str) -> None:
    """It is 0 with no gradient between equals, positive otherwise, and blind to pixels that are not valid."""
    kind, student, teacher = _predictions(name)
    same = kind.divergence(student, student.detach(), Comparison())
    assert same.abs() < 1e-6, "the divergence of a prediction from itself is not 0"
    assert torch.autograd.grad(same, student)[0].abs().max() < 1e-6, "the divergence has a gradient between equals"
    assert kind.divergence(student, teacher, Comparison()) > 1e-6, "the divergence of other predictions is not positive"
    valid = torch.ones_like(student[:, 0], dtype=torch.bool).index_fill(0, torch.tensor(0), False)
    spoilt = torch.cat([teacher[:1], student[1:].detach()])
    assert kind.divergence(student, spoilt, Comparison(valid)).abs() < 1e-6, "pixels that are not valid count"


def labels_are_drawn_from_the_prediction(name: str) -> None:
    """The gradient of their loss then has a mean of zero, without being zero."""
    kind, prediction, _ = _predictions(name)
    slopes = torch.stack([torch.autograd.grad(kind.sampled_loss(prediction), prediction)[0] for _ in range(400)])
    assert slopes.square().mean() > 0, "the sampled loss has no gradient"
    assert slopes.mean(0).square().mean() < 0.01 * slopes.square().mean(), "the sampled labels are biased"


def scores_do_not_depend_on_batches(name: str) -> None:
    cl, data = _case(name)
    singles = [pair for images, targets in data for pair in zip(images.split(1), targets.split(1), strict=True)]
    whole, split = (evaluate(cl, {"new": each})["new"] for each in (data, singles))
    assert whole, "there are no scores"
    torch.testing.assert_close(
        split, whole, rtol=1e-4, atol=1e-6, equal_nan=True, msg="the scores depend on the batches"
    )


def is_protected_and_saved(name: str) -> None:
    cl, data = _case(name)
    train(cl, data)
    cl.consolidate(data)
    with torch.no_grad():
        for weight in cl.added.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    for each in (cl, reloaded(cl, wrap(tiny_model(per_image=head_kind(name).per_image)))):
        each(data[0][0])
        assert each.penalty() > 0, "the head is not protected"
        assert all(term > 0 for key, term in each.terms.items() if each.regularizers[key].strength), "a term is zero"


KIND_CHECKS = (
    loss_falls,
    divergence_is_a_distance,
    labels_are_drawn_from_the_prediction,
    scores_do_not_depend_on_batches,
    is_protected_and_saved,
)
