"""`ekfac` against a float64 brute force with whole Kronecker products."""

import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import densecl
from densecl_plugins.regularizers.eigenbasis import Basis, eigenbasis, sketches
from densecl_plugins.regularizers.rotated_quadratic import Term
from densecl_plugins.regularizers.rotation import RANK, fitted, matrix, sketch
from tiny import Net, assert_gradients, assert_near, consolidated, disturb, images, kl, masks, train, weights


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention, self.head = nn.Conv1d(3, 4, 2), nn.MultiheadAttention(4, 2), nn.Linear(4, 3)

    def forward(self, x):
        tokens = self.embed(x).permute(2, 0, 1)
        return self.head(tokens + self.attention(tokens, tokens, tokens)[0]).permute(1, 2, 0)


MODELS = {
    "2-D": (Net, (6, 5)),
    "3-D": (lambda: nn.Sequential(nn.Conv3d(3, 4, 2), nn.Tanh(), nn.ConvTranspose3d(4, 3, 2)), (3, 3, 4)),
    "attention": (Attending, (7,)),
}


def whole_basis(slopes):
    """The Kronecker product of the eigenvectors of each mode's Gram matrix."""
    if slopes.ndim < 3:
        return torch.eye(slopes[0].numel()).double()
    slopes = slopes.reshape(*slopes.shape[:3], -1)
    grams = (torch.einsum(rule, slopes, slopes) for rule in ("naik,nbik->ab", "noak,nobk->ab", "noia,noib->ab"))
    return functools.reduce(torch.kron, (torch.linalg.eigh(each)[1].contiguous() for each in grams))


def noted_gradients(monkeypatch):
    """The gradients of each of the two passes, as they are drawn."""
    draws, original = {}, densecl.Task.group_gradients

    def noting(self, objective, take, *, draw, **options):
        def both(gradient):
            draws[draw].append({name: each.detach().cpu().double().clone() for name, each in gradient.items()})
            take(gradient)

        draws[draw] = []
        return original(self, objective, both, draw=draw, **options)

    monkeypatch.setattr(densecl.Task, "group_gradients", noting)
    return draws


@pytest.mark.parametrize("name", MODELS)
def test_value_and_gradient_match_the_brute_force(name, monkeypatch, device):
    create, size = MODELS[name]
    draws, x = noted_gradients(monkeypatch), torch.randn(40, 3, *size, dtype=torch.float64, device=device)
    cl = densecl.wrap(create().to(x), regularizers={"ekfac": {"strength": 3}})
    cl.consolidate(x.split(8))
    anchor, logits = weights(cl), cl.eval()(x)["main"].detach()
    plain, soft = (1 - (logits / each).softmax(1).square().sum(1).mean().item() for each in (1, 3))
    disturb(cl)
    value, gradient = 0, {}
    for key, now in weights(cl).items():
        first, second = (torch.stack([each[key] for each in draws[draw]]) for draw in (0, 1))
        basis, offset = whole_basis(first), (now - anchor[key]).flatten().cpu()
        fisher = basis @ ((second.flatten(1) @ basis).square().sum(0) / len(x)).diag() @ basis.T * plain / soft
        value, gradient[key] = value + 3 * offset @ fisher @ offset, (6 * fisher @ offset).view(now.shape)
    (penalty := cl.penalty()).backward()
    assert_near(penalty, value, 1e-8)
    for key, weight in cl.named_parameters():
        torch.testing.assert_close(weight.grad.cpu(), gradient[key], rtol=1e-6, atol=1e-9)


def test_it_predicts_the_divergence_that_a_small_change_of_one_layer_causes():
    options = {"strength": 1, "samples": None, "temperature": 1}
    cl, x = densecl.wrap(Net().eval(), regularizers={"ekfac": options}), images(1024)
    cl.consolidate(x.split(64))
    before, ratios = copy.deepcopy(cl.model), []
    for _ in range(10):
        cl.model.head.weight.data = before.head.weight.data + 0.003 * torch.randn(3, 4, 1, 1)
        ratios.append(cl.penalty().item() / (2 * kl(cl.model(x), before(x)).mean().item()))
    assert all(0.75 < each < 1.33 for each in ratios), ratios


def test_a_temperature_gives_the_fisher_of_the_softened_probabilities_at_the_true_ones_size():
    model, x = nn.Conv2d(3, 4, 1).double(), 4 * torch.randn(2048, 3, 2, 2).double()
    cl = densecl.wrap(model, regularizers={"ekfac": {"samples": None, "temperature": 3}})
    cl.consolidate(x.split(64))
    true, softened = ((each * (1 - each)).mean((0, 2, 3)) for each in ((model(x) / t).softmax(1) for t in (1, 3)))
    wanted = softened * true.sum() / softened.sum()
    torch.testing.assert_close(cl.regularizers["ekfac"].importance["model.bias"], wanted, rtol=0.3, atol=0)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.integers(0, 99))
def test_a_turn_keeps_lengths_and_carrying_keeps_the_sum(shape, seed):
    torch.manual_seed(seed)
    shape[seed % 2] += 3 * RANK * (seed % 3 == 0)
    values, other = torch.randn(2, *shape, dtype=torch.float64)
    basis, second = (eigenbasis(sketches(each)) for each in (values, other))
    assert_near(basis.back(basis.turn(other)), other, 1e-10)
    assert_near(basis.turn(other).norm(), other.norm(), 1e-10)
    assert_near(basis.carried(values**2, basis), values**2, 1e-10)
    for target in (second, Basis({})):
        assert_near(basis.carried(values**2, target).sum(), (values**2).sum(), 1e-10)


@pytest.mark.parametrize(("size", "rank"), [(3 * RANK, 3 * RANK), (9 * RANK, 9 * RANK), (9 * RANK, 5), (3 * RANK, 0)])
def test_a_long_mode_gets_its_stiffest_directions_as_its_first_coordinates(size, rank):
    directions = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64))[0]
    lengths = torch.arange(1.0, size + 1) ** -1.5 * (torch.arange(size) < rank)
    whole = matrix(fitted(sketch((directions * lengths).float()))).double()
    assert_near(whole.T @ whole, torch.eye(size).double(), 1e-5)
    assert ((whole * directions).sum(0).abs()[: min(rank, 16)] > 0.99).all()


@pytest.mark.parametrize("shape", [(5, 3, 2), (3, 3 * RANK)])
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_that_come_and_go_leave_the_quadratic_of_the_others(shape, axis):
    def fisher(term):
        units = torch.eye(term.anchor.numel()).double().view(-1, *term.anchor.shape)
        whole = torch.stack([term.basis.turn(each).flatten() for each in units])
        return (whole * term.importance.flatten()) @ whole.T, whole

    def entries(term, rows):
        return torch.arange(term.anchor.numel()).view(term.anchor.shape).index_select(axis, rows).flatten()

    anchor, slope = torch.randn(2, *shape).double()
    term, rows = Term(anchor, slope**2, eigenbasis(sketches(slope))), torch.arange(shape[axis])
    before, places = fisher(term)[0], rows + (rows > 0)
    grown = term.grown([size + (each == axis) for each, size in enumerate(shape)], axis, places)
    after, old = fisher(grown)[0], entries(grown, places)
    assert_near(after[old][:, old], before, 1e-10)
    assert_near(after.trace(), before.trace(), 1e-10)
    shrunk, left = term.shrunk(axis, rows[1:]), entries(term, rows[1:])
    whole = fisher(shrunk)[1]
    assert_near(shrunk.importance.flatten(), (whole.T @ before[left][:, left] @ whole).diag(), 1e-10)
    assert torch.equal(shrunk.anchor.flatten(), anchor.flatten()[left])


def test_many_tasks_take_the_memory_of_one_and_each_stays_protected():
    cl, sizes = densecl.wrap(Net().eval(), regularizers="ekfac"), set()
    for task in range(6):
        x = images(8)
        x[:, torch.arange(3) != min(task, 1)] = 0  # only the first task shows band 0, and none band 2
        cl.consolidate([x])
        sizes.add(sum(each.nbytes for each in cl.regularizers["ekfac"].state_dict().values()))
    costs = []
    for band in range(3):
        cl.model.body[0].weight.data[:, band] += 0.01
        costs.append(cl.penalty().item())
        cl.model.body[0].weight.data[:, band] -= 0.01
    assert len(sizes) == 1 and costs[1] > costs[0] > 1000 * costs[2]


def test_a_layer_that_mixes_the_classes_grows_along_both_modes():
    cl = consolidated("ekfac", Net(head=nn.Sequential(nn.Conv2d(4, 3, 1), nn.ConvTranspose2d(3, 3, 2, 2))))
    disturb(cl)
    before = cl.penalty()
    cl.add_classes("old", 2)
    assert_near(cl.penalty(), before)


def test_growth_keeps_the_penalty_and_leaves_new_rows_free():
    cl = consolidated("ekfac")
    disturb(cl)
    before = cl.penalty()
    cl.add_classes("old", 2)
    cl.add_input(1)
    cl.penalty().backward()
    assert_near(cl.penalty(), before)
    assert cl.model.head.weight.grad[:3].all() and not cl.model.head.weight.grad[3:].any()
    assert not cl.model.body[0].weight.grad[:, 3].any()


@pytest.mark.parametrize("others", [{}, {"ewc": {"strength": 1e6}}])
def test_momentum_sgd_does_not_diverge_however_stiff_it_is(others, device):
    cl, x = consolidated({"ekfac": {"strength": 1e7}} | others).to(device), images().to(device)
    before = cl(x)["old"].detach()
    train(cl, torch.optim.SGD(cl.parameters(), 0.01, 0.9), x, masks().to(device), steps=60)
    assert kl(cl(x)["old"], before).mean() < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_gives_nearly_the_same_gradient(dtype, device):
    cl = consolidated("ekfac").to(device)
    disturb(cl)
    cl.penalty().backward()
    wanted = {name: each.grad for name, each in cl.named_parameters()}
    cl.zero_grad()
    with torch.autocast(device.type, dtype):
        cl(images().to(device))
        penalty = cl.penalty()
    (1024 * penalty).backward()
    assert_gradients(cl, wanted, 1024, tolerance=0.05)


def test_autocast_leaves_its_state_alone():
    first = consolidated("ekfac")
    second, x = copy.deepcopy(first), images()
    for cl in (first, second):
        with torch.autocast("cpu", enabled=cl is second):
            disturb(cl)
            cl.penalty()
            cl.consolidate([x])
    torch.testing.assert_close(*(each.regularizers["ekfac"].state_dict() for each in (first, second)))
