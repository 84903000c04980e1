"""One update's inputs: the model's heads, the folders' files, and a name that changes with any of them."""

from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor, nn

import densecl
from densecl import DenseCLError
from densecl.extend import digest, place

from ..storage import contents, fingerprint
from .datasets import Listing, Reading, list_folder
from .models import Source
from .options import Options
from .preprocessing import processor_of
from .record import HeadNotes

TARGETS = {"segmentation": "masks", "regression": "depth maps", "classification": "class folders"}


@dataclass
class Job:
    """Nothing has been decoded yet.

    Attributes:
        cl: The model as it came, to be run but not trained.
        head: The one that --head names, or the model's own.
        own_kind: That of the model's own head, if only the data could tell it.
        keys: For the new and for any old folder, a name that changes with its files.
    """

    options: Options
    source: Source
    cl: densecl.Learner
    heads: dict[str, HeadNotes]
    head: str
    own_kind: str | None
    listings: list[Listing]
    keys: list[str]
    name: str

    @property
    def notes(self) -> HeadNotes:
        return self.heads[self.head]


def open_job(options: Options, source: Source, device: torch.device, notes: Path) -> Job:
    """`notes` is a folder for the digests of files."""
    cl = source.learner(device)
    heads = dict(source.record.heads) if source.record else _heads_of(cl, source)
    densecl.check_choice("head", head := options.head or next(iter(heads)), heads)
    if options.new_head in heads:
        raise DenseCLError(f"The model has a head {options.new_head!r}. To train it, give --head {options.new_head}.")
    if options.new_head and hasattr(nn.ModuleDict(), options.new_head):
        raise DenseCLError(f"{options.new_head!r} is an attribute of torch's modules, so it cannot name a head.")
    # One channel may be a depth or a binary mask, and then the data has to tell.
    is_open = cl.heads[head].assumed and cl.heads[head].channels == 1 and not source.checkpoint
    readings = _readings(options, replace(heads[head], kind="segmentation") if is_open else heads[head], is_open)
    listings = [list_folder(each, how) for each, how in zip((options.new, options.old), readings, strict=True) if each]
    if listings[0].kind == "unlabelled":
        raise DenseCLError(f"{options.new} needs a folder 'images' beside a folder 'masks' or 'depth'.")
    its_own = [each for each in listings[bool(options.new_head) :] if each.kind != "unlabelled"]
    own_kind = None
    if is_open and its_own:
        own_kind = "regression" if its_own[-1].kind == "regression" else "multilabel"
        heads[head] = replace(heads[head], kind=own_kind)
    keys = [_key(listing, how, notes) for listing, how in zip(listings, readings, strict=False)]
    weights = digest(each for each in source.model.state_dict().values() if isinstance(each, Tensor))
    saved = source.checkpoint and contents([source.checkpoint], notes)
    model = repr(type(source.model)), weights, saved, source.files, repr(source.record)
    name = fingerprint(options.settings(), model, keys, place()[1])
    job = Job(options, source, cl, heads, head, own_kind, listings, keys, name)
    for listing in its_own:
        _check_kind(job, listing)
    return job


def targets_of(kind: str) -> str:
    """What a folder must hold for a head of this kind."""
    return {"multilabel": "segmentation", "scale-invariant-depth": "regression"}.get(kind, kind)


def _heads_of(cl: densecl.Learner, source: Source) -> dict[str, HeadNotes]:
    heads, processor = {}, processor_of(source.files)
    for name, head in sorted(cl.heads.items(), key=lambda each: each[1].origin != "model"):
        heads[name] = HeadNotes(head.kind, dict(head.labels), head.ignore_index, added=head.origin != "model")
        if head.origin == "model":
            names = source.class_names()
            if head.channels == 1:  # its one name is that of class 1
                names = {1: names[0]} if 0 in names else {}
            reduced = processor.get("do_reduce_labels", processor.get("reduce_labels")) in (True, "true")
            heads[name] = replace(heads[name], names=names | head.labels, reduced=reduced)
    return heads


def _readings(options: Options, head: HeadNotes, is_open: bool) -> tuple[Reading, Reading]:
    """For the new folder, and for the old one."""
    wanted = "regression" if is_open and options.scale else targets_of(head.kind)
    if not options.new_head:
        scale = options.scale or head.scale
        return Reading(wanted, options.exif, scale, options.classes), Reading(wanted, options.exif, scale)
    old = Reading(wanted, options.exif, head.scale or options.scale)
    if wanted != "classification":
        wanted = "regression" if options.scale or "depth" in options.new_head.lower() else "segmentation"
    return Reading(wanted, options.exif, options.scale, options.classes), old


def _key(listing: Listing, how: Reading, notes: Path) -> str:
    try:
        held = contents(listing.files, notes)
    except OSError as error:
        raise DenseCLError(f"Could not read {error.filename}: {error.strerror}.") from error
    names = [ascii(path.parts[-2:]) for path in listing.files if path != listing.class_list]
    return fingerprint(held, names, len(listing.train.examples), listing.kind, how.exif, how.scale)


def _check_kind(job: Job, listing: Listing) -> None:
    kind, channels = job.notes.kind, job.cl.heads[job.head].channels or 1
    if listing.kind != targets_of(kind) or (listing.kind == "regression" and channels > 1):
        fix = "Give --new-head NAME to add one for them." if listing is job.listings[0] else "Name theirs with --head."
        raise DenseCLError(
            f"{listing.folder} has {TARGETS[listing.kind]}, but head {job.head!r} is a {kind} head with "
            f"{channels} channels. {fix}"
        )
    if job.source.setting("depth_estimation_type") == "relative" and job.head == next(iter(job.heads)):
        raise DenseCLError(
            f"The model predicts relative inverse depth, and {listing.folder} has metres. "
            "Give --new-head NAME, and old images without depth maps."
        )
    if job.options.new_classes and listing.kind == "regression":
        raise DenseCLError(f"Head {job.head!r} predicts depth, so it takes no --new-classes.")
