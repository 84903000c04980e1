"""Everything a learner knows beyond its weights, as tensors, and the way back from them."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError, NotFinite
from densecl._common.files import write_tensors
from densecl._compat import COMPILED_PREFIX
from densecl._distributed.ranks import gathered, place
from densecl._distributed.shards import is_sharded, whole
from densecl._heads.capacity import Capacity
from densecl._heads.corrections import Corrections
from densecl._heads.info import HeadInfo
from densecl._heads.stem import Stem
from densecl._heads.surgery import Replacements
from densecl._importance.state import below
from densecl._isolation.copying import skeleton
from densecl._isolation.randomness import private_randomness
from densecl._kernels import empty_like
from densecl._learner.editing.add_classes import set_channels
from densecl._learner.editing.add_input import set_bands
from densecl._learner.editing.snapshot import Snapshot, on_host
from densecl._learner.options import saved_options
from densecl._learner.regularizers import Regularizers
from densecl._learner.saving.manifest import (
    Manifest,
    Progress,
    SavedInput,
    SavedSnapshot,
    SavedTeacher,
    head_fields,
    read_manifest,
    saved_heads,
)
from densecl._learner.saving.rebuild import rebuild
from densecl._teacher.teacher import Teacher

PREFIX = "densecl."
MANIFEST = f"{PREFIX}manifest"
TEACHER = f"{PREFIX}teacher."
ROLLBACK = f"{PREFIX}rollback."


def learner_state(
    network: Network,
    regularizers: Regularizers,
    teacher: Teacher | None,
    past: Snapshot | None,
    progress: Progress,
    settings: dict[str, Any],
) -> dict[str, Tensor]:
    bands, taught = network.hooks.bands, teacher and teacher.network.hooks.bands
    manifest = Manifest(
        saved_heads(network.heads.values()),
        {name: module.shape for name, module in network.added.items() if isinstance(module, Capacity | Corrections)},
        {name: saved_options(regularizer) for name, regularizer in regularizers.items()},
        SavedTeacher(teacher.names, teacher.channels, taught.count if taught else None) if teacher else None,
        progress,
        settings,
        SavedInput(Stem(bands.stem.layers, bands.stem.bandwise, bands.stem.axis), bands.widths) if bands else None,
        _described(past) if past else None,
    )
    state = {MANIFEST: manifest.tensor()}
    if teacher:
        state |= teacher.network.root.state_dict(prefix=TEACHER)
    for name in regularizers:
        state |= {f"{PREFIX}regularizers.{name}/{key}": each for key, each in regularizers.state_of(name).items()}
    if past:
        state |= {f"{ROLLBACK}weights/{name}": each for name, each in past.weights.items()}
        for name, own in past.states.items():
            state |= {f"{ROLLBACK}regularizers.{name}/{key}": each for key, each in own.items()}
    return state


def _described(past: Snapshot) -> SavedSnapshot:
    fields: dict[str, Any] = vars(past) | {"heads": saved_heads(past.heads.values())}
    return SavedSnapshot(**{name: fields[name] for name in SavedSnapshot.__struct_fields__})


def _snapshot(saved: SavedSnapshot, state: Mapping[str, Tensor], regularizers: Iterable[str]) -> Snapshot:
    def copies(prefix: str) -> dict[str, Tensor]:
        return {key: on_host(each) for key, each in below(ROLLBACK + prefix, state).items()}

    fields: dict[str, Any] = msgspec.structs.asdict(saved) | {
        "heads": {each["name"]: HeadInfo(**head_fields(each)) for each in saved.heads}
    }
    states = {name: copies(f"regularizers.{name}/") for name in regularizers}
    return Snapshot(**fields, weights=copies("weights/"), states=states)


def write_checkpoint(path: Path, state: dict[str, Tensor], parameters: Iterable[str]) -> None:
    """Under FSDP every rank takes part, and the first one writes."""
    sharded, weights = any(map(is_sharded, state.values())), set(parameters)
    writes, plain = not sharded or place()[0] == 0, {}
    for name, tensor in zip(state, map(whole, state.values()), strict=True):
        checked = isinstance(tensor, Tensor) and tensor.is_floating_point() and not name.startswith(PREFIX)
        if checked and (not tensor.isfinite().all() if name in weights else tensor.isnan().any()):
            raise NotFinite(
                f"{name} holds NaN or infinite values, so nothing was saved, and any earlier {path} is intact. "
                "Load that, and look at the learning rate and the data."
            )
        if writes:
            plain[name] = tensor.cpu() if sharded else tensor
    try:
        if writes:
            write_tensors(path, plain, checksum=True)
    finally:
        if sharded:
            gathered(None)  # no rank goes on before the file is there


@dataclasses.dataclass
class Restored:
    manifest: Manifest
    teacher: Teacher | None
    past: Snapshot | None
    replacements: Replacements


def restore(network: Network, regularizers: Regularizers, state: Mapping[str, Tensor], *, complete: bool) -> Restored:
    """Rebuild heads, teacher and regularizers, ready for the weights. A state that does not fit changes nothing."""
    manifest = read_manifest(state.get(MANIFEST))
    weights = {name: tensor for name, tensor in state.items() if not name.startswith(PREFIX)}
    with private_randomness(), torch.inference_mode(False), regularizers.all_or_nothing():
        regularizers.adopt(manifest.regularizers)
        trial = network.on(skeleton(network.root))
        rebuild(trial, manifest)
        _check_fit(trial.root.state_dict(), weights, complete=complete)
        trial.watch_layers(regularizers.layers(trial))
        teacher = _teacher(trial, manifest.teacher, below(TEACHER, state)) if manifest.teacher else None
        for name in regularizers:
            own = {key: whole(each) for key, each in below(f"{PREFIX}regularizers.{name}/", state).items()}
            copies = {key: empty_like(tensor).copy_(tensor).to(network.device) for key, tensor in own.items()}
            regularizers.load_state(name, copies)
        past = _snapshot(manifest.rollback, state, regularizers) if manifest.rollback else None
        replacements = rebuild(network, manifest)
        network.watch_layers(trial.layers)
        return Restored(manifest, teacher, past, replacements)


def without_wrappers(state: Mapping[str, Tensor], own: Iterable[str]) -> Mapping[str, Tensor]:
    """The state under the names that it would have without DDP and torch.compile, unless `own` names show them."""
    outer = next((name.removesuffix(MANIFEST) for name in state if name.endswith(MANIFEST)), "")
    if outer and not set(outer.split(".")) - {"module", COMPILED_PREFIX[:-1], ""}:
        state = below(outer, state)
    if any(COMPILED_PREFIX in name for name in state) and not any(COMPILED_PREFIX in name for name in own):
        state = {name.replace(COMPILED_PREFIX, ""): tensor for name, tensor in state.items()}
    return state


def _teacher(student: Network, saved: SavedTeacher, state: dict[str, Tensor]) -> Teacher:
    """Takes `student` back to the heads' sizes at the time of the copy, so it must be a throwaway."""
    for name, channels in saved.channels.items():
        if channels and channels != student.heads[name].channels:
            if isinstance(own := name in student.added and student.added[name], Corrections):
                student.added[name] = Corrections(pair for pair in own.parts() if pair[0].stop <= channels)
            set_channels(student, name, channels)
    if saved.bands and (bands := student.hooks.bands) and bands.count != saved.bands:
        set_bands(student, bands.stem, saved.bands)
    # No survey, which could find levels that the student lacks.
    heads = {name: student.heads[name] for name in saved.heads}
    heads = {name: dataclasses.replace(head, surveyed=head.surveyed or not head.found) for name, head in heads.items()}
    if _take_off_wrappers(student.root, state):
        student.follow_model()
        heads = {name: student.heads[name] for name in heads}
    teacher = Teacher(student, heads)
    teacher.channels, root = saved.channels, teacher.network.root
    _check_fit(root.state_dict(), state, complete=True)
    root.load_state_dict(state)
    teacher.settle()
    return teacher


def _take_off_wrappers(root: nn.Module, state: Mapping[str, Tensor]) -> bool:
    """Where a module has been wrapped since the teacher was made, as by LoRA, put it back in its place."""
    own, changed = root.state_dict(), False
    for name in state:
        parts = name.split(".")
        for end in range(len(parts) - 1, 1, -1) if name not in own else ():
            path, rest = ".".join(parts[:end]), ".".join(parts[end:])
            children = dict(root.named_modules()).get(path, nn.Module()).named_children()
            if inner := [child for key, child in children if f"{path}.{key}.{rest}" in own]:
                root.set_submodule(path, inner[0])
                own, changed = root.state_dict(), True
                break
    return changed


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
