"""MONAI's segmentation networks, in two and three dimensions. The heads of others are found by running them."""

from typing import Any

import densecl

from ._family import derives_from

PACKAGE = "monai.networks.nets"
PATHS = {"UNet": "model.2", "DynUNet": "output_block", "SegResNet": "conv_final.2", "SwinUNETR": "out", "UNETR": "out"}


@densecl.hookimpl
def densecl_find_head(model: Any) -> densecl.Head | None:
    path = next((path for name, path in PATHS.items() if derives_from(model, PACKAGE, name)), None)
    return None if path is None else densecl.Head(path)


@densecl.hookimpl
def densecl_input_shape(model: Any) -> tuple[int, ...] | None:
    """A UNETR takes only the size that it was built for."""
    if not derives_from(model, PACKAGE, "UNETR"):
        return None
    channels = model.encoder1.layer.conv1.conv.in_channels
    return channels, *(cells * patch for cells, patch in zip(model.feat_size, model.patch_size, strict=True))
