"""Checks for a model's input stem. Each takes a function that makes the model, and a batch of its images."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from densecl._learner.learner import Learner
from densecl._learner.wrap import wrap
from densecl.testing.examples import (
    reloaded,
)


def _widened(model: Callable[[], nn.Module], images: Tensor) -> tuple[Learner, Tensor, Tensor]:
    """A learner with two more bands, images that have them, and its prediction from before."""
    torch.manual_seed(0)
    cl = wrap(model().eval())
    cl.consolidate([images])
    before = cl(images)["main"].detach()
    cl.add_input(2)
    bands: Any = cl._network.hooks.bands
    shape = list(images.shape)
    shape[bands.stem.axis] = 2
    return cl, torch.cat([images, torch.randn(shape)], bands.stem.axis), before


def new_bands_start_with_no_effect(model: Callable[[], nn.Module], images: Tensor) -> None:
    """Also in the plain model. Images without them still work."""
    cl, wider, before = _widened(model, images)
    for each in (images, wider):
        assert torch.allclose(cl(each)["main"], before, atol=1e-4), "the prediction has changed"
        assert cl.penalty() < 1e-4, "the penalty is not zero"
    assert torch.allclose(wrap(cl.unwrap())(wider)["main"], before, atol=1e-4), "the plain model predicts differently"


def new_bands_are_learned_and_saved(model: Callable[[], nn.Module], images: Tensor) -> None:
    cl, wider, before = _widened(model, images)
    optimizer = torch.optim.Adam(cl.parameters(), 1e-3)
    ((cl(wider)["main"] * torch.randn_like(before)).mean() + cl.penalty()).backward()
    optimizer.step()
    after = cl(wider)["main"]
    penalty = cl.penalty()
    assert not torch.equal(after, cl(images)["main"]), "the new bands have no effect after a step"
    loaded = reloaded(cl, wrap(model().eval()))
    assert torch.equal(loaded(wider)["main"], after), "a loaded learner predicts differently"
    assert torch.allclose(loaded.penalty(), penalty, rtol=1e-3), "a loaded learner has another penalty"


STEM_CHECKS = (new_bands_start_with_no_effect, new_bands_are_learned_and_saved)
