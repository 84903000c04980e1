"""What was found and what will be done, in sentences for the terminal and the report."""

from collections.abc import Iterator

from densecl.extend import place

from .job import Job
from .plan import Plan
from .probe import Shape, network_of

MOST_NAMES = 12


def summary(job: Job, plan: Plan) -> list[str]:
    kind = "binary" if job.notes.kind == "multilabel" and plan.channels == 1 else job.notes.kind
    count = f" of {plan.channels} classes" if plan.channels > 1 else ""
    model, device = type(job.source.model).__name__, network_of(job.cl).weight.device
    return [
        f"Model: {model} on {device}. {job.head!r} is a {kind} head{count}.",
        f"Normalisation: {plan.train.preprocessing}.",
        _sizes(plan),
        *_data(job, plan),
        _task(job, plan),
    ]


def how_it_was_kept(share: float, back: float, kept: float | None, *, grown: bool) -> str:
    """The weights went `back` by that share of the way, and `kept` percent of the old score is left."""
    moved = f"went {100 * back:.0f}% of the way back" if back else "stay as they were trained"
    line = f"For --keep {share:g}, the old weights {moved}."
    if back > 0.9:
        line += " So little or nothing was learned: try a lower --keep."
    if grown and kept is not None and kept < 100 * share - 0.05:
        line += (
            f" Only {kept:.1f}% is kept all the same: the new classes take pixels that the old masks give to others, "
            "and going back cannot undo that."
        )
    return line


def _sizes(plan: Plan) -> str:
    def shown(shape: Shape) -> str:
        return "×".join(map(str, shape))

    how, window, scale = plan.train.preprocessing, plan.train.window, "at their own scale"
    if how.size or how.shortest or how.longest:
        side = f"a {'shorter' if how.shortest else 'longer'} side of {how.shortest or how.longest}"
        scale = f"resized to {shown(how.size) or side}"
    if {entry.shape for entry in (*plan.train.entries, *plan.val.entries)} != {window}:
        scale += f", and {'resized' if plan.train.labelling.kind == 'classification' else 'cut or padded'}"
        scale += f" to {shown(window)}"
    return f"Images are {scale}." + ("" if how.size else " If the model was trained at another size, give --size.")


def _data(job: Job, plan: Plan) -> Iterator[str]:
    how, unit = plan.train.labelling, "images" if plan.train.entries[0].slice is None else "slices"
    aside = "held out" if plan.held_out else "to score"
    yield f"New data: {len(plan.train)} {unit} to train on, and {len(plan.val)} {aside}."
    if plan.old_train:
        scored = f"{len(plan.old_val)} to score" if plan.old_val else "no labelled ones to score"
        yield f"Old data: {len(plan.old_train)} {unit} to measure what matters, and {scored}."
    else:
        held = "the learner's checkpoint" if job.source.checkpoint else "the model's own predictions"
        yield f"There is no --old, so {held} alone will protect the old task, and it cannot be scored."
    yield from plan.remarks
    if how.background is not None:
        yield (
            f"In the new masks, id {how.background} also stands for old classes that they never name: "
            f"{_some([plan.name(plan.head, own) for own in how.hidden])}. --background none says that it does not."
        )


def _task(job: Job, plan: Plan) -> str:
    how, share, task = plan.train.labelling, job.options.share, f"train head {plan.head!r} on the new domain"
    if job.options.new_head:
        task = f"add the head {plan.head!r} for {'depth' if how.kind == 'regression' else f'{how.count} classes'}"
    elif plan.added:
        names = plan.heads[plan.head].names
        new = [f"{own} ({names[own]})" if own in names else str(own) for own in range(how.count)][-plan.added :]
        task = f"grow head {plan.head!r} by the id{'s' * (plan.added > 1)} {_some(new)}"
    end = f", then keep {100 * share:g}% of the old score" if plan.old_val and share else ""
    return f"Plan: {task}, in {plan.steps} steps of {plan.batch * place()[1]} images{end}."


def _some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMES]) + " and more" * (len(names) > MOST_NAMES)
