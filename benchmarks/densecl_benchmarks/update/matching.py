"""Working out which of a head's classes each value in the masks stands for."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from densecl import DenseCLError

from ..data.samples import IGNORED
from ..data.targets import VOID, spelled
from .record import HeadNotes
from .store import Data
from .windows import Labelling

VOID_NAMES = {"void", "unlabeled", "unlabelled", "ignore", "ignored", "unknown"}
BACKGROUND_NAMES = {"background", "bg", "other"}
CLEARLY = 0.1  # how much more of the pixels the model must agree with, to overrule its configuration

# For each value in some masks, how often the model predicts each channel there. The last entry is for none of them.
Evidence = Callable[[], dict[int, Tensor]]


@dataclass
class Matched:
    """`names` has the head's classes as they will be, as far as they are known. `remarks` are for the user."""

    labelling: Labelling
    names: dict[int, str]
    added: int = 0
    reduced: bool = False
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Matcher:
    """One data set against a head that has `channels`.

    Attributes:
        voids: The values that do not count.
        grows: Whether the head may get classes.
        strays: How to say what to do about a value of no class.
        later: Ids that the head is about to get. In old masks they do not count.
    """

    data: Data
    notes: HeadNotes
    channels: int
    voids: frozenset[int]
    evidence: Evidence
    strays: str
    grows: bool = False
    later: int = 0

    def match(self, reduce: bool | None) -> Matched:
        """Where the ids could be meant in several ways, the model's own predictions choose."""
        firsts: list[int | None] = [self.notes.first]
        if self.notes.kind == "multilabel" and self.notes.first is None:
            firsts = [1] if self.channels == 1 else [1, 0]
        shifts = [reduce] if reduce is not None else [True, False] if self.notes.reduced else [False]
        found, errors = [], []
        for first, reduced in ((first, each) for first in firsts for each in (shifts if self.data.raw else [False])):
            try:
                found.append(self._matched(first, reduced=reduced))
            except DenseCLError as error:
                errors.append(error)
        if not found:
            raise errors[0]
        best = found[0]
        if found[1:]:
            best = max(found, key=lambda each: self._agreement(each) + CLEARLY * (each is found[0]))
        if best.reduced:
            best.remarks.append("0 is void and 1 is the first class. --no-reduce-labels says that it is not so.")
        elif self.notes.reduced and self.data.raw and reduce is None:
            best.remarks.append("The masks' ids are the model's own, although its configuration reduces labels.")
        return best

    def _agreement(self, matched: Matched) -> float:
        right = total = 0.0
        for value, counts in self.evidence().items():
            if 0 <= (own := matched.labelling.ids.get(value, VOID)) < self.channels + (matched.labelling.first or 0):
                right, total = right + float(counts[own - (matched.labelling.first or 0)]), total + float(counts.sum())
        return right / max(1, total)

    def _matched(self, first: int | None, *, reduced: bool) -> Matched:
        known, files = self.channels + (first or 0), self.data.values()
        remarks, listed = [], self.data.names
        ids = {value: value - reduced for value in files if value not in self.voids and value - reduced != VOID}
        binary = self.data.raw and files.keys() <= {0, IGNORED} and IGNORED in files and (known == 2 or self.grows)
        if binary:
            ids = {0: 0, IGNORED: known if self.grows else 1}
            remarks.append(f"The masks hold only 0 and 255, so 255 is {'the new class' if self.grows else 'class 1'}.")
            if len(listed) in (1, 2):  # the last name is that of 255
                listed = dict(zip((ids[IGNORED], 0), (listed[each] for each in sorted(listed)[::-1]), strict=False))
        ours = {plain(name) for name in self.notes.names.values()}
        unwanted = {n for n, name in listed.items() if plain(name) in VOID_NAMES - ours and (ours or n >= known)}
        ids = {value: own for value, own in ids.items() if own not in unwanted}
        names = dict(self.notes.names)
        if self.data.kind == "classification" and len(names) < known:
            ids, listed = self._of_folders(ids, known), {}
            names |= {own: self.data.names[value] for value, own in ids.items()}
        if listed and not binary and self._goes_by_name(listed, set(ids.values()), known):
            ids = self._by_name(ids, listed, names, known)
            remarks.append("Classes are matched with the model's by name.")
        else:
            named = (own for own in listed if own in ids.values() or own < known)
            names = {own: listed[own] for own in named if own or not (binary and known > 2)} | names
        ids = {value: own for value, own in ids.items() if not known <= own < known + self.later}
        if wrong := [value for value, own in ids.items() if own < 0 or (own >= known and not self.grows)]:
            raise DenseCLError(
                f"{files[wrong[0]]} holds {wrong[0]}, but the head has the ids 0 to {known - 1}. "
                f"{f'The masks have {spelled(wrong)}. ' if wrong[1:] else ''}{self.strays.format(value=wrong[0])}"
            )
        count = max([known, *(own + 1 for own in ids.values())])
        self._check_new(range(known, count), ids, listed)
        return Matched(
            Labelling(self.data.kind, ids, count + self.later, first), names, count - known, reduced, remarks
        )

    def _of_folders(self, ids: dict[int, int], known: int) -> dict[int, int]:
        """For a classifier without names: the folders' own numbers or, if there is one a class, their order."""
        folders = self.data.names
        if all(name.isdecimal() for name in folders.values()):
            return {value: int(folders[value]) for value in ids}
        if len(folders) != known:
            raise DenseCLError(
                f"{self.data.folder} has {len(folders)} class folders, and the model has {known} classes without "
                "names. Name each folder by its class's id, or give --new-head NAME."
            )
        return ids

    def _goes_by_name(self, listed: dict[int, str], present: set[int], known: int) -> bool:
        """Ids count if the model has no names, or if the list just has other words for the same classes."""
        ours = {own: plain(name) for own, name in self.notes.names.items()}
        if len(ours) < known - (self.notes.kind == "multilabel"):
            return False
        differing = [plain(name) for own, name in listed.items() if own < known and ours.get(own) != plain(name)]
        moved = any(plain(name) in ours.values() and ours.get(own) != plain(name) for own, name in listed.items())
        same_classes = listed.keys() >= ours.keys() and (not self.grows or max(present, default=0) >= known)
        return moved or (bool(differing) and not same_classes)

    def _by_name(
        self, ids: dict[int, int], listed: dict[int, str], names: dict[int, str], known: int
    ) -> dict[int, int]:
        """Adds the new classes to `names`."""
        places = {plain(name): own for own, name in sorted(names.items(), reverse=True)}
        found, files = {}, self.data.values()
        for value, own in ids.items():
            if own not in listed and own:
                raise DenseCLError(f"{files[value]} holds {value}, which the list of classes does not name.")
            name = listed.get(own, "background")
            if plain(name) not in places and plain(name) in BACKGROUND_NAMES and (self.grows or 0 not in names):
                places[plain(name)] = next((places[each] for each in BACKGROUND_NAMES if each in places), 0)
            if plain(name) not in places:
                if not self.grows and not self.later:
                    raise DenseCLError(
                        f"{files[value]} shows {name!r}, but the model's classes are {', '.join(names.values())}. "
                        f"Give it the model's name for it. Or: {self.strays.format(value=value)}"
                    )
                places[plain(name)] = max(known - 1, *places.values()) + 1
                names[places[plain(name)]] = name
            found[value] = places[plain(name)]
        return found

    def _check_new(self, new: range, ids: dict[int, int], listed: dict[int, str]) -> None:
        if self.grows and not new:
            ignored = sorted(self.voids & self.data.values().keys() - {IGNORED, VOID})
            void = f" {ignored[0]} is taken for void: if it is a class, give --void 255." if ignored else ""
            raise DenseCLError(
                f"--new-classes needs ids from {new.start} up, and the masks in {self.data.folder} have none.{void} "
                "Number the new classes after the old ones, or name all in a classes.txt if the model has names."
            )
        shown = {ids[value] for value in self.data.values(training=True) if value in ids}
        if missing := [own for own in new if own not in shown and own not in self.voids and own not in listed]:
            value = max(ids, key=ids.__getitem__)
            raise DenseCLError(
                f"{self.data.values()[value]} holds {value}, but no training mask holds {spelled(missing)}, so those "
                f"classes could not be learned. Number the new classes from {new.start} on, or give --void {value}."
            )


def plain(name: str) -> str:
    """A class's name as it is compared: its first synonym, in lower case."""
    first = unicodedata.normalize("NFKC", name).partition(",")[0]
    return " ".join(re.sub(r"[-_]|\.$", " ", first.casefold()).split())


def for_new_head(data: Data, voids: frozenset[int], *, reduced: bool) -> Matched:
    """Ids stay as they are, unless most of them would be unused: then they are numbered in order."""
    files = data.values()
    voids = voids - {IGNORED} if files.keys() == {0, IGNORED} or IGNORED in data.names else voids
    voids |= {value for value, name in data.names.items() if plain(name) in VOID_NAMES} | ({0} if reduced else set())
    values = [value for value in files if value not in voids]
    if values and values[0] < 0:
        raise DenseCLError(f"{files[values[0]]} holds {values[0]}. If it means unlabelled, give --void {values[0]}.")
    if len(values) < 2:
        raise DenseCLError(f"The masks in {data.folder} show fewer than two classes, background included.")
    spread_out = values[-1] + 1 > 2 * max(len(values), len(data.names), 8)
    ids = {value: place if spread_out else value - reduced for place, value in enumerate(values)}
    remarks = [f"The values {spelled(values)} become the ids 0 to {len(values) - 1}."] if spread_out else []
    listed = {ids.get(value, value): name for value, name in data.names.items() if value in ids or not spread_out}
    count = max(ids.values()) + 1
    names = {own: name for own, name in (data.names if reduced else listed).items() if 0 <= own < count}
    return Matched(Labelling(data.kind, ids, count), names, count, reduced, remarks)
