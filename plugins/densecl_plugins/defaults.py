"""The regularizers that `wrap` uses unless it is given others, and their strengths for what is being learned."""

import densecl
from densecl.extend import Choice, is_exact, only_detached_heads_learn


@densecl.hookimpl(trylast=True)
def densecl_default_regularizers(heads: list[densecl.HeadInfo], names: list[str]) -> Choice:
    old = [head for head in heads if head.consolidated]
    strengths, reason = {"distill": 1.0, "ewc": 2000.0}, "the usual strengths"
    if not names or "restyle" in names:  # a checkpoint of format 1 has none
        strengths["restyle"] = 0.0
    if is_exact(heads):
        reason = "only what is new trains, so none runs"
    elif only_detached_heads_learn(heads):
        strengths["distill"], reason = 0.05, "a side branch learns, so none runs unless something moves the old weights"
    elif not all(head.measured for head in heads):
        reason = "an old task ended without its data, so only the teacher holds that one"
        if "restyle" in strengths and all(head.consolidated and not head.grown_from for head in heads):
            strengths |= {"distill": 0.0, "restyle": 1.0}
    elif len(old) == 1 and old[0].background_shifted:
        strengths["ewc"], reason = 100.0, "the shared layers must make room for new classes"
    return Choice(strengths, reason)
