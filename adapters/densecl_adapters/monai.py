"""MONAI's segmentation networks, in two and three dimensions. The heads of others are found by running them."""

from typing import Any

import densecl

from ._family import derives_from

PACKAGE = "monai.networks.nets"
PATHS = {"UNet": "model.2", "DynUNet": "output_block", "SegResNet": "conv_final.2", "SwinUNETR": "out", "UNETR": "out"}
PATHS["VNet"] = "out_tr"


@densecl.hookimpl
def densecl_find_head(model: Any) -> densecl.Head | None:
    path = next((path for name, path in PATHS.items() if derives_from(model, PACKAGE, name)), None)
    return None if path is None else densecl.Head(path)


@densecl.hookimpl
def densecl_head_layout(module: Any) -> densecl.HeadLayout | None:
    """A VNet's last block is as wide as its output, which a run cannot tell from chance."""
    if not derives_from(module, PACKAGE, "OutputTransition"):
        return None
    channels, state = module.conv2.out_channels, module.state_dict()
    vectors = (name for name, each in state.items() if each.shape == (channels,) and "conv." not in name)
    own = tuple(name for name in vectors if not name.startswith("conv2."))
    return densecl.HeadLayout(("conv_block.conv",), ("conv2",), channelwise=own)


@densecl.hookimpl
def densecl_input_shape(model: Any) -> tuple[int, ...] | None:
    """A UNETR takes only the size that it was built for."""
    if not derives_from(model, PACKAGE, "UNETR"):
        return None
    channels = model.encoder1.layer.conv1.conv.in_channels
    return channels, *(cells * patch for cells, patch in zip(model.feat_size, model.patch_size, strict=True))
