"""Finding pictures, and pairing each with its target."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from densecl import DenseCLError

PICTURES = {".bmp", ".gif", ".jpeg", ".jpg", ".nii", ".nii.gz", ".npy", ".png", ".tif", ".tiff", ".webp"}
LARGEST_LIST = 2**26
# The part of a name that may only say what a file is, as in 12_mask, 12_gtFine_labelIds, 12_0000 and mask_12.
WORD = r"[^\W\d_][^\W_]*"
AFFIXES = [re.compile(each) for each in (rf"[-_. ]({WORD}|0000)$", rf"(_{WORD}){{2}}$", r"[^\W\d_]+[-_ ]?(?=.)")]

Pairs = list[tuple[Path, Path]]


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """Follows links, and leaves out what file managers and archivers add: .DS_Store, ._* and __MACOSX."""
    if not folder.is_dir():
        raise DenseCLError(f"There is no folder {folder}. Check the path, and a task's `folder`.")
    try:
        found = _below(folder, {folder.resolve()}, deep="/" in pattern)
        paths = [path for path in found if path.relative_to(folder).full_match(pattern)]
    except OSError as error:
        raise DenseCLError(f"Could not read {error.filename}: {error.strerror}.") from error
    return sorted(paths, key=lambda path: normal(path.relative_to(folder).as_posix()))


def _below(folder: Path, above: set[Path], *, deep: bool) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "__MACOSX")):
            continue
        if deep and not path.exists():
            raise DenseCLError(f"{path} is a link to {path.readlink()}, which is not there.")
        yield path
        if deep and path.is_dir() and path.resolve() not in above:
            yield from _below(path, above | {path.resolve()}, deep=True)


def normal(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def suffix(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def stem(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix(path))]


def by_name(folder: Path, ending: str = "", suffixes: Iterable[str] = PICTURES) -> dict[str, Path]:
    """The files at any depth whose stem ends in `ending`, by their relative path up to that."""
    files: dict[str, Path] = {}
    for path in visible(folder, "**/*"):
        if suffix(path) in suffixes and stem(path).endswith(ending) and not path.is_dir():
            name = normal(path.relative_to(folder).with_name(stem(path)).as_posix()).removesuffix(ending)
            if files.setdefault(name, path) != path:
                raise DenseCLError(f"{path} and {files[name].name} have the same name. Keep one.")
    if not files:
        raise DenseCLError(f"{folder} holds no file like *{ending}{' or '.join(sorted(suffixes))}.")
    return files


def text(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_LIST:
            raise DenseCLError(f"{path} is too large: a list or a configuration file may have 64 MB at most.")
        contents = path.read_text(encoding="utf-8-sig")
        if "\0" in contents:
            raise UnicodeError("it holds zero bytes")
    except OSError as error:
        raise DenseCLError(f"Could not read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise DenseCLError(f"Could not read {path} as UTF-8 text: {error}. Save it as UTF-8.") from error
    return normal(contents)


def lines(path: Path) -> list[str]:
    return [line.strip() for line in text(path).splitlines() if line.strip()]


def listed(path: Path) -> list[str]:
    """The names in a split list, once each and without a picture's suffix. A second column is passed over."""
    ending = "|".join(map(re.escape, sorted(PICTURES, reverse=True)))
    names = (re.sub(rf"({ending})([\"\s,;].*)?$", "", line, flags=re.IGNORECASE) for line in lines(path))
    return list(dict.fromkeys(name.strip('"').replace("\\", "/") for name in names))


def paired(images: dict[str, Path], targets: dict[str, Path], names: list[str] | None = None) -> Pairs:
    """The files of these names, or all of them. A name may come with the folders above it."""
    pairs, known = [], images | targets
    for given in known if names is None else names:
        parts = given.split("/")
        name = next((each for start in range(len(parts)) if (each := "/".join(parts[start:])) in known), None)
        if name is None and given.startswith("#"):
            continue
        if name is None:
            raise DenseCLError(f"The split list names {given!r}, but there is no such image.")
        if name not in targets:
            raise DenseCLError(f"{images[name]} has no mask or depth map of the same name.")
        if name not in images:
            raise DenseCLError(f"{targets[name]} has no image of the same name.")
        pairs.append((images[name], targets[name]))
    return list(dict.fromkeys(pairs))


def named_like(images: dict[str, Path], targets: dict[str, Path]) -> dict[str, Path]:
    """`targets` under their images' names, where those differ by a word such as _mask."""
    if targets.keys() <= images.keys():
        return targets
    best, most = targets, len(targets.keys() & images.keys())
    for ours, theirs in itertools.product(_cores(images), _cores(targets)):
        renamed = {ours.get(core, name): targets[name] for core, name in theirs.items()}
        if (count := len(ours.keys() & theirs.keys())) > most and len(renamed) == len(targets):
            best, most = renamed, count
    return best


def _cores(files: dict[str, Path]) -> list[dict[str, str]]:
    """Each way to take one word off the names that leaves them all distinct, as a map from the rest to the name."""
    found = [{name: name for name in files}]
    for affix in AFFIXES:
        parts = [(name, affix.search(name, name.rfind("/") + 1)) for name in files]
        words = [match[0] for _, match in parts if match]
        usual = max(set(words[:100]), key=lambda word: (words.count(word), word), default=None)
        found.append({name[: m.start()] + name[m.end() :] if m and m[0] == usual else name: name for name, m in parts})
    return [each for each in found if len(each) == len(files)]
