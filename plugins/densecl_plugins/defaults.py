"""The regularizers that `wrap` uses unless it is given others, and their strengths for what is being learned."""

import densecl
from densecl.extend import Choice, is_exact, only_detached_heads_learn

USUAL = "distill", "ekfac", "restyle"
HOLDING, YIELDING = {"ekfac": 1000.0, "ewc": 2000.0}, {"ekfac": 25.0, "ewc": 100.0}


@densecl.hookimpl(trylast=True)
def densecl_default_regularizers(heads: list[densecl.HeadInfo], names: list[str], extended: bool) -> Choice:
    """A checkpoint that was made with `ewc` goes on with it, as its old tasks' data may be gone."""
    old, diagonal = [head for head in heads if head.consolidated], "ewc" in names
    strengths, reason = HOLDING | {"distill": 1.0, "restyle": 0.0}, "the usual strengths"
    same_classes = all(head.consolidated and not head.grown_from for head in heads)
    if is_exact(heads):
        reason = "only what is new trains, so none runs"
    elif only_detached_heads_learn(heads):
        strengths["distill"], reason = 0.05, "a side branch learns, so none runs unless something moves the old weights"
    elif not all(head.measured for head in heads):
        reason = "an old task ended without its data, so only the teacher holds that one"
        if same_classes and (not diagonal or "restyle" in names):
            strengths |= {"distill": 0.0, "restyle": 1.0}
    elif len(old) == 1 and old[0].background_shifted:
        strengths, reason = strengths | YIELDING, "the shared layers must make room for new classes"
    elif extended:
        reason = "the model has new weights, which only the teacher holds"
    elif any(head.rules.continuous for head in old):
        reason = "measured values have no margin to drift in, so the teacher holds them too"
    elif same_classes and not diagonal:
        strengths["distill"], reason = 0.0, "in a new domain the old model is often wrong, so it does not teach"
    kept = [name for name in ("distill", "ewc", "restyle") if name != "restyle" or name in names] if diagonal else USUAL
    return Choice({name: strengths[name] for name in kept}, reason)
