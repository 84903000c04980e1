"""Both estimators against brute force in float64."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import densecl
from densecl import Head
from densecl_plugins.regularizers.ewc import EWC
from tiny import HEADS, Net, Viewing, assert_near, images, masks


def squared_gradient(model, value):
    names, parameters = zip(*model.named_parameters(prefix="model"), strict=True)
    return {
        name: gradient**2
        for name, gradient in zip(names, torch.autograd.grad(value, parameters, retain_graph=True), strict=True)
    }


def true_fisher(model, x, kind):
    """The mean over images and pixels of the expected squared score, label by label."""
    outputs = model(x)
    pixels = outputs[:, :, None, None] if outputs.ndim == 2 else outputs
    pixels = pixels.permute(0, 2, 3, 1).flatten(0, 2)
    total = {}
    for logits in pixels:
        if kind == "regression":
            cases = [(1 / outputs.var(correction=0), value) for value in logits]
        elif kind == "multilabel":
            cases = [(log_p.exp(), log_p) for log_p in torch.cat([F.logsigmoid(logits), F.logsigmoid(-logits)])]
        else:
            cases = [(log_p.exp(), log_p) for log_p in logits.log_softmax(0)]
        for weight, value in cases:
            for name, square in squared_gradient(model, value).items():
                total[name] = total.get(name, 0) + weight.detach() * square / len(pixels)
    return total


class Vectorised(EWC):
    """Takes the accelerators' path on any device."""

    name = "ewc"

    def measure(self, task):
        task.mean_gradient = functools.partial(task.mean_gradient, vectorise=True)
        return super().measure(task)


def classifier():
    return Net(head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)))


@pytest.mark.parametrize(
    ("kind", "method", "repeats", "tolerance"),
    [("segmentation", EWC, 1000, 0.12)]
    + [(kind, Vectorised, 20000, 0.03) for kind in ("segmentation", "multilabel", "regression", "classification")],
)
def test_pixel_fisher_converges_on_the_true_fisher(kind, method, repeats, tolerance):
    model = (classifier() if kind == "classification" else Net()).double().eval()
    x = images(2, 3, 2, torch.float64)
    wanted = true_fisher(model, x, kind)
    cl = densecl.wrap(model, {"old": Head("head", kind=kind)}, [method(samples=None)])
    cl.consolidate([x.repeat(repeats, 1, 1, 1)])
    for name, values in wanted.items():
        assert_near(cl.regularizers["ewc"].importance[name], values, tolerance)


@pytest.mark.parametrize(("method", "kind"), [(EWC, Net), (EWC, Viewing), (Vectorised, Net)])
@pytest.mark.parametrize("size", [1, 4, 7])
def test_empirical_fisher_is_per_image_at_any_batch_size(size, method, kind, device):
    model, x, y = kind().double().eval(), images(9, dtype=torch.float64), masks(9)
    y[2, :3] = y[5] = 255
    wanted = {}
    for index in (0, 1, 2, 3, 4, 6, 7, 8):  # image 5 has no gradient
        loss = F.cross_entropy(model(x[index, None]), y[index, None], ignore_index=255)
        for name, square in squared_gradient(model, loss).items():
            wanted[name] = wanted.get(name, 0) + square / 9
    cl = densecl.wrap(model.to(device), HEADS, [method(fisher="empirical")])
    cl.consolidate(list(zip(x.split(size), y.split(size), strict=True)))
    torch.testing.assert_close(cl.regularizers["ewc"].importance, wanted, rtol=1e-9, atol=0, check_device=False)


def test_vectorising_takes_a_batch_a_pass_or_falls_back_to_the_loop():
    class Branching(Net):
        def forward(self, x):
            return super().forward(x if x.sum() > -1e9 else -x)

    passes, found = [], []
    x, y = images(8), masks(8)
    for kind in (Net, Branching):
        torch.manual_seed(0)
        cl = densecl.wrap(kind(), HEADS, [Vectorised(fisher="empirical")])
        cl.model.head.register_forward_hook(lambda *_, kind=kind: passes.append(kind))
        cl.consolidate([(x, y)])
        found.append(cl.regularizers["ewc"].importance)
    assert (passes.count(Net), passes.count(Branching)) == (2, 8)
    torch.testing.assert_close(*found)


def test_metres_and_millimetres_give_the_same_penalty():
    metres, x, terms = Net(1), images(), []
    millimetres = copy.deepcopy(metres)
    millimetres.head.weight.data *= 1000
    millimetres.head.bias.data *= 1000
    for model in (metres, millimetres):
        cl = densecl.wrap(model, {"depth": Head("head", kind="regression")})
        cl.consolidate([x])
        model.body[0].weight.data += 0.1
        cl(x)
        cl.penalty()
        terms.append(cl.terms)
    torch.testing.assert_close(*terms, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("kind", "void"), [("segmentation", 255), ("regression", torch.nan)])
def test_all_ignored_labels_give_a_finite_fisher_and_a_warning(kind, void):
    cl = densecl.wrap(
        Net(1 if kind == "regression" else 3), {"old": Head("head", kind=kind)}, [EWC(fisher="empirical")]
    )
    with pytest.warns(UserWarning, match="every importance is zero"):
        cl.consolidate([(images(), torch.full((4, 6, 5), void))])
    assert cl.penalty() == 0


@pytest.mark.parametrize(
    ("batch", "message"), [(images(), "no target"), ((images(), masks() + 7), r"holds \[7, 8, 9\]")]
)
def test_empirical_fisher_needs_fitting_labels(batch, message):
    with pytest.raises(densecl.DenseCLError, match=message):
        densecl.wrap(Net(), HEADS, [EWC(fisher="empirical")]).consolidate([batch])
