"""The suite that plugin authors import, on every installed regularizer."""

import pytest
import segmentation_models_pytorch as smp
import torch
from torch import nn

import densecl
from densecl import testing
from densecl.extend import installed


@pytest.mark.parametrize("check", testing.CHECKS)
@pytest.mark.parametrize("name", densecl.regularizers())
def test_conforms(name, check):
    check(name)


TRANSFORMS = [name for name, each in installed("regularizer").items() if issubclass(each, densecl.UpdateTransform)]


@pytest.mark.parametrize("check", testing.TRANSFORM_CHECKS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_update_transforms_conform(name, check):
    check(name)


@pytest.mark.parametrize("check", testing.KIND_CHECKS)
@pytest.mark.parametrize(
    "name", ["segmentation", "classification", "multilabel", "regression", *installed("head kind")]
)
def test_head_kinds_conform(name, check):
    check(name)


@pytest.mark.parametrize("check", testing.CAPACITY_CHECKS)
def test_the_side_branch_conforms(check):
    check("side-branch", lambda: smp.Linknet("tu-test_resnet", encoder_weights=None, classes=3))


@pytest.mark.parametrize("check", testing.CAPACITY_CHECKS)
def test_low_rank_capacity_conforms(check):
    check("low-rank")


class Normalising(nn.Module):
    """Two layers read the input, after a normalisation of each band. It takes its images channels last."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.1, 0.2, 0.3]))
        self.norm, self.near, self.far = nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 3, padding=1)
        self.body = nn.Sequential(nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 3, 1))

    def forward(self, x):
        x = self.norm((x - self.mean).permute(0, 3, 1, 2))
        return self.body(self.near(x) + self.far(x))


STEMS = {
    "tiny": (testing.tiny_model, (2, 3, 8, 6)),
    "volume": (lambda: nn.Sequential(nn.Conv3d(1, 4, 1), nn.Tanh(), nn.Conv3d(4, 2, 1)), (2, 1, 4, 4, 4)),
    "smp": (lambda: smp.Unet("tu-test_resnet", encoder_weights=None, classes=3), (2, 3, 32, 32)),
    "normalising": (Normalising, (2, 8, 6, 3)),
}


@pytest.mark.parametrize("check", testing.STEM_CHECKS)
@pytest.mark.parametrize("name", STEMS)
def test_stems_conform(name, check):
    model, shape = STEMS[name]
    check(model, torch.randn(shape))


class Idle(densecl.Regularizer):
    def penalty(self):
        return torch.zeros(())


class Noisy(densecl.Regularizer):
    def penalty(self):
        return torch.rand(())


class Forgetful(densecl.Regularizer):
    def task_end(self, task):
        self.held = [weight.detach().clone() for weight in self.network.shared_parameters().values()]

    def penalty(self):
        pairs = zip(self.network.shared_parameters().values(), getattr(self, "held", []), strict=False)
        return sum(((now - then).square().sum() for now, then in pairs), torch.zeros(()))


@pytest.mark.parametrize(
    ("faulty", "check"),
    [(Idle, testing.has_an_effect), (Noisy, testing.no_side_effects), (Forgetful, testing.save_and_resume)],
)
def test_the_suite_finds_faults(faulty, check):
    with pytest.raises(AssertionError):
        check(faulty)
