"""Small models of every family, with random weights: the real libraries', and some of a user's own."""

import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from torchvision.models import segmentation

from densecl_adapters import FCN8s
from tiny import Net, disturb

# isort: split
from monai.networks import nets  # after densecl, without which it cannot be imported on torch 2.16

CLASSES = 6


def smp_model(arch, encoder="tu-test_resnet", **options):
    return lambda: smp.create_model(arch, encoder, encoder_weights=None, classes=CLASSES, **options)


def torchvision_model(create, **options):
    return lambda: create(weights=None, weights_backbone=None, num_classes=CLASSES, **options)


def fcn8s():
    model = FCN8s(CLASSES, pretrained=False, width=1 / 16)
    disturb(model.head)
    return model


def monai_models(axes):
    steps = {"kernel_size": [3] * 4, "strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3, "filters": [4, 8, 8, 8]}
    vit = {"feature_size": 4, "hidden_size": 12, "mlp_dim": 12, "num_heads": 2}
    return {
        f"monai-unet-{axes}d": lambda: nets.UNet(axes, 3, CLASSES, (4, 8, 16), (2, 2), num_res_units=2, norm="batch"),
        f"monai-dynunet-{axes}d": lambda: nets.DynUNet(axes, 3, CLASSES, **steps, deep_supervision=True),
        f"monai-segresnet-{axes}d": lambda: nets.SegResNet(axes, 8, 3, CLASSES, blocks_down=(1, 1), blocks_up=(1,)),
        f"monai-swinunetr-{axes}d": lambda: nets.SwinUNETR(
            3, CLASSES, depths=(1,) * 4, num_heads=(1,) * 4, feature_size=12, window_size=2, spatial_dims=axes
        ),
        f"monai-unetr-{axes}d": lambda: nets.UNETR(3, CLASSES, 64 if axes == 2 else 32, spatial_dims=axes, **vit),
    }


VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 64}
STAGES = [f"stage{number}" for number in (1, 2, 3, 4)]


def segformer():
    small = {"hidden_sizes": [8, 16, 24, 32], "num_attention_heads": [1] * 4, "depths": [1] * 4}
    config = hf.SegformerConfig(num_labels=CLASSES, decoder_hidden_size=16, initializer_range=0.2, **small)
    return hf.SegformerForSemanticSegmentation(config)


def convnext():
    return hf.ConvNextConfig(hidden_sizes=[8, 16, 24, 32], depths=[1] * 4, out_features=STAGES)


def upernet():
    widths = {"hidden_size": 16, "auxiliary_in_channels": 24, "auxiliary_channels": 8}
    return hf.UperNetForSemanticSegmentation(hf.UperNetConfig(backbone_config=convnext(), num_labels=CLASSES, **widths))


def beit():
    sizes = {"intermediate_size": 16, "auxiliary_channels": 8, "out_indices": [1, 2, 3, 4]}
    return hf.BeitForSemanticSegmentation(hf.BeitConfig(num_labels=CLASSES, **VIT, **sizes))


def depth_anything(**options):
    trunk = hf.Dinov2Config(**VIT, patch_size=16, out_features=STAGES, reshape_hidden_states=False)
    widths = {"reassemble_hidden_size": 16, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8}
    config = hf.DepthAnythingConfig(backbone_config=trunk, patch_size=16, initializer_range=0.2, **widths, **options)
    model = hf.DepthAnythingForDepthEstimation(config)
    model.head.conv3.bias.data += 1  # above its ReLU
    return model


def mask2former():
    trunk = hf.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_features=STAGES)
    widths = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32)
    depths = {"encoder_layers": 1, "decoder_layers": 2, "encoder_feedforward_dim": 16, "num_attention_heads": 2}
    config = hf.Mask2FormerConfig(backbone_config=trunk, num_labels=CLASSES, num_queries=5, **widths, **depths)
    return hf.Mask2FormerForUniversalSegmentation(config)


def with_lora(create, targets, **options):
    return lambda: get_peft_model(create(), LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options))


class Tokens(nn.Module):
    """A linear layer gives each token its whole patch."""

    def __init__(self, pattern):
        super().__init__()
        self.embed, self.mix = nn.Conv2d(3, 16, 4, 4), nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.pattern, self.num_classes = pattern, CLASSES
        self.decode = nn.Linear(16, CLASSES * (1 if pattern == "token" else 16))

    def forward(self, x):
        count, _, height, width = (cells := self.embed(x)).shape
        scores = self.decode(self.mix(cells.flatten(2).transpose(1, 2)))
        if self.pattern == "token":
            scores = scores.transpose(1, 2).reshape(count, self.num_classes, height, width)
            return F.interpolate(scores, x.shape[2:], mode="bilinear")
        if self.pattern == "classes first":
            return F.pixel_shuffle(scores.transpose(1, 2).unflatten(2, (height, width)), 4)
        patches = scores.view(count, height, width, 4, 4, self.num_classes)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(count, self.num_classes, *x.shape[2:])


def signal():
    layers = [nn.Conv1d(3, 8, 5, 2, 2), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, CLASSES, 1)]
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="linear"))


MODELS = {
    "user": lambda: Net(CLASSES),
    "user-signal-1d": signal,
    **{f"user-linear-{each}": lambda each=each: Tokens(each) for each in ("token", "classes first", "pixels first")},
    "fcn8s": fcn8s,
    **{f"smp-{arch}": smp_model(arch) for arch in smp.MODEL_ARCHITECTURES_MAPPING},
    "smp-dpt": smp_model(
        "dpt", "tu-test_vit", img_size=64, decoder_intermediate_channels=(8, 8, 8, 8), decoder_fusion_channels=8
    ),
    "smp-aux": smp_model("unet", "tu-test_efficientnet", aux_params={"classes": 2}),
    "torchvision-deeplab": torchvision_model(segmentation.deeplabv3_mobilenet_v3_large, aux_loss=True),
    "torchvision-fcn": torchvision_model(segmentation.fcn_resnet50),
    "torchvision-lraspp": torchvision_model(segmentation.lraspp_mobilenet_v3_large),
    "timm-resnet": lambda: timm.create_model("test_resnet", num_classes=CLASSES),
    "timm-vit": lambda: timm.create_model("test_vit", num_classes=CLASSES, img_size=64),
    **monai_models(2),
    **monai_models(3),
    "hf-segformer": segformer,
    "hf-upernet": upernet,
    "hf-beit": beit,
    "hf-depth-anything": depth_anything,
    "hf-mask2former": mask2former,
    "peft-user": with_lora(lambda: Net(CLASSES), ["body.0", "head"]),
    "peft-segformer": with_lora(segformer, "all-linear", modules_to_save=["classifier"]),
}


def images_for(name):
    if name.endswith("3d"):
        return torch.randn(2, 3, 32, 32, 64 if "swin" in name else 32)
    return torch.randn(2, 3, *[128 if name == "smp-pan" else 64] * (1 if name.endswith("1d") else 2))


def predicted(returned, x):
    """What a user takes from the model's output, at the input's size. This knows nothing of densecl."""
    if hasattr(returned, "class_queries_logits"):
        classes, masks = returned.class_queries_logits.softmax(2)[:, :, :-1], returned.masks_queries_logits.sigmoid()
        values = (classes[..., None, None] * masks[:, :, None]).sum(1)
    elif isinstance(returned, dict):
        values = next(returned[key] for key in ("out", "logits", "predicted_depth") if key in returned)
    else:
        values = returned[0] if isinstance(returned, tuple) else returned
    values = values[:, 0] if values.ndim > x.ndim else values  # stacked levels
    smaller = values.ndim == 4 and values.shape[2:] != x.shape[2:]
    return F.interpolate(values, x.shape[2:], mode="bilinear") if smaller else values
