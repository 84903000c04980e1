"""Kills, new processes and long runs."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import densecl
from densecl import testing
from tiny import assert_same_state

HERE = Path(__file__).parent


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_lose_nothing_that_was_complete(kills, tmp_path):
    command = [sys.executable, HERE / "killed.py", tmp_path, str(kills)]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=one_thread, capture_output=True, text=True, timeout=600)
    assert not done.returncode, done.stderr


def carry_on(cl):
    torch.manual_seed(1)
    testing.train(cl, data := 3 * testing.batches("segmentation", 2, [0, 3]))
    cl.consolidate(data)
    return cl


def test_every_method_resumes_in_a_new_process(tmp_path):
    learners = {name: testing.consolidated(name) for name in densecl.regularizers()}
    for name, cl in learners.items():
        cl.add_classes("old", 1)
        testing.train(cl, testing.batches("segmentation", 3, [0, 3]))
        cl.save(tmp_path / name)
    code = """
from test_endurance import *
for path in list(Path(sys.argv[1]).iterdir()):
    cl = testing.learner(path.name)
    cl.load(path)
    carry_on(cl).save(path)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=HERE, check=True)
    for name, cl in learners.items():
        resumed = testing.learner(name)
        resumed.load(tmp_path / name)
        assert_same_state(resumed.state_dict(), carry_on(cl).state_dict())


@pytest.mark.parametrize("tasks", [10, pytest.param(50, marks=pytest.mark.slow)])
def test_many_tasks_hold_no_more_tensors_or_hooks_than_five(tasks):
    options = {name: {"capacity": 8} if name in ("replay", "agem", "gss") else {} for name in densecl.regularizers()}
    del options["gem"]  # it takes a gradient for each task in its memory
    cl, held = densecl.wrap(testing.learner("l2").model, {"old": "1"}, options), []
    for task in range(1, tasks + 1):
        testing.train(cl, data := testing.batches("segmentation", task))
        cl.consolidate(data)
        if task in (5, tasks):
            gc.collect()
            hooks = sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in cl.modules())
            held.append((sum(type(each) is torch.Tensor for each in gc.get_objects()), hooks))
    assert all(weight.abs().max() < 3 for weight in cl.parameters())
    assert held[1][0] <= held[0][0] and held[1][1] == held[0][1]


def test_importing_loads_no_heavy_library():
    heavy = [
        "torchvision",
        "timm",
        "matplotlib",
        "scipy",
        "numba",
        "triton",
        "transformers",
        "lightning",
        "rich",
        "torch._dynamo",
    ]
    code = f"import sys, densecl; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
