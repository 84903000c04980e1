"""PEFT's LoRA and `modules_to_save`, applied before or after `wrap`."""

import functools
from typing import Any

from torch import Tensor, nn

import densecl

from ._family import derives_from


@densecl.hookimpl
def densecl_inner_model(model: Any) -> str | None:
    if not derives_from(model, "peft", "PeftModel"):
        return None
    return next(path for path, module in model.named_modules() if module is model.get_base_model())


@densecl.hookimpl
def densecl_twins(model: nn.Module, layer: str) -> list[str] | None:
    """The same layer of each adapter that is not active, and the original behind a trained copy."""
    for table in (".modules_to_save.", ".lora_B."):
        owner, found, rest = f".{layer}".partition(table)
        if found and derives_from(wrapper := model.get_submodule(owner[1:]), "peft"):
            active, _, inside = rest.partition(".")
            places = [f"{table}{name}" for name in wrapper.get_submodule(table.strip(".")) if name != active]  # type: ignore[attr-defined]
            places += [".original_module"] if hasattr(wrapper, "original_module") else []
            return [f"{owner}{place}.{inside}".strip(".") for place in places]
    return None


@densecl.hookimpl
def densecl_weight_change(module: Any) -> list[densecl.WeightChange] | None:
    if derives_from(module, "peft", "LoraLayer") and hasattr(module, "get_delta_weight"):
        own = [each for name, each in module.named_parameters() if not name.startswith("base_layer.")]
        return [densecl.WeightChange(module.get_base_layer().weight, functools.partial(_low_rank, module), own)]
    if derives_from(module, "peft", "ModulesToSaveWrapper"):
        own = list(module.modules_to_save.parameters())
        weights = module.original_module.named_parameters()
        return [densecl.WeightChange(each, functools.partial(_copied, module, name), own) for name, each in weights]
    return None


def _low_rank(layer: Any) -> Tensor:
    active = [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]
    return sum(map(layer.get_delta_weight, active), layer.get_base_layer().weight.new_zeros(()))  # type: ignore[no-any-return]


def _copied(wrapper: Any, name: str) -> Tensor:
    original = wrapper.original_module.get_parameter(name).detach()
    active = [wrapper.modules_to_save[each] for each in wrapper.active_adapters if each in wrapper.modules_to_save]
    return sum((each.get_parameter(name) - original for each in active), original.new_zeros(()))  # type: ignore[no-any-return]
