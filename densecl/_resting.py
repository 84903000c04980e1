"""The old layers that stay in eval mode while a new task is trained."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ._compat import Dropout, Normalisation
from ._heads import HeadInfo


def resting(root: Any, heads: Mapping[str, HeadInfo]) -> list[nn.Module]:
    """Old normalisation layers and, while a side branch learns, old dropout layers.

    The teacher has no dropout, so distillation would otherwise drive the shared layers away from its weights.
    """
    new = [name for name in root["added"] if not heads[name].consolidated]
    live = {module for name in new for module in root["added"][name].modules()} - set(root["model"].modules())
    old = [module for module in root.modules() if module not in live]
    held: list[nn.Module] = [each for each in old if isinstance(each, Normalisation) and each.track_running_stats]
    if any(heads[name].branch for name in new):  # timm and transformers each have a DropPath of their own
        held += [each for each in old if isinstance(each, Dropout) or type(each).__name__.endswith("DropPath")]
    return held
