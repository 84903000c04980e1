"""torchvision's segmentation models: FCN, DeepLabV3 and LRASPP."""

from torch import nn

import densecl

from ._family import derives_from

PACKAGE = "torchvision.models.segmentation"


@densecl.hookimpl
def densecl_find_head(model: nn.Module) -> densecl.Head | None:
    return densecl.Head("classifier") if derives_from(model, PACKAGE, "FCN", "DeepLabV3", "LRASPP") else None


@densecl.hookimpl
def densecl_head_layout(module: nn.Module) -> densecl.HeadLayout | None:
    if derives_from(module, PACKAGE, "FCNHead", "DeepLabHead"):
        # All but the last layer is a decoder with millions of weights, which tasks should share.
        return densecl.HeadLayout(root=list(module._modules)[-1])
    if derives_from(module, PACKAGE, "LRASPPHead"):
        return densecl.HeadLayout(layers=("low_classifier", "high_classifier"))
    return None
