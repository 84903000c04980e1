"""The regularizers that `wrap` uses unless it is given others, and their strengths for what is being learned."""

import densecl
from densecl.extend import Choice, is_exact, only_detached_heads_learn


@densecl.hookimpl(trylast=True)
def densecl_default_regularizers(heads: list[densecl.HeadInfo]) -> Choice:
    old = [head for head in heads if head.consolidated]
    distill, ewc, reason = 1.0, 2000.0, "the usual strengths"
    if is_exact(heads):
        reason = "only what is new trains, so neither runs"
    elif only_detached_heads_learn(heads):
        distill, reason = 0.05, "a side branch learns, so neither runs unless something else moves the old weights"
    elif not all(head.measured for head in heads):
        reason = "an old task ended without its data, so only the teacher holds that one"
    elif len(old) == 1 and old[0].background_shifted:
        ewc, reason = 100.0, "the shared layers must make room for new classes"
    return Choice({"distill": distill, "ewc": ewc}, reason)
