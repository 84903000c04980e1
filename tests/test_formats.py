"""Files of format 1, which every later release must open. Never write them again: add a folder for a new format."""

import json
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import torch
from safetensors.torch import load_file

import densecl
from densecl import testing
from densecl_adapters import FCN8s
from tiny import assert_near

FOLDER = Path(__file__).parent / "fixtures" / "format-1"
METHODS = ("distill", "ewc", "l2", "mas", "si", "rwalk", "replay", "gem", "agem", "gss", "features", "mib", "plop")


def small_learner():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.Conv2d(2, 3, 1))
    options = {name: {} if "gem" in name else {"strength": 1} for name in METHODS}
    return densecl.wrap(model, {"old": densecl.Head("2", background=0)}, options)


def observed(cl, x, y):

    with torch.no_grad():
        found = cl.eval()(x)
        cl.loss(y)
    return found | cl.terms


def test_a_checkpoint_of_format_1_opens_whole():
    cl, wanted = small_learner(), load_file(FOLDER / "expected.safetensors")
    cl.load(FOLDER / "learner.safetensors")
    assert [(head.name, head.channels, head.grown_from) for head in cl.heads.values()] == [
        ("old", 4, 3),
        ("depth", 1, None),
    ]
    found = observed(cl, wanted.pop("x"), wanted.pop("y"))
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert_near(found[name], values)
    stored, state = load_file(FOLDER / "learner.safetensors"), cl.state_dict()
    assert state.keys() == stored.keys()
    for name, values in stored.items():
        if name.endswith("/index"):
            assert json.loads(bytes(state[name].tolist())) == json.loads(bytes(values.tolist()))
        elif "manifest" not in name:
            assert torch.equal(state[name], values)


def assert_as_recorded(cl, wanted):
    found = observed(cl, wanted.pop("x"), wanted.pop("y"))
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert_near(found[name], values)


def expected(folder, name):
    stored = load_file(FOLDER / folder / "expected.safetensors")
    return {key.removeprefix(f"{name}/"): each for key, each in stored.items() if key.startswith(f"{name}/")}


@pytest.mark.parametrize("name", METHODS)
def test_each_methods_state_opens_and_trains_on_as_it_did(name, tmp_path):
    wanted = expected("methods", name)
    resumed = {key.removeprefix("resumed/"): wanted.pop(key) for key in list(wanted) if key.startswith("resumed/")}
    migrated, cl = testing.learner(name), densecl.wrap(testing.learner(name).model)
    migrated.load(FOLDER / "methods" / f"{name}.safetensors")
    migrated.save(tmp_path / "format-2")
    cl.load(tmp_path / "format-2")
    assert_as_recorded(cl, wanted)
    testing.train(cl.train(), testing.batches("segmentation", 3, [0, 3]))
    for key, weight in cl.named_parameters():
        assert_near(weight, resumed[key])


BRANCHED = {
    "fcn8s": lambda: FCN8s(3, pretrained=False, width=1 / 24),
    "linknet": lambda: smp.Linknet("tu-test_resnet", encoder_weights=None, classes=3),
}


@pytest.mark.parametrize("name", BRANCHED)
def test_a_side_branch_that_was_trained_and_then_grown_opens(name, tmp_path):
    migrated, again = densecl.wrap(BRANCHED[name]()), densecl.wrap(BRANCHED[name]())
    migrated.load(FOLDER / "branch" / f"{name}.safetensors")
    migrated.save(tmp_path / "format-2")
    again.load(tmp_path / "format-2")
    for cl in (migrated, again):
        assert (cl.added["new"].shape["width"], cl.heads["new"].channels, cl.heads["new"].grown_from) == (8, 5, 3)
        assert_as_recorded(cl, expected("branch", name))


def test_a_response_store_of_format_1_opens_whole():
    cl, x = (
        densecl.wrap(small_learner().model, {"old": "2"}, "distill"),
        load_file(FOLDER / "expected.safetensors")["x"],
    )
    cl.model.load_state_dict(load_file(FOLDER / "teacher.safetensors"))
    cl.consolidate()
    responses = cl.record(path=FOLDER / "responses")
    cl(x)
    assert abs(cl.penalty()) < 1e-6
    assert (len(responses), responses.hits, responses.misses) == (2, 2, 0)
