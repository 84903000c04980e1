"""Finding pictures, and pairing each with its target."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from densecl import DenseCLError

PICTURES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """Leaves out what file managers and archivers add: .DS_Store, ._* and __MACOSX."""
    if not folder.is_dir():
        raise DenseCLError(f"There is no folder {folder}. Check --data and the task's `folder`.")
    paths = (path.relative_to(folder) for path in folder.glob(pattern))
    kept = [path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
    return [folder / path for path in sorted(kept, key=lambda path: normal(path.as_posix()))]


def normal(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def by_name(folder: Path, ending: str = "", suffixes: Iterable[str] = PICTURES) -> dict[str, Path]:
    """The files at any depth whose stem ends in `ending`, by their relative path up to that."""
    files: dict[str, Path] = {}
    for path in visible(folder, "**/*"):
        if path.suffix.lower() in suffixes and path.stem.endswith(ending):
            name = normal(path.relative_to(folder).with_suffix("").as_posix()).removesuffix(ending)
            if files.setdefault(name, path) != path:
                raise DenseCLError(f"{path} and {files[name].name} have the same name. Keep one.")
    if not files:
        raise DenseCLError(f"{folder} holds no file like *{ending}{' or '.join(sorted(suffixes))}.")
    return files


def lines(path: Path) -> list[str]:
    try:
        return [normal(line.strip()) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        raise DenseCLError(f"Could not read {path} as UTF-8 text: {error}") from error


def listed(path: Path) -> list[str]:
    """The names in a split list, once each and without a picture's suffix."""
    entries = [(line, Path(line).suffix) for line in lines(path)]
    return list({line.removesuffix(suffix if suffix.lower() in PICTURES else ""): 0 for line, suffix in entries})


def paired(
    images: dict[str, Path], targets: dict[str, Path], names: list[str] | None = None
) -> list[tuple[Path, Path]]:
    """The files of these names, or all of them."""
    pairs = []
    for name in images | targets if names is None else names:
        if name not in images and name not in targets:
            raise DenseCLError(f"The split list names {name!r}, but there is no such image.")
        if name not in targets:
            raise DenseCLError(f"{images[name]} has no mask or depth map of the same name.")
        if name not in images:
            raise DenseCLError(f"{targets[name]} has no image of the same name.")
        pairs.append((images[name], targets[name]))
    return pairs
