"""`densecl render`: views of meshes on a turntable, with masks and depth."""

import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from densecl import DenseCLError
from densecl.extend import needs_extra

from .data.listing import normal, visible
from .progress import shown
from .storage import claimed, fingerprint, replacing

MESHES = {".glb", ".gltf", ".obj", ".off", ".ply", ".stl"}
ANGLES = range(0, 180, 5)
NEAREST, FARTHEST = 2.7, 4.5  # in radii of the mesh, which just fits the picture at the first
FIELD, ELEVATION = math.radians(45), math.radians(20)
MOST_CLASSES = 254
SCENARIO = """\
title = "Rotation as a continuous domain: rendered meshes"
single_head = true
reverse = true
compare = ["replay"]
rates = [1]

[training]
size = [{size}, {size}]
flip = false
learning_rate = 1e-3

[[tasks]]
name = "angle"
reader = "masks"
classes = {classes}
angles = {angles}
steps = 40
"""


def render(source: Path, out: Path, *, size: int, distances: int, seed: int) -> int:
    """Write the views of every mesh that `out` still lacks, and a scenario file. Gives the number of meshes."""
    found = _instances(source)
    names = {category: list(instances) for category, instances in found.items()}
    marker = out / f".render-{fingerprint(names, size, distances, seed)}"
    if out.is_dir() and visible(out) and not marker.exists():
        raise DenseCLError(f"{out} holds other files, or views of other meshes or settings. Choose an empty folder.")
    jobs = [
        (label, f"{category}/{name}", path, split)
        for label, (category, instances) in enumerate(found.items(), 1)
        for (name, path), split in zip(instances.items(), _splits(len(instances), seed), strict=True)
    ]
    with claimed(out):
        marker.touch()
        for label, name, path, split in shown(jobs, "Rendering"):
            done = out / split / "images" / name / ".complete"
            if not done.exists():
                random = np.random.default_rng([seed, zlib.crc32(ascii(name).encode())])
                for view, pictures in _views(_load(path), label, size, distances, random):
                    for kind, pixels in pictures.items():
                        (file := out / split / kind / name / view).parent.mkdir(parents=True, exist_ok=True)
                        Image.fromarray(pixels).save(file, compress_level=1)
                done.touch()
        classes = json.dumps(["background", *found], ensure_ascii=False)
        with replacing(out / "rotation-meshes.toml") as partial:
            partial.write_text(SCENARIO.format(size=size, classes=classes, angles=list(ANGLES)), encoding="utf-8")
    return len(jobs)


def _instances(source: Path) -> dict[str, dict[str, Path]]:
    """CLASS/NAME.obj, or CLASS/NAME/ with a mesh at any depth, as in ShapeNet."""
    found: dict[str, dict[str, Path]] = {}
    for path in visible(source, "*/**/*"):
        if path.suffix.lower() in MESHES:
            category, name, *deeper = map(normal, path.relative_to(source).parts)
            instances, name = found.setdefault(category, {}), name if deeper else Path(name).stem
            if instances.setdefault(name, path) != path:
                raise DenseCLError(f"{path} and {instances[name]} are both the mesh of {name!r}. Keep one.")
    if not 0 < len(found) <= MOST_CLASSES or "background" in found:
        raise DenseCLError(
            f"{source} needs 1 to {MOST_CLASSES} class folders, none named 'background', of "
            f"{', '.join(sorted(MESHES))} files. It has {len(found)}."
        )
    if lone := [category for category, instances in found.items() if len(instances) < 2]:
        raise DenseCLError(f"{source / lone[0]} has one mesh. It needs one to train on and another to validate on.")
    return found


def _splits(count: int, seed: int) -> list[str]:
    """30 to 10."""
    ranks = np.random.default_rng(seed).permutation(count)
    return ["val" if rank < max(1, round(count / 4)) else "train" for rank in ranks]


def _load(path: Path) -> Any:
    """Centred, and of radius 1."""
    with needs_extra("render", "densecl render"):
        import trimesh
    try:
        mesh = trimesh.load_mesh(path, skip_materials=True)
        if not mesh.area > 0:
            raise ValueError("it has no surface")
    except Exception as error:  # each format has its own kinds
        raise DenseCLError(f"Could not read the mesh {path}: {error}") from error
    vertices = mesh.vertices - mesh.bounds.mean(0)
    return trimesh.Trimesh(vertices / np.linalg.norm(vertices, axis=1).max(), mesh.faces)


def _views(
    mesh: Any, label: int, size: int, distances: int, random: np.random.Generator
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """The camera circles the y axis. Depth is along its own axis, in thousandths of the mesh's radius."""
    offsets = math.tan(FIELD / 2) * ((2 * np.arange(size) + 1) / size - 1)
    for angle in ANGLES:
        turn = math.radians(angle)
        back = np.array(
            [math.sin(turn) * math.cos(ELEVATION), math.sin(ELEVATION), math.cos(turn) * math.cos(ELEVATION)]
        )
        right = np.array([math.cos(turn), 0, -math.sin(turn)])
        up = np.cross(back, right)
        rays = (offsets[None, :, None] * right - offsets[:, None, None] * up - back).reshape(-1, 3)
        light = (back + 0.6 * up + 0.4 * right) / math.sqrt(1.52)
        for number, distance in enumerate(random.uniform(NEAREST, FARTHEST, distances)):
            faces = mesh.ray.intersects_first(np.tile(distance * back, (len(rays), 1)), rays)
            hit = faces >= 0
            normals, corners = mesh.face_normals[faces[hit]], mesh.triangles[faces[hit], 0]
            depth, shade = np.zeros((2, len(rays)))
            with np.errstate(divide="ignore", invalid="ignore"):  # a face that is seen edge on
                along = ((corners - distance * back) * normals).sum(1) / (rays[hit] * normals).sum(1)
            depth[hit] = np.nan_to_num(along, nan=distance).clip(distance - 1, distance + 1)
            shade[hit] = 0.25 + 0.75 * np.abs(normals @ light)
            pictures = {
                "images": (255 * shade).astype(np.uint8),
                "masks": (label * hit).astype(np.uint8),
                "depth": (1000 * depth).round().astype(np.uint16),
            }
            yield f"{number:02}-{angle:03}.png", {kind: each.reshape(size, size) for kind, each in pictures.items()}
