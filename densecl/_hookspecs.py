"""Every hook that a plugin can implement. An implementation takes only the arguments that it needs."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from ._forward import Forward
    from ._heads import Features, Head, HeadInfo, HeadLayout, WeightChange
    from ._regularizer import Regularizer
    from ._task import Task

hookspec = pluggy.HookspecMarker("densecl")
hookimpl = pluggy.HookimplMarker("densecl")


class Providers:
    """Hooks of an installed or registered plugin. Mark them with `@densecl.hookimpl`."""

    @hookspec
    def densecl_regularizers(self) -> Iterable[type[Regularizer]] | None:
        """The regularizer classes that this plugin provides."""

    @hookspec(firstresult=True)
    def densecl_find_head(self, model: nn.Module) -> Head | None:
        """The main head of `model`, if this plugin knows its family."""

    @hookspec(firstresult=True)
    def densecl_head_layout(self, module: nn.Module, model: nn.Module, path: str) -> HeadLayout | None:
        """How the head `module` is built, if this plugin knows. It stands at `path` in `model`, or is `model`."""

    @hookspec(firstresult=True)
    def densecl_find_features(self, model: nn.Module, head: str) -> Features | None:
        """What a side branch beside the head at path `head` can read, if this plugin knows the model's family."""

    @hookspec(firstresult=True)
    def densecl_input_shape(self, model: nn.Module) -> tuple[int, ...] | None:
        """The shape of one image that `model` takes, for a run before any batch has been seen."""

    @hookspec(firstresult=True)
    def densecl_inner_model(self, model: nn.Module) -> str | None:
        """If `model` only passes its calls on, the path of the model that gets them. Other hooks are given that one."""

    @hookspec(firstresult=True)
    def densecl_twins(self, model: nn.Module, layer: str) -> list[str] | None:
        """The paths of layers that do not run, but must keep the shape of the one at `layer`."""

    @hookspec(firstresult=True)
    def densecl_weight_change(self, module: nn.Module) -> list[WeightChange] | None:
        """How `module` changes weights inside it without writing to them, as LoRA does."""

    @hookspec
    def densecl_head_changed(self, model: nn.Module, head: HeadInfo) -> None:
        """`head` has grown, or has taken the place of the model's own. Bring settings such as `config` in line.

        Assign new objects and do not edit the old ones, so that a failure can be undone.
        """


class LifeCycle:
    """Hooks of a regularizer: methods of these names, called in the order that `wrap` was given."""

    @hookspec
    def task_start(self) -> None:
        """The first training step since `wrap` or `consolidate` is about to be taken."""

    @hookspec
    def task_end(self, task: Task) -> None:
        """`consolidate` was called. If any regularizer raises, all of them are put back as they were."""

    @hookspec
    def penalty(self, forward: Forward) -> Tensor | None:
        """This method's scalar term, `strength` included."""

    @hookspec
    def supervised_loss(self, forward: Forward, head: HeadInfo, target: Tensor) -> Tensor | None:
        """Sees each labelled batch given to `cl.loss`. A scalar replaces the head's usual loss."""

    @hookspec
    def before_step(self, optimizer: Optimizer) -> None:
        """The gradients are complete, and the attached optimizer is about to use them."""

    @hookspec
    def after_step(self, optimizer: Optimizer) -> None:
        """The attached optimizer has changed the weights."""

    @hookspec
    def head_grown(self, head: HeadInfo, module: nn.Module, old_channels: int) -> None:
        """`add_classes` gave `head` more channels."""

    @hookspec
    def state_dict(self) -> dict[str, Tensor] | None:
        """Everything that a checkpoint must hold. `Regularizer` has a default."""

    @hookspec
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Take the place of the current state. `Regularizer` has a default."""
