"""What `densecl update` makes of models, weights, images and labels as people have them, before it trains."""

import argparse
import json
import shutil
from collections import defaultdict

import nibabel
import numpy as np
import pytest
import segmentation_models_pytorch as smp
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import jaccard_score

import densecl
from densecl import DenseCLError
from densecl_benchmarks.data.class_lists import read_class_list
from densecl_benchmarks.update import Options, preprocessing
from densecl_benchmarks.update.job import open_job
from densecl_benchmarks.update.models import Source, open_model
from densecl_benchmarks.update.plan import make_plan
from densecl_benchmarks.update.scoring import predict, score
from densecl_benchmarks.update.store import Entry
from densecl_benchmarks.update.weights import load_weights
from densecl_benchmarks.update.windows import Labelling, Windows
from folders import save
from tiny import assert_same_state
from updates import COLOURS, classifier, inputs, net, record, satellite, scenes, trained, update, write

CPU = torch.device("cpu")


def planned(model, new, files=None, **options):
    options, work = Options("model", new, new.parent / "out", **options), new.parent / "work"
    return make_plan(open_job(options, Source(model, files or {}), CPU, work), work)


def labels(plan):
    windows = plan.train.of(sorted([*plan.train.entries, *plan.val.entries], key=lambda entry: entry.image))
    return windows.tensors(CPU)[1].numpy()


@pytest.fixture
def day(tmp_path):
    images, ids = scenes()
    trained(model := net(), tmp_path / "day.safetensors", inputs(images), torch.tensor(ids).long())
    return model


@given(st.tuples(st.integers(1, 20), st.integers(1, 20)), st.tuples(st.integers(3, 9), st.integers(3, 9)))
def test_windows_score_each_pixel_once(tmp_path_factory, size, window):
    store, model, (images, ids) = tmp_path_factory.mktemp("store"), net(), scenes(1, size=size)
    np.save(store / "a-image.npy", images[0])
    np.save(store / "a-target.npy", ids[0])
    entry, cl = Entry("a", "", "", None, size, (0, 1, 2), 1, None, ((), ())), densecl.wrap(model, {"main": "2"})
    windows = Windows(store, [entry], window, preprocessing.usual(3), Labelling("segmentation", {0: 0, 1: 1, 2: 2}, 3))
    wanted = model(inputs(images)).argmax(1)[0]
    assert torch.equal(predict(cl, "main", windows, entry)[0], wanted)
    assert sum(int((target != 255).sum()) for _, target in windows.batches(3)) == ids.size
    reference = jaccard_score(ids.flatten(), wanted.flatten(), labels=np.unique(ids), average="macro")
    assert score(cl, "main", windows).value() == pytest.approx(100 * reference)


@pytest.mark.parametrize("shift", [0, 1])
def test_reduced_labels_are_checked_against_the_model(day, tmp_path, shift):
    images, ids = scenes(classes=2)
    files = {"preprocessor_config.json": {"do_reduce_labels": True}}
    np.testing.assert_array_equal(labels(planned(day, write(tmp_path / "new", images, ids + shift), files)), ids)


def test_old_images_show_another_normalisation(tmp_path):
    images, ids = scenes()
    images = images // 8  # so dark that ImageNet's mean makes them all alike
    trained(model := net(), tmp_path / "w", torch.tensor(images).movedim(-1, 1).float(), torch.tensor(ids).long())
    plan = planned(model, write(tmp_path / "new", images, ids), old=tmp_path / "new")
    assert "old images" in plan.train.preprocessing.origin
    assert score(densecl.wrap(model), "main", plan.val).value() > 95


ALBUMENTATIONS = [
    {"__class_fullname__": "Resize", "height": 8, "width": 8},
    {"__class_fullname__": "Normalize", "mean": [0.5] * 3, "std": [0.5] * 3, "max_pixel_value": 255.0},
]


@pytest.mark.parametrize(
    ("name", "settings", "wanted"),
    [
        ("preprocessor", {"image_mean": 0.5, "image_std": 0.5, "size": 8}, lambda x: x / 127.5 - 1),
        ("preprocessor", {"do_normalize": False, "size": {"shortest_edge": 8}}, lambda x: x / 255),
        ("preprocessor", {"do_rescale": False, "image_mean": [9] * 3, "image_std": [2] * 3}, lambda x: (x - 9) / 2),
        ("processor", {"image_processor": {"do_flip_channel_order": True}}, lambda x: x[::-1] / 255),
        (
            "albumentations",
            {"transform": {"__class_fullname__": "Compose", "transforms": ALBUMENTATIONS}},
            lambda x: x / 127.5 - 1,
        ),
    ],
)
def test_the_models_own_preprocessing(tmp_path, name, settings, wanted):
    images, ids = scenes(2)
    images[:] = COLOURS[3]
    plan = planned(net(), write(tmp_path / "new", images, ids), {f"{name}_config.json": settings})
    assert plan.train.window == ((8, 8) if "size" in json.dumps(settings) else (16, 16))
    np.testing.assert_allclose(plan.train.tensors(CPU)[0][0, :, 0, 0], wanted(COLOURS[3]), rtol=1e-5)


def test_thirteen_bands_of_12_bits(tmp_path):
    (_, ids), new = scenes(3), tmp_path / "new"
    images = np.random.default_rng(0).integers(4096, size=(3, 13, 16, 16), dtype=np.uint16)
    (new / "images").mkdir(parents=True)
    for index in range(3):
        tifffile.imwrite(new / f"images/{index}.tif", images[index])
        save(new / f"masks/{index}_mask.png", ids[index])
    found = planned(satellite(), new, mean=[0.5], std=[0.25]).train.tensors(CPU)[0]
    np.testing.assert_allclose(found, (images[1:] / 4095 - 0.5) / 0.25, atol=1e-5)
    with pytest.raises(DenseCLError, match=r"0\.tif has 13 bands, but the model takes 3"):
        planned(net(), new)
    found = planned(net(), new, bands=[4, 3, 2], mean=[1000], std=[500]).train.tensors(CPU)[0]
    np.testing.assert_allclose(found, (images[1:, [3, 2, 1]] - 1000.0) / 500, atol=1e-5)


def test_volumes_for_a_3d_and_a_2d_model(tmp_path):
    new = tmp_path / "new"
    for index in range(3):
        ids = np.random.default_rng(index).integers(3, size=(8, 8, 5 + index), dtype=np.uint8)
        for folder, values in {"imagesTr": 500 * ids.astype(np.int16) - 500, "labelsTr": ids.astype("f")}.items():
            (new / folder).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), new / folder / f"{index}.nii.gz")
    flat = planned(net(bands=1), new)
    assert (len(flat.train), len(flat.val), flat.train.window) == (13, 5, (8, 8))
    output = update("updates:scanner", new, tmp_path / "out", "--range", -500, 500, "--mean", 0.5, "--std", 0.5)
    assert "8×8×7" in output
    assert record(tmp_path / "out")["preprocessing"]["span"] == [-500, 500]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "\ufeffred\r\n\r\nlight green \r\nblue"),
        ("labels.txt", "2: blue\n0: red\n1: light green\n"),
        ("classes.json", '{"red": 0, "light green": 1, "blue": 2}'),
        ("id2label.json", '{"0": "red", "1": "light green", "2": "blue"}'),
        ("_classes.csv", "Pixel Value, Class\n0, red\n1, light green\n2, blue\n"),
        ("class_dict.csv", "My classes\n\nName;R;G;B\nred;200;40;40\nlight green;40;200;40\nblue;40;40;200\n;;;\n"),
        ("labelmap.txt", "# label:color_rgb:parts\nred:200,40,40::\nlight green:40,200,40::\nblue:40,40,200::\n"),
    ],
)
def test_lists_of_classes(tmp_path, name, text):
    images, ids = scenes(4)
    new = write(tmp_path / "new", images, COLOURS[ids].astype(np.uint8) if "200" in text else ids)
    (new / name).write_bytes(text.encode())
    plan = planned(net(), new)
    assert plan.heads["main"].names == {0: "red", 1: "light green", 2: "blue"}
    np.testing.assert_array_equal(labels(plan), ids)


@pytest.mark.parametrize("text", ["0 a\n1 b\nc", "0 a\n0 b", "\n", "a\0b"])
def test_a_doubtful_list_is_refused(tmp_path, text):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(DenseCLError, match=r"classes\.txt"):
        read_class_list(tmp_path / "classes.txt")


def test_a_published_layout(tmp_path):
    images, ids = scenes(3, seed=1)
    for name, image, mask in zip(("train/a/1", "train/a/2", "val/b/1"), images, ids, strict=True):
        save(tmp_path / f"new/leftImg8bit/{name}_leftImg8bit.png", image)
        save(tmp_path / f"new/gtFine/{name}_gtFine_labelIds.png", np.array([0, 7, 26], np.uint8)[mask])
    plan = planned(net(19), tmp_path / "new")
    assert (plan.held_out, plan.name("main", 13)) == (False, "car")
    np.testing.assert_array_equal(labels(plan), np.array([255, 0, 13])[ids])


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda new: (new / "masks/1.png").unlink(), {}, r"1\.png has no mask"),
        (lambda new: (new / "images/2.png").write_bytes(b"\x89PNG"), {}, r"Could not read .*2\.png"),
        (lambda new: shutil.rmtree(new / "masks"), {}, "needs a folder 'images' beside"),
        (lambda new: save(new / "masks/1.png", np.full((16, 16), 11, np.uint8)), {}, r"1\.png holds 11.*--void 11"),
        (
            lambda new: save(new / "masks/1.png", np.full((16, 16), 200, np.uint8)),
            {"new_classes": True},
            r"1\.png holds 200, but no training mask holds 3, 4",
        ),
        (lambda new: None, {"new_classes": True}, "needs ids from 3 up"),
        (lambda new: [(new / f"{each}.txt").write_text("0\n1") for each in ("train", "val")], {}, r"0\.png is in the"),
    ],
)
def test_bad_data_is_named(tmp_path, damage, options, message):
    damage(new := write(tmp_path / "new", *scenes(4)))
    with pytest.raises(DenseCLError, match=message):
        planned(net(), new, **options)


def test_class_folders_are_not_matched_by_guess(tmp_path):
    for name, image in zip(("0/a", "0/b", "2/a", "2/b"), scenes(4)[0], strict=True):
        save(tmp_path / f"new/{name}.png", image)
    assert labels(planned(classifier(), tmp_path / "new")).tolist() == [0, 0, 2, 2]
    (tmp_path / "new/2").rename(tmp_path / "new/dog")
    with pytest.raises(DenseCLError, match="Name each folder by its class's id"):
        planned(classifier(), tmp_path / "new")


def test_other_classes_in_vocs_layout(tmp_path):
    images, ids = scenes(3)
    new = write(tmp_path / "new", images, ids)
    (new / "images").rename(new / "JPEGImages")
    (new / "masks").rename(new / "SegmentationClass")
    (new / "ImageSets/Segmentation").mkdir(parents=True)
    (new / "ImageSets/Segmentation/val.txt").write_text("2")
    plan = planned(net(), new)
    assert ([entry.label for entry in plan.val.entries], plan.heads["main"].names) == (["2.png"], {})


class AttributeDict(dict):
    pass


class Opens:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return save, (self.path, None)


def test_weights_as_training_scripts_save_them(tmp_path):
    model, path = net(), tmp_path / "last.ckpt"
    state, other = model.state_dict(), net().state_dict()
    lightning = {f"model._orig_mod.{key}": each for key, each in state.items()} | {"loss.weight": torch.ones(3)}
    settings = argparse.Namespace(
        rate=np.float64(1), more=[AttributeDict(a=1), defaultdict(list, b=[2])], code=Opens(tmp_path / "ran" / "it")
    )
    for saved in (state, {"ema": other, "model": state}, {"state_dict": lightning, "hyper_parameters": settings}):
        torch.save(saved, path)
        load_weights(fresh := net(), path)
        assert_same_state(fresh.state_dict(), state)
    assert not (tmp_path / "ran").exists()
    for saved, message in ((model, "state_dict"), (net(4).state_dict(), r"2\.weight is \(4, 12")):
        torch.save(saved, path)
        with pytest.raises(DenseCLError, match=message):
            load_weights(net(), path)


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    (model := smp.PSPNet("tu-test_resnet", encoder_weights=None)).save_pretrained(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"some/model": tmp_path}[name])
    assert_same_state(open_model(Options("some/model", tmp_path, tmp_path)).model.state_dict(), model.state_dict())
    with pytest.raises(DenseCLError, match="no folder some/other, and the hub"):
        open_model(Options("some/other", tmp_path, tmp_path))
