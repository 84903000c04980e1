"""The command line. test_bench.py has `densecl bench`."""

import json

import pytest
import segmentation_models_pytorch as smp
from typer.testing import CliRunner

from densecl_benchmarks.cli import app
from densecl_benchmarks.speed import SUITES, avalanche_peer, models


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_plugins_lists_methods_options_and_adapters():
    output = run("plugins")
    assert "strength=2000.0, fisher='pixel', samples=512, scope='all', decay=None" in output
    assert all(
        name in output
        for name in ("distill", "side-branch", "scale-invariant-depth", "step-limit", "densecl_adapters.smp")
    )


@pytest.mark.parametrize("suites", [["penalty", "step", "fisher"], pytest.param(list(SUITES), marks=pytest.mark.slow)])
def test_speed_checks_its_peers_and_saves_every_suite(suites, tmp_path, monkeypatch):
    narrow = {"encoder_weights": None, "encoder_depth": 3, "decoder_channels": (8, 8, 8), "classes": models.CLASSES}
    monkeypatch.setitem(models.MODELS, "unet", ("A small U-Net", lambda: smp.Unet("tu-test_resnet", **narrow)))
    quick = "--small", "--no-compile", "--rounds=1", "--model=unet"
    output = run("speed", *quick, "--only", *suites, "--out", tmp_path / "speed.json")
    comparisons = json.loads((tmp_path / "speed.json").read_text())["comparisons"]
    assert {each["suite"] for each in comparisons} == set(suites)
    for each in comparisons:
        assert all(name in output for name in each["ratios"])
        has_peer = each["suite"] in ("penalty", "step", "fisher", "bookkeeping") and "defaults" not in each["case"]
        assert ("Avalanche" in each["results"]) == (avalanche_peer.INSTALLED and has_peer)


def test_mistakes_end_at_once_and_without_a_traceback(tmp_path):
    assert "Did you mean 'penalty'" in run("speed", "--only", "penalti", status=1)
    assert "no folder" in run("demo", "--out", tmp_path / "missing" / "demo.png", status=1)
