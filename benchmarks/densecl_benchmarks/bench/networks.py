"""The networks that a scenario can run on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import densecl
from densecl_adapters import FCN8s

from ..data import TaskData
from ..scenario import OptimizerName, Recipe
from .unadapted import Dinov2, PlainUNet

OWN: dict[str, Callable[[int, bool], nn.Module]] = {
    "fcn8s": FCN8s,
    "plain-unet": lambda channels, _: PlainUNet(channels),
    "dinov2": Dinov2,
}
DECODERS = [*OWN, *smp.MODEL_ARCHITECTURES_MAPPING]
FIRST_RATES, LATER_RATES = {"adamw": 1e-3, "sgd": 0.05}, {"adamw": 2e-4, "sgd": 0.01}
PACES = {"fcn8s": 0.2, "dinov2": 0.1}  # networks without BatchNorm need lower rates


@dataclass(frozen=True)
class Architecture:
    """One of `OWN`, or an smp decoder on an encoder. For class folders it is the encoder alone, from timm."""

    decoder: str
    encoder: str = "tu-resnet18"
    pretrained: bool = True

    @classmethod
    def parse(cls, text: str, *, pretrained: bool) -> Architecture:
        decoder, _, encoder = text.partition(":")
        densecl.check_choice("architecture", decoder.lower(), DECODERS)
        if encoder and decoder.lower() in OWN:
            raise densecl.DenseCLError(f"{decoder} has an encoder of its own, and takes no other.")
        if encoder and not encoder.startswith("tu-"):
            densecl.check_choice("encoder", encoder, smp.encoders.get_encoder_names())
        elif encoder and not timm.is_model(encoder.removeprefix("tu-")):
            densecl.check_choice("encoder", encoder, [f"tu-{name}" for name in timm.list_models()])
        return cls(decoder.lower(), encoder or cls.encoder, pretrained)

    def __str__(self) -> str:
        return self.decoder if self.decoder in OWN else f"{self.decoder}:{self.encoder}"

    def learning_rate(self, recipe: Recipe, *, first: bool) -> float:
        optimizer: OptimizerName = recipe.first_optimizer if first else recipe.optimizer
        usual = (FIRST_RATES if first else LATER_RATES)[optimizer] * PACES.get(self.decoder, 1)
        return (recipe.first_learning_rate if first else recipe.learning_rate) or usual

    def build(self, data: TaskData, recipe: Recipe, weights: Path | None) -> tuple[nn.Module, densecl.Head]:
        """The network for a first task, and its head. Without `weights`, the encoder may have ImageNet's."""
        try:
            model, path = self._create(data, recipe, pretrained=self.pretrained and weights is None)
            with torch.no_grad():
                model.eval()(torch.zeros(1, data.bands, *recipe.size))
            if weights:
                safetensors.torch.load_model(model, weights)
        except Exception as error:  # a download, a size that the decoder cannot take, weights that do not fit
            loading = f" with the weights in {weights}" if weights else ""
            raise densecl.DenseCLError(f"Could not set up {self} at size {recipe.size}{loading}: {error}") from error
        return model, densecl.Head(path, kind=data.task.kind, background=None if data.complete is None else 0)

    def _create(self, data: TaskData, recipe: Recipe, *, pretrained: bool) -> tuple[nn.Module, str | nn.Module]:
        if data.task.kind == "classification":
            if self.decoder in OWN.keys() - {"fcn8s"}:
                raise ValueError("it is for dense tasks")
            name = "vgg16.tv_in1k" if self.decoder == "fcn8s" else self.encoder.removeprefix("tu-")
            model = timm.create_model(name, pretrained=pretrained, num_classes=data.channels, in_chans=data.bands)
            return model, model.get_classifier()
        if self.decoder not in OWN:
            weights = (self.encoder.startswith("tu-") or "imagenet") if pretrained else None
            model = smp.create_model(self.decoder, self.encoder, weights, data.bands, data.channels)
            return model, "segmentation_head"
        model = OWN[self.decoder](data.channels, pretrained)
        if isinstance(model, FCN8s) and max(recipe.size) < 224:
            model.fc6[0].__class__ = model.fc7[0].__class__ = MatrixConvolution
        return model, "head"


class MatrixConvolution(nn.Conv2d):
    """The same result as one matrix product, which is quicker where a huge kernel meets a tiny map."""

    def forward(self, features: Tensor) -> Tensor:
        patches = F.unfold(features, self.kernel_size, padding=self.kernel_size[0] // 2).transpose(1, 2)
        patches = patches.contiguous()  # or a frozen weight is copied for every image
        return F.linear(patches, self.weight.flatten(1), self.bias).transpose(1, 2).unflatten(2, features.shape[2:])
