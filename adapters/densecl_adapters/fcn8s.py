"""FCN8s (Long, Shelhamer and Darrell, Fully Convolutional Networks for Semantic Segmentation)."""

import torch
from torch import Tensor, nn

import densecl

STAGES = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))


class FCN8s(nn.Module):
    """VGG16 with fc6 and fc7 as convolutions, and skips from strides 16 and 8. Takes any input size.

    Args:
        classes: The number of output channels.
        pretrained: Whether to download ImageNet weights (timm's `vgg16.tv_in1k`).
        width: Scales every hidden layer. ImageNet weights exist only for 1.
    """

    def __init__(self, classes: int = 21, pretrained: bool = True, width: float = 1.0) -> None:
        super().__init__()
        if pretrained and width != 1:
            raise densecl.DenseCLError("ImageNet weights exist only for width=1. Pass pretrained=False.")
        stages = [[max(1, round(width * channels)) for channels in stage] for stage in STAGES]
        inputs = [3] + [stage[-1] for stage in stages]
        hidden = max(1, round(width * 4096))
        self.stages = nn.ModuleList(map(_stage, inputs, stages, strict=False))
        # Padding keeps every map centred on the image, in place of the original's 100-pixel border and crops.
        self.fc6 = nn.Sequential(nn.Conv2d(inputs[5], hidden, 7, padding=3), nn.ReLU(inplace=True), nn.Dropout())
        self.fc7 = nn.Sequential(nn.Conv2d(hidden, hidden, 1), nn.ReLU(inplace=True), nn.Dropout())
        self.head = FCN8sHead((inputs[3], inputs[4], hidden), classes)
        self._initialise_backbone(pretrained)

    def forward(self, images: Tensor) -> Tensor:
        pooled = [images]
        for stage in self.stages:
            pooled.append(stage(pooled[-1]))
        scores: Tensor = self.head(pooled[3], pooled[4], self.fc7(self.fc6(pooled[5])), images.shape[-2:])
        return scores

    def _initialise_backbone(self, pretrained: bool) -> None:
        backbone = _convolutions(nn.ModuleList([self.stages, self.fc6, self.fc7]))
        if pretrained:
            with densecl.extend.needs_extra("vision", "FCN8s with ImageNet weights"):
                import timm

            vgg = timm.create_model("vgg16.tv_in1k", pretrained=True)
            for ours, theirs in zip(backbone, _convolutions(vgg), strict=True):
                ours.load_state_dict(theirs.state_dict())
        else:
            for convolution in backbone:
                nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")


class FCN8sHead(nn.Module):
    """Everything that depends on the number of classes: three score layers and three upsamplings."""

    def __init__(self, features: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        self.score8, self.score16, self.score32 = (nn.Conv2d(channels, classes, 1) for channels in features)
        self.up32, self.up16, self.up8 = (
            nn.ConvTranspose2d(classes, classes, 2 * factor, factor, factor // 2, bias=False) for factor in (2, 2, 8)
        )
        _initialise_head(self)

    def forward(self, pool3: Tensor, pool4: Tensor, fc7: Tensor, size: torch.Size) -> Tensor:
        scores = self.score16(pool4) + _crop(self.up32(self.score32(fc7)), pool4.shape)
        scores = self.score8(pool3) + _crop(self.up16(scores), pool3.shape)
        return _crop(self.up8(scores), size)


def _stage(inputs: int, widths: list[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in zip([inputs, *widths], widths, strict=False):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.MaxPool2d(2, ceil_mode=True))


def _convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [part for part in module.modules() if isinstance(part, nn.Conv2d)]


def _crop(scores: Tensor, shape: torch.Size) -> Tensor:
    return scores[:, :, : shape[-2], : shape[-1]]


@torch.no_grad()
def _initialise_head(head: nn.Module) -> None:
    """Zero scores, and upsamplings that interpolate each class bilinearly."""
    for parameter in head.parameters():
        parameter.zero_()
    for layer in head.children():
        if isinstance(layer, nn.ConvTranspose2d):
            factor = layer.stride[0]
            ramp = 1 - (torch.arange(2 * factor) - (factor - 0.5)).abs() / factor
            layer.weight.diagonal().copy_(torch.outer(ramp, ramp)[:, :, None])


@densecl.hookimpl
def densecl_find_head(model: nn.Module) -> densecl.Head | None:
    return densecl.Head("head") if isinstance(model, FCN8s) else None


@densecl.hookimpl
def densecl_head_layout(module: nn.Module) -> densecl.HeadLayout | None:
    if not isinstance(module, FCN8sHead):
        return None
    return densecl.HeadLayout(
        layers=("score8", "score16", "score32"), mixers=("up32", "up16", "up8"), initialise=_initialise_head
    )


@densecl.hookimpl
def densecl_find_features(model: nn.Module, head: str) -> densecl.Features | None:
    if not isinstance(model, FCN8s) or head != "head":
        return None
    channels = {f"stages.{index}": _convolutions(stage)[-1].out_channels for index, stage in enumerate(model.stages)}
    return densecl.Features(dict(reversed(channels.items())))
