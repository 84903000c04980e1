"""The methods and the recipe that go by a name."""

from collections.abc import Mapping
from typing import Any

import msgspec

import densecl

from ..scenario import Method, Recipe

BASELINE = "finetune"
METHODS = {
    "frozen": Method(trains="head", rates=(10,)),
    BASELINE: Method(norm="live", background=False, rates=(1, 3, 10)),
    "multitask": Method(trains="every task", rates=(3,)),
    "offline": Method(norm="live", trains="together"),
    "joint": Method({"distill": {}, "ewc": {}}),
    "default": Method({"distill": {}, "ewc": {}}, branch=True, rates=(10,)),
}

# Lokegaonkar, Continual Learning for Deep Dense Prediction, sections 4.1 and 4.4.
# It does not give the crop's size, the warm start's length or the strengths.
THESIS_RECIPE: dict[str, Any] = {
    "size": (350, 350),
    "first_optimizer": "sgd",
    "first_learning_rate": 1e-10,
    "optimizer": "sgd",
    "learning_rate": 1e-10,
    "weight_decay": 2e-4,
    "schedule": "constant",
    "summed": True,
    "warm_start": 0.1,
    "flip": True,
    "crop": 0.8,
    "rotation": 10.0,
}
_DISTILL = {"strength": 1.0, "regression": "l1"}  # the summed loss makes it a sum over pixels
_EWC = {"strength": 1e5, "fisher": "empirical"}
THESIS_METHODS = {
    "frozen": Method(trains="head"),
    "multitask": Method(trains="every task"),
    "l2": Method({"l2": {"scope": "shared"}}),
    "ewc": Method({"ewc": _EWC | {"scope": "shared"}}),
    "distill": Method({"distill": _DISTILL}),
    "joint": Method({"distill": _DISTILL, "ewc": _EWC}),
}


def with_thesis_recipe(recipe: Recipe) -> Recipe:
    return msgspec.structs.replace(recipe, **THESIS_RECIPE)


def find_method(name: str, own: Mapping[str, Method], *, thesis: bool) -> Method:
    """One of the scenario's `own`, a built-in one, or installed plugins joined by "+"."""
    known = {**METHODS, "thesis": THESIS_METHODS["joint"], **(THESIS_METHODS if thesis else {}), **own}
    if name not in known:
        for plugin in name.split("+"):
            densecl.check_choice("method", plugin, [*([] if "+" in name else known), *densecl.regularizers()])
    return known.get(name) or Method({plugin: {} for plugin in name.split("+")})


def is_default(method: Method) -> bool:
    """Whether it stands for `wrap` with no regularizers named, at any rate and balance."""
    return method.regularizers == METHODS["default"].regularizers and method.branch


def paced(method: Method, *, branched: bool) -> Method:
    """The default's high learning rate is for side branches. Without one it would lose the old task."""
    usual = msgspec.structs.replace(method, balance=None) == METHODS["default"]
    return msgspec.structs.replace(method, rates=(1,)) if usual and not branched else method
