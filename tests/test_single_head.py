"""Class-incremental and rotation scenarios, and the rendered data for the latter."""

import json
import math

import numpy as np
import pytest
import trimesh
from PIL import Image

import folders
from densecl_benchmarks.bench import Options, bench, command
from densecl_benchmarks.bench.scoring import ALL
from densecl_benchmarks.scenario import read_scenario
from test_bench import ARCH
from test_cli import run

STEPS = """
rates = [1]
single_head = true
disjoint = DISJOINT
tasks = [{ name = "first", keep = ["b"] }, { name = "second", keep = ["d"] }, { name = "third", keep = ["c"] }]
training = { size = [32, 32], batch = 2 }
every_task = { reader = "masks", classes = ["a", "b", "c", "d"], steps = 2 }
"""


@pytest.fixture
def stripes(tmp_path):
    for split in ("train", "val"):
        for index, ids in enumerate(2 * [(0, 1), (1, 3), (1, 2, 3, 255)]):
            folders.save(tmp_path / split / "images" / f"{index}.png", folders.photo(index))
            folders.save(tmp_path / split / "masks" / f"{index}.png", folders.stripes(*ids))
    return tmp_path


@pytest.mark.parametrize(("disjoint", "counts"), [("false", [6, 4, 2]), ("true", [2, 2, 2])])
def test_other_tasks_classes_are_background(stripes, disjoint, counts):
    (stripes / "steps.toml").write_text(STEPS.replace("DISJOINT", disjoint))
    scenario = read_scenario(str(stripes / "steps.toml"))
    tasks = command._orders(scenario, scenario.training, Options(stripes, stripes / "out"))[""]
    assert [len(each.train) for each in tasks] == counts
    assert [(each.head, each.channels, each.own) for each in tasks] == [
        ("first", 2, (0, 1)),
        ("first", 3, (2,)),
        ("first", 4, (3,)),
    ]
    assert list(tasks[2].train.labels()[0, 0, ::8]) == [0, 3, 0, 255]
    assert list(tasks[0].val.labels()[2, 0, ::8]) == [1, 3, 2, 255]


def test_old_new_and_all_are_reported(stripes):
    (stripes / "steps.toml").write_text(STEPS.replace("DISJOINT", "false"))
    methods = ["offline", "multitask", "plop", "default", "exact"]
    options = Options(stripes, stripes / "out", [ARCH], methods, pretrained=False)
    for entry in bench(str(stripes / "steps.toml"), options)[""].runs:
        final = entry.outcome.scores[-1]
        assert [len(each.class_iou) for each in final] == [2, 1, 1]
        assert final[0].measures[ALL] == pytest.approx(np.mean([iou for each in final for iou in each.class_iou]))
    assert "new mIoU" in (stripes / "out/steps/report.html").read_text(encoding="utf-8")


def test_rotation_runs_in_both_orders(tmp_path):
    for index, name in enumerate(f"{label}/{angle:03}.png" for label in "ab" for angle in (0, 5, 10)):
        folders.save(tmp_path / name, folders.photo(index))
    (tmp_path / "turn.toml").write_text(
        "rates = [1]\nsingle_head = true\nreverse = true\ntraining = { size = [16, 16] }\n"
        'tasks = [{ name = "at", reader = "views", angles = [0, 5, 10], steps = 1 }]'
    )
    out = tmp_path / ".out"
    flags = ["--arch", ARCH, "--no-pretrained", "--no-forward-transfer", "--method", "frozen", "--out", out]
    run("bench", tmp_path / "turn.toml", "--data", tmp_path, *flags)
    results = json.loads((out / "turn/reversed/results.json").read_text())
    assert [(task["name"], task["training_images"]) for task in results["tasks"]] == [
        (f"at {angle}", 30) for angle in (10, 5, 0)
    ]
    assert "asymmetry" in (out / "turn/report.html").read_text(encoding="utf-8")


def test_rendered_views_have_the_true_depth_and_resume(tmp_path):
    for number in range(4):
        (folder := tmp_path / "meshes" / 'round "é"' / str(number) / "models").mkdir(parents=True)
        trimesh.creation.icosphere(3, 1 + number).apply_translation([5, 0, 0]).export(folder / "model.obj")
    out, flags = tmp_path / "views", ["--size", 33, "--distances", 2]
    (broken := folder / "model.obj").rename(kept := tmp_path / "kept")
    broken.write_text("no mesh")
    assert str(broken) in run("render", tmp_path / "meshes", out, *flags, status=1)
    kept.replace(broken)
    run("render", tmp_path / "meshes", out, *flags)
    depths = {split: sorted((out / split / "depth").rglob("*.png")) for split in ("train", "val")}
    assert (len(depths["train"]), len(depths["val"])) == (3 * 72, 72)
    for path in depths["val"][::9]:
        depth, mask = (
            np.array(Image.open(str(path).replace("/val/depth/", f"/val/{kind}/"))) for kind in ("depth", "masks")
        )
        distance = depth[16, 16] / 1000 + 1
        radius = 16.5 * math.tan(math.asin(1 / distance)) / math.tan(math.radians(22.5))
        assert mask.sum() == pytest.approx(math.pi * radius**2, rel=0.05)
        assert np.array_equal(mask > 0, depth > 0)
    scenario = read_scenario(str(out / "rotation-meshes.toml"))
    tasks = command._orders(scenario, scenario.training, Options(out, tmp_path / "out"))["reversed"]
    assert (len(tasks), tasks[0].task.name, len(tasks[0].train), tasks[0].classes[1]) == (
        36,
        "angle 175",
        6,
        'round "é"',
    )
    assert "Choose an empty folder" in run("render", tmp_path / "meshes", out, status=1)
