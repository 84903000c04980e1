"""Teach a trained dense-prediction network new classes, domains and tasks without forgetting the old ones."""

from densecl import extend, metrics
from densecl._common.errors import DenseCLError, NotFinite, PluginError
from densecl._heads.info import Head, HeadInfo
from densecl._learner.evaluate import evaluate
from densecl._learner.learner import Learner
from densecl._learner.reports.report import Report
from densecl._learner.wrap import wrap
from densecl._plugins.registry import plugins, register, regularizers
from densecl._teacher.augmented import WithResponses
from densecl.extend import (
    Capacity,
    Features,
    Forward,
    HeadKind,
    HeadLayout,
    Inputs,
    PerWeight,
    Quadratic,
    Regularizer,
    State,
    Stem,
    Task,
    UpdateTransform,
    WeightChange,
    WeightPenalty,
    check_choice,
    check_number,
    class_labels,
    hookimpl,
    kl_divergence,
    spread,
    supervised_loss,
)

__all__ = [
    "Capacity",
    "DenseCLError",
    "Features",
    "Forward",
    "Head",
    "HeadInfo",
    "HeadKind",
    "HeadLayout",
    "Inputs",
    "Learner",
    "NotFinite",
    "PerWeight",
    "PluginError",
    "Quadratic",
    "Regularizer",
    "Report",
    "State",
    "Stem",
    "Task",
    "UpdateTransform",
    "WeightChange",
    "WeightPenalty",
    "WithResponses",
    "check_choice",
    "check_number",
    "class_labels",
    "evaluate",
    "extend",
    "hookimpl",
    "kl_divergence",
    "metrics",
    "plugins",
    "register",
    "regularizers",
    "spread",
    "supervised_loss",
    "wrap",
]
