"""Describing the heads that a model has, from what the user and the adapters say of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from densecl._common.errors import DenseCLError, unknown
from densecl._heads.info import Head, HeadInfo, HeadLayout
from densecl._heads.tracing.layout import UNKNOWN, count_channels, layout_of
from densecl._plugins.registry import inner_model, registry

HeadSpec = str | nn.Module | Head


def known_head(model: nn.Module) -> Head | None:
    """The main head, if an adapter knows the model or the one inside it."""
    prefix, inner = inner_model(model)
    head: Head | None = registry().call("densecl_find_head", model=inner)
    if head is None or not isinstance(head.module, str):
        return head
    path = f"{prefix}.{head.module}".strip(".")
    exists = path in dict(model.named_modules(remove_duplicate=False))  # not if a part of the model has been wrapped
    return dataclasses.replace(head, module=path if exists else None)


def find_heads(model: nn.Module, heads: Mapping[str, HeadSpec] | None) -> dict[str, HeadInfo]:
    specs = {"main": Head()} if heads is None else heads
    if not isinstance(specs, Mapping) or not specs:
        raise DenseCLError(f'heads must be a dict such as {{"street": "segmentation_head"}}, not {heads!r}.')
    described = {name: _describe(model, name, spec) for name, spec in specs.items()}
    unnamed = [head.output for head in described.values() if head.found]
    if len(unnamed) > len(set(unnamed)):
        raise DenseCLError("Several heads name neither a module nor an output. Say which is which in densecl.Head.")
    return described


def _describe(model: nn.Module, name: str, spec: HeadSpec) -> HeadInfo:
    check_head_name(name)
    head = spec if isinstance(spec, Head) else Head(spec)
    unnamed = head.module is None
    if unnamed and head.output is None and (known := known_head(model)):
        stated = {key: value for key, value in vars(head).items() if value != getattr(Head(), key)}
        head = dataclasses.replace(known, **stated)
    path, layout, channels = "", UNKNOWN, None
    if head.module is not None:
        path = _path(model, name, head.module)
        find_module(model, path)
        layout = layout_of(model, name, head.output, path)
        if layout.root:
            path = f"{path}.{layout.root}".lstrip(".")
            layout = layout_of(model, name, head.output, path)
        channels = count_channels(model.get_submodule(path), layout)
    kind = head.kind or _usual_kind(layout, channels, unnamed=unnamed)
    settings = head.ignore_index, head.background, head.output
    facts: Any = {"found": head.module is None, "assumed": head.kind is None, "declared": (path, kind)}
    return HeadInfo(name, path, layout, kind, channels, *settings, channels_last=layout.channels_last, **facts)


def _path(model: nn.Module, name: str, module: object) -> str:
    path = module if isinstance(module, str) else next((p for p, each in model.named_modules() if each is module), None)
    if path is None:
        raise DenseCLError(f"Head {name!r} must be a dotted path or a submodule of the model.")
    return path


def _usual_kind(layout: HeadLayout, channels: int | None, *, unnamed: bool) -> str:
    if layout.activation == "sigmoid" and (unnamed or channels != 1):
        return "multilabel"
    if unnamed and channels == 1:
        return "regression"
    return "classification" if layout.channels_last and not layout.predict else "segmentation"


def check_head_name(name: object) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise DenseCLError(f"A head's name must be a non-empty string without dots, not {name!r}.")


def find_module(model: nn.Module, path: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if path not in modules:
        raise unknown("module", path, modules)
    module: nn.Module = modules[path]
    return module
