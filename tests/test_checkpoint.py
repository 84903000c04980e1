"""Saving and loading."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import densecl
from densecl import DenseCLError
from tiny import HEADS, Net, assert_same_state, consolidated, disturb, images, masks, state_of, train

METHODS = ("distill", "ewc", "l2")


def eventful():
    """Added, copied and grown heads, some of them grown since the teacher was made."""
    cl = consolidated(METHODS)
    cl.add_head("depth", 1, kind="regression", ignore_index=0)
    disturb(cl)
    cl.consolidate([images()])
    cl.add_head("twin", 3, copy=True)
    cl.add_classes("old", 2)
    disturb(cl, seed=2)
    cl.consolidate([images()], head="twin")
    cl.add_classes("old", 1)
    cl.add_classes("twin", 1)
    disturb(cl, seed=3)
    return cl


def carry_on(cl):
    torch.manual_seed(5)
    train(cl, torch.optim.SGD(cl.parameters(), 0.05, momentum=0.9), images(), masks(classes=4), steps=3)
    cl.consolidate([images()], head="twin")
    return cl.state_dict()


def test_a_new_process_resumes_to_the_same_weights(tmp_path):
    cl = eventful()
    cl.save(tmp_path / "before")
    code = (
        "import sys; from test_checkpoint import *; cl = densecl.wrap(Net(), HEADS, METHODS);"
        "cl.load(sys.argv[1] + '/before'); carry_on(cl); cl.save(sys.argv[1] + '/after')"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parent, check=True)
    assert_same_state(load_file(tmp_path / "after"), carry_on(cl))


def test_state_dict_carries_the_same_even_inside_another_module():
    cl, fresh = eventful(), densecl.wrap(Net(), HEADS, METHODS)
    random_state = torch.get_rng_state()
    nn.ModuleDict({"net": fresh}).load_state_dict(nn.ModuleDict({"net": cl}).state_dict())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert fresh.heads == cl.heads
    assert_same_state(carry_on(fresh), carry_on(cl))


def test_loading_an_earlier_state_takes_protection_away_again(tmp_path):
    cl = densecl.wrap(Net(), HEADS)
    cl.save(tmp_path / "state")
    before = state_of(cl)
    cl.consolidate([images()])
    cl.load(tmp_path / "state")
    assert_same_state(cl.state_dict(), before)


def test_tied_weights_and_a_head_of_ones_own(tmp_path):
    def create():
        model = Net()
        model.again = model.body
        return densecl.wrap(model, HEADS)

    cl, fresh = create(), create()
    cl.consolidate([images()])
    cl.add_head("own", 2, module=nn.Conv2d(4, 2, 3, padding=1))
    cl.save(tmp_path / "state")
    with pytest.raises(DenseCLError, match=r"add_head\('own'"):
        fresh.load(tmp_path / "state")
    fresh.add_head("own", 2, module=nn.Conv2d(4, 2, 3, padding=1))
    fresh.load(tmp_path / "state")
    assert_same_state(fresh.state_dict(), cl.state_dict())


def newer(path):
    state = load_file(path)
    manifest = json.loads(bytes(state["densecl.manifest"].tolist())) | {"format": 2}
    state["densecl.manifest"] = torch.tensor(list(json.dumps(manifest).encode()), dtype=torch.uint8)
    save_file({name: tensor.clone() for name, tensor in state.items()}, path)


def wider():
    model = Net()
    model.body[0] = nn.Conv2d(3, 4, 5, padding=2)
    return model


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "truncated"),
        (lambda path: torch.save(Net(), path), "not written by densecl"),
        (lambda path: save_file(Net().state_dict(), path), "not a checkpoint of a densecl learner"),
        (Path.unlink, "Could not open"),
        (newer, "format 2"),
        (lambda path: consolidated(["l2"]).save(path), "regularizers"),
        (lambda path: consolidated(METHODS, wider()).save(path), r"body\.0\.weight is \(4, 3, 5, 5\)"),
        (lambda path: consolidated(METHODS, Net(7)).save(path), "7 channels"),
        (lambda path: consolidated(METHODS, heads={"other": "head"}).save(path), "'other'"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(damage, message, tmp_path):
    eventful().save(tmp_path / "state")
    damage(tmp_path / "state")
    cl = consolidated(METHODS)
    before = state_of(cl)
    with pytest.raises(DenseCLError, match=message):
        cl.load(tmp_path / "state")
    assert_same_state(cl.state_dict(), before)
