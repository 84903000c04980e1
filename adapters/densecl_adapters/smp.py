"""Every decoder of segmentation-models-pytorch. Their heads are plain enough for densecl to read by itself."""

from torch import nn

import densecl

from ._family import derives_from


@densecl.hookimpl
def densecl_find_head(model: nn.Module) -> densecl.Head | None:
    known = derives_from(model, "segmentation_models_pytorch", "SegmentationModel")
    return densecl.Head("segmentation_head") if known else None
