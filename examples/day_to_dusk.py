"""One head learns a new domain: a DINOv2 model that no adapter knows goes from CamVid's day frames to its dusk frames.

    python examples/day_to_dusk.py DATA

DATA has camvid/{train,val}/{images,masks}, with ids 0 to 10 and 11 for void. It needs the `transformers` extra.
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModel

import densecl

SIZE, CLASSES, VOID, BATCH = (168, 126), 11, 11, 4
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS = {"main": densecl.Head(ignore_index=VOID)}
Frames = tuple[Tensor, Tensor]


class Street(nn.Module):
    """A linear layer gives each token's scores on a grid of 4×4."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = AutoModel.from_pretrained("facebook/dinov2-small")
        self.scores = nn.Linear(self.trunk.config.hidden_size, CLASSES * 16)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.scores(self.trunk(images).last_hidden_state[:, 1:])
        cells = tokens.mT.unflatten(2, [side // self.trunk.config.patch_size for side in images.shape[2:]])
        return F.interpolate(F.pixel_shuffle(cells, 4), images.shape[2:], mode="bilinear")


def read(paths: list[Path]) -> Frames:
    images = [np.asarray(Image.open(path).resize(SIZE, Image.Resampling.BILINEAR)) for path in paths]
    masks = [Image.open(path.parents[1] / "masks" / f"{path.stem}.png") for path in paths]
    labels = np.stack([np.asarray(each.resize(SIZE, Image.Resampling.NEAREST)) for each in masks])
    pixels = (torch.tensor(np.stack(images)).movedim(3, 1) / 255 - MEAN) / DEVIATION
    return pixels.to(DEVICE), torch.tensor(labels).long().to(DEVICE)


def batches(frames: Frames) -> list[Frames]:
    return list(zip(frames[0].split(BATCH), frames[1].split(BATCH), strict=True))


def train(model: Street, frames: Frames, steps: int, penalty: Callable[[], Tensor | int] = lambda: 0) -> None:
    torch.manual_seed(0)
    groups = [{"params": model.trunk.parameters(), "lr": 2e-5}, {"params": model.scores.parameters(), "lr": 2e-3}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    model.train()
    for rows in torch.randint(len(frames[0]), (steps, BATCH)):
        loss = F.cross_entropy(model(frames[0][rows]), frames[1][rows], ignore_index=VOID) + penalty()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, nargs=2, default=[250, 100], help="on the day and on the dusk frames")
    arguments = parser.parse_args()
    frames = sorted((arguments.data / "camvid" / "train" / "images").glob("*.jpg"))
    dusk = [path for path in frames if path.name.startswith("0001TP")]
    day = [path for path in frames if path not in dusk]
    day_train, day_held_out, dusk_train = read(day[:-40]), read(day[-30:]), read(dusk[:42])
    # Frames that neighbour the training ones are left out.
    checks = {
        "day": read(sorted((arguments.data / "camvid" / "val" / "images").glob("*.jpg"))),
        "dusk": read(dusk[46:]),
    }

    torch.manual_seed(0)
    before = Street().to(DEVICE)
    train(before, day_train, arguments.steps[0])
    tuned, protected = copy.deepcopy(before), copy.deepcopy(before)
    train(tuned, dusk_train, arguments.steps[1])

    cl = densecl.wrap(protected, HEADS)
    cl.consolidate(batches(day_train))
    train(protected, dusk_train, arguments.steps[1], cl.penalty)

    models = {"before": before, "fine-tuning": tuned, "densecl": copy.deepcopy(protected), "keep(0.99)": protected}
    cl.keep(0.99, {"main": batches(day_held_out)})

    for name, model in models.items():
        scorer = densecl.wrap(copy.deepcopy(model), HEADS, ())
        scores = {light: densecl.evaluate(scorer, {"main": batches(each)})["main"] for light, each in checks.items()}
        print(f"{name:12}", *(f"{light} mIoU {100 * each['mIoU']:.1f}" for light, each in scores.items()), sep="  ")


if __name__ == "__main__":
    main()
