"""`consolidate` with EWC, against the forward and backward passes that it cannot do without."""

import functools
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

import densecl

from . import avalanche_peer
from .models import batch, build
from .timing import Comparison, Contender, Settings, race

CASES = {"unet": (32, 128), "deeplab": (16, 256), "pspnet": (16, 256), "fcn8s": (8, 256)}
BARE, FEWER = "bare passes", "densecl, a quarter of the images"


def compare(settings: Settings) -> Iterator[Comparison]:
    for name in filter(CASES.__contains__, settings.models):
        yield _compare(name, *((4, 64) if settings.small else CASES[name]), settings)


def _compare(name: str, count: int, side: int, settings: Settings) -> Comparison:
    title, model = build(name, settings.device)
    images, masks = batch(count, side, settings.device)
    contenders: dict[str, Contender] = {
        "densecl": functools.partial(_consolidate, model, images),
        FEWER: functools.partial(_consolidate, model, images[: count // 4]),
        BARE: functools.partial(_bare, model, images, masks),
    }
    if avalanche_peer.INSTALLED:
        peer = avalanche_peer.EWC(model, 1.0)
        contenders["Avalanche"] = functools.partial(peer.fisher, images, masks)
    comparison = race("fisher", f"{title}, {count} images of {side}²", contenders, settings)
    comparison.time_ratio("densecl", BARE)
    comparison.time_ratio("Avalanche", "densecl")
    comparison.memory_ratio("densecl", FEWER)
    return comparison


def _consolidate(model: nn.Module, images: Tensor) -> None:
    densecl.wrap(model, regularizers=["ewc"]).consolidate(images.split(8))


def _bare(model: nn.Module, images: Tensor, masks: Tensor) -> None:
    model.eval()
    for image, mask in zip(images.split(1), masks.split(1), strict=True):
        F.cross_entropy(model(image), mask).backward()
        model.zero_grad()
