"""FOLDER: checking that it may be written, and putting the result into it."""

import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn

import densecl
from densecl import DenseCLError
from densecl.extend import resized

from ..data.class_lists import read_json
from ..data.listing import visible
from ..storage import replacing
from .models import CONFIG, WEIGHTS, Source, from_pretrained
from .options import Options
from .ranks import say
from .record import RECORD, WORK, Record, read_record


def check_place(options: Options) -> None:
    """FOLDER must be apart from every input, and hold nothing but an update's files."""
    out = options.out.resolve()
    inputs = [Path(options.model).expanduser(), options.new, options.old, options.weights, options.classes]
    if options.weights and read_record(options.weights.parent):
        inputs.append(options.weights.parent)
    for given in (each for each in inputs if each and each.exists()):
        if out.is_relative_to(given.resolve()) or given.resolve().is_relative_to(out):
            raise DenseCLError(f"--out {options.out} overlaps the input {given}. Choose a folder apart from it.")
    if out.exists() and not out.is_dir():
        raise DenseCLError(f"--out {options.out} is a file, and must be a folder.")
    if out.exists() and visible(out) and not read_record(out) and not (out / WORK / "publishing").exists():
        raise DenseCLError(f"--out {options.out} holds files that no update wrote. Choose a new or an empty folder.")


def is_done(options: Options, job: str) -> bool:
    record = read_record(options.out)
    if record and record.job != job and not options.overwrite:
        raise DenseCLError(
            f"{options.out} holds the result of an update with another model, other data or other options. "
            "Choose another --out, or give --overwrite."
        )
    return record is not None and record.job == job and all((options.out / name).exists() for name in record.files)


def write_model(cl: densecl.Learner, source: Source, folder: Path, example: Tensor) -> bool:
    """Whether its family's `from_pretrained` opens it. Heads that are no part of the model are exported."""
    own = next(head for head in cl.heads.values() if head.origin == "model")
    reopens = (
        hasattr(cl.model, "save_pretrained") and not own.corrected and _save_pretrained(cl, own.name, folder, source)
    )
    if not reopens:
        shutil.rmtree(folder)
        folder.mkdir()
        safetensors.torch.save_model(cl.model, str(folder / WEIGHTS))
    for name, settings in source.files.items():
        if name != CONFIG:
            (folder / name).write_text(json.dumps(settings, indent=2))
    for head in cl.heads.values():
        if head.origin != "model" or head.corrected:
            _export(cl, head.name, folder / f"{head.name}.pt2", example)
    return reopens


def _save_pretrained(cl: densecl.Learner, head: str, folder: Path, source: Source) -> bool:
    plain: Any = cl.unwrap(head)
    if not hasattr(plain, "save_pretrained"):
        return False
    plain.save_pretrained(folder)
    if source.function:  # it may have changed the family's architecture
        try:
            return repr(from_pretrained(folder, read_json(folder / CONFIG))) == repr(plain)
        except DenseCLError:
            return False
    return True


class _Prediction(nn.Module):
    """One tensor at the image's size, so that the exported file needs no library's output classes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        found = self.model(images)
        while not isinstance(found, Tensor):
            found = next(iter(found.values() if isinstance(found, Mapping) else found))
        return resized(found, tuple(images.shape[2:]))


def _export(cl: densecl.Learner, head: str, path: Path, example: Tensor) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            module, images = _Prediction(cl.unwrap(head)).cpu().eval(), torch.zeros(2, *example.shape[1:])
            program = torch.export.export(module, (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
            torch.export.save(program, path)
    except Exception as error:  # the user's code, under a tracer
        cause = str(error).strip().partition("\n")[0]
        say(f"Head {head!r} cannot be exported ({cause}). Serve it from the learner's checkpoint.")


def publish(result: Path, out: Path, record: Record) -> None:
    """The record goes first and comes back last, so that a folder with one is whole."""
    (out / WORK / "publishing").touch()
    if earlier := read_record(out):
        for path in out.iterdir():
            if path.name in earlier.files:
                path.unlink()
        (out / RECORD).unlink()
    for name in record.files:
        with replacing(out / name) as partial:
            os.replace(result / name, partial)
    with replacing(out / RECORD) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(record)))
