"""Deep pixels, many bands, volumes, and folders that are arranged in other ways."""

import shutil

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from densecl import DenseCLError
from densecl_benchmarks.data.layouts import plain_pairs
from folders import SIDE, photo, plain, save, stripes
from test_data import assert_labels, read

FILES = [(split, index) for split in ("train", "val") for index in range(2)]


def noise(shape, top=4096, dtype=np.uint16):
    return np.random.default_rng(0).integers(top, size=(len(FILES), *shape)).astype(dtype)


def write(root, kind, suffix, arrays, writer):
    for (split, index), values in zip(FILES, arrays, strict=True):
        (root / split / kind).mkdir(parents=True, exist_ok=True)
        (root / split / kind / f"{index}.png").unlink(missing_ok=True)
        writer(root / split / kind / f"{index}{suffix}", values)


def appended(path, values):
    for page in np.moveaxis(values, -1, 0):
        tifffile.imwrite(path, page, append=True)


def nifti(path, values, affine=None):
    nibabel.save(nibabel.Nifti1Image(values, np.diag([2.0, 2, 3, 1]) if affine is None else affine), path)


WRITERS = {
    "grey PNG": (1, ".png", lambda path, values: save(path, Image.fromarray(values[..., 0]))),
    "colour PNG": (3, ".png", lambda path, values: path.write_bytes(imagecodecs.png_encode(values))),
    "LZW": (4, ".tif", lambda path, values: tifffile.imwrite(path, values, photometric="rgb", compression="lzw")),
    "bands last": (13, ".tif", tifffile.imwrite),
    "pages": (13, ".TIFF", lambda path, values: tifffile.imwrite(path, np.moveaxis(values, -1, 0))),
    "appended pages": (5, ".tif", appended),
    "NumPy": (13, ".npy", np.save),
}


@pytest.mark.parametrize(("bands", "suffix", "writer"), WRITERS.values(), ids=WRITERS)
def test_12_bits_keep_their_range_and_bands(tmp_path, bands, suffix, writer):
    plain(tmp_path, stripes(0, 1))
    write(tmp_path, "images", suffix, images := noise((SIDE, SIDE, bands)), writer)
    data = read(tmp_path)
    wanted = np.broadcast_to(images / 4095, (*images.shape[:-1], max(3, bands)))
    np.testing.assert_allclose(np.concatenate([data.train.images, data.val.images]), wanted, atol=1e-6)
    np.testing.assert_allclose(data.val.tensors()[0][:, 0], (wanted[2:, ..., 0] - 0.485) / 0.229, atol=1e-5)


def test_a_fourth_band_is_alpha_only_if_it_is_opaque(tmp_path):
    plain(tmp_path, stripes(0, 1))
    write(tmp_path, "images", ".tif", images := noise((SIDE, SIDE, 4), 256, np.uint8), tifffile.imwrite)
    np.testing.assert_array_equal(read(tmp_path).train.images, images[:2])
    with pytest.raises(DenseCLError, match=r"0\.tif has 4 bands"):
        read(tmp_path, bands=3)
    images[..., 3] = 255
    write(tmp_path, "images", ".tif", images, tifffile.imwrite)
    np.testing.assert_array_equal(read(tmp_path).train.images, images[:2, ..., :3])


@pytest.mark.parametrize(("suffix", "writer", "axis"), [(".nii.gz", nifti, 2), (".tif", tifffile.imwrite, 0)])
def test_a_volume_gives_every_slice(tmp_path, suffix, writer, axis):
    volumes = noise((6, SIDE, SIDE))
    ids = (volumes // 2048).astype(np.uint8)
    write(tmp_path, "images", suffix, np.moveaxis(volumes, 1, axis + 1), writer)
    write(tmp_path, "masks", suffix, np.moveaxis(ids, 1, axis + 1), writer)
    train = read(tmp_path).train
    np.testing.assert_array_equal(train.labels(), ids[:2].reshape(-1, SIDE, SIDE))
    np.testing.assert_allclose(train.images[..., 0], volumes[:2].reshape(-1, SIDE, SIDE) / 4095, atol=1e-6)
    assert read(tmp_path, holdout=True).val.rows.tolist() == list(range(6))


def test_a_label_volume_is_turned_by_its_affine(tmp_path):
    ids = noise((SIDE, SIDE, 5), 3, np.uint8)
    write(tmp_path, "images", ".nii", 1000 * ids.astype(np.int16) - 1000, nifti)
    mirrored = np.diag([-2.0, 2, 3, 1])
    mirrored[0, 3] = 2 * (SIDE - 1)
    write(tmp_path, "masks", ".nii", ids[:, ::-1], lambda path, values: nifti(path, values, mirrored))
    train = read(tmp_path).train
    np.testing.assert_array_equal(2 * train.images[..., 0], train.labels())
    mirrored[1, 3] = 10
    nifti(tmp_path / "val/masks/1.nii", ids[0], mirrored)
    with pytest.raises(DenseCLError, match=r"1\.nii lies elsewhere"):
        read(tmp_path)


def test_float_masks_must_be_whole(tmp_path):
    plain(tmp_path, stripes(0, 1))
    write(tmp_path, "masks", ".tif", [stripes(0, 2, 255, dtype=np.float32)] * 4, tifffile.imwrite)
    assert_labels(read(tmp_path), stripes(0, 2, 255))
    tifffile.imwrite(tmp_path / "val/masks/1.tif", stripes(0, 0.6, dtype=np.float32))
    with pytest.raises(DenseCLError, match=r"1\.tif holds 0\.6"):
        read(tmp_path)


def with_palette(ids, *colours):
    mask = Image.fromarray(ids)
    mask.putpalette(b"".join(map(bytes.fromhex, colours)))
    return mask


def test_palettes_in_another_order(tmp_path):
    plain(tmp_path, with_palette(stripes(0, 1, 2), "000000", "ff0000", "00ff00"))
    save(tmp_path / "val/masks/1.png", with_palette(stripes(0, 1), "000000", "ff0000"))
    assert_labels(read(tmp_path), stripes(0, 1, 2))
    save(tmp_path / "val/masks/0.png", with_palette(stripes(0, 2, 1), "000000", "00ff00", "ff0000"))
    with pytest.raises(DenseCLError, match=r"palettes of .*val/masks/0\.png and .* differ"):
        read(tmp_path)
    assert_labels(read(tmp_path, values=("#000000", "#ff0000", "#00ff00")), stripes(0, 1, 2))


def test_a_grey_mask_that_an_optimiser_gave_a_palette(tmp_path):
    plain(tmp_path, with_palette(stripes(0, 1), "000000", "020202"))
    with pytest.raises(DenseCLError, match=r"0\.png has a palette of the greys 0, 2"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("train/images/{}.jpg", "train/masks/{}_mask.png"),
        ("images/{}_sat.jpg", "labels/{}_mask.png"),
        ("Images/training/img_{}.png", "Annotations/training/mask_{}.png"),
        ("imagesTr/case_{}_0000.nii.gz", "labelsTr/case_{}.nii.gz"),
        ("images/ulm/{}_leftImg8bit.png", "masks/ulm/{}_gtFine_labelIds.png"),
    ],
)
def test_files_pair_up(tmp_path, image, mask):
    wanted = [(tmp_path / image.format(name), tmp_path / mask.format(name)) for name in ("1", "11", "2_b")]
    for path in (path for pair in wanted for path in pair):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert sorted(plain_pairs(tmp_path, "masks", "train")) == sorted(wanted)
    wanted[1][1].unlink()
    with pytest.raises(DenseCLError, match=f"{wanted[1][0].name} has no mask"):
        plain_pairs(tmp_path, "masks", "train")


def test_lists_may_hold_paths_and_a_second_column(tmp_path):
    plain(tmp_path, stripes(0, 1), count=4)
    (tmp_path / "train/val.txt").write_text('# held out\n./images/0.png masks/0.png\n"C:\\data\\images\\2.PNG"\n')
    found = [[image.stem for image, _ in plain_pairs(tmp_path / "train", "masks", each)] for each in ("train", "val")]
    assert found == [["1", "3"], ["0", "2"]]


def test_folders_behind_links(tmp_path):
    plain(tmp_path / "data", stripes(0, 1))
    for kind in ("images", "masks"):
        save(tmp_path / kind / "far.png", photo(9) if kind == "images" else stripes(2))
        (tmp_path / "data/train" / kind / "linked").symlink_to(tmp_path / kind)
        (tmp_path / kind / "loop").symlink_to(tmp_path / "data/train" / kind)
    assert read(tmp_path / "data").train.labels()[:, 0, 0].tolist() == [0, 0, 2]
    shutil.rmtree(tmp_path / "images")
    with pytest.raises(DenseCLError, match="linked is a link"):
        read(tmp_path / "data")


def test_coil_20s_flat_folder(tmp_path):
    for number, view in ((number, view) for number in (1, 2, 10) for view in range(3)):
        save(tmp_path / f"flat/obj{number}__{view}.png", photo(number + view))
        save(tmp_path / f"sorted/obj{number:02}/{5 * view:03}.png", photo(number + view))
    flat, wanted = (read(tmp_path / each, "views", angles=(10,)) for each in ("flat", "sorted"))
    assert flat.classes == ["obj01", "obj02", "obj10"]
    for found, right in zip(flat.train.tensors(), wanted.train.tensors(), strict=True):
        np.testing.assert_array_equal(found, right)


def test_the_same_image_in_both_splits(tmp_path):
    plain(tmp_path, stripes(0, 1))
    save(tmp_path / "val/masks/copy.png", stripes(0, 1))
    save(tmp_path / "val/images/copy.bmp", Image.open(tmp_path / "train/images/1.png"))
    with pytest.raises(DenseCLError, match=r"train/images/1\.png and .*copy\.bmp are the same image"):
        read(tmp_path)
