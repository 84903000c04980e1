"""timm's classifiers."""

from typing import Any

from torch import nn

import densecl

from ._family import derives_from


@densecl.hookimpl
def densecl_find_head(model: nn.Module) -> densecl.Head | None:
    get_classifier: Any = getattr(model, "get_classifier", None)
    if get_classifier is None or not derives_from(model, "timm"):
        return None
    classifier = get_classifier()
    if isinstance(classifier, nn.Identity):
        raise densecl.DenseCLError("This model has no classifier. Create it with num_classes=.")
    # A distilled model averages two classifiers, which a run finds.
    return densecl.Head(classifier if isinstance(classifier, nn.Module) else None, kind="classification")
