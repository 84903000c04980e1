"""The networks that are timed. Their weights are random, which changes no operation."""

import copy
from collections.abc import Callable

import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from densecl_adapters import FCN8s

from ..bench.unadapted import PlainUNet

CLASSES = 21


def _fcn8s() -> nn.Module:
    model = FCN8s(CLASSES, pretrained=False)
    for layer in (model.head.score8, model.head.score16, model.head.score32):
        layer.reset_parameters()  # zero scores would pass no gradient on
    return model


class _ViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = timm.create_model("vit_small_patch16_224", num_classes=0, dynamic_img_size=True)
        self.head = nn.Conv2d(384, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.trunk.forward_features(images)[:, 1:].mT.unflatten(2, (images.shape[2] // 16, -1))
        return F.interpolate(self.head(maps), images.shape[2:], mode="bilinear")


VOLUMES = "unet3d"
MODELS: dict[str, tuple[str, Callable[[], nn.Module]]] = {
    "unet": ("U-Net MobileNetV2", lambda: smp.Unet("mobilenet_v2", encoder_weights=None, classes=CLASSES)),
    "deeplab": ("DeepLabV3+ ResNet-50", lambda: smp.DeepLabV3Plus("resnet50", encoder_weights=None, classes=CLASSES)),
    "pspnet": ("PSPNet ResNet-50", lambda: smp.PSPNet("resnet50", encoder_weights=None, classes=CLASSES)),
    "fcn8s": ("FCN8s", _fcn8s),
    "vit": ("ViT-S/16", _ViT),
    VOLUMES: ("3-D U-Net", lambda: PlainUNet(CLASSES, axes=3)),
}


def build(name: str, device: torch.device) -> tuple[str, nn.Module]:
    """A model's title, and the model with BatchNorm statistics that fit its weights."""
    title, create = MODELS[name]
    model = create().to(device)
    torch.optim.swa_utils.update_bn(
        [batch(4, 32, device, 3)[0] if name == VOLUMES else batch(4, 128, device)[0]], model
    )
    return title, model


def twin(model: nn.Module) -> nn.Module:
    """Another model on the very same parameters, so that contenders read the same memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def batch(count: int, side: int, device: torch.device, axes: int = 2) -> tuple[Tensor, Tensor]:
    images = torch.randn(count, 3, *[side] * axes, device=device)
    return images, torch.randint(CLASSES, (count, *[side] * axes), device=device)
