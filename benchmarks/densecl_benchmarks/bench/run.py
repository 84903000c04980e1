"""Taking one method through a scenario's tasks, in a folder from which it resumes after a kill."""

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import densecl

from ..data import Samples, TaskData
from ..evaluation import Score, predict, score
from ..scenario import Method, Recipe
from ..storage import claimed, fingerprint, replacing, stamp
from ..training import Diverged, Training, make_optimizer, steps_an_epoch
from .networks import Architecture

SAVE_EVERY = 300.0  # seconds
EXAMPLES = 4
FIRST_TASK = Method(norm="live")


class Outcome(msgspec.Struct):
    """`scores[i][j]` is task j's score after learning task i. A run that diverged ends early."""

    scores: list[list[Score]] = []
    seconds: float = 0.0
    loading_seconds: float = 0.0
    diverged: bool = False
    format: int = 1


@dataclass(frozen=True)
class Run:
    """A run of one task trains the network itself. A longer one starts from that run's result, or from `weights`."""

    tasks: tuple[TaskData, ...]
    architecture: Architecture
    recipe: Recipe
    method: Method
    rate: float
    seed: int
    device: torch.device
    store: Path
    weights: Path | None = None

    def alone(self, task: TaskData) -> "Run":
        """The run that trains a fresh network on `task`. All methods and scenarios share it."""
        later: dict[str, Any] = {"optimizer": "adamw", "learning_rate": None, "warm_start": 0.0}
        recipe = msgspec.structs.replace(self.recipe, **later)
        rate = self.architecture.learning_rate(recipe, first=True)
        return dataclasses.replace(self, tasks=(task,), recipe=recipe, method=FIRST_TASK, rate=rate, weights=None)

    @property
    def folder(self) -> Path:
        tasks = [(each.fingerprint, each.task.name, self._steps(each), each.task.copy) for each in self.tasks]
        method = msgspec.structs.replace(self.method, rates=(1,))
        known = densecl.plugins().regularizers
        defaults = {name: known[name].options() for name in method.regularizers if name in known}
        start = self.weights and stamp(self.weights)
        key = fingerprint(tasks, self.architecture, self.recipe, method, defaults, f"{self.rate:.6g}", self.seed, start)
        return self.store / f"{self.architecture.decoder}-{key}"

    @property
    def checkpoint(self) -> Path:
        return self.folder / ("learner.safetensors" if len(self.tasks) > 1 else "model.safetensors")

    def outcome(self, label: str) -> Outcome:
        """Train whatever is left to train."""
        path = self.folder / "outcome.json"
        with claimed(self.folder):
            if not path.exists():
                outcome = self._train(label)
                with replacing(path) as partial:
                    partial.write_bytes(msgspec.json.encode(outcome))
                (self.folder / "progress.pt").unlink(missing_ok=True)
            return msgspec.json.decode(path.read_bytes(), type=Outcome)

    def predictions(self) -> dict[str, np.ndarray]:
        """Each task's predictions for its `examples`, after the last task."""
        with np.load(self.folder / "predictions.npz") as arrays:
            return {task.task.name: arrays[f"arr_{index}"] for index, task in enumerate(self.tasks)}

    def _steps(self, data: TaskData) -> int:
        return data.task.steps or (data.task.epochs or 0) * steps_an_epoch(data.train, self.recipe)

    def _train(self, label: str) -> Outcome:
        cl, outcome = self._learner(), Outcome()
        saved = None
        if (self.folder / "progress.pt").exists():
            saved = torch.load(self.folder / "progress.pt", "cpu", weights_only=True)
            cl.load_state_dict(saved["learner"])
            outcome = msgspec.json.decode(saved["outcome"], type=Outcome)
        elif len(self.tasks) > 1:
            outcome.scores.append(self._scores(cl, 0))
        for index in range(len(outcome.scores), len(self.tasks)):
            try:
                self._learn(cl, index, outcome, saved, f"{label}: {self.tasks[index].task.name}")
            except Diverged:
                if not index:
                    raise
                return msgspec.structs.replace(outcome, diverged=True)
            saved = None
        self._keep(cl)
        return outcome

    def _learner(self) -> densecl.Learner:
        first, weights = self.tasks[0], self.weights
        if len(self.tasks) > 1 and weights is None:
            start = self.alone(first)
            start.outcome(f"{self.architecture}, seed {self.seed}")
            weights = start.checkpoint
        torch.manual_seed(self.seed)
        model, head = self.architecture.build(first, self.recipe, weights)
        return wrapped(model.to(self.device), {first.task.name: head}, self.method)

    def _learn(self, cl: densecl.Learner, index: int, outcome: Outcome, saved: Any, label: str) -> None:
        data, method, recipe = self.tasks[index], self.method, self.recipe
        seed, clock = 1000 * self.seed + index, time.perf_counter()
        if index and not saved:
            self._begin_task(cl, index, seed)
        name = recipe.optimizer if index else recipe.first_optimizer
        optimizer = make_optimizer(cl, name, self.rate, recipe.weight_decay)
        taught = self.tasks[: index + 1] if method.trains == "every task" else [data]
        if method.trains == "head":
            recipe = msgspec.structs.replace(recipe, warm_start=1.0)
        training = Training(
            cl, {each.task.name: each.train for each in taught}, optimizer, self._steps(data), recipe, seed
        )
        if saved:
            optimizer.load_state_dict(saved["optimizer"])
            training.done = saved["done"]

        def book_time() -> None:
            nonlocal clock
            outcome.seconds += time.perf_counter() - clock
            outcome.loading_seconds += training.loading
            clock, training.loading = time.perf_counter(), 0.0

        def save_now_and_then() -> None:
            if time.perf_counter() - clock > SAVE_EVERY:
                book_time()
                self._save_progress(cl, optimizer, training.done, outcome)

        training.run(label, save_now_and_then)
        scores = self._scores(cl, index)
        if not all(np.isfinite(each.value) for each in scores):
            raise Diverged(f"{label}: the predictions are not finite. Lower the learning rate.")
        outcome.scores.append(scores)
        book_time()

    def _begin_task(self, cl: densecl.Learner, index: int, seed: int) -> None:
        ended, data = self.tasks[index - 1], self.tasks[index]
        torch.manual_seed(seed)
        shuffled = ended.train[np.random.default_rng(seed).permutation(len(ended.train))]
        cl.consolidate(_Loader(shuffled, self.recipe, self.device), ended.task.name)
        torch.manual_seed(seed)  # so that every method starts from the same head
        copied = data.task.copy
        name, branch = data.task.name, self.method.branch
        cl.add_head(name, data.channels, data.task.kind, like=copied, copy=copied is not None, branch=branch)

    def _scores(self, cl: densecl.Learner, index: int) -> list[Score]:
        return [score(cl, each.task.name, each.val, self.recipe.batch) for each in self.tasks[: index + 1]]

    def _save_progress(self, cl: densecl.Learner, optimizer: Optimizer, done: int, outcome: Outcome) -> None:
        state = {"learner": cl.state_dict(), "optimizer": optimizer.state_dict(), "done": done}
        with replacing(self.folder / "progress.pt") as partial, partial.open("wb") as file:
            torch.save(state | {"outcome": msgspec.json.encode(outcome).decode()}, file)

    def _keep(self, cl: densecl.Learner) -> None:
        found = [predict(cl, each.task.name, examples(each.val))[0].cpu().numpy() for each in self.tasks]
        np.savez_compressed(self.folder / "predictions.npz", *found)
        if len(self.tasks) > 1:
            cl.save(self.checkpoint)
        else:
            with replacing(self.checkpoint) as partial:
                safetensors.torch.save_model(cl.model, str(partial))


def wrapped(model: nn.Module, heads: dict[str, densecl.Head], method: Method) -> densecl.Learner:
    return densecl.wrap(model, heads, method.regularizers, norm=method.norm, balance=method.balance)


def examples(samples: Samples) -> Samples:
    """The few images whose predictions are shown."""
    return samples[:: max(1, len(samples) // EXAMPLES)][:EXAMPLES]


@dataclass
class _Loader:
    """Can be read again, once for each regularizer."""

    samples: Samples
    recipe: Recipe
    device: torch.device

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (each.tensors(self.device) for each in self.samples.batches(self.recipe.batch))
