"""The command line, and the small readers and metrics behind the demo and the example."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from densecl import DenseCLError
from densecl_benchmarks import folders, metrics
from densecl_benchmarks.cli import app
from densecl_benchmarks.speed import avalanche_peer


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_plugins_lists_methods_options_and_adapters():
    output = run("plugins")
    assert "strength=1000.0, fisher='pixel', samples=512, scope='all', decay=None" in output
    assert all(name in output for name in ("distill", "l2", "densecl_adapters.smp"))


def test_demo_keeps_what_fine_tuning_forgets(tmp_path):
    output = run("demo", "--out", tmp_path / "demo.png")
    _, tuned, protected = map(int, re.findall(r"(\d+)%", output))
    assert protected >= 90
    assert tuned <= protected - 15
    assert Image.open(tmp_path / "demo.png").width > 1000


def test_speed_checks_its_peers_and_saves_every_suite(tmp_path):
    output = run("speed", "--small", "--no-compile", "--rounds=1", "--model=pspnet", "--out", tmp_path / "speed.json")
    comparisons = json.loads((tmp_path / "speed.json").read_text())["comparisons"]
    assert {each["suite"] for each in comparisons} == {"penalty", "distillation", "step", "fisher"}
    for each in comparisons:
        assert all(name in output for name in each["ratios"])
        assert ("Avalanche" in each["results"]) == (avalanche_peer.INSTALLED and each["suite"] != "distillation")


def test_mistakes_end_at_once_and_without_a_traceback(tmp_path):
    assert "Did you mean 'penalty'" in run("speed", "--only", "penalti", status=1)
    assert "no folder" in run("demo", "--out", tmp_path / "missing" / "demo.png", status=1)


def test_metrics():
    target, predicted = torch.tensor([0, 0, 1, 1, 255]), torch.tensor([0, 1, 1, 1, 2])
    assert metrics.mean_iou(metrics.confusion_matrix(predicted, target, 3)) == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert metrics.relative_error(torch.tensor([1.0, 5, 9, 9]), torch.tensor([2.0, 4, 0, torch.nan])) == 0.375


def test_folders_give_exact_ids_and_metres_or_name_the_file(tmp_path):
    for name in ("images", "masks", "depth"):
        (tmp_path / name).mkdir()
    Image.new("L", (4, 1)).save(tmp_path / "images" / "é 1.JPG")
    (tmp_path / "images" / "._é 1.JPG").write_bytes(b"\0")
    mask = Image.fromarray(np.array([[0, 1, 15, 11]], np.uint8))
    mask.putpalette(list(range(255, -1, -1)) * 3)
    mask.save(tmp_path / "masks" / "é 1.png")
    Image.fromarray(np.array([[40000, 500, 1, 0]], np.uint16)).save(tmp_path / "depth" / "é 1.png")
    assert folders.read_masks(tmp_path, (1, 4), void=11)[0][1].tolist() == [[0, 1, 15, 255]]
    wanted = torch.tensor([[[40, 0.5, 0.001, torch.nan]]])
    torch.testing.assert_close(folders.read_depth(tmp_path, (1, 4))[0][1], wanted, equal_nan=True)
    Image.new("RGB", (4, 1)).save(tmp_path / "images" / "alone.png")
    with pytest.raises(DenseCLError, match=r"alone\.png"):
        folders.read_masks(tmp_path, (1, 4))
