"""All that a plugin sees: hook specifications, base classes and shared services."""

from densecl._capture.captured_pass import Outputs
from densecl._capture.network import Network
from densecl._common.errors import check_choice, check_number, needs_extra
from densecl._common.inputs import Inputs, resized
from densecl._common.late import uploaded
from densecl._common.tensors import digest, from_json, spread, to_json, widened
from densecl._compat import tree_map
from densecl._distributed.ranks import add_up, gathered, place
from densecl._distributed.shards import from_whole, local, whole
from densecl._heads.capacity import Capacity, Site
from densecl._heads.divergence import kl_divergence
from densecl._heads.info import Features, HeadLayout, WeightChange, is_exact, only_detached_heads_learn
from densecl._heads.kinds.base import Comparison, HeadKind
from densecl._heads.losses import Criterion, checked_target, class_ids, class_labels, supervised_loss
from densecl._heads.stem import Stem
from densecl._heads.surgery import row_axis
from densecl._importance.batches import required_target
from densecl._importance.pulls import Pull, Spring, task_gradient
from densecl._importance.quadratic import Quadratic
from densecl._importance.state import PerWeight, State, below
from densecl._isolation.side_effects import evaluating
from densecl._kernels.portable import blocks
from densecl._plugins.dispatch import hookimpl
from densecl._plugins.hookspecs import Choice, ProviderHooks, RegularizerHooks
from densecl._plugins.registry import installed
from densecl.extend.forward import Forward
from densecl.extend.regularizer import Regularizer
from densecl.extend.task import Task
from densecl.extend.update import Update, UpdateTransform
from densecl.extend.weight_penalty import WeightPenalty

__all__ = [
    "Capacity",
    "Choice",
    "Comparison",
    "Criterion",
    "Features",
    "Forward",
    "HeadKind",
    "HeadLayout",
    "Inputs",
    "Network",
    "Outputs",
    "PerWeight",
    "ProviderHooks",
    "Pull",
    "Quadratic",
    "Regularizer",
    "RegularizerHooks",
    "Site",
    "Spring",
    "State",
    "Stem",
    "Task",
    "Update",
    "UpdateTransform",
    "WeightChange",
    "WeightPenalty",
    "add_up",
    "below",
    "blocks",
    "check_choice",
    "check_number",
    "checked_target",
    "class_ids",
    "class_labels",
    "digest",
    "evaluating",
    "from_json",
    "from_whole",
    "gathered",
    "hookimpl",
    "installed",
    "is_exact",
    "kl_divergence",
    "local",
    "needs_extra",
    "only_detached_heads_learn",
    "place",
    "required_target",
    "resized",
    "row_axis",
    "spread",
    "supervised_loss",
    "task_gradient",
    "to_json",
    "tree_map",
    "uploaded",
    "whole",
    "widened",
]
