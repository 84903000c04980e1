"""Taking one method through a scenario's tasks, in a folder from which it resumes after a kill."""

import dataclasses
import functools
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
from ..data.samples import normalisation
from ..data.single_head import as_known
from ..evaluation import Score, predict
from ..scenario import Method, Recipe
from ..storage import claimed, contents, fingerprint, made_from, replacing, stamp
from ..training import Diverged, Training, make_optimizer, steps_an_epoch
from .networks import Architecture
from .scoring import scores

SAVE_EVERY = 300.0  # seconds
EXAMPLES = 4
FIRST_TASK = Method(norm="live")


class Outcome(msgspec.Struct):
    """`scores[i][j]` is task j's score after learning task i. A run that diverged ends early.

    `unlearned` has the later tasks' scores after the first, if they are all new domains of its head.
    """

    scores: list[list[Score]] = []
    seconds: float = 0.0
    loading_seconds: float = 0.0
    diverged: bool = False
    unlearned: list[float] = []
    format: int = 1


@dataclass(frozen=True)
class Run:
    """A run of one task trains the network itself. A longer one starts from that run's result, or from `weights`.

    A `trial` only serves to choose a learning rate, so it keeps no weights.
    """

    tasks: tuple[TaskData, ...]
    architecture: Architecture
    recipe: Recipe
    method: Method
    rate: float
    seed: int
    device: torch.device
    store: Path
    weights: Path | None = None
    trial: bool = False

    def alone(self, task: TaskData) -> Run:
        """The run that trains a fresh network on `task`. All methods and scenarios share it."""
        later: dict[str, Any] = {"optimizer": "adamw", "learning_rate": None, "warm_start": 0.0}
        recipe = msgspec.structs.replace(self.recipe, **later)
        rate = self.architecture.learning_rate(recipe, first=True)
        return Run((task,), self.architecture, recipe, FIRST_TASK, rate, self.seed, self.device, self.store)

    @functools.cached_property
    def folder(self) -> Path:
        tasks = [(each.fingerprint, each.task.name, self._steps(each), each.task.copy) for each in self.tasks]
        method = msgspec.structs.replace(self.method, rates=(1,))
        known = densecl.plugins().regularizers
        defaults = {name: known[name].options() for name in method.named if name in known}
        if method.regularizers == "default":
            defaults = {name: each.options() for name, each in densecl.wrap(nn.Linear(1, 1)).regularizers.items()}
        start = self.weights and stamp(self.weights)
        later = [("old_data", True), ("exact", False)]  # runs in format 1 have no such keys
        how = {key: value for key, value in msgspec.structs.asdict(method).items() if (key, value) not in later}
        key = fingerprint(tasks, self.architecture, self.recipe, how, defaults, f"{self.rate:.6g}", self.seed, start)
        weights = self.weights and contents([self.weights], self.store.parent / "cache")
        source = fingerprint(normalisation(), weights)
        return made_from(self.store / f"{self.architecture.decoder}-{key}{'-trial' * self.trial}", source)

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
        elif not self._from_scratch:
            outcome.scores.append(scores(cl, self.tasks[:1], self.recipe.batch))
            if len({(each.head, each.channels) for each in self.tasks}) == 1:
                outcome.unlearned = [each.value for each in scores(cl, self.tasks[1:], self.recipe.batch)]
        while (index := len(outcome.scores)) < len(self.tasks):
            try:
                self._learn(cl, index, outcome, saved, f"{label}: {self.tasks[index].task.name}")
            except Diverged, densecl.NotFinite:
                if not index:
                    raise
                return msgspec.structs.replace(outcome, diverged=True)
            saved = None
        if not self.trial:
            self._keep(cl)
        return outcome

    @property
    def _from_scratch(self) -> bool:
        """A method that watches training must see the first task's too."""
        known = densecl.plugins().regularizers
        watches = self.weights is None and any(known[name].watches_training for name in self.method.named)
        return len(self.tasks) == 1 or self.method.trains == "together" or watches

    def _learner(self) -> densecl.Learner:
        first, weights = self.tasks[0], self.weights
        if not self._from_scratch and weights is None:
            start = self.alone(first)
            start.outcome(f"{self.architecture}, seed {self.seed}")
            weights = start.checkpoint
        torch.manual_seed(self.seed)
        model, head = self.architecture.build(first, self.recipe, weights)
        head = head if self.method.background else dataclasses.replace(head, background=None)
        return wrapped(model.to(self.device), {first.head: head}, self.method)

    def _learn(self, cl: densecl.Learner, index: int, outcome: Outcome, saved: Any, label: str) -> None:
        method, recipe, together = self.method, self.recipe, self.method.trains == "together"
        seed, clock, last = 1000 * self.seed + index, time.perf_counter(), len(self.tasks) - 1 if together else index
        for each in range(max(1, index), last + 1) if not saved else ():
            self._begin_task(cl, each, seed)
        name = recipe.optimizer if index else recipe.first_optimizer
        rate = self.rate if index or together else self.architecture.learning_rate(recipe, first=True)
        optimizer = make_optimizer(cl, name, rate, recipe.weight_decay)
        if method.trains == "head":
            recipe = msgspec.structs.replace(recipe, warm_start=1.0)
        steps, heads = sum(map(self._steps, self.tasks[index : last + 1])), {t.task.name: t.head for t in self.tasks}
        training = Training(cl, self._taught(last), optimizer, steps, recipe, seed, heads, pooled=together)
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
        found = scores(cl, self.tasks[: last + 1], recipe.batch)
        outcome.scores += [found[: each + 1] for each in range(index, last + 1)]
        book_time()

    def _taught(self, last: int) -> dict[str, Samples]:
        current = self.tasks[last]
        if self.method.trains not in ("every task", "together"):
            return {current.task.name: current.train}
        taught: dict[str, Samples] = {}
        for data in self.tasks[: last + 1]:
            samples = as_known(data.train, data, current.channels)
            if data.complete is not None and self.method.trains == "together":  # an image may be in several tasks
                earlier = [row for each in taught.values() if each.images is samples.images for row in each.rows]
                samples = samples[~np.isin(samples.rows, earlier)]
            taught[data.task.name] = samples
        return taught

    def _begin_task(self, cl: densecl.Learner, index: int, seed: int) -> None:
        ended, data, method = self.tasks[index - 1], self.tasks[index], self.method
        together = method.trains == "together"
        if not together:
            torch.manual_seed(seed)
            shuffled = ended.train[np.random.default_rng(seed).permutation(len(ended.train))]
            cl.consolidate(_Loader(shuffled, self.recipe, self.device) if method.old_data else None, ended.head)
        torch.manual_seed(seed)  # so that every method starts from the same head
        copied, kind, exact = data.task.copy, data.task.kind, method.exact or None
        # densecl gives capacity unasked only with regularizers, and to new classes only if they are exact.
        asked = "side-branch" if method.branch and not copied and kind != "classification" else None
        if data.head not in cl.heads:
            own: dict[str, Any] = {"branch": method.branch} if method.regularizers else {"capacity": asked}
            cl.add_head(data.head, data.channels, kind, like=copied, copy=copied is not None, exact=exact, **own)
        elif count := (self.tasks[-1] if together else data).channels - (cl.heads[data.head].channels or 0):
            own = {"capacity": asked, "exact": exact or (bool(asked) and method.trains == "head")}
            own = {"exact": exact} if method.regularizers == "default" else own
            if together and asked:
                cl.consolidate()  # capacity is for classes that come after a task's end
                own["background"] = None
            cl.add_classes(data.head, count, **own)

    def _save_progress(self, cl: densecl.Learner, optimizer: Optimizer, done: int, outcome: Outcome) -> None:
        state = {"learner": cl.state_dict(), "optimizer": optimizer.state_dict(), "done": done}
        with replacing(self.folder / "progress.pt") as partial, partial.open("wb") as file:
            torch.save(state | {"outcome": msgspec.json.encode(outcome).decode()}, file)

    def _keep(self, cl: densecl.Learner) -> None:
        found = [predict(cl, each.head, examples(each.val))[0].cpu().numpy() for each in self.tasks]
        np.savez_compressed(self.folder / "predictions.npz", *found)
        if len(self.tasks) > 1:
            cl.save(self.checkpoint)
        else:
            with replacing(self.checkpoint) as partial:
                safetensors.torch.save_model(cl.model, str(partial))


def wrapped(model: nn.Module, heads: dict[str, densecl.Head], method: Method) -> densecl.Learner:
    regularizers = ... if method.regularizers == "default" else method.named
    return densecl.wrap(model, heads, regularizers, norm=method.norm, balance=method.balance, trained=False)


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
