"""The methods and the recipe that go by a name."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

import densecl

from ..scenario import Method, Recipe

BASELINE, JOINT_TRAINING = "finetune", "offline"
_PLAIN = {
    "frozen": Method(trains="head"),
    BASELINE: Method(norm="live", background=False),
    JOINT_TRAINING: Method(norm="live", trains="together"),
}
CONTROLS = _PLAIN | {f"{name}+branch": msgspec.structs.replace(each, branch=True) for name, each in _PLAIN.items()}
METHODS = CONTROLS | {
    "multitask": Method(trains="every task"),
    "joint": Method({"distill": {}, "ewc": {}}),
    "default": Method("default", branch=True),
    "exact": Method("default", branch=True, exact=True),
    "checkpoint": Method("default", branch=True, old_data=False),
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
    "l2": Method({"l2": {"scope": "shared"}}),
    "ewc": Method({"ewc": _EWC | {"scope": "shared"}}),
    "distill": Method({"distill": _DISTILL}),
    "joint": Method({"distill": _DISTILL, "ewc": _EWC}),
}


def with_thesis_recipe(recipe: Recipe) -> Recipe:
    return msgspec.structs.replace(recipe, **THESIS_RECIPE)


def find_method(name: str, own: Mapping[str, Method], *, thesis: bool) -> Method:
    """One of the scenario's `own`, a built-in one, or installed plugins joined by "+". "@3" after it sets its rate."""
    known = {**METHODS, "thesis": THESIS_METHODS["joint"], **(THESIS_METHODS if thesis else {}), **own}
    if name not in known and (fixed := re.fullmatch(r"(.+)@(\d*\.?\d+)", name)):
        densecl.check_number(f"The multiple in {name!r}", float(fixed[2]), 1e-9, 1e9)
        return msgspec.structs.replace(find_method(fixed[1], own, thesis=thesis), rates=(float(fixed[2]),))
    if name not in known:
        for plugin in name.split("+"):
            densecl.check_choice("method", plugin, [*([] if "+" in name else known), *densecl.regularizers()])
    return known.get(name) or Method({plugin: {} for plugin in name.split("+")})
