"""Kills `save`, `record`, `bench` and `update` at random moments. A process of its own, so that it can fork safely."""

import itertools
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file

import densecl
import folders
import updates
from densecl._teacher import store
from densecl_benchmarks.bench import Options, bench
from densecl_benchmarks.bench import run as runs
from densecl_benchmarks.storage import replacing
from densecl_benchmarks.update import fitting
from test_bench import ARCH, SCENARIO
from tiny import HEADS, Net, assert_same_state, images

chance = random.Random(0)


def kill(work, within):
    """Whether the kill came before the work was done."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    time.sleep(chance.uniform(0.2, 1) * within)
    os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 1, "the work failed, or did not resume"
    return status != 0


def learner():
    torch.manual_seed(0)
    model = Net()
    model.ballast = torch.nn.Linear(1000, 1000)
    cl = densecl.wrap(model, HEADS, ["distill", "l2"])
    cl.consolidate()
    return cl


def saves(folder, kills):
    cl, path, completed = learner(), folder / "learner.safetensors", folder / "completed"

    def save(number):
        torch.nn.init.constant_(cl.model.ballast.weight, number)
        cl.save(path)
        with replacing(completed) as partial:
            partial.write_text(str(number))

    save(0)
    for _ in range(kills):
        assert kill(lambda: list(map(save, itertools.count(int(completed.read_text()) + 1))), 0.15)
        cl.load(path)
        assert cl.model.ballast.weight.unique().item() >= int(completed.read_text())


def records(folder, kills):
    store.SHARD_IMAGES = 4
    cl, data, stored = learner(), images(400).split(2), 0

    def record_for_ever():
        cl.record(itertools.chain(data, map(images, itertools.repeat(2))), folder / "responses")

    for _ in range(kills):
        assert kill(record_for_ever, 0.15)
        stored, before = len(store.Responses(cl._teacher.fingerprint, ["old"], folder / "responses")), stored
        assert stored >= before
    responses = cl.record(data, folder / "responses")
    for x in data:
        cl(x)
        assert abs(cl.penalty()) < 1e-6
    assert (responses.hits, responses.misses) == (400, 0)


def benches(folder, kills):
    folders.learnable(folder)
    (folder / "mine.toml").write_text(SCENARIO)
    runs.SAVE_EVERY = 0

    def weights(out):
        options = Options(folder, folder / out, [ARCH], ["si+replay"], pretrained=False, forward_transfer=False)
        return load_file(folder / out / bench(str(folder / "mine.toml"), options)[""].runs[-1].checkpoint)

    wanted = weights("unbroken")
    start = time.perf_counter()
    weights("timed")
    seconds = time.perf_counter() - start
    for attempt in itertools.count():
        out, finished = f"killed-{attempt}", {}
        for _ in range(kills):
            if not kill(lambda out=out: weights(out), seconds / 6):
                break
            kills -= 1
            now = {path: path.stat().st_mtime_ns for path in (folder / out).glob("runs/*/outcome.json")}
            assert finished.items() <= now.items()
            finished = now
        assert_same_state(weights(out), wanted)
        if not kills:
            return


def updated(folder, kills):
    old, new = (updates.write(folder / name, *updates.scenes(5, count)) for name, count in (("old", 3), ("new", 4)))
    fitting.SAVE_EVERY, fitting.SAVING_SHARE = 0, 0.3

    def result(out):
        updates.update("updates:net", new, folder / out, "--old", old, "--new-classes", steps=8)
        return load_file(folder / out / "learner.safetensors")

    start = time.perf_counter()
    wanted, seconds = result("whole"), time.perf_counter() - start
    for out in (f"broken-{attempt}" for attempt in itertools.count()):
        while kills and kill(lambda out=out: result(out), seconds / 2):
            kills -= 1
        assert_same_state(result(out), wanted)
        if not kills:
            return


if __name__ == "__main__":
    torch.set_num_threads(1)
    for scenario in (saves, records, benches, updated):
        scenario(Path(sys.argv[1]), int(sys.argv[2]))
