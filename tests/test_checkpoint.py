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
    manifest = json.loads(bytes(state["densecl.manifest"].tolist())) | {"format": 3}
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
        (newer, "format 3"),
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


def test_a_bare_wrap_takes_the_files_heads_regularizers_and_options_unless_it_names_its_own(tmp_path):
    options = {"features": {}, "distill": {"temperature": 3}, "ewc": {"strength": 7, "samples": 2}}
    cl, x = (
        consolidated(options, heads={"street": densecl.Head("head", background=1)}, norm="live", balance=0.3),
        images(),
    )
    cl.regularizers["ewc"].strength = 9
    cl.add_head("new", 3)
    disturb(cl)
    cl.save(tmp_path / "state")
    bare, named = densecl.wrap(Net()), densecl.wrap(Net(), None, options | {"distill": {}, "ewc": {"strength": 1}})
    for each in (bare, named):
        each.load(tmp_path / "state")
    assert (repr(bare.regularizers), bare.heads) == (repr(cl.regularizers), cl.heads)
    ewc = named.regularizers["ewc"]
    assert (ewc.strength, ewc.samples, named.regularizers["distill"].temperature) == (1, 2, 3)
    assert_same_state(*map(carry_on_with, (bare, cl), (x, x), strict=True))


def carry_on_with(cl, x):
    train(cl, torch.optim.SGD(cl.parameters(), 0.05), x, x.argmax(1))
    return cl.state_dict()


def test_an_option_that_json_cannot_hold_must_be_given_again(tmp_path):
    class Shaped(densecl.Regularizer):
        def __init__(self, shape=abs):
            self.shape = shape

        def penalty(self):
            return self.shape(torch.zeros(()))

    consolidated([Shaped(torch.sin)]).save(tmp_path / "state")
    densecl.wrap(Net(), HEADS, [Shaped(torch.sin)]).load(tmp_path / "state")
    with pytest.raises(DenseCLError, match="option 'shape'"):
        densecl.wrap(Net(), HEADS, [Shaped()]).load(tmp_path / "state")


def test_any_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    cl, path = consolidated(), tmp_path / "state"
    cl.save(path)
    stored, refused = path.read_bytes(), 0
    places = [*range(120), *range(120, len(stored), 97)]
    for place in places:
        path.write_bytes(stored[:place] + bytes([stored[place] ^ 1 << place % 8]) + stored[place + 1 :])
        fresh = densecl.wrap(Net(), HEADS)
        try:
            fresh.load(path)
            assert_same_state(fresh.state_dict(), cl.state_dict())
        except DenseCLError:
            refused += 1
    assert refused > 0.9 * len(places)  # not those in the name of the checksum


@pytest.mark.parametrize("damage", [b"{", b"[1]", b'{"format": 2}', b'{"format": 1, "heads": [{}]}', b"\xff"])
def test_a_damaged_manifest_is_refused(damage):
    cl = consolidated()
    with pytest.raises(DenseCLError, match="manifest is damaged"):
        cl.load_state_dict(cl.state_dict() | {"densecl.manifest": torch.tensor(list(damage), dtype=torch.uint8)})


def test_the_file_has_the_usual_mode_and_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    cl, usual = consolidated(), tmp_path / "usual"
    usual.touch()
    cl.save(tmp_path / "state")
    assert (tmp_path / "state").stat().st_mode == usual.stat().st_mode

    def full_disk(tensors, path, metadata):
        path.with_name("safetensors-own").touch()
        raise OSError("No space left on device")

    monkeypatch.setattr("densecl._common.files.save_file", full_disk)
    with pytest.raises(DenseCLError, match="No space"):
        cl.save(tmp_path / "state")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["state", "usual"]


def test_meta_tensors_leave_plain_tensors_in_the_state():
    from monai.data import MetaTensor

    x, y = MetaTensor(images()), MetaTensor(masks()[:, None])
    cl = densecl.wrap(Net(), None, ("distill", "ewc", "gss", "plop", "si"), trained=False)
    optimizer = torch.optim.Adam(cl.parameters())
    cl.attach(optimizer)
    for _ in range(2):
        train(cl, optimizer, x, y)
        cl.consolidate([{"image": x, "label": y}])
    assert type(cl.model(x)) is MetaTensor
    assert {type(each) for each in [*cl.state_dict().values(), *cl.terms.values()]} == {torch.Tensor}
