"""Teach a trained dense-prediction network new classes, domains and tasks without forgetting the old ones."""

from ._augmented import WithResponses
from ._divergence import kl_divergence
from ._errors import DenseCLError, PluginError, check_choice, check_number
from ._forward import Forward
from ._heads import Features, Head, HeadInfo, HeadLayout
from ._hookspecs import hookimpl
from ._inputs import Inputs
from ._learner import Learner
from ._losses import supervised_loss
from ._quadratic import Quadratic
from ._registry import plugins, register, regularizers
from ._regularizer import Regularizer
from ._task import Task
from ._tensors import spread
from ._weight_penalty import WeightPenalty
from ._wrap import wrap

__all__ = [
    "DenseCLError",
    "Features",
    "Forward",
    "Head",
    "HeadInfo",
    "HeadLayout",
    "Inputs",
    "Learner",
    "PluginError",
    "Quadratic",
    "Regularizer",
    "Task",
    "WeightPenalty",
    "WithResponses",
    "check_choice",
    "check_number",
    "hookimpl",
    "kl_divergence",
    "plugins",
    "register",
    "regularizers",
    "spread",
    "supervised_loss",
    "wrap",
]
