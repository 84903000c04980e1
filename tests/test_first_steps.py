"""The demo, the README's example, the tutorial and the recipes."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image

import densecl
import families
from densecl_benchmarks import demo, scenes
from tiny import Net, assert_near, images, masks

ROOT = Path(__file__).parents[1]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S))


def run(code, **names):
    exec(code, names := {"__name__": "snippet"} | names)
    return names


def shortcomings(lessons):
    """The scores are absolute too, as a share of fine-tuning's means nothing if that learns nothing."""
    domain, head = lessons.values()
    checks = {
        "day": domain.old.scores["before"] > 0.95,
        "dusk": domain.new.scores["densecl"] > 0.9,
        "depth": head.new.scores["densecl"] < 0.1,
    }
    # Another processor rounds differently, and so trains as another seed would.
    for (title, lesson), least in zip(lessons.items(), (0.93, 0.8), strict=True):
        checks[f"{title} kept"] = lesson.kept("densecl") >= 0.95
        checks[f"{title} learned"] = lesson.learned("densecl") >= least
    return {name for name, passed in checks.items() if not passed}


def test_the_demo_keeps_and_learns(tmp_path, capsys):
    lessons = demo.run(tmp_path / "demo.png", 300, 0)
    assert not shortcomings(lessons)
    assert all(lesson.kept("fine-tuned") < 0.8 for lesson in lessons.values())
    assert lessons["A new domain"].new.text("densecl") in capsys.readouterr().out
    assert Image.open(tmp_path / "demo.png").width > 1000
    # A frozen model keeps all, and has the dusk score from before.
    dusk = lessons["A new domain"].new.scores
    dusk["densecl"] = dusk["before"]
    assert shortcomings(lessons) == {"dusk", "A new domain learned"}


def test_the_readmes_example_is_the_demos():
    day, dusk, model = scenes.generate(4, scenes.DAY, 0), scenes.generate(4, scenes.DUSK, 1), Net(len(scenes.CLASSES))
    loaders = {"day_loader": demo.in_order(*day[:2]), "dusk_loader": demo.drawn(*dusk[:2], steps=3)}
    wanted = demo.learn_domain(copy.deepcopy(model), **loaders)
    optimizer, scheduler = demo.optimizer_and_scheduler(model, 3)
    cl = run(code_of("README.md"), model=model, optimizer=optimizer, scheduler=scheduler, **loaders)["cl"]
    assert sum(cl.terms.values()) > 0
    torch.testing.assert_close(model.state_dict(), wanted.model.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = code_of("docs/tutorial.md")
    for full, tiny in [("4, 240, 5", "4, 8, 2"), ('"tu-resnet18"', '"tu-test_resnet"')]:
        assert full in code
        code = code.replace(full, tiny)
    names = run(code)
    wanted = names["cl"].eval()(x := names["images"])
    assert {name: each.shape[1] for name, each in wanted.items()} == {"main": 5, "depth": 1}
    session = pytest.importorskip("onnxruntime").InferenceSession("scenes.onnx", providers=["CPUExecutionProvider"])
    for found, each in zip(session.run(list(wanted), {"x": x.numpy()}), wanted.values(), strict=True):
        assert_near(torch.from_numpy(found), each, 1e-3)


@pytest.fixture
def recipes():
    return run(code_of("docs/recipes.md"))


def loader(x=None):
    return 2 * [(images() if x is None else x, masks())]


def is_held(cl):
    """Whether the weights have moved, and a penalty has felt it."""
    return 0 < sum(cl.terms.values()) < torch.inf


def test_the_recipe_without_old_data(recipes, tmp_path):
    torch.save((old := Net()).state_dict(), tmp_path / "old.pt")
    cl = recipes["without_old_data"](Net(), tmp_path / "old.pt", loader())
    assert is_held(cl)
    assert_near(cl.model.head.weight, old.head.weight, 0.01)


def test_the_recipe_for_monai(recipes):
    model, x = families.nets.SegResNet(3, 8, 1, 3, blocks_down=(1, 1), blocks_up=(1,)), torch.randn(2, 1, 8, 8, 8)
    cl = recipes["new_organ"](model, [{"image": x, "label": x.sign().long() + 1}], 2 * [(x, 3 * (x > 0).long())])
    assert is_held(cl) and model(x).shape == (2, 4, 8, 8, 8)


def test_the_recipe_for_lora(recipes):
    config = hf.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4)
    model, data = recipes["Segmenter"](hf.Dinov2Model(config), 3), 2 * [(x := images(2, 8, 12), masks(2, 3, 8, 12))]
    cl, served = recipes["with_lora"](model, data, data)
    assert is_held(cl) and any(each.any() for name, each in model.named_parameters() if "lora_B" in name)
    assert type(served.trunk) is hf.Dinov2Model
    assert_near(served(x), cl.eval()(x)["main"])


def test_the_recipe_for_an_extra_band(recipes):
    cl = recipes["with_infrared"](model := Net(), loader(), loader(torch.randn(4, 4, 6, 5)))
    assert is_held(cl) and model.body[0].weight[:, 3].any() and model(images()).shape == (4, 3, 6, 5)


def test_the_recipe_for_an_average(recipes):
    start = (model := Net()).head.weight.clone()
    average = recipes["with_ema"](model, loader(), loader())
    assert isinstance(average, densecl.Learner)
    averaged = average.unwrap().head.weight
    assert not torch.equal(averaged, start) and not torch.equal(averaged, model.head.weight)
    assert (averaged - model.head.weight).norm() < 0.01 * start.norm()
