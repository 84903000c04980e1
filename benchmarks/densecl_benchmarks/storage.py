"""Files that a kill cannot leave half written, named after what they depend on."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
import xxhash
from filelock import FileLock

from densecl import DenseCLError


def fingerprint(*settings: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(settings, enc_hook=repr, order="sorted"))


def stamp(path: Path) -> tuple[str, int, int]:
    """Changes when the file does."""
    status = path.stat()
    return ascii(path.name), status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is complete."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make `folder`, and wait until no other process works in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            yield
    except OSError as error:
        raise DenseCLError(f"Could not work in {folder}: {error}. Finished runs are intact.") from error
