"""`restyle`: finding the old images' look from BatchNorm statistics, and distilling in it."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import densecl
from densecl_plugins.regularizers.restyle import STEPS
from tiny import assert_near, assert_same_state, disturb, kl


class BandsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(-1, 1))


class InPlace(nn.Sequential):
    def forward(self, x):
        return super().forward(x.sub_(0.5))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[-1](checkpoint(nn.Sequential(*list(self)[:-1]), x, use_reentrant=False))


def old_model(kind, axes, old):
    convolution, norm = {2: (nn.Conv2d, nn.BatchNorm2d), 3: (nn.Conv3d, nn.BatchNorm3d)}[axes]
    layers = convolution(3, 16, 1), norm(16, momentum=1), nn.ReLU(), convolution(16, 16, 1), norm(16, momentum=1)
    model = kind(*layers, convolution(16, 4, 1)).to(old)
    with torch.no_grad():
        model(old.clone())
    return model


@pytest.mark.parametrize(
    ("kind", "shape", "unit"),
    [
        (nn.Sequential, (4, 3, 5, 5, 5), 255),
        (BandsLast, (8, 9, 9, 3), 1),
        (InPlace, (8, 3, 9, 9), 1),
        (Checkpointed, (8, 3, 9, 9), 1),
    ],
)
def test_dark_images_are_distilled_as_bright_ones_again(kind, shape, unit, device):
    old = unit * torch.rand(shape, dtype=torch.float64, device=device)
    model, dark, seen = old_model(kind, len(shape) - 2, old), 0.6 * old, []
    before, cl = copy.deepcopy(model).eval(), densecl.wrap(model, {"main": "5"}, "restyle")
    cl.consolidate()
    disturb(cl)
    stored = {name: each.clone() for name, each in cl.state_dict().items() if "teacher" in name}
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone()))
    for _ in range(STEPS + 1):
        cl(dark.clone())
        penalty = cl.penalty()
    styled = seen[-1]
    assert torch.equal(styled, seen[-3]), "the style is still changing"
    assert (styled - old).norm() < 0.4 * (dark - old).norm()
    assert_near(penalty, kl(model(styled.clone()), before(styled.clone())).mean(), 1e-8)
    assert stored
    assert_same_state({name: cl.state_dict()[name] for name in stored}, stored)


def test_without_batch_norm_it_is_distill():
    model, x, terms = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 3, 1)), torch.randn(2, 3, 6, 6), []
    for name in ("restyle", "distill"):
        cl = densecl.wrap(copy.deepcopy(model), regularizers=name)
        cl.consolidate()
        cl.model[0].weight.data += 0.1
        cl(x)
        terms.append(cl.penalty())
    assert terms[0] == terms[1] > 0


def test_a_batch_with_nan_does_not_spoil_the_style_and_a_new_band_restarts_it():
    x = torch.rand(4, 3, 6, 6)
    cl = densecl.wrap(old_model(nn.Sequential, 2, x), regularizers="restyle")
    cl.consolidate()
    disturb(cl)
    for batch in (x * torch.nan, x):
        cl(batch)
        penalty = cl.penalty()
    assert 0 < penalty < 1
    cl.add_input(1)
    cl(torch.rand(4, 4, 6, 6))
    assert 0 < cl.penalty() < 1
    assert len(cl.regularizers["restyle"].style["weights"]) == 4
