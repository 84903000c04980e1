"""Teach a trained dense-prediction network new classes, domains and tasks without forgetting the old ones."""

from . import metrics
from ._augmented import WithResponses
from ._divergence import kl_divergence
from ._errors import DenseCLError, NotFinite, PluginError, check_choice, check_number
from ._evaluation import evaluate
from ._examples import Example
from ._forward import Forward
from ._heads import Features, Head, HeadInfo, HeadLayout, WeightChange, only_branches_learn
from ._hookspecs import hookimpl
from ._inputs import Inputs
from ._learner import Learner
from ._losses import class_labels, old_scores, supervised_loss
from ._memory import Memory
from ._overshoot import task_gradient
from ._path import Path
from ._quadratic import Quadratic
from ._registry import plugins, register, regularizers
from ._regularizer import Regularizer
from ._report import Report
from ._state import PerWeight, State
from ._task import Task
from ._tensors import spread
from ._vectors import inner_products
from ._weight_penalty import WeightPenalty
from ._wrap import wrap

__all__ = [
    "DenseCLError",
    "Example",
    "Features",
    "Forward",
    "Head",
    "HeadInfo",
    "HeadLayout",
    "Inputs",
    "Learner",
    "Memory",
    "NotFinite",
    "Path",
    "PerWeight",
    "PluginError",
    "Quadratic",
    "Regularizer",
    "Report",
    "State",
    "Task",
    "WeightChange",
    "WeightPenalty",
    "WithResponses",
    "check_choice",
    "check_number",
    "class_labels",
    "evaluate",
    "hookimpl",
    "inner_products",
    "kl_divergence",
    "metrics",
    "old_scores",
    "only_branches_learn",
    "plugins",
    "register",
    "regularizers",
    "spread",
    "supervised_loss",
    "task_gradient",
    "wrap",
]
