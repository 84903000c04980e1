"""Files that name a data set's classes, as labelling tools and people write them."""

import csv
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from densecl import DenseCLError

from .listing import lines, normal, text, visible
from .targets import COLOUR

FILES = (
    *("classes.txt", "classes.csv", "classes.json", "id2label.json", "class_names.txt", "labels.txt"),
    *("class_dict.csv", "_classes.csv", "labelmap.txt", "label_colors.txt"),
)
COLUMNS = {
    "name": ("name", "classname", "class", "labelname", "label"),
    "id": ("id", "classid", "index", "value", "pixelvalue"),
    "colour": ("colour", "color", "hex", "rgb"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
}
RGB = r"#[0-9a-fA-F]{6}|\d+[\s,]+\d+[\s,]+\d+"
LINES = [
    rf"(?P<colour>{RGB})[\s:,;]+(?P<name>.+)",
    rf"(?P<name>.+?)[\s:,;]+(?P<colour>{RGB})(:.*)?",
    r"(?P<id>-?\d+)[\s:,;=]+(?P<name>.+)",
    r"(?P<name>.+?)\s*[\t:,;=]\s*(?P<id>-?\d+)",
    r"(?P<name>.+)",
]


class ClassList(NamedTuple):
    """`names` are by id, and `ids` by packed colour."""

    names: dict[int, str]
    ids: dict[int, int]


def find_class_list(*folders: Path) -> Path | None:
    files = {path.name.lower(): path for folder in reversed(folders) for path in visible(folder)}
    return next((files[name] for name in FILES if name in files), None)


def read_json(path: Path) -> Any:
    try:
        return json.loads(text(path), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DenseCLError(f"{path} is not valid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"it has the key {key!r} twice")
        found[key] = value
    return found


def read_class_list(path: Path) -> ClassList:
    """A class without an id of its own has its place in the list, from 0."""
    entries = {".json": _json, ".csv": _table, ".tsv": _table}.get(path.suffix.lower(), _lines)(path)
    found = ClassList({}, {})
    for place, entry in enumerate(entries):
        name = normal(" ".join(entry["name"].split()))
        try:
            number = int(entry.get("id", str(place)).strip().removesuffix(".0"))
            colour = _colour(entry["colour"]) if "colour" in entry else None
        except ValueError as error:
            raise DenseCLError(f"{path}: the id or the colour of {name!r} is wrong: {error}") from error
        if not name:
            raise DenseCLError(f"{path}: class {number} has no name.")
        if found.names.setdefault(number, name) != name or (colour and found.ids.setdefault(colour, number) != number):
            raise DenseCLError(f"{path}: {name!r} has the id or the colour of an earlier class.")
    if not found.names:
        raise DenseCLError(f"{path} names no class.")
    return found


def _colour(written: str) -> int:
    if match := re.fullmatch(r"#?([0-9a-fA-F]{6})", written.strip()):
        return COLOUR | int(match[1], 16)
    red, green, blue = (int(each.removesuffix(".0")) for each in re.findall(r"[^\s,()\[\]]+", written))
    return COLOUR | int.from_bytes(bytes((red, green, blue)))


def _json(path: Path) -> list[dict[str, str]]:
    found = read_json(path)
    found = found.get("id2label", found) if isinstance(found, dict) else found
    if isinstance(found, list) and all(isinstance(each, str) for each in found):
        return [{"name": name} for name in found]
    if isinstance(found, dict) and all(isinstance(each, str) for each in found.values()):
        return [{"id": number, "name": name} for number, name in found.items()]
    if isinstance(found, dict) and all(isinstance(each, int | float) for each in found.values()):
        return [{"id": str(number), "name": name} for name, number in found.items()]
    raise DenseCLError(f'{path} must be like ["road", "car"] or {{"0": "road", "1": "car"}}.')


def _lines(path: Path) -> list[dict[str, str]]:
    """All lines must be of one form, so that "2 wheels" among plain names is a name."""
    written = [line for line in lines(path) if not line.startswith("#") or re.match(RGB, line)]
    forms = ([re.fullmatch(form, line) for line in written] for form in LINES)
    for matches in forms:
        if all(matches):
            break
        if sum(map(bool, matches)) > len(written) / 2:
            raise DenseCLError(f"{path}: the line {written[matches.index(None)]!r} is not written like the others.")
    entries = [match.groupdict() for match in matches if match]
    return [each for each in entries if each["name"] != "__ignore__"]  # labelme's first line, which has the id -1


def _table(path: Path) -> list[dict[str, str]]:
    written = lines(path)
    for start, delimiter in ((start, delimiter) for start in range(min(20, len(written))) for delimiter in ",;\t|"):
        rows = csv.reader(text(path).strip().splitlines(keepends=True), delimiter=delimiter, skipinitialspace=True)
        try:
            table = [row for row in rows if "".join(row).strip()][start:]
        except csv.Error as error:
            raise DenseCLError(f"{path}: {error}") from error
        header = [re.sub(r"[\W_]", "", cell.casefold()) for cell in table[0]] if table else []
        places = {key: header.index(each) for key, names in COLUMNS.items() for each in names[::-1] if each in header}
        if "name" in places and (len(places) > 1 or (len(header) == 1 and not start)):
            return [_entry(row, places, len(header), path) for row in table[1:] if row != table[0]]
    raise DenseCLError(f"{path} needs a header with the columns name and id, or name, r, g and b.")


def _entry(row: list[str], places: dict[str, int], width: int, path: Path) -> dict[str, str]:
    if len(row) <= max(places.values()) or "".join(row[width:]).strip():
        raise DenseCLError(f"{path}: the row {row} does not have the header's {width} columns.")
    entry = {key: row[place] for key, place in places.items()}
    return entry | ({"colour": " ".join(entry[each] for each in "rgb")} if entry.keys() >= set("rgb") else {})
