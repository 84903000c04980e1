"""Checks for a capacity. Each takes its name and, if the tiny network will not do, a function that makes a model."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from densecl._heads.capacity import Capacity
from densecl._heads.outputs import select_output
from densecl._learner.learner import Learner
from densecl._learner.wrap import wrap
from densecl.testing.examples import (
    CLASSES,
    reloaded,
    tiny_model,
    train,
)

Factory = Callable[[], nn.Module]


def _trained(name: str, model: Factory) -> tuple[Learner, Tensor, Tensor]:
    """A learner whose new head has had a few steps on a frozen model, its images, and the old head's scores before."""
    torch.manual_seed(0)
    cl, images = wrap(model().requires_grad_(False)), torch.randn(2, 3, 32, 32)
    cl.consolidate([images])
    before = cl.eval()(images)["main"].clone()
    cl.add_head("new", CLASSES, capacity=name)
    start = copy.deepcopy(cl.added.state_dict())
    train(cl.train(), 4 * [(images, images.argmax(1))])
    own = [(key, each) for key, each in cl.added.named_parameters() if not key.startswith("new.head.")]
    assert any(not torch.equal(each, start[key]) for key, each in own), "its own layers do not train"
    return cl.eval(), images, before


def learns_and_leaves_old_heads_alone(name: str, model: Factory = tiny_model) -> None:
    """Its own layers train, and each weight is in exactly one parameter group."""
    cl, images, before = _trained(name, model)
    assert torch.equal(cl(images)["main"], before), "the old head has changed"
    own: Any = cl.added["new"]
    grouped = [id(each) for weights, _ in own.parameter_groups(True) for each in weights]
    assert sorted(grouped) == sorted(map(id, own.parameters())), "the groups do not hold each parameter once"


def grows_and_is_saved(name: str, model: Factory = tiny_model) -> None:
    cl, images, _ = _trained(name, model)
    cl.consolidate([images])
    before = cl(images)["new"]
    cl.add_classes("new", 2)
    after = cl(images)["new"]
    assert torch.allclose(after[:, :CLASSES], before, atol=1e-5), "growth changes the old classes' scores"
    assert torch.equal(reloaded(cl, wrap(model())).eval()(images)["new"], after), "a loaded head predicts differently"


def is_exported(name: str, model: Factory = tiny_model) -> None:
    cl, images, _ = _trained(name, model)
    plain = cl.unwrap("new")
    assert not any(isinstance(each, Capacity) for each in plain.modules()), "the plain model still needs the plugin"
    assert torch.allclose(select_output(plain(images), "new"), cl(images)["new"], atol=1e-4), "it predicts differently"


CAPACITY_CHECKS = (learns_and_leaves_old_heads_alone, grows_and_is_saved, is_exported)
