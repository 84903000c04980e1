"""Reading and writing safetensors files, which hold data and never code."""

import contextlib
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ._compat import is_copy_on_write
from ._errors import DenseCLError

Location = str | os.PathLike[str]
ABANDONED_AFTER = 3600  # seconds. A younger partial file may be another process's.


def write(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a whole file, or leave the one that is there."""
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise DenseCLError(f"Only tensors can be saved, and {name} is a {type(tensor).__name__}.")
        tensor = tensor.detach().to("cpu", copy=is_copy_on_write(tensor)).contiguous()
        storage = tensor.untyped_storage()
        # safetensors refuses tied weights and parts of a larger tensor.
        plain[name] = tensor.clone() if storage.data_ptr() in seen else tensor
        seen.add(storage.data_ptr())
    partial = path.with_name(f".{uuid.uuid4().hex}.densecl-partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent)
        try:
            save_file(plain, partial, metadata)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise DenseCLError(
            f"Could not write {path}: {error}. Free disk space or choose another place. Earlier files are intact."
        ) from error


def _remove_abandoned(folder: Path) -> None:
    """What killed writers have left."""
    for partial in folder.glob(".*.densecl-partial"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_AFTER:
                partial.unlink()


def open_mapped(path: Path) -> Any:
    """The file, memory-mapped."""
    try:
        return safe_open(path, framework="pt")
    except OSError as error:
        raise DenseCLError(f"Could not open {path}: {error}") from error
    except SafetensorError as error:
        raise DenseCLError(f"{path} is truncated or was not written by densecl: {error}") from error


def check_format(found: object, current: int, what: object) -> None:
    if str(found) != str(current):
        raise DenseCLError(f"{what} has format {found}, and this densecl reads format {current}. Upgrade densecl.")
