"""The teacher does little work, and gives what the plain consolidated model would."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import densecl
from tiny import HEADS, Net, Viewing, consolidated, distilled, disturb, images, kl, observable


def operations(call):
    with torch.profiler.profile() as profile:
        call()
    names = [event.name for event in profile.events() if event.cpu_parent is None]
    kinds = {"conv": "conv", "packed": "convolution_pointwise", "upsample": "upsample"}
    return {kind: sum(part in name for name in names) for kind, part in kinds.items()}


def check(model, x, regularizers=("distill",), freeze=lambda model: None, **options):
    """Compare distillation with a plain copy's, and count the teacher's operations."""
    disturb(model, 0.3)
    torch.optim.swa_utils.update_bn([x + 1], model)
    original = copy.deepcopy(model).eval()
    cl = densecl.wrap(model, HEADS, regularizers, **options)
    cl.consolidate()
    freeze(model)
    for step in range(2):
        disturb(cl, seed=step)
        output = cl(x)["old"]
        before = observable(cl)
        counted = operations(cl.penalty)
        assert observable(cl) == before
        assert distilled(cl) == pytest.approx(kl(output, original(x)).mean().item(), rel=1e-3)
    return counted


def test_convolutions_are_packed():
    assert check(Net(), images()) == {"conv": 2, "packed": 2, "upsample": 0}


class Centring(Net):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def test_a_model_that_needs_contiguous_memory_is_not_packed():
    assert check(Viewing(), images())["packed"] == 0


def test_large_batches_are_split_unless_that_changes_the_result():
    x = images(3, 400, 400)
    assert check(Net(), x)["conv"] == 6
    assert check(Centring(), x)["conv"] == 2


def test_inputs_of_changing_shapes():
    model = Net()
    torch.optim.swa_utils.update_bn([images() + 1], model)
    original, cl = copy.deepcopy(model).eval(), consolidated(["distill"], model)
    disturb(cl, 0.3)
    for count in (4, 1, 4, 2, 2, 2, 2, 2):
        x = images(count, 3 + count)
        wanted = kl(cl(x)["old"], original(x)).mean().item()
        counted = operations(cl.penalty)
        assert distilled(cl) == pytest.approx(wanted, rel=1e-4)
    assert counted["packed"] == 2


def test_one_pass_serves_all_heads_and_regularizers_and_stops_at_the_scores():
    class Second(densecl.Regularizer):
        needs_teacher = True

        def penalty(self, forward):
            assert not any(scores.requires_grad for scores in forward.teacher.scores.values())
            return forward.teacher.scores["second"].sum()

    model = Net(head=nn.Sequential(nn.Conv2d(4, 3, 1), nn.Upsample(scale_factor=2)))
    cl = consolidated(["distill", Second()], model)
    cl.add_head("second", 2, branch=False)
    disturb(cl)
    cl.consolidate()
    cl.add_head("third", 2)
    for _ in range(2):
        cl(images())
        counted = operations(cl.penalty)
    assert counted == {"conv": 3, "packed": 3, "upsample": 0}


class Deep(Net):
    def __init__(self, middle=None):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 1), middle or nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1)
        )
        self.neck = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.head(self.neck(self.body(x).relu_()))


class TrainingOnly(nn.Module):
    def forward(self, x):
        return x + 1 if self.training else x


def freeze_body(model):
    model.body.requires_grad_(False)


def test_frozen_layers_are_computed_once():
    assert check(Deep(), images(), freeze=freeze_body)["conv"] == 2
    assert check(Deep(), images(), freeze=lambda model: model.body[:2].requires_grad_(False))["conv"] == 3


@pytest.mark.parametrize("middle", [nn.Dropout(), TrainingOnly(), nn.BatchNorm2d(4)])
def test_frozen_layers_that_differ_in_training_are_not_reused(middle):
    assert check(Deep(middle), images(), freeze=freeze_body, norm="live")["conv"] >= 3


def test_a_layer_that_moved_before_it_was_frozen_is_not_reused():
    assert check(Deep(), images(), freeze=lambda model: (disturb(model), freeze_body(model)))["conv"] == 4


def test_the_teacher_runs_under_the_autocast_of_the_forward_pass():
    cl = consolidated()
    disturb(cl, 0.3)
    x, terms = images(), []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            output = cl(x)["old"]
        (F.relu(output).sum() + cl.penalty()).backward()
        terms.append(cl.terms)
    torch.testing.assert_close(*terms, rtol=0.03, atol=0)
