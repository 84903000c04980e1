"""The old layers that stay in eval mode while a new task is trained."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import nn

from densecl._compat import Normalisation
from densecl._heads.info import HeadInfo
from densecl._heads.tracing.trace import is_inside
from densecl._plugins.registry import registry


def eval_layers(root: Any, heads: Mapping[str, HeadInfo]) -> list[nn.Module]:
    """Old normalisation layers, whose running statistics would forget by themselves, and any that plugins add."""
    model = root["model"]
    new = [head for head in heads.values() if not head.consolidated]
    live = {each for head in new if head.origin != "model" for each in root["added"][head.name].modules()}
    live -= set(model.modules())
    taught = [head.path for head in heads.values() if head.consolidated and head.origin == "model"]
    for head in new:
        if head.origin == "model" and not any(is_inside(path, head.path) for path in taught):
            live.update(model.get_submodule(head.path).modules())
    old = [module for module in root.modules() if module not in live]
    norms = [each for each in old if isinstance(each, Normalisation) and each.track_running_stats]
    others = registry().call("densecl_eval_layers", heads=list(heads.values()), old_layers=old)
    return list(dict.fromkeys(itertools.chain(norms, *others)))
