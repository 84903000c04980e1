"""The defaults on a new domain in each training stack, against fine-tuning without densecl in the same stack."""

import contextlib
import copy
import importlib.util
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import densecl

from .methods import CASES, PLAIN, STEPS
from .models import batch, build
from .timing import Comparison, Contender, Settings, race

Stack = Callable[[nn.Module, Tensor, Tensor, contextlib.ExitStack], Contender]


def compare(settings: Settings) -> Iterator[Comparison]:
    stacks: dict[str, Stack] = {"plain loop": _loop, "DDP, one rank": _ddp}
    stacks |= {"torch.compile": _compiled} if settings.compiled else {}
    stacks |= {"Lightning": _lightning} if importlib.util.find_spec("lightning") else {}
    stacks |= {"Trainer": _trainer} if all(map(importlib.util.find_spec, ["transformers", "accelerate"])) else {}
    for name in filter(CASES.__contains__, settings.models):
        title, model = build(name, settings.device)
        count, side = (2, 32) if settings.small else CASES[name]
        images, masks = batch(count, side, settings.device)
        start = densecl.wrap(copy.deepcopy(model))
        start.consolidate([images])
        for label, stack in stacks.items():
            cl = copy.deepcopy(start)
            with contextlib.ExitStack() as held:
                held.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")  # the frameworks' advice on workers and loggers
                modules = {PLAIN: copy.deepcopy(model), "densecl": cl}
                pair = {key: stack(module, images, masks, held) for key, module in modules.items()}
                comparison = race(
                    "stacks", f"{title}, {STEPS} steps of {count}×{side}², {label}", pair, settings, quick=True
                )
            comparison.time_ratio("densecl", PLAIN)
            yield comparison


def _loss(module: nn.Module, outputs: Any, masks: Tensor) -> Tensor:
    return module.loss(masks) if isinstance(module, densecl.Learner) else F.cross_entropy(outputs, masks)


def _optimizer(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(module.parameters(), 1e-6, fused=True)


def _loop(module: nn.Module, images: Tensor, masks: Tensor, _: object, call: Any = None) -> Contender:
    optimizer = _optimizer(module)

    def steps() -> None:
        for _ in range(STEPS):
            loss = _loss(module, (module if call is None else call)(images), masks)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return steps


def _compiled(module: nn.Module, images: Tensor, masks: Tensor, held: contextlib.ExitStack) -> Contender:
    return _loop(module, images, masks, held, torch.compile(module))


def _ddp(module: nn.Module, images: Tensor, masks: Tensor, held: contextlib.ExitStack) -> Contender:
    if not dist.is_initialized():
        dist.init_process_group("nccl" if images.is_cuda else "gloo", store=dist.HashStore(), rank=0, world_size=1)
        held.callback(dist.destroy_process_group)
    return _loop(module, images, masks, held, nn.parallel.DistributedDataParallel(module, find_unused_parameters=True))


def _lightning(module: nn.Module, images: Tensor, masks: Tensor, held: contextlib.ExitStack) -> Contender:
    import lightning

    from densecl_adapters.lightning import DenseCLCallback

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Lit(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = module

        def training_step(self, pair: Any) -> Tensor:
            return _loss(module, module(pair[0]), pair[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _optimizer(module)

    def fit() -> None:
        callbacks = [DenseCLCallback()] if isinstance(module, densecl.Learner) else []
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            max_epochs=1, accelerator=images.device.type, devices=1, callbacks=callbacks, **quiet
        )
        trainer.fit(Lit(), torch.utils.data.DataLoader([(images, masks)] * STEPS, None))  # type: ignore[arg-type]

    return fit


def _trainer(module: nn.Module, images: Tensor, masks: Tensor, held: contextlib.ExitStack) -> Contender:
    from transformers import Trainer, TrainingArguments

    from densecl_adapters.trainer import DenseCLTrainer

    class Plain(Trainer):
        def compute_loss(self, model: nn.Module, inputs: Any, *_: Any, **__: Any) -> Tensor:
            return _loss(module, model(inputs["x"]), inputs["labels"])

    steps = {"max_steps": STEPS, "per_device_train_batch_size": len(images), "learning_rate": 1e-6}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    folder = held.enter_context(tempfile.TemporaryDirectory())
    rows = [{"x": image, "labels": mask} for image, mask in zip(images.cpu(), masks.cpu(), strict=True)]
    ours = isinstance(module, densecl.Learner)
    create: Any = DenseCLTrainer if ours else Plain
    given = module if ours else nn.Sequential(module)  # the Trainer would take smp's `config` for its own kind
    trainer = create(given, TrainingArguments(folder, use_cpu=images.is_cpu, **steps, **quiet), train_dataset=rows)

    def train() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train()

    return train
