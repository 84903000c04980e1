"""Everything a learner knows beyond its weights, as tensors, and the way back from them."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _files
from ._compat import COMPILED_PREFIX
from ._editing import add_head, set_channels
from ._errors import DenseCLError
from ._heads import VOID, HeadInfo
from ._hooks import skeleton
from ._isolation import private_randomness
from ._kernels import empty_like
from ._methods import Methods
from ._network import Network
from ._ranks import gathered, place
from ._shards import is_sharded, whole
from ._state import below
from ._surgery import Replacements
from ._teacher import Teacher
from ._tensors import from_json, to_json

FORMAT = 1
PREFIX = "densecl."
MANIFEST = f"{PREFIX}manifest"
TEACHER = f"{PREFIX}teacher."
SAVED_FIELDS = [field.name for field in dataclasses.fields(HeadInfo) if field.name != "layout"]


def export(network: Network, methods: Methods, teacher: Teacher | None, progress: dict[str, Any]) -> dict[str, Tensor]:
    manifest = {
        "format": FORMAT,
        "heads": [{field: getattr(head, field) for field in SAVED_FIELDS} for head in network.heads.values()],
        "teacher": teacher and {"heads": list(teacher.network.heads), "channels": teacher.channels},
        "regularizers": list(methods),
        "progress": progress,
    }
    state = {MANIFEST: to_json(manifest)}
    if teacher:
        state |= teacher.network.root.state_dict(prefix=TEACHER)
    for name, tensors in methods.call("state_dict").items():
        state |= {f"{PREFIX}regularizers.{name}/{key}": tensor for key, tensor in tensors.items()}
    return state


def write(path: Path, state: dict[str, Tensor]) -> None:
    """Under FSDP every rank takes part, and the first one writes."""
    if not any(map(is_sharded, state.values())):
        return _files.write(path, state)
    writes = place()[0] == 0
    try:
        plain = {name: tensor.cpu() for name, tensor in zip(state, map(whole, state.values()), strict=True) if writes}
        return _files.write(path, plain) if writes else None
    finally:
        gathered(None)  # no rank goes on before the file is there


@dataclasses.dataclass
class Restored:
    teacher: Teacher | None
    progress: dict[str, Any]
    replacements: Replacements


def restore(network: Network, methods: Methods, state: Mapping[str, Tensor], *, complete: bool) -> Restored:
    """Rebuild heads, teacher and regularizers, ready for the weights. A state that does not fit changes nothing."""
    manifest = _manifest(state)
    if sorted(manifest["regularizers"]) != sorted(methods):
        raise DenseCLError(
            f"The checkpoint was made with the regularizers {manifest['regularizers']}, and this learner has "
            f"{list(methods)}. Pass the same ones to wrap."
        )
    weights = {name: tensor for name, tensor in state.items() if not name.startswith(PREFIX)}
    with private_randomness([network.device]), torch.inference_mode(False):
        trial = network.on(skeleton(network.root))
        _rebuild_heads(trial, manifest["heads"])
        _check_fit(trial.root.state_dict(), weights, complete=complete)
        teacher = manifest["teacher"] and _teacher(trial, manifest["teacher"], below(TEACHER, state))
        with methods.all_or_nothing():
            for name in methods:
                own = {key: whole(each) for key, each in below(f"{PREFIX}regularizers.{name}/", state).items()}
                copies = {key: empty_like(tensor).copy_(tensor).to(network.device) for key, tensor in own.items()}
                methods.call("load_state_dict", name, state=copies)
        return Restored(teacher, manifest["progress"], _rebuild_heads(network, manifest["heads"]))


def _manifest(state: Mapping[str, Tensor]) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = from_json(state[MANIFEST])
        _files.check_format(manifest["format"], FORMAT, "The checkpoint")
        operator.itemgetter("teacher", "regularizers", "progress")(manifest)
        for head in manifest["heads"]:
            operator.itemgetter(*SAVED_FIELDS)(head)
    except (KeyError, TypeError, ValueError) as error:
        raise DenseCLError(
            "This is not a checkpoint of a densecl learner. Load plain weights with cl.model.load_state_dict."
        ) from error
    return manifest


def without_wrappers(state: Mapping[str, Tensor], own: Iterable[str]) -> Mapping[str, Tensor]:
    """The state under the names that it would have without DDP and torch.compile, unless `own` names show them."""
    outer = next((name.removesuffix(MANIFEST) for name in state if name.endswith(MANIFEST)), "")
    if outer and not set(outer.split(".")) - {"module", "_orig_mod", ""}:
        state = below(outer, state)
    if any(COMPILED_PREFIX in name for name in state) and not any(COMPILED_PREFIX in name for name in own):
        state = {name.replace(COMPILED_PREFIX, ""): tensor for name, tensor in state.items()}
    return state


def _rebuild_heads(network: Network, saved_heads: list[dict[str, Any]]) -> Replacements:
    names = [saved["name"] for saved in saved_heads]
    if extra := [name for name in network.heads if name not in names]:
        raise DenseCLError(
            f"The checkpoint has the heads {names}, but not {extra}. Load into a fresh wrap with the same heads=."
        )
    replacements: Replacements = {}
    for saved in saved_heads:
        name = saved["name"]
        if name not in network.heads:
            _add(network, saved)
        head = network.heads[name]
        if head.branch != saved["branch"]:
            raise DenseCLError(
                f"Head {name!r} has a side branch of width {saved['branch']} in the checkpoint, and of width "
                f"{head.branch} here. Load into a fresh wrap, which adds the head as it was."
            )
        # Only a head that has grown may differ in size, and only by being smaller here.
        grown = saved["grown"] and (head.channels or 0) < saved["channels"]
        same_size = grown or head.channels == saved["channels"]
        if (head.path, head.kind) != (saved["path"], saved["kind"]) or not same_size:
            raise DenseCLError(
                f"Head {name!r} is a {saved['kind']} head with {saved['channels']} channels at {saved['path']!r} in "
                f"the checkpoint, and a {head.kind} head with {head.channels} at {head.path!r} here."
            )
        if head.channels != saved["channels"]:
            replacements |= set_channels(network, name, saved["channels"])
        stated: dict[str, Any] = {"ignore_index": head.ignore_index} if head.ignore_index != VOID else {}
        stated |= {"background": head.background} if head.background is not None else {}
        network.heads[name] = HeadInfo(layout=head.layout, **saved | stated)
    return replacements


def _add(network: Network, saved: dict[str, Any]) -> None:
    name, origin, like = saved["name"], saved["origin"], saved["like"]
    if origin == "model":
        raise DenseCLError(f"The checkpoint has a head {name!r} at {saved['path']!r}. Name it in wrap(heads=...).")
    if origin == "module":
        raise DenseCLError(
            f"Head {name!r} is a module of your own, and a checkpoint holds no code. "
            f"Call cl.add_head({name!r}, ..., module=...) as you did then, before load."
        )
    copy = origin == "copy"
    channels = (network.head(like).channels if copy else None) or saved["channels"]
    add_head(network, name, channels, kind=saved["kind"], like=like, copy=copy, module=None, branch=saved["branch"])
    if channels != saved["channels"]:  # one of the two has grown since the copy was made
        set_channels(network, name, saved["channels"])


def _teacher(student: Network, saved: dict[str, Any], state: dict[str, Tensor]) -> Teacher:
    """Takes `student` back to the heads' sizes at the time of the copy, so it must be a throwaway."""
    for name, channels in saved["channels"].items():
        if channels != student.heads[name].channels:
            set_channels(student, name, channels)
    teacher = Teacher(student, {name: student.heads[name] for name in saved["heads"]})
    teacher.channels, root = saved["channels"], teacher.network.root
    _check_fit(root.state_dict(), state, complete=True)
    root.load_state_dict(state)
    return teacher


def _check_fit(own: Mapping[str, Tensor], saved: Mapping[str, Tensor], *, complete: bool) -> None:
    problems = [
        f"{name} is {tuple(saved[name].shape)} there and {tuple(tensor.shape)} here"
        for name, tensor in own.items()
        if name in saved and isinstance(tensor, Tensor) and saved[name].shape != tensor.shape
    ]
    if complete:
        problems += [f"{name} is missing" for name in own if name not in saved]
        problems += [f"{name} is not in the model" for name in saved if name not in own]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise DenseCLError(f"The checkpoint is of another architecture: {'; '.join(problems[:3])}{more}.")
