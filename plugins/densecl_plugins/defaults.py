"""The regularizers that `wrap` uses unless it is given others, and their strengths for what is being learned."""

import densecl
from densecl.extend import Choice

from .capacity.side_branch import only_branches_learn


@densecl.hookimpl(trylast=True)
def densecl_default_regularizers(heads: list[densecl.HeadInfo]) -> Choice:
    old = [head for head in heads if head.consolidated]
    if only_branches_learn(heads):
        return Choice(
            {"distill": 0.05, "ewc": 2000.0}, "a side branch learns, and stronger distillation would add noise"
        )
    if len(old) == 1 and old[0].background_shifted:
        return Choice({"distill": 1.0, "ewc": 100.0}, "the shared layers must make room for new classes")
    return Choice({"distill": 1.0, "ewc": 2000.0}, "the usual strengths")
