"""The networks that are timed. Their weights are random, which changes no operation."""

import copy
from collections.abc import Callable

import segmentation_models_pytorch as smp
import torch
from torch import nn

from densecl_adapters import FCN8s

CLASSES = 21


def _fcn8s() -> nn.Module:
    model = FCN8s(CLASSES, pretrained=False)
    for layer in (model.head.score8, model.head.score16, model.head.score32):
        layer.reset_parameters()  # zero scores would pass no gradient on
    return model


MODELS: dict[str, tuple[str, Callable[[], nn.Module]]] = {
    "unet": ("U-Net MobileNetV2", lambda: smp.Unet("mobilenet_v2", encoder_weights=None, classes=CLASSES)),
    "deeplab": ("DeepLabV3+ ResNet-50", lambda: smp.DeepLabV3Plus("resnet50", encoder_weights=None, classes=CLASSES)),
    "pspnet": ("PSPNet ResNet-50", lambda: smp.PSPNet("resnet50", encoder_weights=None, classes=CLASSES)),
    "fcn8s": ("FCN8s", _fcn8s),
}


def build(name: str, device: torch.device) -> tuple[str, nn.Module]:
    """A model's title, and the model with BatchNorm statistics that fit its weights."""
    title, create = MODELS[name]
    model = create().to(device)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 128, 128, device=device)], model)
    return title, model


def twin(model: nn.Module) -> nn.Module:
    """Another model on the very same parameters, so that contenders read the same memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def batch(count: int, side: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.randn(count, 3, side, side, device=device)
    return images, torch.randint(CLASSES, (count, side, side), device=device)
