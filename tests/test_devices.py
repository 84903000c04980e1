"""Training on an accelerator: nothing makes the host wait, and nothing lands on another device."""

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import densecl
from accelerator import accelerator
from densecl import DenseCLError, Head
from densecl._kernels import Term, portable
from densecl._learner.step.late_checks import AT_ONCE
from densecl.testing.examples import reloaded
from densecl_benchmarks.demo import SmallUNet
from densecl_plugins.regularizers import restyle
from tiny import Net, assert_near, disturb, train

OPTIMIZERS = {
    "adamw": lambda cl: torch.optim.AdamW(cl.parameters(), 1e-4, fused=True),
    "sgd": lambda cl: torch.optim.SGD(cl.parameters(), 0.01, 0.9),
}
CHANGES = {
    "domain": lambda cl: None,
    "checkpoint": lambda cl: cl.consolidate(),
    "head": lambda cl: cl.add_head("new", 3),
    "exact": lambda cl: cl.add_head("new", 3, exact=True),
    "classes": lambda cl: cl.add_classes("main", 1),
}


def learner(device, regularizers=..., create=Net, dtype=torch.float32):
    cl = densecl.wrap(create(3).to(device, dtype), {"main": Head(background=0)}, regularizers)
    x, y = torch.randn(2, 3, 16, 16, device=device, dtype=dtype), torch.randint(3, (2, 16, 16), device=device)
    cl.consolidate([(x, y)])
    return cl, x, y


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("regularizers", "change"),
    [(..., each) for each in CHANGES] + [(each, "classes") for each in ("ewc", "mib", "plop", "replay")],
)
def test_a_step_never_waits_for_the_device(regularizers, change, optimizer, device, monkeypatch):
    monkeypatch.setattr(restyle, "STEPS", 2)
    with accelerator(device) as waits:
        cl, x, y = learner(device, regularizers, SmallUNet if change in ("head", "exact") else Net)
        CHANGES[change](cl)
        steps = OPTIMIZERS[optimizer](cl)
        assert waits(lambda: train(cl, steps, x, y, AT_ONCE))
        assert not waits(lambda: train(cl, steps, x, y))
        loaded = reloaded(cl, densecl.wrap(type(cl.model)(3).to(device)))
    assert_near(loaded.eval()(x)["main"], cl.eval()(x)["main"])


def test_a_wrong_label_teaches_nothing_and_is_named_a_step_later(device):
    with accelerator(device):
        cl, x, y = learner(device, ())
        train(cl, OPTIMIZERS["sgd"](cl), x, y, AT_ONCE)
        cl.zero_grad()
        cl(x)
        cl.loss(y + 5 * (y == 2)).backward()
        assert not any(each.grad.any() for each in cl.parameters())
        cl(x)
        with pytest.raises(DenseCLError, match=r"holds \[7\]"):
            cl.loss(y)
        assert cl.loss(y) > 0


def test_old_weights_that_move_under_a_side_branch_are_protected_a_step_later(device):
    with accelerator(device):
        cl, x, y = learner(device, create=SmallUNet)
        cl.add_head("new", 3)
        optimizer = OPTIMIZERS["adamw"](cl)
        train(cl, optimizer, x, y, 3)
        assert not any(cl.terms.values())
        disturb(cl.model.head, 1e-3)
        train(cl, optimizer, x, y, 2)
        assert cl.terms["ekfac"] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("regularizers", [..., ("distill", "ewc")])
def test_the_default_device_changes_nothing(regularizers, dtype, device):
    """With the model on the CPU, a tensor that is made without a device is on "meta", and cannot be used."""
    model, x = SmallUNet(3).to(device, dtype), torch.randn(2, 3, 16, 16).to(device, dtype)
    with torch.device("meta" if device.type == "cpu" else device):
        cl, y = densecl.wrap(model, {"main": Head(background=0)}, regularizers), (x[:, 0] > 0).long()
        for change in ("domain", "classes"):
            cl.consolidate([(x, y)])
            CHANGES[change](cl)
            train(cl, OPTIMIZERS["sgd"](cl), x, y)
            assert sum(cl.terms.values()) > 0
    assert {each.device.type for each in cl.state_dict().values()} <= {device.type, "cpu"}


def test_the_portable_penalty_takes_few_operations_however_many_tensors_there_are():
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.calls += isinstance(result, torch.Tensor | tuple | list)
            return result

    terms = [Term(*torch.rand(3, 10, 10)) for _ in range(200)]
    kernel, outputs, scale = portable.Quadratic(terms), list(torch.zeros(200, 10, 10)), torch.tensor(2.0)
    with Counting() as counting:
        value = kernel.value()
        kernel.gradient(outputs, [True] * 200, scale)
    assert counting.calls < 20
    assert_near(
        value, sum((importance.double() * (weight - anchor) ** 2).sum() for weight, importance, anchor in terms)
    )


@pytest.mark.cuda
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_consolidate_under_nccl_wherever_the_model_is(where):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        cl, _, _ = learner(torch.device(where))
    finally:
        dist.destroy_process_group()
    assert {each.device.type for each in cl.regularizers["ekfac"].anchor.values()} == {where}
