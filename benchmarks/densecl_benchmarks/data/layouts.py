"""The ways in which people arrange a folder of images beside a folder of targets."""

from pathlib import Path

from densecl import DenseCLError

from .listing import Pairs, by_name, listed, named_like, paired, visible

# What each folder or list may be called, in any case. The first that is there counts.
NAMES = {
    "images": ("images", "image", "imgs", "img", "img_dir", "imagestr", "jpegimages"),
    "masks": ("masks", "mask", "labels", "label", "annotations", "ann_dir", "gt", "labelstr", "segmentationclass"),
    "depth": ("depth", "depths"),
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
}


def inside(folder: Path | None, role: str, ending: str = "") -> Path | None:
    """The folder in `folder` that has one of a role's names or, with an `ending`, the file."""
    entries = {path.name.lower(): path for path in visible(folder)} if folder else {}
    found = (entries.get(name + ending) for name in NAMES[role])
    return next((path for path in found if path and path.is_file() == bool(ending)), None)


def role_folder(folder: Path, role: str, split: str) -> Path | None:
    """SPLIT/ROLE, ROLE/SPLIT or, for all splits, ROLE."""
    whole = inside(folder, role)
    if whole and inside(folder, "train", ".txt"):
        return whole
    if not whole or inside(inside(folder, "train"), role):
        return inside(inside(folder, split), role)
    return inside(whole, split) if inside(whole, "train") else whole


def plain_pairs(folder: Path, role: str, split: str) -> Pairs:
    """Each image of a split with its target. A folder that names no validation images has none."""
    images, targets = (role_folder(folder, each, split) for each in ("images", role))
    if split == "val" and not images and not targets:
        return []
    if not images or not targets:
        there = images or targets
        place = f"beside {there}" if there else f"in {folder}, nor in {folder / split}"
        raise DenseCLError(f"There is no folder {role if images else 'images'!r} {place}.")
    pictures = by_name(images)
    partners = named_like(pictures, by_name(targets))
    if images != inside(folder, "images"):
        return paired(pictures, partners)

    def in_list(name: str) -> Pairs | None:
        voc = folder / "ImageSets" / "Segmentation"
        if (path := inside(voc if voc.is_dir() else folder, name, ".txt")) is None:
            return None
        names = listed(path)
        try:
            return paired(pictures, partners, names)
        except DenseCLError as error:
            raise DenseCLError(f"{path}: {error}") from error

    if (pairs := in_list(split)) is not None or split == "val":
        return pairs or []
    aside = set(in_list("val") or ())
    return [pair for pair in paired(pictures, partners) if pair not in aside]
