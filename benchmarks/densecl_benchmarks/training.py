"""A plain training loop, and the scores of its result."""

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

import densecl

from .metrics import confusion_matrix, mean_iou, relative_error

BATCH = 8


def train(cl: densecl.Learner, data: TensorDataset, optimizer: Optimizer, steps: int, label: str) -> None:
    """Train the current head on random batches, half of them mirrored, with a warm-up and a linear decay."""
    warm_up = max(1, steps // 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps))
    device = next(cl.parameters()).device
    console = Console(stderr=True)
    cl.train()
    for step in track(range(steps), label, console=console, transient=True, disable=not console.is_terminal):
        images, target = data[torch.randperm(len(data))[:BATCH]]
        if step % 2:
            images, target = images.flip(-1), target.flip(-1)
        cl(images.to(device))
        loss = cl.loss(target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def predict(cl: densecl.Learner, head: str, images: Tensor) -> Tensor:
    """Class ids, or the values of a regression head."""
    cl.eval()
    device = next(cl.parameters()).device
    outputs = (cl(batch.to(device))[head] for batch in images.split(BATCH))
    return torch.cat([(each if cl.heads[head].kind == "regression" else each.argmax(1)).cpu() for each in outputs])


def score(cl: densecl.Learner, head: str, data: TensorDataset) -> float:
    """mIoU in percent, or the relative error of a regression head."""
    images, target = data.tensors
    predicted = predict(cl, head, images)
    if cl.heads[head].kind == "regression":
        return relative_error(predicted, target)
    return 100 * mean_iou(confusion_matrix(predicted, target, cl.heads[head].channels or 0))
