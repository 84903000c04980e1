"""A tiny network, its data and a training loop, for the checks and for your own tests."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from densecl._heads.info import Head
from densecl._learner.learner import Learner
from densecl._learner.wrap import wrap
from densecl.extend import Regularizer

Subject = str | Callable[[], Regularizer]
Batch = tuple[Tensor, Tensor]
CLASSES = 3


def batches(kind: str, seed: int, labels: Iterable[int] = range(CLASSES)) -> list[Batch]:
    """Two small batches for a head of that kind, whose targets follow from the colours."""
    random, choices = torch.Generator().manual_seed(seed), torch.tensor(list(labels))
    images = torch.randn(8, 3, 8, 6, generator=random)
    targets = choices[(images.mean((2, 3)) if kind == "classification" else images).argmax(1) % len(choices)]
    targets = 4 * images[:, :1] if kind == "regression" else targets
    return list(zip(images.split(4), targets.split(4), strict=True))


def tiny_model(channels: int = CLASSES, *, per_image: bool = False) -> nn.Sequential:
    """The same weights each time."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.BatchNorm2d(5), nn.Tanh())
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, channels)]
    return nn.Sequential(body, *(pooled if per_image else [nn.Conv2d(5, channels, 1)]))


def learner(subject: Subject, kind: str = "segmentation") -> Learner:
    """A fresh wrap of the tiny network, with the head "old"."""
    model = tiny_model(1 if kind == "regression" else CLASSES, per_image=kind == "classification")
    head = Head(model[-1], kind, background=None if kind == "regression" else 0)
    return wrap(model, {"old": head}, [subject if isinstance(subject, str) else subject()], trained=False)


def train(cl: Learner, data: Iterable[Batch]) -> None:
    """Plain SGD, which has no state that a resumed run would lack."""
    optimizer = torch.optim.SGD(cl.parameters(), 0.05)
    cl.attach(optimizer)
    for images, targets in data:
        cl(images)
        loss = cl.loss(targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert loss.isfinite(), "the loss is not finite"


def consolidated(subject: Subject, kind: str = "segmentation") -> Learner:
    cl = learner(subject, kind)
    train(cl, 2 * batches(kind, 1))
    cl.consolidate(batches(kind, 1))
    return cl


def reloaded(cl: Learner, fresh: Learner) -> Learner:
    """`fresh`, once it has loaded a file that `cl` wrote."""
    with tempfile.TemporaryDirectory() as folder:
        cl.save(Path(folder) / "learner.safetensors")
        fresh.load(Path(folder) / "learner.safetensors")
    return fresh


def assert_same(found: dict[str, Any], wanted: dict[str, Any], complaint: str) -> None:
    for name in sorted(found.keys() | wanted.keys()):
        assert name in found and name in wanted and torch.equal(found[name], wanted[name]), f"{complaint} {name}"
