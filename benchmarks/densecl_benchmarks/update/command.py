"""The stages of one update, in order."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

import densecl
from densecl import DenseCLError

from ..storage import claimed
from .fitting import Fitting
from .job import Job, open_job
from .models import open_model
from .options import Options
from .output import check_place, is_done, publish, write_model
from .plan import Plan, make_plan
from .ranks import chosen_device, is_first, joined, on_first, say
from .record import LEARNER, REPORT, WORK, Record
from .report import compare, figure, write_report
from .summary import how_it_was_kept, summary


def update(options: Options) -> None:
    """Whatever an earlier call with the same inputs has finished is not done again."""
    device, work = chosen_device(options.device), options.out / WORK
    with contextlib.ExitStack() as held:
        with joined(device):
            on_first(lambda: check_place(options))
            source, first = open_model(options), is_first()
            on_first(lambda: held.enter_context(_working_in(work)))
            planned = on_first(lambda: _planned(open_job(options, source, device, work / "notes"), work))
            if planned is None:
                say(f"{options.out} holds this update already.")
                return
            job, plan, lines = planned
            say("\n".join(lines))
            fitting = Fitting(options, source, plan, device, work / f"job-{job}")
            cl, rate = fitting.trained()
        if first:
            _finish(fitting, cl, rate, job, lines)


@contextlib.contextmanager
def _working_in(work: Path) -> Iterator[None]:
    """Removes the folder at the end, unless it holds progress that a later call can use."""
    with claimed(work):
        finished = False
        try:
            yield
            finished = True
        except torch.OutOfMemoryError as error:
            raise DenseCLError("The device's memory ran out. Give a smaller --batch or --size.") from error
        finally:
            if finished or not any(work.glob("job-*/*")):
                shutil.rmtree(work, ignore_errors=True)
                with contextlib.suppress(OSError):
                    work.parent.rmdir()  # only if nothing else is in it


def _planned(job: Job, work: Path) -> tuple[str, Plan, list[str]] | None:
    """The job's name, its plan and that in words; or None if the result is there."""
    if is_done(job.options, job.name):
        return None
    plan = make_plan(job, work)
    (work / f"job-{job.name}").mkdir(exist_ok=True)
    return job.name, plan, summary(job, plan)


def _finish(fitting: Fitting, cl: densecl.Learner, rate: float, job: str, lines: list[str]) -> None:
    options, source, plan, result = fitting.options, fitting.source, fitting.plan, fitting.folder / "result"
    lines = [*lines, f"Trained at a learning rate of {rate:g}."]
    back = fitting.keep(cl)
    original = fitting.original()
    comparisons = {"new": compare(original, cl, plan, plan.head, plan.val)}
    if plan.old_val:
        comparisons["old"] = compare(original, cl, plan, plan.old_head, plan.old_val)
    del original
    if back is not None:
        lines.append(how_it_was_kept(options.share, back, comparisons["old"].share, grown=plan.added > 0))
        say(lines[-1])
    say("Measuring what matters to the new task, for the next update.")
    fitting.consolidate(cl)
    shutil.rmtree(result, ignore_errors=True)
    result.mkdir()
    reopens = write_model(cl, source, result, next(iter(plan.val.batches(1)))[0])
    cl.save(result / LEARNER)
    write_report(
        result / REPORT, f"{Path(options.model).name}, updated on {options.new.resolve().name}", comparisons, lines
    )
    scores, files = (
        {name: each.scores for name, each in comparisons.items()},
        sorted(each.name for each in result.iterdir()),
    )
    function = None if reopens else source.function
    publish(
        result,
        options.out,
        Record(job, function, plan.train.preprocessing, plan.heads, plan.steps, rate, scores, files),
    )
    for name, each in scores.items():
        before = "" if each.before is None else f"{figure(each.before, each.measure)} before, "
        kept = f" ({figure(comparisons[name].share)}% kept)" if name == "old" and each.before else ""
        say(f"{name.capitalize()} data: {each.measure} {before}{figure(each.after, each.measure)} after{kept}.")
    say(f"Wrote {', '.join(files)} to {options.out}.")
