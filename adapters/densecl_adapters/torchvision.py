"""torchvision's segmentation models: FCN, DeepLabV3 and LRASPP."""

from typing import Any

from torch import nn

import densecl

from ._family import derives_from

PACKAGE = "torchvision.models.segmentation"
BLOCKS = "BasicBlock", "Bottleneck", "InvertedResidual"


@densecl.hookimpl
def densecl_find_head(model: nn.Module) -> densecl.Head | None:
    return densecl.Head("classifier") if derives_from(model, PACKAGE, "FCN", "DeepLabV3", "LRASPP") else None


@densecl.hookimpl
def densecl_head_layout(module: nn.Module) -> densecl.HeadLayout | None:
    if derives_from(module, PACKAGE, "FCNHead", "DeepLabHead"):
        # All but the last layer is a decoder with millions of weights, which tasks should share.
        return densecl.HeadLayout(root=list(module.named_children())[-1][0])
    if derives_from(module, PACKAGE, "LRASPPHead"):
        return densecl.HeadLayout(layers=("low_classifier", "high_classifier"))
    return None


@densecl.hookimpl
def densecl_find_features(model: Any, head: str) -> densecl.Features | None:
    """The last layer at each stride or dilation of a ResNet or a MobileNet."""
    usual = type(model).forward.__module__.startswith(PACKAGE) and head.partition(".")[0] == "classifier"
    if not usual or not derives_from(model.backbone, "torchvision", "IntermediateLayerGetter"):
        return None
    if not any(derives_from(each, "torchvision.models", *BLOCKS) for each in model.backbone.modules()):
        return None
    last: dict[tuple[int, int], tuple[str, int]] = {}
    halvings, dilation, channels = 0, 1, 0
    for name, layer in model.backbone.items():
        halvings += any(getattr(each, "stride", 1) == (2, 2) for each in layer.modules()) or name == "maxpool"
        for convolution in (each for each in layer.modules() if isinstance(each, nn.Conv2d)):
            dilation, channels = max(dilation, convolution.dilation[0]), convolution.out_channels
        last[halvings, dilation] = f"backbone.{name}", channels
    return densecl.Features(dict(reversed(last.values())), context=max(0, 5 - halvings))
