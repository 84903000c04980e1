"""Every decoder of segmentation-models-pytorch. Their heads are plain enough for densecl to read by itself."""

from typing import Any

from torch import nn

import densecl

from ._family import derives_from

PACKAGE = "segmentation_models_pytorch"


@densecl.hookimpl
def densecl_find_head(model: nn.Module) -> densecl.Head | None:
    known = derives_from(model, PACKAGE, "SegmentationModel")
    return densecl.Head("segmentation_head") if known else None


@densecl.hookimpl
def densecl_head_changed(model: Any, head: densecl.HeadInfo) -> None:
    """`from_pretrained` builds the model from the arguments that its constructor was given."""
    if derives_from(model, PACKAGE, "SegmentationModel") and head.path.startswith("segmentation_head"):
        changes = {"classes": head.channels} | ({"activation": None} if head.tail != "whole" else {})
        if "classes" in (model.config or {}):
            model._hub_mixin_config = model.config | {key: changes[key] for key in changes.keys() & model.config.keys()}


@densecl.hookimpl
def densecl_input_changed(model: Any, bands: int) -> None:
    if derives_from(model, PACKAGE, "SegmentationModel") and "in_channels" in (model.config or {}):
        model._hub_mixin_config = model.config | {"in_channels": bands}


@densecl.hookimpl
def densecl_find_features(model: Any, head: str) -> densecl.Features | None:
    # DPT and users' subclasses have a forward of their own, which may not go straight from decoder to head.
    usual = type(model).forward.__module__ == f"{PACKAGE}.base.model"
    if not usual or head != "segmentation_head":
        return None
    channels = model.encoder.out_channels  # the image's, then those at strides 2, 4, 8...
    read = {level: channels[level] for level in range(len(channels) - 1, 0, -1) if channels[level]}
    halvings = int(model.encoder.output_stride).bit_length() - 1
    return densecl.Features(read, context=max(0, 5 - halvings), neck="decoder")
