"""Write chairs, tables, lamps and mugs of random proportions, laid out like ShapeNet, for `densecl render`."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from numpy.random import Generator
from trimesh import creation

UPRIGHT = trimesh.transformations.rotation_matrix(-np.pi / 2, [1, 0, 0])  # trimesh builds along z, and y is up


def box(size: tuple[float, float, float], *centre: float) -> Any:
    return creation.box(size).apply_translation(centre)


def table(random: Generator, width: float = 1.8) -> list[Any]:
    width, depth, height, leg = random.uniform(0.8, 1.2, 4) * (width, 1, 0.9, 0.16)
    corners = [(x * (width - leg) / 2, z * (depth - leg) / 2) for x in (-1, 1) for z in (-1, 1)]
    return [box((width, leg, depth), 0, 0, 0), *(box((leg, height, leg), x, -height / 2, z) for x, z in corners)]


def chair(random: Generator) -> list[Any]:
    parts, height = table(random, width=1), random.uniform(0.8, 1.3)
    width, thickness, depth = parts[0].extents
    return [*parts, box((width, height, thickness), 0, height / 2, (thickness - depth) / 2)]


def lamp(random: Generator) -> list[Any]:
    height, shade, reach = random.uniform(0.75, 1.25, 3) * (1.5, 0.5, 0.6)
    foot, cone = (each.apply_transform(UPRIGHT) for each in (creation.cylinder(0.45, 0.12), creation.cone(shade, 0.6)))
    stem, arm = box((0.12, height, 0.12), 0, height / 2, 0), box((reach, 0.12, 0.12), reach / 2, height, 0)
    return [foot, stem, arm, cone.apply_translation((reach, height - 0.5, 0))]


def mug(random: Generator) -> list[Any]:
    radius, height, handle = random.uniform(0.8, 1.2, 3) * (0.5, 1.2, 0.35)
    body = creation.annulus(0.85 * radius, radius, height).apply_transform(UPRIGHT)
    return [body, creation.torus(handle, 0.08).apply_translation((radius + handle / 2, 0, 0))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--instances", type=int, default=40, help="of each class")
    options, random = parser.parse_args(), np.random.default_rng(0)
    for make in (chair, lamp, mug, table):
        for number in range(options.instances):
            folder = options.out / make.__name__ / f"{number:03}" / "models"
            folder.mkdir(parents=True, exist_ok=True)
            trimesh.util.concatenate(make(random)).export(folder / "model_normalized.obj")
