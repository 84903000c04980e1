"""The life cycle, and what is refused."""

import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import densecl
from densecl import DenseCLError, Head
from tiny import HEADS, Net, assert_same_state, consolidated, disturb, images, masks, state_of, train


def test_the_penalty_is_zero_before_the_first_task_ends():
    cl = densecl.wrap(Net(), HEADS)
    penalty = cl.penalty()
    penalty.backward()
    assert (penalty.item(), cl.terms) == (0, {})


def test_terms_are_detached_and_sum_to_the_penalty_after_either_call():
    cl, x = consolidated(), images()
    disturb(cl)
    cl(x)
    penalty = cl.penalty()
    cl.model(x)
    assert cl.penalty() == penalty == sum(cl.terms.values())
    assert list(cl.terms) == ["distill", "ewc"]
    assert not any(term.requires_grad for term in cl.terms.values())


def test_balance():
    cl = consolidated(balance=0.25)
    disturb(cl)
    y = masks()
    supervised = nn.functional.cross_entropy(cl(images())["old"], y)
    assert cl.loss(y).item() == pytest.approx((0.25 * cl.penalty() + 0.75 * supervised).item())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_validation_pass_does_not_take_the_training_passs_place(mode):
    cl, x, other = consolidated(), images(), images()
    disturb(cl)
    cl(other)
    validation = cl.penalty().item()
    cl(x)
    wanted = cl.penalty().item()
    cl(x)
    with mode():
        cl(other)
        assert cl.penalty().item() == pytest.approx(validation)
    cl.penalty().backward()
    assert sum(cl.terms.values()).item() == pytest.approx(wanted)


def test_a_stale_or_missing_pass_is_an_error():
    cl, x = consolidated(), images()
    with pytest.raises(DenseCLError, match="No forward pass"):
        cl.penalty()
    with torch.no_grad():
        cl(x)
    with pytest.raises(DenseCLError, match="gradients on"):
        cl.penalty()
    train(cl, torch.optim.Adam(cl.parameters(), fused=True), x, masks())
    with pytest.raises(DenseCLError, match="No forward pass"):
        cl.penalty()
    cl(x)
    disturb(cl)
    with pytest.raises(DenseCLError, match="weights have changed"):
        cl.penalty()
    cl(x)
    cl.model.forward(images())
    with pytest.raises(DenseCLError, match=r"model\.forward"):
        cl.penalty()


def test_an_output_changed_in_place_cannot_reach_the_loss():
    cl = consolidated()
    cl(images())["old"].mul_(9)
    assert abs(cl.penalty()) < 1e-6
    with pytest.raises(DenseCLError, match="in place"):
        cl.loss(masks())


@pytest.mark.parametrize("norm", ["frozen", "live"])
def test_old_statistics_are_kept_and_a_new_heads_are_live_until_its_task_ends(norm):
    cl = consolidated(model=Net(head=nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))), norm=norm)
    cl.add_head("new", 3)
    old, new = cl.model.body[1], cl.added["new"][0]
    cl.model.train()
    train(cl, torch.optim.Adam(cl.parameters()), images(), masks())
    assert (old.num_batches_tracked, new.num_batches_tracked) == (2 * (norm == "live"), 2)
    assert old.training
    cl.consolidate([images()])
    cl(images())
    assert new.num_batches_tracked == 2 + (norm == "live")


def test_consolidate_asks_which_head_and_refuses_an_untrained_one():
    cl = densecl.wrap(Net(), HEADS, ["l2"])
    cl.add_head("new", 2)
    with pytest.raises(DenseCLError, match="head="):
        cl.consolidate()
    cl.consolidate(head="old")
    assert not any(name.startswith("added") for name in cl.regularizers["l2"].importance)
    cl.add_classes("new", 1)
    with pytest.raises(DenseCLError, match="'new' was added but never trained"):
        cl.consolidate()
    disturb(cl)
    cl.consolidate()
    assert cl.heads["new"].consolidated


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "empty"),
        (iter([]), "empty"),
        (None, "'ewc' needs the old task's data"),
        ([images() * torch.nan], r"'ewc'.*Fisher.*model\.body.*not finite"),
        ([{"a": images(), "b": masks()}], "unpack="),
        (["a.png"], "unpack="),
        (TensorDataset(images()), "DataLoader"),
    ],
)
def test_a_failed_consolidate_leaves_the_learner_as_it_was(batches, message):
    cl = consolidated(("l2", "distill", "ewc"))
    disturb(cl)
    before = state_of(cl)
    with pytest.raises(DenseCLError, match=message):
        cl.consolidate(batches)
    assert_same_state(cl.state_dict(), before)


def test_an_empty_loader_is_an_error_even_if_no_method_reads_it():
    with pytest.raises(DenseCLError, match="empty"):
        densecl.wrap(Net(), HEADS, ["distill"]).consolidate([])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_consolidate_ignores_the_callers_mode(mode):
    states = []
    for context in (torch.enable_grad, mode):
        torch.manual_seed(0)
        cl = densecl.wrap(Net(), HEADS)
        with context():
            cl.consolidate([images()])
        states.append(state_of(cl))
        train(cl, torch.optim.SGD(cl.parameters()), images(), masks())
    assert_same_state(*states)


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y: x,
        lambda x, y: [x.double()],
        lambda x, y: ((x, y, "name") for _ in range(1)),
        lambda x, y: [{"image": x, "mask": y}],
        lambda x, y: [{"pixel_values": x, "labels": y}],
    ],
)
def test_every_form_of_batch_gives_the_same_importance(pack):
    x, y, found = images(), masks(), []
    for batches in ([x], pack(x, y)):
        torch.manual_seed(0)
        cl = densecl.wrap(Net(), HEADS)
        cl.consolidate(batches)
        found.append(cl.regularizers["ekfac"].importance)
    assert_same_state(*found)


def test_samples_are_spread_over_an_unshuffled_loader_and_end_an_endless_one():
    cl = densecl.wrap(Net(), HEADS, {"ewc": {"samples": 3}})
    seen = []
    cl.model.register_forward_pre_hook(lambda module, args: seen.append(int(args[0].mean())))
    cl.consolidate(DataLoader(TensorDataset(torch.arange(11.0).view(-1, 1, 1, 1).expand(-1, 3, 4, 4)), 2))
    cl.consolidate(iter(lambda: torch.ones(2, 3, 4, 4), None))
    assert seen == [0, 5, 10, 1, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: densecl.wrap(Net(), {"a": "haed"}), "Did you mean 'head'"),
        (lambda: densecl.wrap(Net(), HEADS, ["ecw"]), "Did you mean 'ewc'"),
        (lambda: densecl.wrap(Net(), HEADS, {"ewc": {"strenght": 1}}), "Did you mean 'strength'"),
        (lambda: densecl.wrap(Net(), HEADS, {"ewc": {"strength": -1}}), "strength must be"),
        (lambda: densecl.wrap(Net(), HEADS, {"ewc": 100}), "must be a dict"),
        (lambda: densecl.wrap(Net(), HEADS, ["l2", "l2"]), "twice"),
        (lambda: densecl.wrap(Net(), HEADS, balance=2), "balance"),
        (lambda: densecl.wrap(Net(), HEADS, norm="freeze"), "'frozen'"),
        (lambda: densecl.wrap(Net(), {"a": Head(), "b": Head()}), "which is which"),
        (lambda: densecl.wrap(Net(), "head"), "must be a dict"),
        (lambda: densecl.wrap(Net(), {"a": nn.Conv2d(1, 1, 1)}), "submodule of the model"),
        (lambda: densecl.wrap(Net(1), HEADS), "one channel"),
        (lambda: densecl.wrap(Net(), {"a": Head("head", kind="depth")}), "'regression'"),
        (lambda: densecl.wrap(Net(), {"a": Head("head", background=3)}), "background"),
        (lambda: densecl.wrap(nn.DataParallel(Net()), HEADS), "DistributedDataParallel"),
        (lambda: densecl.wrap(Net(), HEADS).record([images()]), "consolidate first"),
        (lambda: consolidated().add_classes("olt", 1), "Did you mean 'old'"),
        (lambda: consolidated().add_classes("old", 0), "count"),
        (lambda: consolidated().add_head("new", 2, like="olt"), "Did you mean 'old'"),
        (lambda: consolidated().add_head("old", 2), "already"),
        (lambda: consolidated().add_head("train", 2), "cannot name a head"),
        (lambda: consolidated().add_head("depth", 1), "one channel"),
        (lambda: consolidated().add_head("new", 5, copy=True), "its module has 3"),
        (lambda: consolidated(heads={"old": ""}).add_head("new", 2), "whole model"),
        (lambda: consolidated({"l2": {"scope": "shared"}}, heads={"old": ""}), "would be zero"),
        (lambda: consolidated().regularizers["ecw"], "Did you mean 'ewc'"),
        (lambda: consolidated().unwrap("olt"), "Did you mean 'old'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(DenseCLError, match=message):
        call()


def test_wrapping_again_retires_the_first_learner():
    first = consolidated()
    second = densecl.wrap(first.model, HEADS, norm="live")
    second(images())
    assert second.model.body[1].num_batches_tracked == 1
    with pytest.raises(DenseCLError, match="wrapped again"):
        first(images())


def test_a_dropped_learner_frees_its_memory_and_its_hooks():
    for _ in range(2):  # compiling the kernels leaves garbage that refers to the first learner's state
        cl = consolidated()
        train(cl, torch.optim.SGD(cl.parameters()), images(), masks())
    model, importance = cl.model, weakref.ref(cl.regularizers["ewc"].importance["model.head.weight"])
    del cl
    assert importance() is None
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_repr_shows_heads_regularizers_and_memory():
    cl = consolidated()
    cl.add_head("depth", 1, kind="regression")
    text = repr(cl)
    assert "old: segmentation, 3 channels, consolidated" in text
    assert "depth: regression, 1 channel, low-rank, current" in text
    assert "ewc(strength=2000.0, fisher='pixel', samples=512, scope='all', decay=None): 1.1 kB" in text
    assert "teacher: 0.6 kB" in text


def test_a_terminal_gets_a_progress_bar_and_a_log_gets_none(monkeypatch, capsys):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    consolidated()
    assert not capsys.readouterr().err.strip()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    consolidated()
    assert "Consolidating old" in capsys.readouterr().err


def test_importing_loads_no_heavy_library_and_no_other_package():
    code = "import sys, densecl; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"torchvision", "timm", "segmentation_models_pytorch", "matplotlib", "numba", "torch._dynamo"}
    assert not loaded & (heavy | {"densecl_plugins", "densecl_adapters", "densecl_benchmarks"})
