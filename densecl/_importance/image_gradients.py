"""Sums of per-image gradients, in memory that does not grow with the number of images."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from densecl._capture.captured_pass import CapturedPass
from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.inputs import Inputs
from densecl._common.tensors import spread, widened
from densecl._distributed.ranks import add_up, gathered
from densecl._heads.info import HeadInfo
from densecl._heads.losses import checked_target
from densecl._importance.unreached import Unreached
from densecl._isolation.randomness import private_randomness
from densecl._isolation.side_effects import attributes_kept
from densecl._kernels import zeros_like

Objective = Callable[[Tensor, Tensor | None], Tensor]
VECTORISED_BYTES = 2**30  # what the gradients of one vectorised pass may take
WEIGHTS_A_PIXEL = 100


class ImageGradients(contextlib.ExitStack):
    """While it is entered, every given parameter is differentiable, whatever the caller's grad mode."""

    def __init__(
        self,
        network: Network,
        head: HeadInfo,
        parameters: dict[str, nn.Parameter],
        see: Callable[[Tensor], None] | None = None,
    ) -> None:
        """`see` is given each image's prediction once."""
        super().__init__()
        self._network, self._head, self._see = network, head, see
        self._parameters = {name: value for name, value in parameters.items() if value.is_floating_point()}
        self._modules = list(network.root.modules())
        self._totals: dict[str, Tensor] = {}
        self._images = self._weights_in_use = 0
        self._seed = gathered(network.seed)[0] * 2**20
        self._unreached: Unreached | None = None
        self._may_reorder = network.device.type == "cpu"
        self._moments = torch.zeros(2, dtype=torch.float64, device="cpu")  # sums of the outputs' means and mean squares
        self._per_pass = VECTORISED_BYTES // max(1, sum(4 * value.numel() for value in parameters.values()))

    def __enter__(self) -> ImageGradients:
        self.enter_context(torch.inference_mode(False))
        self.enter_context(torch.enable_grad())
        self.enter_context(torch.autocast(self._network.device.type, enabled=False))  # float16 would underflow
        self._draws = self.enter_context(private_randomness())
        self._network.hooks.measuring = True
        self.callback(setattr, self._network.hooks, "measuring", False)
        for parameter in self._parameters.values():
            if not parameter.requires_grad:  # it needs an importance for the day it is unfrozen
                self.callback(parameter.requires_grad_().requires_grad_, False)
        return self

    def add(
        self,
        objective: Objective,
        power: int,
        inputs: Inputs,
        target: Tensor | None,
        numbers: range,
        *,
        vectorise: bool | None,
    ) -> None:
        """`numbers` are the images' places in the whole data. They seed the objective, whichever rank runs it."""
        vectorise = self._network.device.type != "cpu" if vectorise is None else vectorise
        start = 0
        while start < inputs.count:
            # The first image of a batch goes alone, to check the labels and to find a training-only head.
            many = vectorise and start > 0 and self._per_pass > 1 and not (self._unreached and self._unreached.names)
            rows = slice(start, start + (self._per_pass if many else 1))
            self._draws.reseed(self._seed + numbers[start])
            try:
                if many:
                    self._many(objective, power, inputs.rows(rows), _rows(target, rows))
                else:
                    self._one(objective, power, inputs.rows(rows), target, rows)
            except _CannotVectorise as error:
                self._per_pass = self._per_pass // 2 if isinstance(error.__cause__, torch.OutOfMemoryError) else 1
                continue
            start = rows.stop

    def means(self) -> dict[str, Tensor]:
        """Over the images of all ranks."""
        names, images, moments = zip(*gathered((set(self._totals), self._images, self._moments)), strict=True)
        self._images, self._moments, reached = sum(images), torch.stack(moments).sum(0), set().union(*names)
        self._totals |= {name: zeros_like(self._parameters[name]) for name in reached - self._totals.keys()}
        return {name: add_up(self._totals[name]).div_(self._images) for name in self._parameters if name in reached}

    @property
    def images(self) -> int:
        return self._images

    def spread(self) -> float:
        mean, square = self._moments / self._images
        return float(spread((square - mean**2).clamp_min(0), mean))

    def summed(self, objective: Objective, images: Inputs, numbers: range, draw: int) -> dict[str, Tensor]:
        """The sum of the images' gradients, from one pass. Another `draw` gives the objective other random numbers."""

        def total(logits: Tensor, target: None) -> Tensor:
            values = []
            for number, own in zip(numbers, logits.split(1), strict=True):
                self._draws.reseed(self._seed + number + draw * 2**19)
                values.append(objective(own, None))
            return torch.stack(values).sum()

        return self._gradient(total, images, None, slice(None))  # type: ignore[arg-type]

    def _one(self, objective: Objective, power: int, image: Inputs, targets: Tensor | None, rows: slice) -> None:
        found = self._gradient(objective, image, targets, rows)
        for name in found.keys() - self._totals.keys():
            self._totals[name] = zeros_like(self._parameters[name])
        totals, slopes = [self._totals[name] for name in found], list(found.values())
        if found and power == 2:
            torch.foreach.addcmul_(totals, slopes, slopes)
        elif found:
            torch.foreach.add_(totals, torch.foreach.abs(slopes))

    def _gradient(self, objective: Objective, image: Inputs, targets: Tensor | None, rows: slice) -> dict[str, Tensor]:
        with attributes_kept(self._modules):  # a cache would tie this image to the last one's graph
            logits = widened(self._run(image.map(Tensor.clone)).logits(self._head.name))
        if targets is not None and rows.start == 0:
            checked_target(self._head, logits.expand(len(targets), *logits.shape[1:]), targets)
        if not logits.requires_grad:
            raise DenseCLError(f"The output of head {self._head.name!r} is detached from the model's weights.")
        # In one layout, because randn_like fills memory in order, and `_run` may have chosen channels-last.
        value = objective(logits.contiguous(), _rows(targets, rows))
        gradients = torch.autograd.grad(value, list(self._parameters.values()), allow_unused=True)
        found = {
            name: each.to_dense() for name, each in zip(self._parameters, gradients, strict=True) if each is not None
        }
        self._unreached = self._unreached or Unreached(
            self._network, self._head, self._parameters.keys() - found.keys()
        )
        found = self._unreached.gradients(image, lambda scores: objective(scores, _rows(targets, rows))) | found
        self._weights_in_use = sum(each.numel() for each in found.values())
        self._count(logits)
        return found

    def _run(self, image: Inputs) -> CapturedPass:
        """On a CPU, channels-last saves time for each pixel and costs time for each weight in use."""
        if self._may_reorder and 0 < self._weights_in_use < WEIGHTS_A_PIXEL * math.prod(image.shape[2:]):
            try:
                return self._network.run(image.map(_channels_last), [self._head.name])
            except RuntimeError:  # .view(), for one, needs the usual layout
                self._may_reorder = False
        return self._network.run(image, [self._head.name])

    def _many(self, objective: Objective, power: int, images: Inputs, targets: Tensor | None) -> None:
        head, network = self._head.name, self._network

        def value(weights: dict[str, Tensor], row: Tensor) -> tuple[Tensor, Tensor]:
            logits = widened(torch.func.functional_call(runner, weights, (images.rows(row), head)))
            return objective(logits, _rows(targets, row)), logits[0]

        runner = _Runner(network)
        weights = {name: self._parameters[name].detach() for name in self._totals}
        rows = torch.arange(images.count, device=network.device)[:, None]
        per_image = torch.vmap(torch.func.grad(value, has_aux=True), in_dims=(None, 0), randomness="different")
        try:
            with torch.no_grad():
                gradients, logits = per_image(weights, rows)
        except RuntimeError as error:
            raise _CannotVectorise from error
        for name, slopes in gradients.items():
            self._totals[name] += widened(slopes).abs().pow_(power).sum(0)
        self._count(logits)

    def _count(self, logits: Tensor) -> None:
        self._images += len(logits)
        if self._see:
            self._see(logits.detach())
        if self._head.rules.continuous:
            values = logits.detach().cpu().double()
            self._moments += torch.stack([values.mean(), values.square().mean()]) * len(logits)


class _CannotVectorise(Exception):
    """vmap met data-dependent control flow, or ran out of memory."""


class _Runner(nn.Module):
    """Lets `functional_call` put other weights into a network."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self.added, self.network = network.model, network.added, network

    def forward(self, inputs: Inputs, head: str) -> Tensor:
        return self.network.run(inputs, [head]).logits(head)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.channels_last if tensor.ndim == 4 else torch.preserve_format)


def _rows(target: Tensor | None, rows: Any) -> Tensor | None:
    return None if target is None else target[rows]
