"""Files as people really have them give exact labels, or an error that names the file."""

import shutil
import sys
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

from densecl import DenseCLError
from densecl_benchmarks.data.augment import augmented
from densecl_benchmarks.data.loading import load
from densecl_benchmarks.scenario import Recipe, Task
from folders import SIDE, paletted, photo, plain, save, stripes

RECIPE = Recipe(size=(SIDE, SIDE))


def names(count):
    return tuple(f"class {index}" for index in range(count))


def read(root, reader="masks", recipe=RECIPE, holdout=False, bands=None, **keys):
    keys = {"classes": names(3)} | keys if reader == "masks" else keys
    return load(Task("task", reader, steps=1, **keys), root, recipe, root / ".cache", holdout=holdout, bands=bands)


def assert_labels(data, wanted):
    for samples in (data.train, data.val):
        np.testing.assert_array_equal(samples.labels()[0], wanted)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    "stored",
    [paletted, lambda ids: ids, lambda ids: ids.astype(np.uint16), lambda ids: np.dstack([ids] * 3)],
    ids=["palette", "grey", "16 bits", "grey as RGB"],
)
def test_ids_are_exact(tmp_path, stored):
    plain(tmp_path, stored(stripes(0, 1, 15, 255)))
    assert_labels(read(tmp_path, classes=names(16)), stripes(0, 1, 15, 255))


def test_a_0_255_mask_is_not_read_as_void(tmp_path):
    plain(tmp_path, stripes(0, 255))
    with pytest.raises(DenseCLError, match=r"values = \[0, 255\]"):
        read(tmp_path, classes=names(2))
    assert_labels(read(tmp_path, classes=names(2), values=(0, 255)), stripes(0, 1))


def test_colour_masks_need_their_colours(tmp_path):
    plain(tmp_path, np.array([[0, 0, 0], [128, 64, 128], [255, 255, 255]], np.uint8)[stripes(0, 1, 2)])
    with pytest.raises(DenseCLError, match=r"0\.png is a colour mask"):
        read(tmp_path)
    with pytest.raises(DenseCLError, match=r"0\.png holds #ffffff"):
        read(tmp_path, classes=names(2), values=("#804080", "#000000"))
    data = read(tmp_path, classes=names(2), values=("#804080", "#000000"), void="#FFFFFF")
    assert_labels(data, stripes(1, 0, 255))


def test_16_bit_depth(tmp_path):
    plain(tmp_path, stripes(40000, 500, 0, dtype=np.uint16), "depth")
    assert_labels(read(tmp_path, "depth", scale=1000), stripes(40, 0.5, np.nan, dtype=np.float32))


def test_label_ids_in_place_of_train_ids(tmp_path):
    plain(tmp_path, stripes(7, 26, 33))
    with pytest.raises(DenseCLError, match=r"0\.png holds 26, 33"):
        read(tmp_path, classes=names(19))


@pytest.mark.parametrize("labelled_upright", [True, False])
def test_a_quarter_turn_shows_in_the_size(tmp_path, labelled_upright):
    plain(tmp_path, stripes(0, 1))
    upright = stripes(0, 1, width=2 * SIDE)
    stored = np.rot90(upright).copy()
    save(tmp_path / "train/images/0.png", 255 * stored, **turned(6))
    save(tmp_path / "train/masks/0.png", upright if labelled_upright else stored)
    samples = read(tmp_path).train
    np.testing.assert_array_equal(samples.images[0, :, :, 0] > 127, samples.labels()[0])


def test_a_half_turn_is_ambiguous_unless_the_mask_has_it_too(tmp_path):
    plain(tmp_path, stripes(0, 1))
    save(tmp_path / "train/images/0.png", stripes(255, 0), **turned(3))
    with pytest.raises(DenseCLError, match=r"0\.png has an EXIF orientation"):
        read(tmp_path)
    assert read(tmp_path, exif="upright").train.images[0, 0, -1, 0] == 255
    assert read(tmp_path, exif="stored").train.images[0, 0, -1, 0] == 0
    save(tmp_path / "train/masks/0.png", stripes(1, 0), **turned(3))
    samples = read(tmp_path).train
    np.testing.assert_array_equal(samples.images[0, :, :, 0] > 127, samples.labels()[0])


def test_an_untidy_folder_reads_like_a_clean_one(tmp_path):
    root, grey = tmp_path / "données 1", Image.new("L", (SIDE, SIDE), 128)
    files = {"a b.JPG": grey, "é.jpeg": grey.convert("CMYK"), "c.v2.png": grey.convert("RGBA")}
    files["deep.png"] = Image.fromarray(stripes(128 * 257, dtype=np.uint16))
    for name, image in files.items():
        save(root / "images" / unicodedata.normalize("NFD", name), image)
        save(root / "masks" / f"{name.rpartition('.')[0]}.png", stripes(0, 2))
    for junk in (".DS_Store", "._a b.JPG", "Thumbs.db"):
        (root / "images" / junk).write_bytes(b"\0")
    (root / "train.txt").write_bytes("\ufeffa b\r\né \r\n\r\nc.v2\r\ndeep.png\r\n".encode())
    (root / "val.txt").write_text("deep")  # blank images may be in both splits
    data = read(root)
    assert len(data.train) == 4
    assert np.abs(255 * data.train.images - 128).max() <= 1.01
    assert_labels(data, stripes(0, 2))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), r"1\.png has no mask"),
        (lambda path: path.with_name("2.png").write_bytes(path.read_bytes()), r"2\.png has no image"),
        (lambda path: save(path, stripes(0, width=8)), r"1\.png has the size \(8, 32\)"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), r"Could not read .*1\.png"),
        (lambda path: save(path, stripes(0), format="JPEG"), r"1\.png is a JPEG"),
        (lambda path: save(path.with_suffix(".bmp"), stripes(0)), "have the same name"),
        (lambda path: shutil.rmtree(path.parent), "no folder"),
    ],
)
def test_damage_is_found_before_training_even_after_a_good_read(tmp_path, damage, message):
    plain(tmp_path, stripes(0, 1))
    read(tmp_path)
    damage(tmp_path / "val/masks/1.png")
    with pytest.raises(DenseCLError, match=message):
        read(tmp_path)


def test_keep_part_and_holdout(tmp_path):
    plain(tmp_path, stripes(0, 1, 2, 255), count=10)
    save(tmp_path / "train/masks/9.png", stripes(1))
    data = read(tmp_path, keep=("class 2", 0))
    assert (data.classes, len(data.train)) == (["other", "class 2", "class 0"], 9)
    assert_labels(data, stripes(2, 0, 1, 255))
    halves = [set(read(tmp_path, part=(which, 2)).train.rows) for which in (1, 2)]
    assert (len(halves[0]), halves[0] | halves[1]) == (5, set(range(10)))
    data = read(tmp_path, holdout=True)
    assert (len(data.val), sorted([*data.train.rows, *data.val.rows])) == (2, list(range(10)))
    with pytest.raises(DenseCLError, match="Did you mean 'class 2'"):
        read(tmp_path, keep=("clas 2",))


def write_lists(folder, train, val):
    folder.mkdir(parents=True)
    (folder / "train.txt").write_text("\n".join(train))
    (folder / "val.txt").write_text("\n".join(val))


def test_voc_with_sbd_never_trains_on_val(tmp_path):
    write_lists(tmp_path / "ImageSets/Segmentation", "ab", "c")
    for name in "abc":
        save(tmp_path / f"JPEGImages/{name}.jpg", photo(sum(name.encode())))
        save(tmp_path / f"SegmentationClass/{name}.png", paletted(stripes(0, 15, 255)))
    (tmp_path / "sbd/cls").mkdir(parents=True)
    for name in "acd":
        save(tmp_path / f"sbd/img/{name}.jpg", photo(sum(name.encode())))
        savemat(tmp_path / f"sbd/cls/{name}.mat", {"GTcls": {"Segmentation": stripes(0, 20)}})
    data = read(tmp_path, "voc", sbd="sbd")
    assert (len(data.train), data.classes[15]) == (3, "person")
    assert_labels(data, stripes(0, 15, 255))
    np.testing.assert_array_equal(data.train.labels()[2], stripes(0, 20))


def test_pascal_context(tmp_path):
    write_lists(tmp_path / "ImageSets/Main", "ab", "c")
    (tmp_path / "labels.txt").write_text("".join(f"{value}: thing {value}\n" for value in range(1, 460)))
    (tmp_path / "trainval").mkdir()
    for name in "abc":
        save(tmp_path / f"JPEGImages/{name}.jpg", photo(sum(name.encode())))
        savemat(tmp_path / f"trainval/{name}.mat", {"LabelMap": stripes(2, 255, 458, dtype=np.uint16)})
    assert_labels(read(tmp_path, "context", keep=("thing 458", "thing 255")), stripes(0, 2, 1))
    with pytest.raises(DenseCLError, match="459 classes"):
        read(tmp_path, "context")


def test_cityscapes(tmp_path):
    for name in ("train/ulm/ulm_1", "train/jena/jena_1", "val/bonn/bonn_1"):
        save(tmp_path / f"leftImg8bit/{name}_leftImg8bit.png", photo(sum(name.encode())))
        save(tmp_path / f"gtFine/{name}_gtFine_labelIds.png", stripes(0, 7, 26, 33))
        save(tmp_path / f"gtFine/{name}_gtFine_color.png", photo())
    (tmp_path / "leftImg8bit/train/.DS_Store").touch()
    data = read(tmp_path, "cityscapes")
    assert (len(data.classes), data.classes[13]) == (19, "car")
    assert_labels(data, stripes(255, 0, 13, 18))


def test_ade20k(tmp_path):
    rows = [f"{value}\t0.1\t9\t9\tthing, kind {value}" for value in range(1, 151)]
    (tmp_path / "objectInfo150.txt").write_text("\n".join(["Idx\tRatio\tTrain\tVal\tName", *rows]))
    for name in ("training/a", "training/b", "validation/c"):
        save(tmp_path / f"images/{name}.jpg", photo(sum(name.encode())))
        save(tmp_path / f"annotations/{name}.png", stripes(0, 1, 150))
    data = read(tmp_path, "ade20k")
    assert data.classes[149] == "thing, kind 150"
    assert_labels(data, stripes(255, 0, 149))


def test_nyuv2_without_h5py_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(DenseCLError, match=r"pip install .*h5py"):
        read(tmp_path, "nyuv2")


def test_nyuv2(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "nyu_depth_v2_labeled.mat", "w") as file:
        file["images"] = np.stack([photo(index).T for index in range(3)])
        file["depths"] = np.stack([stripes(1.5, 0, dtype=np.float32).T] * 3)
    savemat(tmp_path / "splits.mat", {"trainNdxs": [[1], [3]], "testNdxs": [[2]]})
    data = read(tmp_path, "nyuv2")
    np.testing.assert_array_equal(data.val.images[0], photo(1))
    assert_labels(data, stripes(1.5, np.nan, dtype=np.float32))


def test_class_folders(tmp_path):
    for name in ("train/cat/a", "train/dog/a", "train/__MACOSX/a", "val/dog/b"):
        save(tmp_path / f"{name}.jpg", photo(sum(name.encode())))
    data = read(tmp_path, "classes")
    assert (data.classes, data.train.labels().tolist(), data.val.labels().tolist()) == (["cat", "dog"], [0, 1], [1])
    save(tmp_path / "val/cow/b.jpg", photo())
    with pytest.raises(DenseCLError, match="cow"):
        read(tmp_path, "classes")


@given(st.sampled_from([1.0, 0.8, 0.5]), st.sampled_from([0, 10, 90]), st.booleans())
def test_augmentation_moves_image_and_target_together(crop, rotation, depth):
    recipe = Recipe(size=(32, 48), crop=crop, rotation=rotation)
    height, width = round(32 / crop), round(48 / crop)
    ramp = (torch.arange(height)[:, None] + torch.arange(width)).expand(8, -1, -1)
    images, targets = augmented(ramp[:, None].float().clone(), ramp.float() if depth else ramp.clone(), recipe)
    valid = targets.isfinite() if depth else targets != 255
    assert targets.shape == (8, 32, 48)
    assert (images[:, 0] - targets)[valid].abs().max() <= 1.001
    assert valid.all() if not rotation else valid.float().mean() > 0.6
