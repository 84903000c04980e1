"""A model gains input bands: DeepLabV3+ learns CamVid in grey, and then with two bands of colour.

    python examples/grey_to_colour.py DATA

DATA has camvid/{train,val}/{images,masks}, with ids 0 to 10 and 11 for void. It needs the `bench` extra.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import segmentation_models_pytorch as smp
import torch
from torch import Tensor

import densecl
from densecl_benchmarks.data.loading import load
from densecl_benchmarks.scenario import Recipe, read_scenario

DEVICE, BATCH = "cuda" if torch.cuda.is_available() else "cpu", 8
BANDS = torch.tensor([[0.3, 0.59, 0.11], [3, -3, 0], [0, -3, 3]])  # grey, then red and blue less green
Frames = tuple[Tensor, Tensor]


def read(data: Path) -> list[Frames]:
    """The training and the validation frames, with three bands."""
    with tempfile.TemporaryDirectory() as cache:
        task = load(read_scenario("new-domain-reduced").tasks[1], data, Recipe(), Path(cache))
        splits = [each.tensors(DEVICE) for each in (task.train, task.val)]
    return [(torch.einsum("bc,nchw->nbhw", BANDS.to(DEVICE), images), masks) for images, masks in splits]


def batches(frames: Frames, bands: int) -> list[Frames]:
    return list(zip(frames[0][:, :bands].split(BATCH), frames[1].split(BATCH), strict=True))


def train(cl: densecl.Learner, frames: Frames, bands: int, steps: int, rate: float) -> None:
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(cl.train().parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * step / steps, 1 - step / steps))
    for rows in torch.randint(len(frames[0]), (steps, BATCH)):
        cl(frames[0][rows, :bands])
        optimizer.zero_grad()
        cl.loss(frames[1][rows]).backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, nargs=2, default=[500, 250], help="in grey and in colour")
    arguments = parser.parse_args()
    frames, checks = read(arguments.data)

    def show(name: str, cl: densecl.Learner, **widths: int) -> None:
        scores = {key: densecl.evaluate(cl, {"main": batches(checks, each)})["main"] for key, each in widths.items()}
        print(f"{name:12}", *(f"{key} mIoU {100 * each['mIoU']:.1f}" for key, each in scores.items()), sep="  ")

    torch.manual_seed(0)
    model = smp.DeepLabV3Plus("tu-resnet18", in_channels=1, classes=11).to(DEVICE)
    train(first := densecl.wrap(model, regularizers=()), frames, 1, arguments.steps[0], 1e-3)
    show("before", first, grey=1)
    tuned = densecl.wrap(copy.deepcopy(model), regularizers=(), norm="live")
    for name, cl in {"fine-tuning": tuned, "densecl": densecl.wrap(copy.deepcopy(model))}.items():
        cl.consolidate(batches(frames, 1))
        cl.add_input(2)
        train(cl, frames, 3, arguments.steps[1], 6e-4)
        show(name, cl, grey=1, colour=3)


if __name__ == "__main__":
    main()
