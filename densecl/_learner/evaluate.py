"""`densecl.evaluate`."""

from collections.abc import Iterable, Mapping
from typing import Any

from densecl._common.errors import DenseCLError
from densecl._importance.batches import Unpack
from densecl._learner.learner import Learner
from densecl._learner.reports.scores import head_scores


def evaluate(
    cl: Learner, loaders: Mapping[str, Iterable[Any]], *, unpack: Unpack | None = None
) -> dict[str, dict[str, Any]]:
    """Score heads on their data, in eval mode and without side effects.

    Args:
        cl: The learner.
        loaders: Labelled batches for each head to score, by its name.
        unpack: As for `Learner.consolidate`.

    Returns:
        Each head's metrics over the whole of its loader. Classes get "mIoU" and "mDice" (background included),
        "accuracy", and the lists "IoU" and "Dice", all from 0 to 1. Regression gets "absolute error" and, over positive
        targets, "relative error", "RMSE" and "δ<1.25".

    Raises:
        NotFinite: If a head predicts NaN.
        DenseCLError: If a loader is empty, or its targets are missing, do not fit or are all ignored.

    Example:
        >>> densecl.evaluate(cl, {"main": loader})["main"]["mIoU"] <= 1
        True
    """
    if not isinstance(cl, Learner) or not isinstance(loaders, Mapping):
        raise DenseCLError('Call evaluate(cl, {"head name": loader, ...}) with the learner that wrap gave.')
    return head_scores(cl._network, loaders, unpack)
