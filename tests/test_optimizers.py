"""Attached optimizers, forgotten heads, and the limit on steps past the anchor."""

import copy

import pytest
import torch
import torch.nn.functional as F

import densecl
from tiny import Net, assert_near, consolidated, disturb, images, masks, quadratic, train, weights

CHANGES = {"added": lambda cl: cl.add_head("new", 3), "grown": lambda cl: cl.add_classes("old", 2)}


@pytest.mark.parametrize("change", CHANGES)
def test_a_parameter_that_no_optimizer_updates_is_an_error_until_attached(change):
    cl = consolidated()
    optimizer = torch.optim.Adam(cl.parameters())
    CHANGES[change](cl)
    with pytest.raises(densecl.DenseCLError, match="no optimizer updates"):
        train(cl, optimizer, images(), masks())
    cl.attach(optimizer)
    before = weights(cl)
    train(cl, optimizer, images(), masks())
    assert all((after != before[name]).any() for name, after in weights(cl).items())


def test_a_head_may_have_an_optimizer_of_its_own():
    cl = consolidated()
    cl.add_head("new", 3)
    optimizers = [torch.optim.Adam(part.parameters()) for part in (cl.model, cl.added)]
    for _ in range(3):
        cl(images())
        cl.loss(masks()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert optimizers[1].state[cl.added["new"].head.weight]["step"] == 3


@pytest.mark.parametrize(
    "create", [torch.optim.AdamW, torch.optim.Adafactor, lambda p: torch.optim.SGD(p, momentum=0.9)]
)
def test_growing_from_6_to_10_classes_keeps_weights_and_optimizer_state(create):
    cl = consolidated(model=Net(6))
    optimizer = create(cl.named_parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    cl.attach(optimizer)
    train(cl, optimizer, images(), masks())
    weight, state = cl.model.head.weight.clone(), copy.deepcopy(optimizer.state[cl.model.head.weight])
    cl.add_classes("old", 4)
    assert torch.equal(cl.model.head.weight[:6], weight)
    for key, after in optimizer.state[cl.model.head.weight].items():
        assert torch.equal(after[:6] if after.ndim else after, state[key])
    train(cl, optimizer, images(), masks(classes=10))
    assert cl.terms["distill"] > 0
    cl.add_head("new", 3)
    train(cl, optimizer, images(), masks())
    schedule.step()
    assert optimizer.param_groups[0]["param_names"] == [name for name, _ in cl.named_parameters()]


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("factor", [1, 1e6])
@pytest.mark.parametrize("names", [["ewc"], ["l2"], ["ewc", "l2"]])
def test_momentum_sgd_stays_near_the_anchor_at_any_strength(names, factor, nesterov):
    cl = consolidated(names)
    for regularizer in cl.regularizers.values():
        regularizer.strength *= factor
    anchor = weights(cl)
    disturb(cl, 0.01)  # as after a resume, the very first step is off the anchor
    cl.add_head("new", 3)
    train(cl, torch.optim.SGD(cl.parameters(), 0.05, momentum=0.9, nesterov=nesterov), images(), masks(), steps=100)
    drift = max((weights(cl)[name] - values).abs().max() for name, values in anchor.items())
    assert drift < (0.5 if factor == 1 else 0.005)


def plain(cl, loss, optimizer):
    loss().backward()
    optimizer.step()
    return 1


def weighted(cl, loss, optimizer):
    (0.1 * loss()).backward()
    optimizer.step()
    return 0.1


def accumulated(cl, loss, optimizer):
    (7 * loss()).backward()
    optimizer.zero_grad(set_to_none=False)
    for _ in range(4):
        (loss() / 2).backward()
    optimizer.step()
    return 2


def clipped(cl, loss, optimizer):
    loss().backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in cl.parameters()])
    torch.nn.utils.clip_grad_norm_(cl.parameters(), norm / 4)
    optimizer.step()
    return 0.25


def scaled(cl, loss, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for overflow in (torch.inf, 1):  # the first step is skipped
        optimizer.zero_grad()
        scaler.scale(overflow * loss()).backward()
        scaler.step(optimizer)
        scaler.update()
    return 1


def with_closure(cl, loss, optimizer):
    optimizer.step(lambda: loss().backward())
    return 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("step", [plain, weighted, accumulated, clipped, scaled, with_closure])
def test_only_steps_that_would_overshoot_are_limited(step, fused):
    cl, x, y, rate = consolidated({"ewc": {"strength": 3000}}), images(), masks(), 0.05
    importance, anchor = cl.regularizers["ewc"].importance, weights(cl)
    disturb(cl, 0.002)
    before, (_, pull) = weights(cl), quadratic(cl, [(importance, anchor)], 3000)
    task = torch.autograd.grad(F.cross_entropy(cl(x)["old"], y), list(cl.parameters()))
    share = step(
        cl, lambda: F.cross_entropy(cl(x)["old"], y) + cl.penalty(), torch.optim.SGD(cl.parameters(), rate, fused=fused)
    )
    limited = []
    for (name, after), gradient in zip(weights(cl).items(), task, strict=True):
        free = before[name] - rate * share * (gradient + pull[name])
        crosses = (free - anchor[name]) * (before[name] - anchor[name]) < 0
        overshoots = crosses & (2 * 3000 * share * rate * importance[name] > 1)
        torch.testing.assert_close(after, torch.where(overshoots, anchor[name], free), rtol=0, atol=1e-6)
        limited += overshoots.flatten().tolist()
    assert 0 < sum(limited) < len(limited)


def test_a_scaled_loss_does_not_pass_for_stiffness_when_the_largest_layer_is_unused():
    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        model = Net()
        model.unused = torch.nn.Linear(50, 50)
        cl = consolidated(["l2"], model)
        disturb(model.body, 0.001)
        optimizer, scaler = torch.optim.SGD(cl.parameters(), 0.1), torch.amp.GradScaler("cpu", enabled=enabled)
        cl(images())
        scaler.scale(cl.loss(masks())).backward()
        scaler.step(optimizer)
        results.append(weights(cl))
    torch.testing.assert_close(*results)


def test_adam_takes_the_plain_gradient():
    cl = consolidated({"ewc": {"strength": 1e9}})
    disturb(cl)
    cl.penalty().backward()
    gradient = cl.model.head.weight.grad.clone()
    optimizer = torch.optim.Adam(cl.parameters())
    optimizer.step()
    assert_near(optimizer.state[cl.model.head.weight]["exp_avg"], 0.1 * gradient)
