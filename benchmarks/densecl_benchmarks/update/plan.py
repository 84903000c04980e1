"""Everything that is settled before training."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from msgspec.structs import replace

from densecl import DenseCLError
from densecl.extend import place

from ..data.rasters import value_range
from ..data.samples import IGNORED
from ..storage import fingerprint
from . import preprocessing
from .job import Job
from .labels import Labeller
from .models import Source
from .preprocessing import Preprocessing
from .probe import bands_and_axes, choose_window, logits
from .record import HeadNotes
from .scoring import score
from .store import Data, Format, evenly, stored
from .windows import Windows

MOST_OLD = 1000  # images of each split: importance needs a few hundred
COMPARED_ON = 8  # old images, for the normalisations
EPOCHS, FEWEST_STEPS, MOST_STEPS = 40, 200, 2000
BATCH_PIXELS = 2**20


@dataclass
class Plan:
    """`head` learns from `train`, and `old_head` is the one that the old images are for.

    Attributes:
        own_kind: That of the model's own head, if only the data could tell it.
        heads: Every head as it will be.
        channels, added: Those that `old_head` has now, and those that `head` gets.
        held_out: Whether `val` was taken from the training images.
        batch: On each device.
        remarks: On how the labels were read.
    """

    head: str
    old_head: str
    own_kind: str | None
    heads: dict[str, HeadNotes]
    channels: int
    added: int
    train: Windows
    val: Windows
    held_out: bool
    batch: int
    steps: int
    remarks: list[str] = field(default_factory=list)
    old_train: Windows | None = None
    old_val: Windows | None = None

    def name(self, head: str, own: int) -> str:
        return self.heads[head].names.get(own, f"class {own}")


def make_plan(job: Job, work: Path) -> Plan:
    """Decodes and checks every file, into the folder `work`."""
    options, (bands, axes) = job.options, bands_and_axes(job.cl)
    how = preprocessing.with_options(_stated(job.source, bands), options, bands, axes)
    new, old = _decoded(job, work, Format(bands, axes, how))
    spans = [entry.span for entry in (old.train if old else []) if entry.span]
    spans = spans or [entry.span for entry in new.train + new.val if entry.span]
    how = replace(how, span=value_range(spans)) if spans and not how.span else how
    window = choose_window(job.cl, bands, [entry.shape for entry in new.train], whole=bool(how.size))
    labeller = Labeller(job, logits(job.cl, job.head, torch.zeros(2, bands, *window)).shape[1], window, how)
    if old and old.kind != "unlabelled" and how.is_guess:
        labeller = dataclasses.replace(labeller, preprocessing=_best_on(old, labeller))
    matched, head, notes = labeller.new(new), options.new_head or job.head, job.notes
    if options.new_head:
        notes = HeadNotes(new.kind, added=True)
    void, scale = notes.void if options.void is None else options.void, options.scale or notes.scale
    notes = replace(notes, names=matched.names, first=matched.labelling.first, reduced=matched.reduced)
    notes = replace(notes, void=void, scale=scale)
    train, val = (labeller.windows(new, split, matched.labelling) for split in ("train", "val"))
    batch = options.batch or max(2, min(8, BATCH_PIXELS // math.prod(window)))
    steps = min(MOST_STEPS, max(FEWEST_STEPS, round(EPOCHS * train.tile_count() / (batch * place()[1]))))
    plan = Plan(
        *(head, job.head, job.own_kind, job.heads | {head: notes}, labeller.channels, matched.added),
        *(train, val, not new.given, batch, options.steps or steps, matched.remarks),
    )
    if old:
        _add_old(plan, old, labeller)
    return plan


def _stated(source: Source, bands: int) -> Preprocessing:
    if source.record:
        return replace(source.record.preprocessing, origin="that of the last update")
    found, encoders = preprocessing.usual(bands), source.encoder_preprocessing() if bands == 3 else None
    if encoders and (encoders.mean, encoders.std) != (found.mean, found.std):
        found = encoders
    return preprocessing.configured(source.files, found)


def _decoded(job: Job, work: Path, form: Format) -> tuple[Data, Data | None]:
    how = form.preprocessing
    reading = form.bands, form.axes, how.size, how.shortest, how.longest, how.bands
    new, *old = (
        stored(listing, work / f"data-{fingerprint(key, reading, most)}", form, most=most)
        for listing, key, most in zip(job.listings, job.keys, (None, MOST_OLD), strict=False)
    )
    if not new.val:
        raise DenseCLError(f"{new.folder} has just one image. It takes two: one to train on, and one to score.")
    return new, old[0] if old else None


def _best_on(old: Data, labeller: Labeller) -> Preprocessing:
    """Where nothing states the normalisation, the old images show whether the model was trained with another one."""
    job, guess = labeller.job, labeller.preprocessing
    try:
        windows = labeller.windows(old, "train", labeller.old(old, job.options.new_classes * IGNORED).labelling)
    except DenseCLError:  # raised again later, after any about the new data
        return guess
    windows = windows.of(evenly(list(windows.entries), COMPARED_ON))
    merits = {
        each: score(job.cl, job.head, dataclasses.replace(windows, preprocessing=each)).merit()
        for each in [guess, *preprocessing.alternatives(guess)]
    }
    best = max(merits, key=merits.__getitem__)
    return best if merits[best] > 1.2 * merits[guess] + (0 if old.kind == "regression" else 5) else guess


def _add_old(plan: Plan, old: Data, labeller: Labeller) -> None:
    options = labeller.job.options
    matched = labeller.old(old, 0 if options.new_head else plan.added)
    if options.new_head and old.kind != "unlabelled":
        first = matched.labelling.first
        plan.heads[plan.old_head] = replace(plan.heads[plan.old_head], names=matched.names, first=first)
    plan.old_train = labeller.windows(old, "train", matched.labelling)
    plan.remarks += [f"Old data: {each}" for each in matched.remarks if each not in plan.remarks]
    if old.val:
        val, trained = labeller.windows(old, "val", matched.labelling), {each.digest for each in plan.train.entries}
        plan.old_val = val.of([entry for entry in val.entries if entry.digest not in trained] or val.entries)
    elif options.keep:
        raise DenseCLError(f"--keep needs two or more labelled images in {old.folder}.")
