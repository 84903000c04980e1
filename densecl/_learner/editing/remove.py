"""Removing a head or some of its classes for good: from the model, the teacher, the regularizers and the snapshot."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from densecl._capture.captured_pass import CapturedPass
from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.tensors import digest
from densecl._heads.info import HeadInfo
from densecl._heads.shrinking import Shrunk, with_only
from densecl._learner.editing.add_classes import check_scores, trial_run
from densecl._learner.editing.cutting import Cuts, Difference, cut_classes, cut_head, tensors_of, without_head
from densecl._learner.editing.following import follow_classes, follow_head, follow_tensors, rewrite
from densecl._learner.editing.snapshot import Snapshot, is_per_weight
from densecl._learner.editing.undo import undone_on_failure
from densecl._learner.regularizers import Regularizers
from densecl._plugins.registry import inner_model, registry
from densecl._teacher.teacher import Teacher


class Parts(NamedTuple):
    """All of a learner that a removal changes."""

    network: Network
    regularizers: Regularizers
    teacher: Teacher | None
    past: Snapshot | None

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        network = self.network
        still = network.checksum is not None and network.protected_checksum() == network.checksum
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(self.regularizers.all_or_nothing())
            for each in (network, *([self.teacher.network] if self.teacher else [])):
                stack.enter_context(undone_on_failure(each))
            yield
        network.checksum = network.protected_checksum() if still else None


def remove_head(parts: Parts, name: str) -> Parts:
    network, regularizers, teacher, past = parts
    head, names, before = network.head(name), list(network.heads), tensors_of(network)
    _check_head(network, head)
    idle = set(network.module(name).parameters()) if head.origin == "model" and head.path else set()
    last = head.consolidated and sum(each.consolidated for each in network.heads.values()) == 1
    with parts.all_or_nothing():
        cut_head(network, name)
        difference = Difference.since(before, network, {})
        # The layers of one of the model's own heads stay in it, and only their protection ends.
        unheld = Difference(difference.renamed | {key: None for key, each in before.items() if each in idle}, {})

        def follow() -> None:
            follow_tensors(regularizers, unheld)
            follow_head(regularizers, head, names)
            if last and past:
                _release_weights(regularizers, past)

        if past:
            past = past.without_teacher(teacher) if teacher and last else past
            past = _edited(past, parts, without_head(past.heads, name), difference, follow)
        follow()
        if teacher:
            cut_head(teacher.network, name)
    if teacher:
        teacher.follow_removal(network)
    return Parts(network, regularizers, None if last else teacher, past)


def _check_head(network: Network, head: HeadInfo) -> None:
    others = [each for each in network.heads.values() if each is not head and not each.removed]
    if not others:
        raise DenseCLError(f"Head {head.name!r} is the only one. Add another head before you remove it.")
    modelled = [each.name for each in others if each.like == head.name and each.origin != "module"]
    if modelled and head.origin == "module":
        raise DenseCLError(
            f"Head {modelled[0]!r} is modelled on your module {head.name!r}, and could not be loaded without it. "
            f"Remove {modelled[0]!r} first."
        )


def _release_weights(regularizers: Regularizers, past: Snapshot) -> None:
    """No old task is left for the weight penalties to hold."""
    whole_task = dataclasses.replace(past, grown=())
    for name in regularizers:

        def edit(key: str, values: Tensor, name: str = name) -> tuple[str, Tensor] | None:
            return None if is_per_weight(key) and whole_task.is_steady(regularizers, name, key) else (key, values)

        rewrite(regularizers, name, edit)


def kept_classes(head: HeadInfo, ids: Any) -> list[int]:
    """The classes that remain without `ids`."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    ids, count = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids], head.channels or 0
    for each in ids:
        if isinstance(each, bool) or not isinstance(each, numbers.Integral) or (count and not 0 <= int(each) < count):
            raise DenseCLError(f"Head {head.name!r} has no class {each!r}. Its ids are 0 to {count - 1}.")
    if not ids:
        raise DenseCLError("remove_classes was given no ids. Pass those of the classes to remove.")
    if head.background in ids:
        raise DenseCLError(f"Class {head.background} is the background of head {head.name!r}, so it has to stay.")
    return sorted(set(range(count)) - set(ids))


def remove_classes(parts: Parts, name: str, kept: list[int]) -> tuple[Parts, Cuts]:
    """Remove the other classes, and check by a run that the model still works and that the scores of these stay."""
    network, regularizers, teacher, past = parts
    head, names, before = network.head(name), list(network.heads), tensors_of(network)
    then = past.heads.get(name) if past else None
    _check_enough(head, kept, head.channels, head.grown_from, then.channels if then else None)
    example = None if network.sharded else network.example()
    modes = {each: trial_run(network, example, name, training=each) for each in (False, True)} if example else {}
    untrained, labels = head.untrained == digest(network.module(name).parameters()), _class_names(network, head)
    with parts.all_or_nothing():
        network.heads.update(_labelled(network.heads, head, labels))
        cuts = cut_classes(network, with_only(network.heads[name], kept), kept)
        for training, old in modes.items():
            if isinstance(old, CapturedPass) and example:
                new = trial_run(network, example, name, training=training)
                check_scores(head, old, new, kept, _refusal(name), values=not training)
        difference = Difference.since(before, network, cuts)
        network.heads[name] = dataclasses.replace(
            network.heads[name],
            held=_held(head, difference.shrunk),
            untrained=digest(network.module(name).parameters()) if untrained else None,
        )

        def follow(difference: Difference, head: HeadInfo) -> None:
            follow_tensors(regularizers, difference)
            follow_classes(regularizers, head, [old for old in kept if old < (head.channels or 0)], names)

        if past and then and (then := dataclasses.replace(then, channels=then.channels or head.channels)):
            earlier, heads = (
                _at_sizes(difference, past.all_weights(teacher)),
                _labelled(past.heads | {name: then}, head, labels),
            )
            heads[name] = dataclasses.replace(with_only(heads[name], kept), held=_held(then, earlier.shrunk))
            past = _edited(past, parts, heads, earlier, lambda: follow(earlier, then))
        follow(difference, head)
        taught = teacher is not None and _cut_teacher(teacher, network, head, kept)
    if teacher and taught:
        teacher.channels[name] = sum(old < (teacher.channels[name] or 0) for old in kept)
    if teacher:
        teacher.follow_removal(network, changed=taught)
    _end_growth(network, name, past)
    return Parts(network, regularizers, teacher, past), cuts


def _check_enough(head: HeadInfo, kept: Sequence[int], *sizes: int | None) -> None:
    least = 2 if head.exclusive else 1
    for size in filter(None, sizes):
        if sum(old < size for old in kept) < least:
            among = "" if size == head.channels else f" of the {size} that it had at its last consolidate"
            raise DenseCLError(
                f"Head {head.name!r} must keep at least {least} class{'es' * (least > 1)}{among}. "
                "To give up all of them, use remove_head."
            )


def _refusal(name: str) -> Callable[[str], DenseCLError]:
    return lambda cause: DenseCLError(
        f"Head {name!r} cannot lose classes: {cause}. Leave their channels out of its prediction instead."
    )


def _class_names(network: Network, head: HeadInfo) -> dict[int, str]:
    """The model's settings name classes by their ids, which are about to change."""
    host = next(each for each in network.heads.values() if each.origin == "model" and each.path == head.path)
    return {} if host.shrunk else registry().call("densecl_class_names", model=inner_model(network.model)[1]) or {}


def _labelled(heads: Mapping[str, HeadInfo], like: HeadInfo, labels: dict[int, str]) -> dict[str, HeadInfo]:
    def labelled(head: HeadInfo) -> HeadInfo:
        if head.path != like.path or head.origin not in ("model", "copy") or head.shrunk:
            return head
        own = {number: label for number, label in labels.items() if number < (head.channels or 0)}
        return dataclasses.replace(head, labels=own | head.labels)

    return {name: labelled(head) for name, head in heads.items()}


def _held(head: HeadInfo, shrunk: Mapping[str, Shrunk]) -> dict[str, tuple[int, list[int]]]:
    held = dict(head.held)
    for name, (axis, rows) in head.held.items():
        if (cut := shrunk.get(name)) and axis in cut.axes:
            stays = torch.isin(cut.places(cut.shape[axis]), torch.tensor(rows, device="cpu"))
            held[name] = axis, stays.nonzero().flatten().tolist()
    return held


def _at_sizes(difference: Difference, weights: Mapping[str, Tensor]) -> Difference:
    """The same removal from earlier `weights`, which lack the classes that came later."""
    shapes = {difference.renamed.get(name, name): tuple(each.shape) for name, each in weights.items()}
    cuts = {name: cut._replace(shape=shapes[name]) for name, cut in difference.shrunk.items() if name in shapes}
    losing = {name: cut for name, cut in cuts.items() if len(cut.places(size := cut.shape[cut.axes[0]])) < size}
    return Difference(difference.renamed, losing)


def _edited(
    past: Snapshot, parts: Parts, heads: dict[str, HeadInfo], difference: Difference, follow: Callable[[], None]
) -> Snapshot:
    """Only a regularizer can edit its state, so each holds the snapshot's for a moment."""

    def renamed(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(filter(None, (difference.renamed.get(name, name) for name in names)))

    edited = dataclasses.replace(
        past,
        heads=heads,
        current=past.current if past.current in heads and not heads[past.current].removed else None,
        weights=difference.applied(past.weights),
        grown=renamed(past.grown),
        thawed=renamed(past.thawed),
    )
    with parts.regularizers.all_or_nothing(keep=False):
        past.restore_states(parts.regularizers, parts.network.device)
        follow()
        return dataclasses.replace(edited, states=edited.unsteady_states(parts.regularizers))


def _cut_teacher(teacher: Teacher, student: Network, head: HeadInfo, kept: Sequence[int]) -> bool:
    """False if it has none of the classes that go."""
    network, size = teacher.network, teacher.channels.get(head.name) or 0
    own, unwatched = [old for old in kept if old < size], head.name not in network.heads
    if len(own) == size or (unwatched and head.origin != "model"):
        return len(own) < size
    if unwatched:  # it is not protected yet, but its layers are in the teacher's model
        network.heads[head.name] = dataclasses.replace(head, channels=size)
    network.survey(student.example())
    cut_classes(network, with_only(dataclasses.replace(network.located(head.name), channels=size), own), own)
    if unwatched:
        del network.heads[head.name]
        network.hooks.refresh()
    return True


def _end_growth(network: Network, name: str, past: Snapshot | None) -> None:
    """A head that has lost all its new classes has no task under way, unless the input has new bands."""
    head, bands = network.heads[name], network.hooks.bands
    if head.grown_from != head.channels:
        return
    head = dataclasses.replace(head, grown_from=None, fully_labelled=False)
    if past is None or (bands.widths if bands else ()) == past.widths:
        for frozen in head.held.keys() & (past.thawed if past else ()):
            network.parameters[frozen].requires_grad_(False)
        head = dataclasses.replace(head, pending=False, exact=False, held={})
    network.heads[name] = head
