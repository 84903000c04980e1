"""The registry, and that the hooks are enough for each family of methods."""

import importlib.metadata
import types

import pytest
import torch
import torch.nn.functional as F

import densecl
from densecl import DenseCLError, PluginError
from densecl._plugins.registry import registry
from tiny import (
    HEADS,
    Net,
    assert_near,
    assert_same_state,
    consolidated,
    disturb,
    images,
    masks,
    state_of,
    train,
    weights,
)


@pytest.fixture(autouse=True)
def own_registry():
    registry.cache_clear()
    yield
    registry.cache_clear()


class Absolute(densecl.WeightPenalty):
    def measure(self, task):
        return task.mean_gradient(lambda logits, target: logits.square().mean(), power=1)


def test_a_registered_method_shares_a_generator_and_matches_a_loop():
    densecl.register(densecl.register(Absolute))
    assert "absolute" in densecl.regularizers()
    cl, x = densecl.wrap(Net().eval(), HEADS, {"ewc": None, "absolute": {"strength": 2}}), images()
    cl.consolidate(iter(x.split(3)))
    slopes = [torch.autograd.grad(cl.model(image[None]).square().mean(), cl.model.head.weight)[0] for image in x]
    assert_near(cl.regularizers["absolute"].importance["model.head.weight"], torch.stack(slopes).abs().mean(0))


def test_a_registered_adapter_finds_the_head():
    class Adapter:
        @densecl.hookimpl
        def densecl_find_head(self, model):
            return densecl.Head("head", kind="multilabel") if isinstance(model, Net) else None

    densecl.register(Adapter())
    assert densecl.wrap(Net()).heads["main"].kind == "multilabel"


def test_plugins_that_cannot_work_are_refused_by_name():
    class Clash(Absolute):
        name = "ewc"

    class Misspelt(densecl.Regularizer):
        def penatly(self, forward): ...

    class WrongArgument(densecl.Regularizer):
        def penalty(self, strategy): ...

    for call, message in [
        (lambda: densecl.register(Clash), "both named 'ewc'"),
        (lambda: densecl.register(types.ModuleType("empty")), "'empty' is no Regularizer"),
        (lambda: densecl.wrap(Net(), HEADS, [Misspelt()]), "'misspelt' defines none"),
        (lambda: densecl.wrap(Net(), HEADS, [WrongArgument()]), "(?s)'wrongargument'.*strategy"),
    ]:
        with pytest.raises(PluginError, match=message):
            call()
    assert type(consolidated().regularizers["ewc"]).__name__ == "EWC"


def test_a_broken_installed_plugin_does_not_take_the_others_down(monkeypatch):
    installed = list(importlib.metadata.entry_points(group="densecl"))
    broken = importlib.metadata.EntryPoint("broken", "no_such_package:Method", "densecl")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [broken, *installed])
    with pytest.warns(UserWarning, match="'broken'"):
        assert "ewc" in densecl.regularizers()
    with pytest.raises(PluginError, match=r"'broken'.*no_such_package"):
        densecl.wrap(Net(), HEADS, ["broken"])


class Flaky(densecl.Regularizer):
    def __init__(self):
        super().__init__()
        self.failing, self.tasks = None, torch.zeros(())

    def fail(self, hook):
        if self.failing == hook:
            raise ZeroDivisionError("on purpose")

    def task_end(self):
        self.tasks += 1
        self.fail("task_end")

    def head_grown(self, module):
        module.bias.data += 1
        self.tasks += 1
        self.fail("head_grown")

    def penalty(self):
        self.fail("penalty")
        return torch.zeros(2 if self.failing == "shape" else ())


@pytest.mark.parametrize(
    ("hook", "call"),
    [
        ("task_end", lambda cl: cl.consolidate([images()])),
        ("head_grown", lambda cl: cl.add_classes("old", 1)),
        ("penalty", lambda cl: cl.penalty()),
    ],
)
def test_a_failing_plugin_is_named_and_leaves_the_learner_as_it_was(hook, call):
    cl = consolidated(["ewc", "l2", Flaky()])
    disturb(cl)
    penalty, parameters, before = cl.penalty(), list(map(id, cl.parameters())), state_of(cl)
    cl.regularizers["flaky"].failing = hook
    with pytest.raises(PluginError, match=f"'flaky' failed in {hook}: ZeroDivisionError: on purpose"):
        call(cl)
    cl.regularizers["flaky"].failing = None
    assert_same_state(cl.state_dict(), before)
    assert (list(map(id, cl.parameters())), cl.penalty()) == (parameters, penalty)


def test_a_term_must_be_a_scalar():
    cl = consolidated([Flaky()])
    cl.regularizers["flaky"].failing = "shape"
    with pytest.raises(PluginError, match="scalar"):
        cl.penalty()


class PathIntegral(densecl.WeightPenalty):
    """Step-wise book-keeping, as in SI and RWalk."""

    needs_batches = False

    def task_start(self):
        self.path = {name: torch.zeros_like(weight) for name, weight in self.network.parameters.items()}

    def before_step(self):
        self.before = {name: weight.detach().clone() for name, weight in self.network.parameters.items()}

    def after_step(self):
        for name, weight in self.network.parameters.items():
            self.path[name] -= weight.grad * (weight.detach() - self.before[name])

    def measure(self, task):
        return {name: self.path[name].relu() for name in task.parameters}


def test_a_stepwise_method_needs_attach_and_its_state_is_saved_and_moved(tmp_path):
    cl, fresh = (densecl.wrap(Net(), HEADS, [PathIntegral()]) for _ in range(2))
    optimizer = torch.optim.SGD(cl.parameters(), 0.1)
    with pytest.raises(DenseCLError, match=r"'pathintegral'.*attach"):
        cl(images())
    cl.attach(optimizer)
    train(cl, optimizer, images(), masks(), steps=1)
    cl.save(tmp_path / "state")
    fresh.load(tmp_path / "state")
    fresh.double().consolidate()
    importance = fresh.regularizers["pathintegral"].importance["model.head.bias"]
    assert_near(importance, 0.1 * cl.model.head.bias.grad**2)
    assert fresh.regularizers["pathintegral"].path["model.head.bias"].dtype == torch.float64


class Projection(densecl.Regularizer):
    """An episodic memory and extra passes inside the step, as in GEM, A-GEM, GSS and replay."""

    needs_batches = True
    x = None

    def task_end(self, task):
        inputs, self.y = next(task.batches(samples=2))
        self.x = inputs.args[0]

    def memory_loss(self):
        logits = self.network.run(densecl.Inputs((self.x,))).logits("old")
        return densecl.supervised_loss(self.network.heads["old"], logits, self.y)

    def penalty(self):
        return 0 * self.memory_loss()

    def before_step(self):
        weight = self.network.parameters["model.body.0.weight"]
        (slope,) = torch.autograd.grad(self.memory_loss(), weight)
        weight.grad -= (weight.grad * slope).sum() / slope.square().sum() * slope
        self.overlap = (weight.grad * slope).sum()


def test_a_method_can_run_the_network_without_disturbing_the_users_pass():
    cl, x = densecl.wrap(Net(), HEADS, [Projection(), "distill"]), images()
    cl.consolidate([(images(), masks())])
    optimizer = torch.optim.SGD(cl.parameters(), 0.1)
    cl.attach(optimizer)
    before = weights(cl)
    train(cl, optimizer, x, masks())
    assert abs(cl.regularizers["projection"].overlap) < 1e-7
    assert not torch.equal(weights(cl)["model.body.0.weight"], before["model.body.0.weight"])


class Features(densecl.Regularizer):
    """Inner layers and a changed supervised loss, as in feature distillation, MiB and PLOP."""

    needs_teacher = True
    layers = ("body.0",)

    def penalty(self, forward):
        return F.mse_loss(forward.student.features["body.0"], forward.teacher.features["body.0"])

    def supervised_loss(self, forward, head, target):
        return F.cross_entropy(forward.logits(head.name), forward.teacher.scores["old"].argmax(1))


def test_a_method_can_read_inner_layers_and_replace_the_supervised_loss():
    cl, x = consolidated([Features()]), images()
    cl.record([x])  # holds no features, so the teacher must still run
    features, labels = cl.model.body[0](x), cl(x)["old"].argmax(1)
    disturb(cl)
    wanted = F.mse_loss(cl.model.body[0](x), features) + F.cross_entropy(cl(x)["old"], labels)
    assert_near(cl.loss(masks()), wanted)
