"""`densecl update`: what it learns and keeps, what it writes, and how it resumes."""

import json

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import SegformerConfig, SegformerForSemanticSegmentation

import updates
from densecl_benchmarks import training
from densecl_benchmarks.update import fitting
from folders import save
from tiny import assert_same_state
from updates import DUSK, accuracy, inputs, net, record, reopened, scenes, trained, update, write


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root, (images, ids) = tmp_path_factory.mktemp("update"), scenes()
    torch.manual_seed(0)
    trained(net(), root / "day.safetensors", inputs(images), torch.tensor(ids).long())
    write(root / "day", images, ids)
    write(root / "dusk", *scenes(seed=1, light=DUSK))
    return root


def update_day(home, new, out, *options, **settings):
    return update("updates:net", new, out, "--weights", home / "day.safetensors", *options, **settings)


def test_a_new_domain_then_new_classes_without_the_old_data(home, tmp_path):
    first, second, day, dusk = tmp_path / "first", tmp_path / "second", scenes(seed=5), scenes(seed=6, light=DUSK)
    output = update_day(home, home / "dusk", first, "--old", home / "day", steps=40)
    scores = record(first)["scores"]
    assert "ImageNet's" in output and "8 images to train on, and 2 held out" in output
    assert scores["new"]["after"] > scores["new"]["before"] + 10
    learned = accuracy(reopened(net(), first), *dusk)
    assert learned > accuracy(reopened(net(), home, "day"), *dusk) + 0.15
    assert accuracy(reopened(net(), first), *day) > 0.95
    assert {each.name for each in first.iterdir()} == {
        "model.safetensors",
        "learner.safetensors",
        "report.html",
        "update.json",
    }

    images, ids = scenes(classes=4, seed=2)
    more = write(tmp_path / "more", images, np.where(ids == 3, ids, 0).astype(np.uint8))
    assert "densecl update updates:net NEW_DATA --weights" in update(first, more, second, status=1)
    refusal = update("updates:net", more, second, "--weights", first, status=1)
    assert all(each in refusal for each in (".png holds 3", "--new-classes", "--new-head"))
    assert not second.exists()
    output = update("updates:net", more, second, "--weights", first / "model.safetensors", "--new-classes", steps=40)
    assert "the learner's checkpoint alone" in output and "Copying" not in output
    grown = reopened(net(4), second)
    assert accuracy(grown, *scenes(classes=4, seed=7), of=3) > 0.8
    assert accuracy(grown, *day) > 0.9


def test_keep_does_not_take_new_classes_for_a_loss(home, tmp_path):
    more = write(tmp_path / "more", *scenes(classes=4, seed=2))
    update_day(home, more, tmp_path / "out", "--new-classes", "--old", home / "day", steps=40)
    scores = record(tmp_path / "out")["scores"]
    assert scores["old"]["after"] > 0.98 * scores["old"]["before"]
    assert scores["new"]["classes"][3][2] > 70


def test_new_classes_that_no_trial_learns_do_not_get_the_lowest_rate(home, tmp_path):
    images, ids = scenes(classes=4, seed=2)
    more = write(tmp_path / "more", images, np.where(ids == 3, ids, 0).astype(np.uint8))
    update_day(home, more, tmp_path / "out", "--new-classes", steps=25, rate=None)
    assert record(tmp_path / "out")["learning_rate"] == 1e-3


def test_an_old_class_that_the_new_masks_call_background(home, tmp_path):
    images, ids = scenes(seed=3)
    new = write(tmp_path / "new", images, np.where(ids == 2, 0, ids).astype(np.uint8))
    assert "never name: class 2" in update_day(home, new, tmp_path / "out", steps=30)
    assert accuracy(reopened(net(), tmp_path / "out"), *scenes(seed=5), of=2) > 0.95


def test_it_resumes_and_never_replaces_another_result(home, tmp_path, monkeypatch):
    def run(out, *options, **settings):
        return update_day(home, home / "dusk", tmp_path / out, *options, **{"steps": 25, "rate": None} | settings)

    def interrupted(self, *arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        step(self, *arguments)

    assert "Trying the rate 0.001" in run("unbroken")
    step = training.Training._step
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "SAVE_EVERY", 0)
        patch.setattr(fitting, "SAVING_SHARE", 1e9)
        patch.setattr(training.Training, "_step", interrupted)
        for count in (7, 27):
            left = iter(range(count))
            run("killed", status=130)
    assert "has not finished" in update(tmp_path / "killed", home / "dusk", tmp_path / "next", status=1)
    assert "Resuming after step" in run("killed")
    assert_same_state(*(load_file(tmp_path / each / "learner.safetensors") for each in ("killed", "unbroken")))
    assert "already" in run("killed")
    assert "--overwrite" in run("killed", steps=2, status=1)
    assert record(tmp_path / "killed")["steps"] == 25
    run("killed", "--overwrite", steps=2)
    assert record(tmp_path / "killed")["steps"] == 2


def test_it_writes_into_no_input_and_no_other_folder(home, tmp_path):
    (tmp_path / "link").symlink_to(home / "dusk")
    for out in (home / "dusk", home / "dusk/out", home, tmp_path / "link/out"):
        assert "overlaps the input" in update_day(home, home / "dusk", out, "--overwrite", status=1)
    assert "no update wrote" in update_day(home, home / "dusk", tmp_path, "--overwrite", status=1)


def test_an_smp_model_on_mixed_sizes_grows_and_reopens(tmp_path):
    model = smp.Linknet("tu-test_resnet", encoder_weights=None, classes=3, activation="softmax2d")
    model.save_pretrained(tmp_path / "model")
    for size in ((20, 28), (28, 20), (40, 9)):
        write(tmp_path / "new", *scenes(3, classes=4, seed=size[0], size=size), prefix=f"{size[0]}-")
    assert "cut or padded to 32×32" in update(
        tmp_path / "model", tmp_path / "new", tmp_path / "out", "--new-classes", rate=1e-4, steps=2
    )
    probabilities = smp.from_pretrained(tmp_path / "out").eval()(torch.zeros(1, 3, 32, 32))
    assert probabilities.shape[1] == 4
    torch.testing.assert_close(probabilities.sum(1), torch.ones(1, 32, 32))


def test_a_segformer_keeps_its_configuration_and_names_stay_text(tmp_path):
    small = {"hidden_sizes": [4] * 4, "num_attention_heads": [1] * 4, "depths": [1] * 4, "decoder_hidden_size": 4}
    config = SegformerConfig(id2label={0: "sky", 1: "<script>x", 2: "road"}, **small)
    SegformerForSemanticSegmentation(config).save_pretrained(tmp_path / "model")
    settings = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"height": 32, "width": 32}}
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    new = write(tmp_path / "new", *scenes(5, classes=3), prefix="<img onerror=x>")
    (new / "classes.txt").write_text("Road\r\n<script>x\r\ncar\r\n")
    assert "shows 'car'" in update(tmp_path / "model", new, tmp_path / "one", status=1)
    output = update(tmp_path / "model", new, tmp_path / "one", "--new-classes", rate=1e-4, steps=2)
    assert "preprocessor_config.json" in output and "mean 0.5" in output and "resized to 32×32" in output
    page = (tmp_path / "one/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;x" in page and "&lt;img onerror" in page and "<script" not in page
    update(tmp_path / "one", new, tmp_path / "two", rate=1e-4, steps=2)
    assert SegformerForSemanticSegmentation.from_pretrained(tmp_path / "two").config.id2label[3] == "car"
    assert json.loads((tmp_path / "two/preprocessor_config.json").read_text()) == settings


def test_a_new_head_is_exported(home, tmp_path):
    images, ids = scenes(seed=4)
    new, out = write(tmp_path / "new", images, 1000 + 500 * ids.astype(np.uint16), "depth"), tmp_path / "out"
    assert "--scale 1000" in update_day(home, new, out, "--new-head", "depth", status=1)
    assert "--new-head" in update_day(home, new, out, "--scale", 1000, status=1)
    update_day(home, new, out, "--new-head", "depth", "--scale", 1000, "--old", home / "day", steps=40, rate=0.01)
    depth = torch.export.load(out / "depth.pt2").module()(inputs(images[:3]))
    assert (depth[:, 0] - torch.tensor(1 + ids[:3] / 2)).abs().mean() < 0.2
    assert accuracy(reopened(net(), out), *scenes(seed=5)) > 0.95


@pytest.mark.parametrize("name", ["one_channel", "sigmoid"])
def test_a_binary_head_takes_masks_of_0_and_255(tmp_path, name):
    (images, ids), model = scenes(classes=2), getattr(updates, name)()
    loss = F.binary_cross_entropy if name == "sigmoid" else F.binary_cross_entropy_with_logits
    weights = trained(model, tmp_path / "w.safetensors", inputs(images), torch.tensor(ids)[:, None].float(), loss)
    old, (dusk, ids) = write(tmp_path / "old", images, 255 * ids), scenes(classes=2, seed=1, light=DUSK)
    update(
        f"updates:{name}",
        write(tmp_path / "new", dusk, 255 * ids),
        tmp_path / "out",
        "--weights",
        weights,
        "--old",
        old,
        steps=20,
    )
    found = reopened(model, tmp_path / "out")(inputs(dusk))[:, 0] > (0.5 if name == "sigmoid" else 0)
    assert (found.numpy() == ids).mean() > 0.95
    assert record(tmp_path / "out")["scores"]["new"]["after"] > 90


def test_class_folders_train_a_classifier(tmp_path):
    for own in range(3):
        for index, image in enumerate(scenes(4, classes=1, seed=own, size=(8 + own, 8))[0]):
            save(tmp_path / "new" / "abc"[own] / f"{index}.png", np.roll(image, own, 2))
    update("updates:classifier", tmp_path / "new", tmp_path / "out", steps=20)
    assert record(tmp_path / "out")["scores"]["new"]["measure"] == "accuracy"
    assert record(tmp_path / "out")["heads"]["main"]["names"] == {"0": "a", "1": "b", "2": "c"}
