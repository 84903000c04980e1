"""Giving a network the heads and the input that a checkpoint describes."""

import dataclasses
from typing import Any

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._heads.corrections import Corrections
from densecl._heads.info import HeadInfo
from densecl._heads.kinds.base import VOID
from densecl._heads.stem import Bands
from densecl._heads.surgery import Replacements
from densecl._heads.tracing.layout import count_channels, layout_of, stated_layout
from densecl._learner.editing.add_classes import describe_in_settings, row_groups, set_channels
from densecl._learner.editing.add_head import add_head
from densecl._learner.editing.add_input import find_stem, set_bands
from densecl._learner.editing.capacity import CapacityRequest, add_correction
from densecl._learner.saving.manifest import LAYOUT_CODE, Manifest, head_fields


def rebuild(network: Network, manifest: Manifest) -> Replacements:
    replacements = _rebuild_heads(network, manifest)
    if saved := manifest.input:
        stem = find_stem(network, saved.stem)
        if stem.bands(network.model) < saved.widths[-1]:
            replacements |= set_bands(network, stem, saved.widths[-1])
        network.hooks.bands = Bands(stem, saved.widths[-1], saved.widths)
    for name in (name for head in network.heads.values() for name in head.held):
        network.parameters[name].requires_grad_()
    return replacements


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
        saved.update(layout=head.layout, **({} if saved.get("shrunk") else stated.get(name, {})))
        network.heads[name] = dataclasses.replace(head, **saved)
        if saved.get("shrunk") and head.origin == "model":  # its ids have changed, even if their number has not
            describe_in_settings(network.model, network.heads[name])
        _correct(network, name, manifest)
    network.hooks.refresh()
    return replacements


def _correct(network: Network, name: str, manifest: Manifest) -> None:
    """Give a grown head the corrections that it lacks."""
    head = network.heads[name]
    if head.origin == "model":
        saved = manifest.capacities[name]["parts"] if head.corrected else []
        here = getattr(network.added, name, Corrections()).classes
        if here != [range(start, stop) for start, stop, *_ in saved[: len(here)]]:
            raise DenseCLError(f"Head {name!r} has grown in other steps than the checkpoint's. Load into a fresh wrap.")
        for start, stop, kind, shape in saved[len(here) :]:
            add_correction(network, name, range(start, stop), CapacityRequest(kind, shape))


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
            code = {each: getattr(stated_layout(network.model, path), each, None) for each in LAYOUT_CODE}
            layout = dataclasses.replace(saved["layout"], **code)
        kind = here.kind if here and not here.assumed else saved["kind"]
        fields: dict[str, Any] = {"channels_last": layout.channels_last, **saved, "layout": layout, "kind": kind}
        fields["corrected"] = False  # until its corrections are there
        head = HeadInfo(**fields)
        network.heads[name] = head
        counts = (count_channels(*part) for part in row_groups(network, head))
        return dataclasses.replace(head, channels=next(filter(None, counts), saved["channels"]), background=None)
    except AttributeError as error:
        raise DenseCLError(f"The checkpoint is of another architecture: {error}.") from error


def _check_same(head: HeadInfo, saved: dict[str, Any]) -> None:
    if head.capacity != saved["capacity"]:
        raise DenseCLError(
            f"Head {head.name!r} has the capacity {saved['capacity']!r} in the checkpoint, and "
            f"{head.capacity!r} here. Load into a fresh wrap, which adds the head as it was."
        )
    # A head may be smaller here only if it has grown, and have any size if it has lost classes.
    resized = saved.get("shrunk") or (saved["grown"] and (head.channels or 0) < saved["channels"])
    saved["channels"] = saved["channels"] or head.channels
    if (head.path, head.kind) != (saved["path"], saved["kind"]) or not (resized or head.channels == saved["channels"]):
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
    capacity = CapacityRequest(saved["capacity"], manifest.capacities[name]) if saved["capacity"] and not copy else None
    add_head(network, name, channels, kind=saved["kind"], like=like, copy=copy, module=None, capacity=capacity)
    if channels != saved["channels"]:  # one of the two has changed size since the copy was made
        network.heads[name] = dataclasses.replace(network.heads[name], background=None)
        set_channels(network, name, saved["channels"])
