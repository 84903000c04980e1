"""The old layers that stay in eval mode while a new task is trained."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from densecl._compat import Normalisation
from densecl._heads.corrections import new_modules
from densecl._heads.info import HeadInfo, is_exact, only_detached_heads_learn
from densecl._heads.tracing.trace import is_inside
from densecl._isolation.side_effects import is_noisy


def eval_layers(root: Any, heads: Mapping[str, HeadInfo]) -> list[nn.Module]:
    """Old normalisation layers, whose running statistics would forget by themselves, and idle dropout layers."""
    model = root["model"]
    new = [head for head in heads.values() if not (head.consolidated or head.removed)]
    live = {each for head in heads.values() for own in new_modules(root["added"], head) for each in own.modules()}
    live -= set(model.modules())
    taught = [head.path for head in heads.values() if head.consolidated and head.origin == "model"]
    for head in new:
        if (
            head.origin == "model"
            and not is_exact(heads.values())
            and not any(is_inside(path, head.path) for path in taught)
        ):
            live.update(model.get_submodule(head.path).modules())
    old = [module for module in root.modules() if module not in live]
    norms: list[nn.Module] = [each for each in old if isinstance(each, Normalisation) and each.track_running_stats]
    return norms + list(filter(is_noisy, old)) if only_detached_heads_learn(heads.values()) else norms
