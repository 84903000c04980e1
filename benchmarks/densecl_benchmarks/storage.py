"""Files that a kill cannot leave half written, named after what they depend on."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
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


def contents(files: Sequence[Path], notes: Path) -> str:
    """A digest of what the files hold. It is kept in the folder `notes`, and they are read again only once touched."""
    statuses = ((each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, files))
    note = notes / f"contents-{fingerprint(list(statuses))}"
    if not note.exists():
        state = xxhash.xxh3_64()
        for path in files:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: state)  # type: ignore[arg-type, return-value]
        with claimed(notes), replacing(note) as partial:
            partial.write_text(state.hexdigest())
    return note.read_text()


def made_from(folder: Path, source: str) -> Path:
    """`folder`, unless that was made from another `source`: then one beside it. The answer is noted in the folder."""
    note = folder / "made-from"
    if not note.exists():
        with claimed(folder), replacing(note) as partial:
            partial.write_text(source)
    return folder if note.read_text() == source else folder.with_name(f"{folder.name}-{source}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is complete."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would make it private
        yield partial
        partial.chmod(stat.S_IMODE(mode))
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
