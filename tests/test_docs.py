"""The documentation's snippets run, and its links and names exist."""

import doctest
import re
import runpy
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import torch

import densecl
from densecl._plugins.registry import registry

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
DATA = ROOT.parent / "shared" / "data"


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


# test_first_steps.py runs these.
FIRST_STEPS = {"README.md", "tutorial.md", "recipes.md"}


@pytest.mark.parametrize(
    "page", [each for each in PAGES if snippets(each) and each.name not in FIRST_STEPS], ids=lambda page: page.name
)
def test_snippets(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(registry.cache_clear)
    x = torch.randn(2, 3, 64, 64)
    names = {
        "__name__": "snippet",
        "densecl": densecl,
        "model": smp.DeepLabV3Plus("resnet18", encoder_weights=None, decoder_channels=32, classes=11),
        "street_loader": [(x, torch.randint(11, (2, 64, 64)))],
        "indoor_loader": [(x, torch.rand(2, 1, 64, 64))],
    }
    for snippet in snippets(page):
        exec(snippet.replace('"resnet18"', '"tu-test_resnet"'), names)
    assert all(parameter.isfinite().all() for parameter in names["cl"].parameters())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def test_the_reference_is_that_of_the_docstrings():
    for name, text in runpy.run_path(str(ROOT / "docs" / "generate_api.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run `make docs`"


EXAMPLES = [
    (heading, example)
    for page in ("api.md", "plugin-api.md")
    for heading, body in re.findall(
        r"^#+ (\S+)\n(.*?)(?=^#|\Z)", (ROOT / "docs" / page).read_text("utf-8"), re.M | re.S
    )
    for example in re.findall(r"```pycon\n(.*?)```", body, re.S)
]


@pytest.mark.parametrize(("name", "example"), EXAMPLES, ids=[name for name, _ in EXAMPLES])
def test_the_references_examples(name, example, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(registry.cache_clear)
    model = torch.nn.Sequential(OrderedDict(body=torch.nn.Conv2d(3, 4, 1), head=torch.nn.Conv2d(4, 3, 1)))
    images, masks = torch.randn(4, 3, 16, 16), torch.randint(3, (4, 16, 16))
    cl = densecl.wrap(model)
    cl.consolidate(loader := [(images, masks)])
    names = {"densecl": densecl, "torch": torch, "F": torch.nn.functional, "model": model, "cl": cl}
    names |= {"images": images, "masks": masks, "loader": loader, "__name__": "example"}
    assert not doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(example, names, name, None, 0)).failed


def test_each_method_of_the_learner_has_an_example():
    methods = {f"Learner.{name}" for name, each in vars(densecl.Learner).items() if callable(each) and name[0] != "_"}
    assert methods - {name for name, _ in EXAMPLES} == {"Learner.state_dict", "Learner.load_state_dict"}


@pytest.mark.skipif(not DATA.is_dir(), reason="needs CamVid and NYUv2")
@pytest.mark.slow
def test_the_example_runs_on_real_images(monkeypatch, capsys):
    create, offline = smp.create_model, {"encoder_weights": None}
    monkeypatch.setattr(smp, "create_model", lambda *args, **options: create(*args, **options | offline))
    options = ["--arch=pspnet", "--encoder=tu-test_resnet", "--optimizers=sgd", "--steps", "3", "3"]
    monkeypatch.setattr(sys, "argv", ["example", str(DATA), *options])
    runpy.run_path(str(ROOT / "examples" / "street_to_depth.py"), run_name="__main__")
    assert re.search(r"densecl, sgd +CamVid mIoU +\d.*error \d", capsys.readouterr().out)


@pytest.mark.skipif(not DATA.is_dir(), reason="needs CamVid")
@pytest.mark.slow
def test_the_example_of_new_bands_runs_on_real_images(monkeypatch, capsys):
    monkeypatch.setattr(smp, "DeepLabV3Plus", lambda _, **options: smp.PSPNet("tu-test_resnet", None, **options))
    monkeypatch.setattr(sys, "argv", ["example", str(DATA), "--steps", "3", "3"])
    runpy.run_path(str(ROOT / "examples" / "grey_to_colour.py"), run_name="__main__")
    assert re.search(r"densecl +grey mIoU \d.*colour mIoU \d", capsys.readouterr().out)
