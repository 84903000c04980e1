"""Reading and writing safetensors files, which hold data and never code."""

import contextlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from densecl._common.errors import DenseCLError
from densecl._common.tensors import plain

Location = str | os.PathLike[str]
CHECKSUM, ALGORITHM = "densecl.checksum", "xxh3-128:"
ABANDONED_AFTER = 3600  # seconds. A younger partial file may be another process's.


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None, *, checksum: bool = False
) -> None:
    """Write a whole file, or leave the one that is there."""
    copies, seen = {}, set()
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise DenseCLError(f"Only tensors can be saved, and {name} is a {type(tensor).__name__}.")
        tensor = plain(tensor).detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        # safetensors refuses tied weights and parts of a larger tensor.
        copies[name] = tensor.clone() if storage.data_ptr() in seen or storage.nbytes() > tensor.nbytes else tensor
        seen.add(storage.data_ptr())
    if checksum:
        metadata = (metadata or {}) | {CHECKSUM: _checksum(copies)}
    try:
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent)
        # In a folder, which also takes any temporary file of safetensors' own.
        with tempfile.TemporaryDirectory(".densecl-partial", ".", path.parent) as folder:
            partial = Path(folder) / "file"
            partial.touch()
            mode = (path if path.is_file() else partial).stat().st_mode  # safetensors would make it private
            save_file(copies, partial, metadata)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.chmod(stat.S_IMODE(mode))
            partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise DenseCLError(
            f"Could not write {path}: {error}. Free disk space or choose another place. Earlier files are intact."
        ) from error


def _remove_abandoned(folder: Path) -> None:
    """What killed writers have left."""
    for partial in folder.glob(".*.densecl-partial"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_AFTER:
                shutil.rmtree(partial) if partial.is_dir() else partial.unlink()


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    state = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        state.update(tensor.data.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b"")
    return ALGORITHM + state.hexdigest()


def read_tensors(path: Path) -> dict[str, Tensor]:
    """All of a file's tensors, checked against its checksum if it was written with one."""
    file = open_mapped(path)
    try:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
    except (SafetensorError, RuntimeError) as error:
        raise DenseCLError(f"{path} is damaged: {error}. Use another copy.") from error
    # By its name or by its value, as either of them may be what is damaged.
    stated = [each for name, each in (file.metadata() or {}).items() if name == CHECKSUM or each.startswith(ALGORITHM)]
    if stated and stated != [_checksum(tensors)]:
        raise DenseCLError(f"{path} is damaged: its contents do not match its checksum. Use another copy.")
    return tensors


def open_mapped(path: Path) -> Any:
    """The file, memory-mapped."""
    try:
        return safe_open(path, framework="pt")
    except OSError as error:
        raise DenseCLError(f"Could not open {path}: {error}") from error
    except SafetensorError as error:
        raise DenseCLError(f"{path} is truncated, damaged or was not written by densecl: {error}") from error


def check_format(found: object, current: int, what: object) -> None:
    if str(found) != str(current):
        raise DenseCLError(f"{what} has format {found}, and this densecl reads format {current}. Upgrade densecl.")
