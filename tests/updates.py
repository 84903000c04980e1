"""Tiny models and folders for `densecl update`. In the images, each class has a colour of its own."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from densecl_benchmarks.data.samples import imagenet
from folders import save
from test_cli import run

COLOURS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200), (220, 220, 40), (40, 220, 220)])
DUSK = COLOURS // 3 + (0, 0, 90)


def net(classes=3, bands=3, axes=2):
    convolution = nn.Conv2d if axes == 2 else nn.Conv3d
    return nn.Sequential(convolution(bands, 12, 1), nn.ReLU(), convolution(12, classes, 1))


def one_channel():
    return net(1)


def sigmoid():
    return nn.Sequential(net(1), nn.Sigmoid())


def satellite():
    return net(bands=13)


def scanner():
    return net(bands=1, axes=3)


def classifier():
    return nn.Sequential(net(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def scenes(count=10, classes=3, seed=0, light=COLOURS, size=(16, 16)):
    random = np.random.default_rng(seed)
    ids = random.integers(classes, size=(count, *(-(-side // 8) for side in size))).repeat(8, 1).repeat(8, 2)
    ids = ids[:, : size[0], : size[1]].astype(np.uint8)
    return (light[ids] + random.integers(20, size=(*ids.shape, 3))).astype(np.uint8), ids


def write(folder, images, masks, kind="masks", prefix=""):
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        save(folder / "images" / f"{prefix}{index}.png", image)
        save(folder / kind / f"{prefix}{index}.png", mask)
    return folder


def inputs(images):
    mean, std = imagenet(images.shape[-1])
    return (torch.tensor(images).movedim(-1, 1).float() - mean) / std


def trained(model, path, images, targets, loss=F.cross_entropy):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        loss(model(images), targets).backward()
        optimizer.step()
    save_file(model.state_dict(), path)
    return path


def accuracy(model, images, ids, of=None):
    right = model(inputs(images)).argmax(1).numpy() == ids
    return right.mean() if of is None else right[ids == of].mean()


def reopened(model, out, name="model"):
    model.load_state_dict(load_file(out / f"{name}.safetensors"))
    return model.eval()


def update(model, new, out, *options, steps=4, rate=0.02, status=0):
    chosen = ["--learning-rate", rate] if rate else []
    return run("update", model, new, "--out", out, "--steps", steps, *chosen, *options, status=status)


def record(out):
    return json.loads((out / "update.json").read_text(encoding="utf-8"))
