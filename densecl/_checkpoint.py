"""Everything a learner knows beyond its weights, as tensors, and the way back from them."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import _files, _manifest
from ._compat import COMPILED_PREFIX
from ._copying import skeleton
from ._editing import add_head
from ._errors import DenseCLError, NotFinite
from ._growth import parts, set_channels
from ._heads import VOID, HeadInfo
from ._isolation import private_randomness
from ._kernels import empty_like
from ._layout import count_channels, layout_of, stated_layout
from ._manifest import Manifest, Progress, SavedRegularizer, SavedTeacher, head_fields
from ._methods import Methods
from ._network import Network
from ._ranks import gathered, place
from ._shards import is_sharded, whole
from ._state import below
from ._surgery import Replacements
from ._teacher import Teacher

PREFIX = "densecl."
MANIFEST = f"{PREFIX}manifest"
TEACHER = f"{PREFIX}teacher."


def export(
    network: Network, methods: Methods, teacher: Teacher | None, progress: Progress, settings: dict[str, Any]
) -> dict[str, Tensor]:
    regularizers = {name: SavedRegularizer(*methods.saved_options(name)) for name in methods}
    taught = SavedTeacher(teacher.names, teacher.channels) if teacher else None
    state = {MANIFEST: Manifest(*_manifest.saved_heads(network), regularizers, taught, progress, settings).tensor()}
    if teacher:
        state |= teacher.network.root.state_dict(prefix=TEACHER)
    for name, tensors in methods.call("state_dict").items():
        state |= {f"{PREFIX}regularizers.{name}/{key}": tensor for key, tensor in tensors.items()}
    return state


def write(path: Path, state: dict[str, Tensor], parameters: Iterable[str]) -> None:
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
            _files.write(path, plain, checksum=True)
    finally:
        if sharded:
            gathered(None)  # no rank goes on before the file is there


@dataclasses.dataclass
class Restored:
    manifest: Manifest
    teacher: Teacher | None
    replacements: Replacements


def restore(network: Network, methods: Methods, state: Mapping[str, Tensor], *, complete: bool) -> Restored:
    """Rebuild heads, teacher and regularizers, ready for the weights. A state that does not fit changes nothing."""
    manifest = _manifest.read(state.get(MANIFEST))
    weights = {name: tensor for name, tensor in state.items() if not name.startswith(PREFIX)}
    with private_randomness(), torch.inference_mode(False), methods.all_or_nothing():
        methods.adopt({name: (each.options, each.unsaved) for name, each in manifest.regularizers.items()}, network)
        trial = network.on(skeleton(network.root))
        _rebuild_heads(trial, manifest)
        _check_fit(trial.root.state_dict(), weights, complete=complete)
        trial.watch_layers(methods.layers(trial))
        teacher = _teacher(trial, manifest.teacher, below(TEACHER, state)) if manifest.teacher else None
        for name in methods:
            own = {key: whole(each) for key, each in below(f"{PREFIX}regularizers.{name}/", state).items()}
            copies = {key: empty_like(tensor).copy_(tensor).to(network.device) for key, tensor in own.items()}
            methods.call("load_state_dict", name, state=copies)
        replacements = _rebuild_heads(network, manifest)
        network.watch_layers(trial.layers)
        return Restored(manifest, teacher, replacements)


def without_wrappers(state: Mapping[str, Tensor], own: Iterable[str]) -> Mapping[str, Tensor]:
    """The state under the names that it would have without DDP and torch.compile, unless `own` names show them."""
    outer = next((name.removesuffix(MANIFEST) for name in state if name.endswith(MANIFEST)), "")
    if outer and not set(outer.split(".")) - {"module", COMPILED_PREFIX[:-1], ""}:
        state = below(outer, state)
    if any(COMPILED_PREFIX in name for name in state) and not any(COMPILED_PREFIX in name for name in own):
        state = {name.replace(COMPILED_PREFIX, ""): tensor for name, tensor in state.items()}
    return state


def _rebuild_heads(network: Network, manifest: Manifest) -> Replacements:
    saved_heads = {saved["name"]: head_fields(saved) for saved in manifest.heads}
    if not network.named and len(network.heads) == 1 and not saved_heads.keys() >= network.heads.keys():
        network.heads.clear()  # wrap was not told of any head, so the file says what they are called
    if extra := [name for name in network.heads if name not in saved_heads]:
        raise DenseCLError(
            f"The checkpoint has the heads {list(saved_heads)}, but not {extra}. "
            "Load into a fresh wrap, with the same heads= or with none."
        )
    stated = {name: _stated(head) for name, head in network.heads.items()}
    for name, saved in saved_heads.items():
        if saved["origin"] == "model":
            network.heads[name] = _own(network, saved)
    replacements: Replacements = {}
    for name, saved in saved_heads.items():
        if name not in network.heads:
            _add(network, saved, manifest)
        head = network.heads[name]
        _check_same(head, saved)
        if head.channels != saved["channels"]:
            network.heads[name] = dataclasses.replace(head, labels=saved.get("labels", {}))
            replacements |= set_channels(network, name, saved["channels"])
        saved.update(layout=head.layout, **stated.get(name, {}))
        network.heads[name] = dataclasses.replace(head, **saved)
        for held in network.heads[name].held:
            network.parameters[held].requires_grad_()
    network.recorder.refresh()
    return replacements


def _stated(head: HeadInfo) -> dict[str, Any]:
    """What the user gave to this wrap counts for more than what the file says."""
    given = {"ignore_index": head.ignore_index} if head.ignore_index != VOID else {}
    given |= {"background": head.background} if head.background is not None else {}
    return given if head.origin == "model" and not head.grown else {}


def _own(network: Network, saved: dict[str, Any]) -> HeadInfo:
    """One of the model's own heads as the file describes it, but with the channels that it has here."""
    name, path, here = saved["name"], saved["path"], network.heads.get(saved["name"])
    if here is None and network.named:
        raise DenseCLError(f"The checkpoint has a head {name!r} at {path!r}. Name it in wrap(heads=...), or name none.")
    if here and network.named and not here.found and not saved["found"] and here.path != path:
        return here
    try:
        if "layout" not in saved:
            layout = (
                here.layout
                if here and here.path == path != ""
                else layout_of(network.model, name, saved["output"], path)
            )
        else:
            code = {each: getattr(stated_layout(network.model, path), each, None) for each in _manifest.CODE}
            layout = dataclasses.replace(saved["layout"], **code)
        kind = here.kind if here and not here.assumed else saved["kind"]
        fields: dict[str, Any] = {"channels_last": layout.channels_last, **saved, "layout": layout, "kind": kind}
        head = HeadInfo(**fields)
        network.heads[name] = head
        counts = (count_channels(*part) for part in parts(network, head))
        return dataclasses.replace(head, channels=next(filter(None, counts), saved["channels"]), background=None)
    except AttributeError as error:
        raise DenseCLError(f"The checkpoint is of another architecture: {error}.") from error


def _check_same(head: HeadInfo, saved: dict[str, Any]) -> None:
    if head.branch != saved["branch"]:
        raise DenseCLError(
            f"Head {head.name!r} has a side branch of width {saved['branch']} in the checkpoint, and of width "
            f"{head.branch} here. Load into a fresh wrap, which adds the head as it was."
        )
    # Only a head that has grown may differ in size, and only by being smaller here.
    grown = saved["grown"] and (head.channels or 0) < saved["channels"]
    saved["channels"] = saved["channels"] or head.channels
    if (head.path, head.kind) != (saved["path"], saved["kind"]) or not (grown or head.channels == saved["channels"]):
        raise DenseCLError(
            f"Head {head.name!r} is a {saved['kind']} head with {saved['channels']} channels at {saved['path']!r} in "
            f"the checkpoint, and a {head.kind} head with {head.channels} at {head.path!r} here."
        )


def _add(network: Network, saved: dict[str, Any], manifest: Manifest) -> None:
    name, origin, like = saved["name"], saved["origin"], saved["like"]
    if origin == "module":
        raise DenseCLError(
            f"Head {name!r} is a module of your own, and a checkpoint holds no code. "
            f"Call cl.add_head({name!r}, ..., module=...) as you did then, before load."
        )
    copy = origin == "copy"
    channels = (network.head(like).channels if copy else None) or saved["channels"]
    branch = (manifest.branches[name].features(), saved["branch"]) if name in manifest.branches else saved["branch"]
    add_head(network, name, channels, kind=saved["kind"], like=like, copy=copy, module=None, branch=branch)
    if channels != saved["channels"]:  # one of the two has grown since the copy was made
        network.heads[name] = dataclasses.replace(network.heads[name], background=None)
        set_channels(network, name, saved["channels"])


def _teacher(student: Network, saved: SavedTeacher, state: dict[str, Tensor]) -> Teacher:
    """Takes `student` back to the heads' sizes at the time of the copy, so it must be a throwaway."""
    for name, channels in saved.channels.items():
        if channels and channels != student.heads[name].channels:
            set_channels(student, name, channels)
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
