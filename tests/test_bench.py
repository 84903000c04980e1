"""`densecl bench` on tiny folders: what it writes, what it reuses, and what it refuses."""

import csv
import json
import math
import os
import re
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.torch
import segmentation_models_pytorch as smp
import torch

import densecl
import folders
from densecl_benchmarks import bench as command
from densecl_benchmarks import training
from densecl_benchmarks.bench import Options, methods, networks
from densecl_benchmarks.bench import run as runs
from densecl_benchmarks.data.loading import load
from densecl_benchmarks.evaluation import Score, score
from densecl_benchmarks.scenario import Recipe, built_in, read_scenario
from test_cli import run
from tiny import assert_same_state, with_slow

ARCH = "pspnet:tu-test_resnet"
SCENARIO = """
title = "<b>Mine</b>"
compare = ["=weak", "multitask"]
rates = [1]

[training]
size = [32, 32]
batch = 4

[methods."=weak"]
regularizers = { ewc = { strength = 1 } }

[[tasks]]
name = "colours"
reader = "masks"
classes = ["<script>", "$\\\\x$", "blue"]
steps = 12

[[tasks]]
name = "depth"
reader = "depth"
scale = 1000
epochs = 2

[[tasks]]
name = "again"
reader = "masks"
classes = ["<script>", "$\\\\x$", "blue"]
copy = "colours"
steps = 3
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    folders.learnable(root)
    (root / "mine.toml").write_text(SCENARIO)
    return root


def bench(name, chosen):
    return command.bench(name, chosen)[""]


def options(data, out, **changes):
    return Options(data, out, **{"architectures": [ARCH], "pretrained": False, "forward_transfer": False} | changes)


def count_steps(monkeypatch, kill_at=None):
    taken, step = [], training.Training._step

    def counted(self, batch, *rest):
        if len(taken) == kill_at:
            raise KeyboardInterrupt
        taken.append(next(iter(batch)))
        step(self, batch, *rest)

    monkeypatch.setattr(training.Training, "_step", counted)
    return taken


def test_a_users_scenario_gives_results_a_report_and_checkpoints(data, tmp_path, monkeypatch):
    taken = count_steps(monkeypatch)
    command = ["bench", data / "mine.toml", "--data", data, "--arch", ARCH, "--no-pretrained", "--out", tmp_path]
    run(*command, "--seeds", 0, 1)
    # Once a seed, and one epoch before each of multitask's.
    assert taken.count("colours") == 2 * (12 + 2 * 2 + 2 * 2)
    results = json.loads((tmp_path / "mine/results.json").read_text())
    by_method = {entry["method"]: entry for entry in results["runs"] if entry["seed"] == 0}
    assert list(by_method) == ["finetune", "frozen", "=weak", "multitask"]
    assert by_method["finetune"]["summary"]["learned"] == by_method["frozen"]["summary"]["kept"] == 100
    assert "forward transfer" in by_method["=weak"]["summary"]

    cl = densecl.wrap(smp.PSPNet("tu-test_resnet", None, classes=3), {"colours": "segmentation_head"}, ["ewc"])
    cl.load(tmp_path / by_method["=weak"]["checkpoint"])
    scenario = read_scenario(str(data / "mine.toml"))
    depth = load(scenario.tasks[1], data, scenario.training, tmp_path / "cache")
    assert score(cl, "depth", depth.val).value == pytest.approx(by_method["=weak"]["outcome"]["scores"][2][1]["value"])

    page = (tmp_path / "mine/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>Mine" not in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    with (tmp_path / "mine/results.csv").open(encoding="utf-8") as file:
        assert {row["method"] for row in csv.DictReader(file)} == {"finetune", "frozen", "'=weak", "multitask"}

    taken.clear()
    run(*command, "--seeds", "1,0", "--method", "multitask")
    assert "colours" not in taken


def test_a_killed_run_resumes_to_the_same_weights(data, tmp_path, monkeypatch):
    def weights(out):
        results = bench(str(data / "mine.toml"), options(data, tmp_path / out, methods=["default"]))
        return safetensors.torch.load_file(tmp_path / out / results.runs[-1].checkpoint)

    monkeypatch.setitem(methods.METHODS, "finetune", methods.METHODS["frozen"])
    monkeypatch.setattr(runs, "SAVE_EVERY", 0)
    with monkeypatch.context() as patch:
        whole = count_steps(patch)
        unbroken = weights("unbroken")
    for kill_at in (5, len(whole) - 5 - 5, 3):  # in the first task, then in each of the last run's
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            count_steps(patch, kill_at)
            weights("killed")
    rest = count_steps(monkeypatch)
    assert_same_state(weights("killed"), unbroken)
    assert rest == ["again"] * 2


@pytest.mark.parametrize(("best", "count"), [(6e-4, 3), (2e-4 / 3, 5), (6e-3, 5)])
def test_every_method_chooses_from_the_same_rates_on_held_out_images(data, tmp_path, monkeypatch, best, count):
    def scored(self, label):
        """The validation split would favour the highest rate."""
        held_out = len(self.tasks[0].train) < len(list((data / "train" / "images").iterdir()))
        value = 1 / (1 + abs(math.log(self.rate / best))) if held_out else self.rate
        row = [Score(value, {}), Score(1 / value, {}), Score(value, {})]
        return runs.Outcome([row[:1], row[:2], row])

    monkeypatch.setattr(runs.Run, "outcome", scored)
    monkeypatch.setattr(runs.Run, "predictions", lambda self: {})
    monkeypatch.setattr("densecl_benchmarks.bench.report.write", lambda *_: None)
    chosen = options(data, tmp_path, methods=["default", "offline", "ewc", "ewc@2"], rates=[1, 3, 10])
    *shared, fixed = bench(str(data / "mine.toml"), chosen).runs
    assert [entry.learning_rate for entry in shared] == pytest.approx([best] * 5)
    assert {len(entry.tried) for entry in shared} == {count}
    assert (fixed.learning_rate, fixed.tried) == (4e-4, {})


def test_controls_have_the_same_capacity_and_shares_are_reported(data, tmp_path):
    (tmp_path / "short.toml").write_text(re.sub(r"steps = \d+|epochs = 2", "steps = 1", SCENARIO))
    names = ["frozen+branch", "finetune+branch", "offline+branch", "checkpoint"]
    results = bench(str(tmp_path / "short.toml"), options(data, tmp_path, architectures=["plain-unet"], methods=names))
    for entry in results.runs:
        keys = safetensors.torch.load_file(tmp_path / entry.checkpoint)
        assert ("added.depth.lateral.0.0.weight" in keys) == (entry.method in names)
    assert results.runs[3].summary["share of finetune+branch"] == 100
    assert "share of offline+branch" in (tmp_path / "short/report.html").read_text(encoding="utf-8")


def test_domains_are_split_by_time_and_their_gain_is_reported(tmp_path):
    for index, name in enumerate([*(f"day{each}" for each in range(4)), *(f"dusk{each}" for each in range(9))]):
        for split in ("train", "val")[: 2 if index < 4 else 1]:
            folders.save(tmp_path / split / "images" / f"{name}.png", folders.photo(index))
            folders.save(tmp_path / split / "masks" / f"{name}.png", folders.stripes(0, 1))
    (tmp_path / "two.toml").write_text("""
single_head = true
rates = [1]
training = { size = [32, 32], batch = 2 }
every_task = { reader = "masks", classes = ["a", "b"], steps = 6 }
tasks = [{ name = "day", files = "!dusk*" }, { name = "dusk", files = "dusk*", last = 2 }]
""")
    scenario = read_scenario(str(tmp_path / "two.toml"))
    day, dusk = (load(each, tmp_path, scenario.training, tmp_path / "cache") for each in scenario.tasks)
    assert [list(each.rows) for each in (day.train, dusk.train, dusk.val)] == [[0, 1, 2, 3], [4, 5, 6, 7], [11, 12]]
    foggy = load(msgspec.structs.replace(day.task, shift="fog"), tmp_path, scenario.training, tmp_path / "cache")
    assert foggy.train.tensors()[0].std() < 0.7 * day.train.tensors()[0].std()
    tuned, _, joint = bench(str(tmp_path / "two.toml"), options(tmp_path, tmp_path / ".out", methods=["offline"])).runs
    [before], (ours, theirs) = tuned.outcome.unlearned, (each.learned_scores()[1] for each in (tuned, joint))
    assert tuned.summary["share of offline's gain"] == pytest.approx(100 * (ours - before) / (theirs - before))


def test_own_weights_take_the_place_of_the_first_task(data, tmp_path, monkeypatch):
    safetensors.torch.save_model(smp.PSPNet("tu-test_resnet", None, classes=3), tmp_path / "own.safetensors")
    taken = count_steps(monkeypatch)
    chosen = options(data, tmp_path, methods=["frozen"], weights=tmp_path / "own.safetensors")
    bench(str(data / "mine.toml"), chosen)
    assert set(taken) == {"depth", "again"}
    with pytest.raises(densecl.DenseCLError, match=r"own\.safetensors"):
        bench(str(data / "mine.toml"), options(data, tmp_path, architectures=["fpn"], weights=chosen.weights))


@pytest.mark.parametrize(
    "change", with_slow(["nothing", "normalisation", "data", "weights"], ["normalisation", "weights"])
)
def test_a_finished_run_is_reused_only_if_nothing_has_changed(change, tmp_path, monkeypatch):
    def overwrite_unnoticed(path):
        status, stored = path.stat(), bytearray(path.read_bytes())
        stored[-4 if path == weights else -5] ^= 1  # a weight's last digit, or a PNG's closing chunk
        path.write_bytes(stored)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    folders.learnable(tmp_path)
    (tmp_path / "mine.toml").write_text(SCENARIO)
    weights = tmp_path / "weights.safetensors"
    safetensors.torch.save_model(smp.PSPNet("tu-test_resnet", encoder_weights=None, classes=3), str(weights))
    chosen = options(tmp_path, tmp_path / "out", methods=["finetune"], weights=weights)
    first = bench(str(tmp_path / "mine.toml"), chosen).runs[-1].checkpoint
    if change == "normalisation":
        monkeypatch.setattr("densecl_benchmarks.data.samples.MEAN", torch.zeros(3, 1, 1))
    elif change != "nothing":
        overwrite_unnoticed(weights if change == "weights" else min((tmp_path / "train" / "masks").iterdir()))
    assert (bench(str(tmp_path / "mine.toml"), chosen).runs[-1].checkpoint == first) == (change == "nothing")


def test_the_thesis_preset_and_balances(data, tmp_path):
    (tmp_path / "sweep.toml").write_text("balances = [0.1, 0.9]\n" + SCENARIO)
    chosen = options(data, tmp_path, methods=["ewc"], thesis=True, recipe={"size": (32, 32), "learning_rate": 1e-6})
    results = bench(str(tmp_path / "sweep.toml"), chosen)
    assert [entry.label for entry in results.runs[2:]] == ["ewc, balance 0.1", "ewc, balance 0.9"]
    assert (results.recipe.optimizer, results.recipe.rotation, results.recipe.summed) == ("sgd", 10, True)
    held = [name for name in safetensors.torch.load_file(tmp_path / results.runs[2].checkpoint) if "/anchor/" in name]
    assert held and not any("head" in name or "added" in name for name in held)


def test_a_diverged_run_is_reported_and_the_others_go_on(data, tmp_path):
    chosen = options(data, tmp_path, methods=["l2"], recipe={"optimizer": "sgd", "learning_rate": 1e9})
    results = bench(str(data / "mine.toml"), chosen)
    assert [entry.outcome.diverged for entry in results.runs[1:]] == [False, True]
    assert "1 of 1 diverged" in (tmp_path / "mine/report.html").read_text(encoding="utf-8")


def test_class_folders_run_on_a_classifier(tmp_path):
    for index, name in enumerate(f"{split}/{label}" for split in ("train", "val") for label in "abcd"):
        folders.save(tmp_path / name / "0.png", folders.photo(index))
    tasks = [
        f'[[tasks]]\nname = "{keep}"\nreader = "classes"\nkeep = {list(keep)}\nsteps = 2\n' for keep in ("ab", "cd")
    ]
    (tmp_path / "split.toml").write_text("rates = [1]\n" + "".join(tasks))
    results = bench(str(tmp_path / "split.toml"), options(tmp_path, tmp_path / "out"))
    assert [(task.measure, task.classes) for task in results.tasks] == [
        ("accuracy", list("ab")),
        ("accuracy", list("cd")),
    ]
    assert results.runs[-1].outcome.scores[1][1].value in (0, 50, 100)


@pytest.mark.parametrize(
    ("old", "new", "arguments", "message"),
    [
        ("steps = 12", "stpes = 12", [], "unknown field `stpes`"),
        ("steps = 12", 'steps = "12"', [], "$.tasks[0].steps"),
        ("steps = 12", "steps = ", [], "line 17"),
        ("scale = 1000", "", [], "give `scale`"),
        ('copy = "colours"', 'copy = "depth"', [], "needs the same classes"),
        ("strength = 1", "strenght = 1", [], "strenght"),
        ("", "", ["--method", "ewk"], "Did you mean 'ewc'"),
        ("", "", ["--arch", "psp_net"], "Did you mean 'pspnet'"),
        ("", "", ["--optimizer", "adam"], "'adam'"),
    ],
)
def test_mistakes_are_named_before_any_training(data, tmp_path, old, new, arguments, message):
    (tmp_path / "bad.toml").write_text(SCENARIO.replace(old, new))
    assert message in run("bench", tmp_path / "bad.toml", "--data", data, "--out", tmp_path, *arguments, status=1)
    assert not (tmp_path / "runs").exists()


def test_a_scenario_saved_on_windows_is_the_same(data, tmp_path):
    (tmp_path / "windows.toml").write_bytes(SCENARIO.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_scenario(str(tmp_path / "windows.toml")) == read_scenario(str(data / "mine.toml"))


def test_built_in_scenarios_are_valid_and_documented():
    page = (Path(__file__).parents[1] / "docs" / "bench.md").read_text(encoding="utf-8")
    for name in built_in():
        scenario = read_scenario(name)
        assert all(methods.find_method(each, {}, thesis=False) for each in scenario.compare)
        assert f"`{name}`" in page
    assert all(f"`{field.name}`" in page for field in msgspec.structs.fields(Recipe))


def test_a_matrix_convolution_is_a_convolution():
    layer, features = torch.nn.Conv2d(3, 5, 7, padding=3), torch.randn(2, 3, 3, 4)
    wanted = layer(features)
    layer.__class__ = networks.MatrixConvolution
    torch.testing.assert_close(layer(features), wanted)


def test_thirteen_bands(tmp_path):
    folders.learnable(tmp_path)
    for number, path in enumerate(sorted(tmp_path.glob("*/images/*.png"))):
        np.save(path.with_suffix(".npy"), np.random.default_rng(number).integers(4096, size=(32, 32, 13)))
        path.unlink()
    (tmp_path / "mine.toml").write_text(SCENARIO)
    results = bench(str(tmp_path / "mine.toml"), options(tmp_path, tmp_path / "out", methods=["finetune"]))
    state = safetensors.torch.load_file(tmp_path / "out" / results.runs[-1].checkpoint)
    assert state["model.encoder.model.conv1.0.weight"].shape[1] == 13
