"""`densecl demo`: a model of day scenes learns dusk, and a depth head, by fine-tuning and with densecl's defaults."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import densecl

from . import scenes
from .demo_picture import Row, draw
from .progress import shown

BATCH, RATE = 4, 1e-2
BRANCH_RATE = 1.5e-3  # densecl lengthens a new head's steps, and fine-tuning does better at RATE
TRAINING, HELD_OUT = 400, 100  # scenes
Batches = list[tuple[Tensor, Tensor]]


class SmallUNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(3, 16, 1), _block(16, 32, 2), _block(32, 48, 2), _block(48, 64, 2)])
        self.up = nn.ModuleList([_block(64 + 48, 48, 1), _block(48 + 32, 32, 1), _block(32 + 16, 16, 1)])
        self.head = nn.Conv2d(16, classes, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(features := block(features))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            features = block(torch.cat([F.interpolate(features, scale_factor=2), skip], 1))
        scores: Tensor = self.head(features)
        return scores


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Lesson(NamedTuple):
    """An old and a new task, each with its scores before, after fine-tuning and with densecl."""

    old: Row
    new: Row

    def kept(self, method: str) -> float:
        """The share of the old score."""
        return self.old.scores[method] / self.old.scores["before"]

    def learned(self, method: str) -> float:
        """The new score as a share of fine-tuning's. For an error, it is fine-tuning's as a share of this one."""
        share = self.new.scores[method] / self.new.scores["fine-tuned"]
        return 1 / share if self.new.is_depth else share


def run(picture: Path, steps: int, seed: int) -> dict[str, Lesson]:
    lessons = teach(steps, seed)
    for title, lesson in lessons.items():
        Console().print(_table(title, lesson))
    print("kept: of the day score before. learned: of what fine-tuning reaches.")
    try:
        draw({title: list(lesson) for title, lesson in lessons.items()}).savefig(picture, dpi=110)
    except (OSError, ValueError) as error:
        raise densecl.DenseCLError(f"Could not write {picture}: {error}") from error
    print(f"Wrote {picture}")
    return lessons


def teach(steps: int, seed: int) -> dict[str, Lesson]:
    """Both methods get the same batches, optimizer and schedule, each at a rate that suits it."""
    day, day_test, dusk, dusk_test = (
        scenes.generate(count, light, 4 * seed + number)
        for number, (count, light) in enumerate(
            [(TRAINING, scenes.DAY), (HELD_OUT, scenes.DAY), (TRAINING, scenes.DUSK), (HELD_OUT, scenes.DUSK)]
        )
    )
    torch.manual_seed(seed)
    model = SmallUNet(len(scenes.CLASSES)).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    fine_tune(model, drawn(day.images, day.masks, steps), "Day")
    day_loader = in_order(day.images, day.masks)

    dusk_loader, tuned = drawn(dusk.images, dusk.masks, steps), copy.deepcopy(model)
    fine_tune(tuned, dusk_loader, "Dusk, fine-tuned")
    domain = {"before": _unprotected(model), "fine-tuned": _unprotected(tuned)}
    domain["densecl"] = learn_domain(copy.deepcopy(model), day_loader, dusk_loader)

    head = {
        "before": domain["before"],
        "fine-tuned": _unprotected(model),
        "densecl": densecl.wrap(copy.deepcopy(model)),
    }
    for method, rate in {"fine-tuned": RATE, "densecl": BRANCH_RATE}.items():
        torch.manual_seed(seed)
        learn_depth(head[method], day_loader, drawn(day.images, day.depth, steps), f"Depth, {method}", rate)
    return {
        "A new domain": Lesson(_row("day", domain, day_test), _row("dusk", domain, dusk_test)),
        "A new head": Lesson(_row("day", head, day_test), _row("depth", head, day_test)),
    }


def fine_tune(model: nn.Module, loader: Batches, label: str) -> None:
    _train(model, loader, lambda images, masks: F.cross_entropy(model(images), masks), label)


def learn_domain(model: nn.Module, day_loader: Batches, dusk_loader: Batches) -> densecl.Learner:
    """The README's first example."""
    cl = densecl.wrap(model)
    cl.consolidate(day_loader)
    _train(
        model, dusk_loader, lambda images, masks: F.cross_entropy(model(images), masks) + cl.penalty(), "Dusk, densecl"
    )
    return cl


def learn_depth(cl: densecl.Learner, day_loader: Batches, depth_loader: Batches, label: str, rate: float) -> None:
    cl.consolidate(day_loader)
    cl.add_head("depth", 1, kind="regression")
    _train(cl, depth_loader, lambda images, depth: F.l1_loss(cl(images)["depth"], depth) + cl.penalty(), label, rate)


def optimizer_and_scheduler(
    module: nn.Module, steps: int, rate: float = RATE
) -> tuple[torch.optim.AdamW, torch.optim.lr_scheduler.LinearLR]:
    optimizer = torch.optim.AdamW(module.parameters(), rate, fused=True)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)


def _train(
    module: nn.Module, loader: Batches, objective: Callable[[Tensor, Tensor], Tensor], label: str, rate: float = RATE
) -> None:
    optimizer, scheduler = optimizer_and_scheduler(module, len(loader), rate)
    for images, targets in shown(loader, label):
        loss = objective(images, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()


def drawn(images: Tensor, targets: Tensor, steps: int) -> Batches:
    """A random batch for each step."""
    return [(images[rows], targets[rows]) for rows in torch.randint(len(images), (steps, BATCH))]


def in_order(images: Tensor, targets: Tensor) -> Batches:
    return list(zip(images.split(16), targets.split(16), strict=True))


def _unprotected(model: nn.Module) -> densecl.Learner:
    return densecl.wrap(copy.deepcopy(model), regularizers=(), norm="live")


@torch.no_grad()
def _row(task: str, learners: dict[str, densecl.Learner], test: scenes.Scenes) -> Row:
    head, targets, metric = ("depth", test.depth, "relative error") if task == "depth" else ("main", test.masks, "mIoU")
    able = {method: cl for method, cl in learners.items() if head in cl.heads}
    loaders = {head: in_order(test.images, targets)}
    scores = {method: densecl.evaluate(cl, loaders)[head][metric] for method, cl in able.items()}
    image = test.images[max(range(len(targets)), key=lambda row: _variety(test.masks[row]))]
    return Row(task, image, {method: cl.eval()(image[None])[head][0] for method, cl in able.items()}, scores)


def _variety(mask: Tensor) -> int:
    """The pixels of the rarest class. The picture shows the scene that has most."""
    return int(mask.flatten().bincount(minlength=len(scenes.CLASSES)).min())


def _table(title: str, lesson: Lesson) -> Table:
    old, new = lesson
    table = Table("", old.heading, "kept", new.heading, "learned", title=title)
    for method in old.scores:
        learned = [new.text(method), f"{lesson.learned(method):.0%}"] if method in new.scores else ["", ""]
        table.add_row(method, old.text(method), f"{lesson.kept(method):.0%}", *learned)
    return table
