"""Finding the class that stands, in the new masks, for old classes that they never name."""

import dataclasses

from densecl import DenseCLError

from .matching import BACKGROUND_NAMES, Matched, Matcher, plain
from .windows import Labelling

CONTESTED = 0.01  # the share of all pixels at which the model must see such classes under the background
CONCENTRATED = 2 / 3  # and the share of all places where it sees them


def with_background(matched: Matched, matcher: Matcher, stated: str | None) -> Labelling:
    how, known = matched.labelling, matched.labelling.count - matched.added
    labelled = {own for own in how.ids.values() if own < known}
    absent = [own for own in range(how.first or 0, known) if own not in labelled]
    if how.kind != "segmentation":
        return how
    background: int | None
    if stated is not None:
        background = _stated(stated, matched.names, known)
    elif matched.added and len(labelled) == 1:
        background = min(labelled)
    else:
        named = (own for own in sorted(labelled) if plain(matched.names.get(own, "")) in BACKGROUND_NAMES)
        background = next(named, 0)
        background = background if absent and _covers(background, absent, how, matcher, known) else None
    hidden = tuple(own for own in absent if own != background)
    return dataclasses.replace(how, background=background, hidden=hidden) if hidden and background is not None else how


def _stated(given: str, names: dict[int, str], known: int) -> int | None:
    choices = {plain(name): own for own, name in names.items() if own < known} | {str(own): own for own in range(known)}
    if plain(given) not in {*choices, "none"}:
        raise DenseCLError(f"--background takes an id from 0 to {known - 1}, an old class's name, or none.")
    return choices.get(plain(given))


def _covers(background: int, absent: list[int], how: Labelling, matcher: Matcher, known: int) -> bool:
    """Whether the model sees the `absent` classes, and mostly where the masks have `background`."""
    channels = [own - (how.first or 0) for own in absent]
    rows = [(how.ids[value], counts) for value, counts in matcher.evidence().items() if value in how.ids]
    total = sum(int(counts.sum()) for _, counts in rows)
    seen = sum(int(counts[channels].sum()) for own, counts in rows if own < known)
    under = sum(int(counts[channels].sum()) for own, counts in rows if own == background)
    return under > max(CONTESTED * total, CONCENTRATED * seen)
