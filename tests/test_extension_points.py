"""Hook dispatch, head kinds from outside the core, wider inputs, and what the core must not know or touch."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import densecl
from densecl import DenseCLError, PluginError, testing
from densecl.extend import Comparison
from densecl_adapters import FCN8s
from densecl_plugins.capacity.side_branch import ADAM_PACE
from tiny import Net, assert_near, assert_same_state, consolidated, disturb, images, masks, state_of, train


def noting(name, calls, **options):
    def penalty(self):
        calls.append(name)
        return torch.tensor(float(len(calls)))

    return type(name, (densecl.Regularizer,), {"penalty": densecl.hookimpl(**options)(penalty)})()


def test_tryfirst_and_trylast_change_the_order_that_wrap_was_given():
    calls = []
    cl = consolidated(
        [noting("a", calls, trylast=True), noting("b", calls), noting("c", calls), noting("d", calls, tryfirst=True)]
    )
    cl.penalty()
    assert calls == ["d", "b", "c", "a"]
    assert cl.terms == {"d": 1, "b": 2, "c": 3, "a": 4}


class Doubling(densecl.Regularizer):
    @densecl.hookimpl(wrapper=True)
    def penalty(self):
        return [2 * term for term in (yield)]


class Adding(densecl.Regularizer):
    @densecl.hookimpl(wrapper=True)
    def penalty(self):
        return [*(yield), torch.tensor(10.0)]


class Failing(densecl.Regularizer):
    @densecl.hookimpl(wrapper=True)
    def penalty(self):
        yield
        raise ValueError("on purpose")


def test_a_wrapper_sees_and_changes_the_other_terms():
    calls = []
    doubled = consolidated([noting("a", calls), Doubling(), noting("b", calls)])
    assert (doubled.penalty(), doubled.terms) == (6, {"a": 2, "b": 4})
    added = consolidated([noting("a", []), Adding()])
    assert (added.penalty(), added.terms["a"]) == (11, 1)
    with pytest.raises(PluginError, match="'failing' failed in penalty: ValueError"):
        consolidated(["l2", Failing()]).penalty()


def test_a_provider_hook_can_be_wrapped(request):
    request.addfinalizer(densecl._plugins.registry.registry.cache_clear)

    class Renaming:
        @densecl.hookimpl(wrapper=True)
        def densecl_find_head(self):
            return densecl.Head((yield).module, "multilabel")

    densecl.register(Renaming)
    assert densecl.wrap(FCN8s(3, False, 1 / 32)).heads["main"].kind == "multilabel"


def test_an_optimizer_of_another_model_is_looked_at_once(monkeypatch):
    cl, other = consolidated(), nn.Linear(2, 2)
    optimizer, looks = torch.optim.SGD(other.parameters()), []
    optimizer.step()
    module = densecl._learner.step.optimizers
    monkeypatch.setattr(module, "parameter_ids", lambda each, ids=module.parameter_ids: looks.append(1) or ids(each))
    optimizer.step()
    assert not looks
    optimizer.add_param_group({"params": list(cl.parameters())})
    cl(images())["old"].sum().backward()
    with pytest.warns(UserWarning, match="did not ask for the penalty"):
        optimizer.step()


def test_the_core_names_no_method_and_no_model_family():
    names = {*densecl.regularizers(), "segmentation_models_pytorch", "smp", "timm", "monai", "transformers", "peft"}
    pattern = re.compile(rf"\b({'|'.join(names - {'features', 'l2'})}|side.?branch|accelerate|lightning)\b", re.I)
    for path in Path(densecl.__file__).parent.rglob("*.py"):
        text = re.sub(r">>> .*", "", path.read_text(encoding="utf-8"))  # examples may
        assert path.name == "_compat.py" or not pattern.search(text), (path, pattern.search(text))


def test_a_missing_extra_gives_the_command_and_the_demo_needs_none(tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys("segmentation_models_pytorch timm torchvision jinja2 filelock lightning".split()))
import pytest, densecl
from typer.testing import CliRunner
from densecl_benchmarks.cli import app
assert CliRunner().invoke(app, ["demo", "--steps=1"]).exit_code == 0
for command in (["bench", "rotation", "--data=."], ["speed"]):
    assert 'pip install ".[bench]"' in CliRunner().invoke(app, command).output
with pytest.raises(densecl.DenseCLError, match=r'pip install ".\\[lightning]"'):
    import densecl_adapters.lightning
"""
    assert not subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode


@given(st.floats(1e-3, 1e3), st.floats(1e-3, 1e3))
def test_scale_invariant_depth_matches_its_formula_at_any_scale(ours, theirs):
    head = densecl.wrap(Net(1), {"far": densecl.Head("head", "scale-invariant-depth")}).heads["far"]
    prediction, target = 0.5 + torch.rand(2, 2, 1, 4, 5, dtype=torch.float64)
    target[0, 0, :2] = 0
    pairs = [(p[t > 0], t[t > 0]) for p, t in zip(prediction, target, strict=True)]
    wanted = torch.cat([(p / p.mean() - t / t.mean()).abs() for p, t in pairs]).mean()
    assert_near(densecl.supervised_loss(head, ours * prediction, theirs * target), wanted, 1e-9)
    assert head.rules.divergence(ours * prediction, theirs * prediction, Comparison()) < 1e-20


def test_a_kind_and_a_capacity_that_cannot_serve_are_refused():
    cl = consolidated()
    for options, message in [
        ({"kind": "scale-invariant"}, "Did you mean 'scale-invariant-depth'"),
        ({"capacity": "side"}, "Unknown capacity 'side'"),
        ({"capacity": nn.Conv2d}, "subclass of densecl.Capacity"),
        ({"capacity": "side-branch", "kind": "classification"}, "cannot serve"),
        ({"capacity": "side-branch", "copy": True}, "cannot be combined"),
    ]:
        with pytest.raises(DenseCLError, match=message):
            cl.add_head("new", 3, **options)
    assert list(cl.heads) == ["old"]


def test_a_new_branch_takes_longer_steps_under_adam_until_it_is_consolidated():
    cl, x = densecl.wrap(FCN8s(3, False, 1 / 8), regularizers="l2"), torch.randn(2, 3, 32, 32)
    cl.consolidate()
    cl.add_head("new", 2)
    weight = cl.added["new"].offset.weight
    for pace in (ADAM_PACE, 1):
        before = weight.detach().clone()
        train(cl, torch.optim.Adam(cl.parameters(), 1e-4), x, torch.zeros(2, 32, 32), steps=1)
        assert (weight - before).abs().max().item() == pytest.approx(pace * 1e-4, rel=0.01)
        cl.consolidate()


@pytest.mark.parametrize("name", densecl.regularizers())
def test_every_method_goes_on_over_two_wider_inputs(name):
    cl = testing.consolidated(name)
    for bands in (4, 6):
        cl.add_input(bands - cl.model[0][0].in_channels)
        data = [
            (torch.cat([x, y[:, None].expand(-1, bands - 3, -1, -1)], 1), y)
            for x, y in testing.batches("segmentation", 2)
        ]
        testing.train(cl, 2 * data)
        assert cl.model[0][0].weight[:, bands - 1].any()
        fresh = testing.examples.reloaded(cl, testing.learner(name))
        for each in (cl, fresh):
            testing.train(each, data)
        assert_near(fresh.model[0][0].weight, cl.model[0][0].weight)
        cl.consolidate(data)


def test_a_frozen_stem_trains_only_its_new_bands_and_an_attached_optimizer_follows():
    cl = consolidated()
    cl.model.body.requires_grad_(False)
    optimizer = torch.optim.AdamW(cl.model.head.parameters(), 0.1)
    cl.attach(optimizer)
    before = cl.model.body[0].weight.clone()
    cl.add_input(1)
    train(cl, optimizer, torch.randn(4, 4, 6, 5), masks())
    assert torch.equal(cl.model.body[0].weight[:, :3], before)
    assert cl.model.body[0].weight[:, 3].all()


def test_an_optimizer_from_before_add_input_is_an_error():
    cl = consolidated()
    optimizer = torch.optim.Adam(cl.parameters())
    cl.add_input(1)
    with pytest.raises(DenseCLError, match="no optimizer updates"):
        train(cl, optimizer, torch.randn(4, 4, 6, 5), masks())


def test_recorded_responses_still_serve_a_wider_input():
    cl, x = consolidated(), images()
    responses = cl.record([x])
    cl.add_input(1)
    cl(torch.cat([x, x[:, :1]], 1))
    cl.penalty()
    assert (responses.hits, responses.misses) == (4, 0)


class Denoiser(Net):
    def forward(self, x):
        return x + super().forward(x)


class Brightening(Net):
    def forward(self, x):
        return super().forward(x - x.mean(1, keepdim=True))


@pytest.mark.parametrize(("model", "cause"), [(Denoiser, "then fails"), (Brightening, "would change its predictions")])
def test_an_input_that_cannot_widen_is_refused_and_stays(model, cause):
    cl = consolidated(model=model())
    before = state_of(cl)
    with pytest.raises(DenseCLError, match=cause):
        cl.add_input(1)
    assert_same_state(cl.state_dict(), before)
    assert cl(images())["old"].isfinite().all()


def segformer():
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=3, **sizes))


def dpt():
    backbone = transformers.Dinov2Config(
        hidden_size=8,
        num_hidden_layers=4,
        num_attention_heads=1,
        image_size=28,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    sizes = {"reassemble_hidden_size": 8, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8, "head_hidden_size": 8}
    return transformers.DepthAnythingForDepthEstimation(
        transformers.DepthAnythingConfig(backbone_config=backbone, **sizes)
    )


@pytest.mark.parametrize(
    "create", [segformer, dpt, lambda: smp.Unet("tu-test_resnet", encoder_weights=None, classes=3)]
)
def test_a_wider_model_opens_with_from_pretrained(create, tmp_path):
    cl, x = densecl.wrap(create().eval(), trained=False), torch.randn(1, 5, 224, 224)
    cl.add_input(2)
    disturb(cl, 0.01)
    cl.unwrap().save_pretrained(tmp_path)
    opened = type(cl.model).from_pretrained(tmp_path).eval()
    assert_near(densecl.wrap(opened)(x)["main"], cl(x)["main"])
