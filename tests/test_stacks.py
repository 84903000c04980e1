"""Every regularizer under mixed precision, accumulation, clipping, checkpointing and torch.compile."""

import functools

import pytest
import torch

import densecl
from life import Model, Plain, assert_same, outcome
from tiny import HEADS, Net, assert_same_state, consolidated, disturb, images

every_regularizer = pytest.mark.parametrize("name", densecl.regularizers())


@functools.cache
def plain(name):
    return outcome(Plain().live(name))


class Scaled(Plain):
    """A fused optimizer unscales the gradients by itself."""

    def __init__(self, fused):
        self.fused, self.scaler = fused, torch.amp.GradScaler("cpu", 2.0**20)

    def optimizer(self, cl):
        return torch.optim.SGD(cl.parameters(), 0.03, momentum=0.5, fused=self.fused)

    def step(self, cl, module, optimizer, x, y):
        module(x)
        self.scaler.scale(cl.loss(y)).backward()
        self.scaler.step(optimizer)
        self.scaler.update()


class Accumulated(Plain):
    def step(self, cl, module, optimizer, x, y):
        for part, target in zip(x.chunk(2), y.chunk(2), strict=True):
            module(part)
            (cl.loss(target) / 2).backward()
        optimizer.step()


class Checkpointed(Plain):
    def before_wrap(self, model):
        model.reentrant = False
        return model


class Compiled(Plain):
    def __init__(self, what):
        self.what = what

    def before_wrap(self, model):
        return torch.compile(model, backend="eager") if self.what == "before wrap" else model

    def prepare(self, cl):
        return cl if self.what == "before wrap" else torch.compile(getattr(cl, self.what, cl), backend="aot_eager")


@every_regularizer
@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling(name, fused):
    assert_same(outcome(Scaled(fused).live(name)), plain(name))


@every_regularizer
@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_changes_nothing(name, fused):
    stack, cl = Scaled(fused), Plain().live(name)
    optimizer, before = stack.optimizer(cl), outcome(cl)
    cl.attach(optimizer)
    optimizer.zero_grad()
    cl(images(4, 8, 6))
    stack.scaler.scale(cl.loss(torch.zeros(4, 8, 6)) * torch.inf).backward()
    stack.scaler.step(optimizer)
    assert_same(outcome(cl), before, 0)
    assert all(tensor.isfinite().all() for key, tensor in cl.state_dict().items() if "memory" not in key)


@pytest.fixture
def enough_digits(name):
    """`ekfac`'s eigenvectors magnify float32's rounding."""
    torch.set_default_dtype(torch.float64 if name == "ekfac" else torch.float32)
    yield
    torch.set_default_dtype(torch.float32)


@every_regularizer
def test_accumulation(name, enough_digits):
    # These take a statistic of each part: the old depths' spread, the style, the entropies or the memory so far.
    tolerance = 0.2 if name in ("distill", "restyle", "mib", "plop", "gss") else 1e-4
    assert_same(outcome(Accumulated().live(name)), outcome(Plain().live(name)), tolerance)


@every_regularizer
def test_clipping_by_half_is_a_halved_loss(name, enough_digits):
    class Halved(Plain):
        def __init__(self, clips):
            self.clips = clips

        def step(self, cl, module, optimizer, x, y):
            module(x)
            (cl.loss(y) * (1 if self.clips else 0.5)).backward()
            if self.clips:
                length = torch.nn.utils.get_total_norm([each.grad for each in cl.parameters() if each.grad is not None])
                torch.nn.utils.clip_grad_norm_(cl.parameters(), length / 2)
            optimizer.step()

    assert_same(outcome(Halved(True).live(name)), outcome(Halved(False).live(name)), 1e-3)


@every_regularizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(name, dtype):
    class Autocast(Scaled):
        def step(self, cl, module, optimizer, x, y):
            with torch.autocast("cpu", dtype):
                module(x)
                loss = cl.loss(y)
            assert {term.dtype for term in [loss, *cl.terms.values()]} == {torch.float32}
            (1024 * loss).backward()
            torch.foreach.div_([each.grad for each in cl.parameters() if each.grad is not None], 1024)
            optimizer.step()

    found, wanted = outcome(Autocast(False).live(name)), plain(name)
    weights = [key for key in wanted if ":" not in key]
    error = torch.cat([(found[key] - wanted[key]).flatten() for key in weights]).norm()
    assert error < 0.1 * torch.cat([wanted[key].flatten() for key in weights]).norm()


@every_regularizer
def test_activation_checkpointing(name):
    assert_same(outcome(Checkpointed().live(name)), plain(name))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", ["ewc", "mas", "gem", "gss", "features"])
def test_a_reentrant_checkpoint_is_refused_where_it_would_hide_gradients(name, monkeypatch):
    monkeypatch.setattr(Model, "reentrant", True)
    with pytest.raises(densecl.DenseCLError, match="use_reentrant=False"):
        Plain().live(name)


@pytest.mark.parametrize("name", ["l2", "si", "rwalk", "replay", "distill"])
def test_a_reentrant_checkpoint_works_for_the_others(name, monkeypatch):
    wanted = plain(name)
    monkeypatch.setattr(Model, "reentrant", True)
    assert_same(outcome(Plain().live(name)), wanted)


@every_regularizer
def test_compiling_before_wrap(name):
    assert_same(outcome(Compiled("before wrap").live(name)), plain(name))


@pytest.mark.parametrize("what", ["learner", "model"])
def test_compiling_after_wrap(what):
    names = ("distill", "ewc", "si", "replay", "agem", "features")
    assert_same(outcome(Compiled(what).live(names)), plain(names))


def test_a_model_that_was_compiled_and_run_before_sees_each_change():
    model, x = Net().eval(), images()
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x)
    cl = densecl.wrap(model.train(), HEADS)
    for change in (lambda: None, lambda: cl.consolidate([x]), lambda: cl.add_head("new", 3)):
        change()
        disturb(cl)
        losses = []
        for module in (compiled, model):
            module(x)
            losses.append(cl.loss(torch.zeros(4, 6, 5)))
        torch.testing.assert_close(*losses)
    assert model.body[1].num_batches_tracked == 2


def test_a_compiled_plain_copy_does_not_lend_its_graph():
    cl, x = consolidated(), images()
    torch.compile(Net(), backend="eager")(x)
    disturb(cl)
    torch.compile(cl.model, backend="eager")(x)
    assert cl.penalty() > 0 and cl.model.body[1].num_batches_tracked == 0


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_wrapped_learners_state_loads(prefix):
    cl, fresh = consolidated(), densecl.wrap(Net(), HEADS)
    cl.add_head("new", 2)
    fresh.load_state_dict(cl.state_dict(prefix=prefix))
    assert_same_state(fresh.state_dict(), cl.state_dict())
