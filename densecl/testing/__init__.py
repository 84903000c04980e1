"""Checks that every plugin should pass. They run on a tiny network, in a second or two each.

`CHECKS` are for a regularizer, and the other tuples for the extension point in their name. Each check is a function
that raises an `AssertionError`, so `pytest.mark.parametrize` over a tuple makes a test suite.
"""

from densecl.testing.capacities import CAPACITY_CHECKS
from densecl.testing.examples import batches, consolidated, learner, tiny_model, train
from densecl.testing.kinds import KIND_CHECKS
from densecl.testing.regularizers import (
    CHECKS,
    finite_values,
    has_an_effect,
    head_growth,
    no_side_effects,
    removal,
    rollback,
    save_and_resume,
)
from densecl.testing.stems import STEM_CHECKS
from densecl.testing.transforms import TRANSFORM_CHECKS

__all__ = [
    "CAPACITY_CHECKS",
    "CHECKS",
    "KIND_CHECKS",
    "STEM_CHECKS",
    "TRANSFORM_CHECKS",
    "batches",
    "consolidated",
    "finite_values",
    "has_an_effect",
    "head_growth",
    "learner",
    "no_side_effects",
    "removal",
    "rollback",
    "save_and_resume",
    "tiny_model",
    "train",
]
