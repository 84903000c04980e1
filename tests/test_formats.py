"""Files of format 1, which every later release must open. Never write them again: add a folder for a new format."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import densecl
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
    stored = load_file(FOLDER / "learner.safetensors")
    assert all(torch.equal(values, stored[name]) for name, values in cl.state_dict().items() if "manifest" not in name)
    assert cl.state_dict().keys() == stored.keys()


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
