"""The old layers that stay in eval mode while a new task is trained."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ._compat import Normalisation
from ._heads import HeadInfo, only_branches_learn
from ._trace import is_inside, is_noisy


def resting(root: Any, heads: Mapping[str, HeadInfo]) -> list[nn.Module]:
    """Old normalisation layers and, while only side branches learn, old dropout layers.

    The teacher has no dropout, so distillation would otherwise drive the shared layers away from its weights.
    """
    model = root["model"]
    new = [head for head in heads.values() if not head.consolidated]
    live = {each for head in new if head.origin != "model" for each in root["added"][head.name].modules()}
    live -= set(model.modules())
    taught = [head.path for head in heads.values() if head.consolidated and head.origin == "model"]
    for head in new:
        if head.origin == "model" and not any(is_inside(path, head.path) for path in taught):
            live.update(model.get_submodule(head.path).modules())
    old = [module for module in root.modules() if module not in live]
    held: list[nn.Module] = [each for each in old if isinstance(each, Normalisation) and each.track_running_stats]
    return held + list(filter(is_noisy, old)) if only_branches_learn(heads.values()) else held
