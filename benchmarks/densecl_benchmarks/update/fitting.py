"""From the model as it came to the trained learner. Each stage leaves a file, from which a killed run goes on."""

import dataclasses
import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import densecl
from densecl.extend import Criterion, place

from ..scenario import Recipe
from ..storage import replacing
from ..training import Diverged, Training, make_optimizer
from .models import Source
from .options import Options
from .plan import Plan
from .ranks import is_first, on_first, say
from .scoring import Tally, score
from .store import evenly, set_aside
from .windows import Batches, Windows

RATES = 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3
FIRST_RATE = 3  # its place among them
TRIAL_SHARE, SHORTEST_TRIAL, LONGEST_TRIAL = 0.2, 5, 100
TRIAL_IMAGES = 32
WORTH_IT = 1.01  # what a higher rate must gain, as it forgets more than a short trial shows
SMOOTHING = 10.0  # points of IoU, so that 4 against 2 does not count as twice as good
MEASURED = 512  # windows, for the importance of the weights
LARGE = 10**6  # parameters
SAVE_EVERY = 10.0  # seconds at least
SAVING_SHARE = 0.05  # of the time at most


@dataclass(frozen=True)
class Fitting:
    options: Options
    source: Source
    plan: Plan
    device: torch.device
    folder: Path

    def trained(self) -> tuple[densecl.Learner, float]:
        """The learner after its last step, and the learning rate."""
        if not on_first(self._start.exists):
            self._prepare()
        rate = self.options.learning_rate or self._choose_rate()
        training = self._training(self.plan.train, self.plan.steps, rate)
        path = self.folder / "progress.pt"
        if on_first(path.exists):
            saved = torch.load(path, "cpu", weights_only=True)
            training.cl.load_state_dict(saved.pop("learner"))
            training.optimizer.load_state_dict(saved.pop("optimizer"))
            training.done = saved["done"]
            say(f"Resuming after step {training.done}.")
        _in_parallel(training).run("Training", self._after_step(training, path))
        return training.cl, rate

    def original(self) -> densecl.Learner:
        return self._learner(None)

    def keep(self, cl: densecl.Learner) -> float | None:
        """How far the weights were moved back towards the old ones, from 0 to 1."""
        plan, share = self.plan, self.options.share
        if plan.old_val is None or not share:
            return None
        head = cl.heads[plan.old_head]
        how = dataclasses.replace(plan.old_val.labelling, ignored=head.ignore_index or 0)
        if how.first is not None and plan.head == plan.old_head:
            how = dataclasses.replace(how, hidden=tuple(range(how.count - plan.added, how.count)))
        windows = dataclasses.replace(plan.old_val, labelling=how)
        tried = cl.keep(share, {head.name: Batches(windows, plan.batch)})
        merits = {
            back: densecl.metrics.ratio(each[head.name], tried[1.0][head.name], error=head.rules.continuous)
            for back, each in tried.items()
        }
        return min(back for back, merit in merits.items() if not merit < share)

    def consolidate(self, cl: densecl.Learner) -> None:
        """So that the next update needs none of these images."""
        cl.consolidate(self._sample(self.plan.train), self.plan.head)

    @property
    def _start(self) -> Path:
        return self.folder / "start.safetensors"

    def _learner(self, saved: Path | None) -> densecl.Learner:
        if sum(each.numel() for each in self.source.model.parameters()) > LARGE:
            gc.collect()  # an earlier trial's learner may still hold memory
        torch.manual_seed(self.options.seed)
        cl = self.source.learner(self.device, self.plan.own_kind, saved)
        # A model of one fixed size takes no made-up image, so densecl is shown a real one.
        images, _ = next(iter(self.plan.train.batches(2)))
        with torch.no_grad():
            cl.eval()(images.to(self.device))
        return cl

    def _sample(self, windows: Windows) -> Batches:
        most = max(LONGEST_TRIAL // 2, MEASURED * len(windows) // windows.tile_count())
        return windows.of(evenly(list(windows.entries), most)).batches(self.plan.batch)

    def _prepare(self) -> None:
        plan, cl, how = self.plan, self.original(), self.plan.train.labelling
        for name, head in list(cl.heads.items()):
            old = plan.old_train if name == plan.old_head else None
            if head.pending or (old and not head.measured):
                say(f"Measuring what matters to head {name!r}." if old else f"Copying head {name!r} as a teacher.")
                batches = self._sample(old) if old else None
                labelled = old and plan.old_val and not plan.added
                cl.consolidate(batches, name, unpack=None if labelled else lambda batch: (batch[0], None))
        if plan.head not in cl.heads:
            own = next(name for name, head in cl.heads.items() if head.origin == "model")
            ignored = None if how.kind == "regression" else how.ignored
            cl.add_head(plan.head, plan.added, how.kind, own, ignore_index=ignored)
        elif plan.added:
            labels = [plan.name(plan.head, own) for own in range(how.count - plan.added, how.count)]
            background = how.background if how.first is None else None
            cl.add_classes(plan.head, plan.added, labels=labels, background=background, ignore_index=how.ignored)
        on_first(lambda: cl.save(self._start))

    def _training(self, windows: Windows, steps: int, rate: float) -> Training:
        options, plan, cl = self.options, self.plan, self._learner(self._start)
        recipe = Recipe(
            batch=plan.batch * place()[1], flip=options.flip, precision="bfloat16" if options.bfloat16 else "float32"
        )
        criterion = _allowing_for_background(cl.heads[plan.head], windows) if not plan.added else None
        optimizer = make_optimizer(cl, "adamw", rate)
        # A large image is drawn once for each window that it holds.
        entries = [entry for entry in windows.entries for _ in range(windows.of([entry]).tile_count())]
        return Training(
            cl, {plan.head: windows.of(entries)}, optimizer, steps, recipe, options.seed, criterion=criterion
        )

    def _choose_rate(self) -> float:
        """Climbs from the usual rate for as long as a short trial gets better."""
        steps = min(LONGEST_TRIAL, round(TRIAL_SHARE * self.plan.steps))
        if steps < SHORTEST_TRIAL:
            return RATES[FIRST_RATE]
        path = self.folder / "trials.json"
        tried = on_first(lambda: msgspec.json.decode(path.read_bytes(), type=dict[int, float]) if path.exists() else {})

        def merit(at: int) -> float:
            if at not in tried:
                tried[at] = self._trial(RATES[at], steps)
                on_first(lambda: _write(path, msgspec.json.encode(tried)))
            return tried[at] / WORTH_IT**at

        # Without old images a trial cannot see what is forgotten, so the highest rate is left out.
        best, highest = FIRST_RATE, len(RATES) - (1 if self.plan.old_val or self.options.new_head else 2)
        while best < highest and merit(best) < merit(best + 1):
            best += 1
        while 0 < best <= FIRST_RATE and merit(best - 1) >= merit(best):
            best -= 1
        say(f"Learning rate: {RATES[best]:g}.")
        return RATES[best]

    def _trial(self, rate: float, steps: int) -> float:
        """The new score times the square of the old one. The validation images of the new data have no part in it."""
        plan = self.plan
        train, aside = set_aside(list(plan.train.entries))
        training = self._training(plan.train.of(train), steps, rate)
        sets = {"new": (plan.head, plan.train.of(aside or train)), "old": (plan.old_head, plan.old_val)}

        def merit() -> float:
            tallies = {
                name: score(training.cl, head, each.of(evenly(list(each.entries), TRIAL_IMAGES)))
                for name, (head, each) in sets.items()
                if each
            }
            say(
                f"Trying the rate {rate:g}: "
                + ", ".join(f"{k} {t.measure} {t.value():.3g}" for k, t in tallies.items())
            )
            old = tallies["old"].merit() ** 2 if "old" in tallies else 1.0
            return _learned(tallies["new"], plan, rate) * old

        try:
            _in_parallel(training).run(f"Trying the rate {rate:g}")
            return on_first(merit)
        except Diverged, densecl.NotFinite:
            return 0.0

    def _after_step(self, training: Training, path: Path) -> Callable[[], None]:
        due = time.monotonic() + SAVE_EVERY

        def after_step() -> None:
            nonlocal due
            if not sys.stderr.isatty() and training.done % max(10, training.steps // 10) == 0:
                say(f"Step {training.done} of {training.steps}")
            if is_first() and ((start := time.monotonic()) >= due or training.done == training.steps):
                state = {"learner": training.cl.state_dict(), "optimizer": training.optimizer.state_dict()}
                with replacing(path) as partial, partial.open("wb") as file:
                    torch.save(state | {"done": training.done}, file)
                due = time.monotonic() + max(SAVE_EVERY, (time.monotonic() - start) / SAVING_SHARE)

        return after_step


def _learned(new: Tally, plan: Plan, rate: float) -> float:
    """On a grown head only the new classes count, since the old ones would drown them."""
    first = plan.train.labelling.count - plan.added
    ious = [iou for own, iou in new.by_class().items() if own >= first]
    if not ious or plan.head != plan.old_head:
        return new.merit()
    # New classes often take longer to appear than a trial lasts, and then the lowest rate must not win.
    return SMOOTHING + statistics.fmean(ious) if max(ious) >= 1 else min(rate, RATES[FIRST_RATE + 1])


def _write(path: Path, contents: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(contents)


def _in_parallel(training: Training) -> Training:
    if place()[1] > 1:
        training.parallel = DistributedDataParallel(training.cl, find_unused_parameters=True)
    return training


def _allowing_for_background(head: densecl.HeadInfo, windows: Windows) -> Criterion | None:
    """For a head that has not grown: a pixel labelled as background may be of any class that the masks never name."""
    how = windows.labelling
    if how.background is None or how.first is not None:
        return None
    background, either = how.background, [how.background, *how.hidden]

    def criterion(logits: Tensor, target: Tensor) -> Tensor:
        merged = logits.select_scatter(logits[:, either].logsumexp(1), 1, background)
        merged[:, list(how.hidden)] = -torch.inf
        return densecl.supervised_loss(head, merged, target)

    return criterion
