"""The teacher is the old network and nothing else."""

import copy
import functools
import threading
import types

import pytest
import timm
import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from torch.ao.quantization import FakeQuantize

import densecl
from densecl import DenseCLError
from tiny import HEADS, Net, assert_same_state, consolidated, distilled, disturb, images, kl, masks, train


def closure(model):
    inner = model.forward
    model.forward = lambda x: inner(x).float()


def partial(model):
    model.forward = functools.partial(lambda net, x: net.head(net.body(x)), model)


def method(model):
    body = model.body
    model.forward = types.MethodType(lambda self, x: self.head(body(x)), model)


def mixed_precision(model):
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", enabled=False)(model.forward))


def compiled(model):
    model.forward = torch.compile(model.forward, backend="eager")


def script_global(model):
    names = {"inner": model.body.forward}
    exec("def forward(x): return inner(x)", names)
    model.body.forward = names["forward"]


def hook_with_a_cache(model):
    seen = {}
    model.body[0].register_forward_hook(lambda module, args, output: seen.update(first=output))
    model.head.register_forward_pre_hook(lambda module, args: (args[0] + 0 * seen["first"],))


def holding(model):
    output = model.body[0](images())
    model.held, model.lock = {"nested": [output, types.SimpleNamespace(output=output)]}, threading.Lock()


@pytest.mark.parametrize(
    "change", [closure, partial, method, mixed_precision, compiled, script_global, hook_with_a_cache, holding]
)
def test_the_teacher_never_runs_the_live_weights(change):
    model, x = Net().eval(), images()
    before = model(x)
    change(model)
    cl = consolidated(model=model)
    served = cl.unwrap()
    disturb(cl, 0.3)
    after = cl(x)["old"]
    cl.penalty()
    assert distilled(cl) == pytest.approx(kl(after, before).mean().item(), rel=1e-3)
    torch.testing.assert_close(served(x), before)


def bound_by_its_class():
    body = Net().body

    class Bound(Net):
        def forward(self, x):
            return self.head(body(x))

    model = Bound()
    model.body = body
    return model.eval()


def test_a_copy_that_cannot_be_redirected_is_refused_and_the_users_own_is_taken():
    model, own, x = bound_by_its_class(), Net().train(), images()
    cl = consolidated(["distill"], model)
    cl(x)
    with pytest.raises(DenseCLError, match=r"model\.body\.0.*teacher="):
        cl.penalty()
    wanted = copy.deepcopy(own).eval()(x)
    cl.consolidate(teacher=own)
    assert own.training and all(each.requires_grad for each in own.parameters())
    disturb(own)
    output = cl(x)["old"]
    cl.penalty()
    assert distilled(cl) == pytest.approx(kl(output, wanted).mean().item(), rel=1e-3)
    with pytest.raises(DenseCLError, match=r"head\.bias"):
        cl.consolidate(teacher=Net(5))
    with pytest.raises(DenseCLError, match="no regularizer in use has one"):
        consolidated(["l2"]).consolidate(teacher=own)


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.cache = nn.Parameter(torch.randn(4)), None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if self.training or self.cache is None:
            self.cache = self.table.exp().view(4, 1, 1)
        return x * self.cache


class Merging(nn.Conv2d):
    """As loralib's layers do."""

    def __init__(self):
        super().__init__(4, 4, 1)
        self.table, self.merged = nn.Parameter(torch.randn(4, 4, 1, 1) / 4), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.table.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return nn.functional.conv2d(x, self.weight if self.merged else self.weight + self.table, self.bias)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layer", [Caching, Merging])
def test_weights_behind_a_cache_or_a_merge_are_protected(layer, training):
    model, x = Net(), images()
    model.body[1] = layer()
    model(x).sum().backward()
    with torch.set_grad_enabled(training):
        before = model.train(training)(x).detach()
    cl = consolidated(model=model)
    assert cl.regularizers["ewc"].importance["model.body.1.table"].all()
    model.train()
    disturb(model.body[1], 0.3)
    after = cl(x)["old"]
    cl.penalty()
    assert distilled(cl) == pytest.approx(kl(after, before).mean().item(), rel=1e-3)


def test_evaluate_leaves_no_stale_cache_in_levit():
    model = timm.create_model("levit_128s", num_classes=3, img_size=64, embed_dim=(16, 16, 16), depth=(1, 1, 1))
    cl, x = densecl.wrap(model), torch.randn(2, 3, 64, 64)
    disturb(cl)
    cl.consolidate([x])
    assert any("attention_biases" in name for name in cl.regularizers["ekfac"].importance)
    densecl.evaluate(cl, {"main": [(x, torch.zeros(2))]})
    assert not any(getattr(each, "attention_bias_cache", None) for each in model.modules())


@pytest.mark.filterwarnings("ignore")
def test_an_observer_does_not_move_the_teacher():
    model = Net()
    model.body.append(FakeQuantize())
    model(images())
    cl = consolidated(model=model)

    def teacher():
        return copy.deepcopy({name: each for name, each in cl.state_dict().items() if "teacher" in name})

    before = teacher()
    train(cl, torch.optim.Adam(cl.parameters()), 9 * images(), masks())
    assert_same_state(teacher(), before)


def test_the_teacher_takes_the_students_path_but_not_its_noise():
    class Augmenting(Net):
        def forward(self, x):
            if self.training:
                return self.head(nn.functional.dropout(self.body(x), self.rate))
            return (super().forward(x) + super().forward(x.flip(-1)).flip(-1)) / 2

    model, x = Augmenting(), images()
    model.rate = 0.5
    cl = densecl.wrap(model, HEADS, "distill")
    cl.consolidate()
    model.rate = 0.0
    for training in (True, False, True):
        cl.train(training)(x)
        assert abs(cl.penalty()) < 1e-6
