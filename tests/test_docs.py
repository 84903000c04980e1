"""The documentation's snippets run, and its links and names exist."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import torch

import densecl
from densecl import _registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DATA = ROOT.parent / "shared" / "data"


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(_registry.registry.cache_clear)
    x = torch.randn(2, 3, 64, 64)
    names = {
        "__name__": "snippet",
        "densecl": densecl,
        "model": smp.DeepLabV3Plus("resnet18", encoder_weights=None, classes=11),
        "street_loader": [(x, torch.randint(11, (2, 64, 64)))],
        "indoor_loader": [(x, torch.rand(2, 1, 64, 64))],
    }
    for snippet in snippets(page):
        exec(snippet, names)
    assert all(parameter.isfinite().all() for parameter in names["cl"].parameters())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.skipif(not DATA.is_dir(), reason="needs CamVid and NYUv2")
def test_the_example_runs_on_real_images(monkeypatch, capsys):
    create, offline = smp.create_model, {"encoder_weights": None}
    monkeypatch.setattr(smp, "create_model", lambda *args, **options: create(*args, **options | offline))
    options = ["--arch=pspnet", "--encoder=tu-test_resnet", "--optimizers=sgd", "--steps", "3", "3"]
    monkeypatch.setattr(sys, "argv", ["example", str(DATA), *options])
    runpy.run_path(str(ROOT / "examples" / "street_to_depth.py"), run_name="__main__")
    assert re.search(r"densecl, sgd +CamVid mIoU +\d.*error \d", capsys.readouterr().out)
