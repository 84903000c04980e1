"""transformers' models for segmentation and depth. `densecl_adapters.trainer` has the `Trainer`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

import densecl

from ._family import derives_from

# The heads of other families are found by running the model.
PATHS = {
    "SegformerForSemanticSegmentation": "decode_head.classifier",
    "BeitForSemanticSegmentation": "decode_head.classifier",
    "UperNetForSemanticSegmentation": "decode_head.classifier",
    "DPTForSemanticSegmentation": "head.head",
    "DPTForDepthEstimation": "head.head",
}
QUERY_MODELS = ("ForUniversalSegmentation", "MaskFormerForInstanceSegmentation")
QUERY_LAYERS = ("class_predictor", "class_embed")


def _is(model: nn.Module, *endings: str) -> bool:
    bases = type(model).__mro__
    return any(base.__module__.startswith("transformers.") and base.__name__.endswith(endings) for base in bases)


@densecl.hookimpl
def densecl_find_head(model: Any) -> densecl.Head | None:
    path = next((path for name, path in PATHS.items() if derives_from(model, "transformers", name)), None)
    if _is(model, "ForDepthEstimation"):
        return densecl.Head(path, "regression", ignore_index=0)
    if _is(model, "ForSemanticSegmentation"):
        kind: Any = "segmentation" if model.config.num_labels > 1 else "multilabel"
        return densecl.Head(path, kind, getattr(model.config, _void_setting(model.config), 255))
    if _is(model, *QUERY_MODELS):
        path = next((name for name, _ in model.named_modules() if name.endswith(QUERY_LAYERS)), None)
        return densecl.Head(path, "segmentation", getattr(model.config, _void_setting(model.config), 255))
    return None


@densecl.hookimpl
def densecl_head_layout(model: Any, path: str) -> densecl.HeadLayout | None:
    """A query-based model's class layer has a last row for "no object"."""
    if not (_is(model, *QUERY_MODELS) and path.endswith(QUERY_LAYERS)):
        return None
    rows = model.config.num_labels + 1
    layers = model.get_submodule(path).named_modules()  # more than one under PEFT
    own = tuple(name for name, each in layers if isinstance(each, nn.Linear) and each.out_features == rows)
    return densecl.HeadLayout(own, trailing=1, predict=semantic_map)


@densecl.hookimpl
def densecl_label_arguments(model: Any) -> tuple[str, ...] | None:
    return ("mask_labels", "class_labels") if _is(model, *QUERY_MODELS) else None


def semantic_map(output: Any) -> Tensor:
    """Each class's score at each pixel, as the family's image processors work it out."""
    classes = output["class_queries_logits"].softmax(-1)[..., :-1]
    return torch.einsum("nqc,nqhw->nchw", classes, output["masks_queries_logits"].sigmoid())


@densecl.hookimpl
def densecl_class_names(model: Any) -> dict[int, str] | None:
    if not derives_from(model, "transformers", "PreTrainedModel"):
        return None
    return {number: name for number, name in (model.config.id2label or {}).items() if name != f"LABEL_{number}"}


@densecl.hookimpl
def densecl_head_changed(model: Any, head: densecl.HeadInfo) -> None:
    if not derives_from(model, "transformers", "PreTrainedModel") or _is(model, "ForDepthEstimation"):
        return
    old, config, count = model.config, copy.copy(model.config), head.channels or 0
    known = ((old.id2label or {}) if head.origin in ("model", "copy") and not head.shrunk else {}) | head.labels
    config.id2label = {number: known.get(number, f"LABEL_{number}") for number in range(count)}
    config.label2id = {name: number for number, name in config.id2label.items()}
    if hasattr(config, _void_setting(config)) and head.ignore_index is not None:
        setattr(config, _void_setting(config), head.ignore_index)
    for module in model.modules():
        if vars(module).get("config") is old:
            module.config = config
        weights = getattr(module, "empty_weight", None) if head.layout.trailing else None
        if isinstance(weights, Tensor):  # the class weights in a query-based model's own loss
            module.empty_weight = torch.cat([torch.cat([weights[:-1], weights.new_ones(count)])[:count], weights[-1:]])
            vars(module).update(dict.fromkeys(vars(module).keys() & {"num_labels", "num_classes"}, count))


@densecl.hookimpl
def densecl_input_changed(model: nn.Module, bands: int) -> None:
    """A backbone has a `config` of its own, inside the model's."""
    if not derives_from(model, "transformers", "PreTrainedModel"):
        return
    copies: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)
    for config in copies.values():
        if isinstance(getattr(config, "num_channels", None), int):
            config.num_channels = bands


def _void_setting(config: Any) -> str:
    names = ("semantic_loss_ignore_index", "loss_ignore_index", "ignore_value")
    return next((name for name in names if hasattr(config, name)), names[0])
