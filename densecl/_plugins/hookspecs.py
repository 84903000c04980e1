"""Every hook that a plugin can implement. An implementation takes only the arguments that it needs."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from densecl._common.inputs import Inputs
from densecl._plugins.dispatch import hookspec

if TYPE_CHECKING:
    from densecl._heads.capacity import Capacity
    from densecl._heads.info import Features, Head, HeadInfo, HeadLayout, WeightChange
    from densecl._heads.kinds.base import HeadKind
    from densecl._heads.losses import Criterion
    from densecl._heads.stem import Stem
    from densecl.extend.forward import Forward
    from densecl.extend.regularizer import Regularizer
    from densecl.extend.task import Task
    from densecl.extend.update import Update


class ProviderHooks:
    """The hooks of an installed or registered plugin. Mark each one with `@densecl.hookimpl`.

    The newest plugin is called first. A hook that describes something stops at the first result that is not None.
    """

    @hookspec
    def densecl_regularizers(self) -> Iterable[type[Regularizer]] | None:
        """The regularizer and update transform classes that this plugin provides."""

    @hookspec
    def densecl_head_kinds(self) -> Iterable[type[HeadKind]] | None:
        """The head kinds that this plugin provides."""

    @hookspec
    def densecl_capacities(self) -> Iterable[type[Capacity]] | None:
        """The capacity classes that this plugin provides."""

    @hookspec(firstresult=True)
    def densecl_default_regularizers(self, heads: list[HeadInfo], names: list[str], extended: bool) -> Choice | None:
        """What to use if `wrap` is given no regularizers. It is asked again for the strengths when the heads change.

        `names` are those in use: none at `wrap`, and after `load` the checkpoint's. `extended` says that the model has
        gained parameters since the last `consolidate`, other than those of an adapter that a plugin describes.
        """

    @hookspec(firstresult=True)
    def densecl_find_head(self, model: nn.Module) -> Head | None:
        """The main head of `model`, if this plugin knows its family."""

    @hookspec(firstresult=True)
    def densecl_head_layout(self, module: nn.Module, model: nn.Module, path: str) -> HeadLayout | None:
        """How the head `module` is built. It stands at `path` in `model`, or is `model`."""

    @hookspec(firstresult=True)
    def densecl_find_features(self, model: nn.Module, head: str, example: Inputs | None) -> Features | None:
        """The feature maps that capacity beside the head at path `head` can read. The rest is as for a stem."""

    @hookspec(firstresult=True)
    def densecl_find_stem(self, model: nn.Module, example: Inputs | None) -> Stem | None:
        """The layers that read the input. `model` is a copy, which may be run on the made-up `example`."""

    @hookspec(firstresult=True)
    def densecl_input_shape(self, model: nn.Module) -> tuple[int, ...] | None:
        """The shape of one image that `model` takes, for a run before any batch has been seen."""

    @hookspec(firstresult=True)
    def densecl_label_arguments(self, model: nn.Module) -> Iterable[str] | None:
        """The arguments of `forward` that hold labels for the model's own loss, if there are more than `labels`."""

    @hookspec(firstresult=True)
    def densecl_inner_model(self, model: nn.Module) -> str | None:
        """If `model` only passes its calls on, the path of the model that gets them. Other hooks are given that one."""

    @hookspec(firstresult=True)
    def densecl_twins(self, model: nn.Module, layer: str) -> list[str] | None:
        """The paths of layers that do not run, but must keep the shape of the one at `layer`."""

    @hookspec(firstresult=True)
    def densecl_weight_change(self, module: nn.Module) -> list[WeightChange] | None:
        """How `module` changes weights inside it without writing to them, as a low-rank adapter does."""

    @hookspec(firstresult=True)
    def densecl_is_split_loader(self, loader: object) -> bool | None:
        """True if `loader` gives each rank its own part of the data, without a `DistributedSampler`."""

    @hookspec(firstresult=True)
    def densecl_head_loss(
        self, head: HeadInfo, logits: Tensor, target: Tensor, criterion: Criterion | None
    ) -> Tensor | None:
        """A supervised loss in place of the head kind's or `criterion`'s. `logits` have the target's size."""

    @hookspec
    def densecl_start_classes(self, head: HeadInfo, module: nn.Module, layout: HeadLayout, old_channels: int) -> None:
        """Set the first weights of new classes. It is called for each group of layers in `module` that has grown."""

    @hookspec(firstresult=True)
    def densecl_class_names(self, model: nn.Module) -> dict[int, str] | None:
        """The names that the model's settings give to classes. `remove_classes` renumbers them, in `head.labels`."""

    @hookspec
    def densecl_head_changed(self, model: nn.Module, head: HeadInfo) -> None:
        """`head` has changed size, or has taken the place of the model's own. Bring settings like `config` in line.

        Assign new objects and do not edit the old ones, so that a failure can be undone.
        """

    @hookspec
    def densecl_input_changed(self, model: nn.Module, bands: int) -> None:
        """The input now has so many `bands`. Bring settings in line, as in `densecl_head_changed`."""

    @hookspec
    def densecl_migrate(self, manifest: dict[str, Any], found_format: int) -> None:
        """Edit this plugin's entries in the manifest of an older checkpoint, which is otherwise up to date."""


class RegularizerHooks:
    """The hooks of a regularizer: methods of these names. They are called in the order that `wrap` was given.

    They need no marker. Use `@densecl.hookimpl` for `tryfirst`, `trylast` and `wrapper`.
    """

    @hookspec
    def task_start(self) -> None:
        """The first training step since `wrap` or `consolidate` is about to be taken."""

    @hookspec
    def task_end(self, task: Task) -> None:
        """`consolidate` was called. If any regularizer raises, all of them are put back as they were."""

    @hookspec
    def penalty(self, forward: Forward) -> Tensor | None:
        """This method's scalar term, `strength` included. It is called once a task has ended."""

    @hookspec
    def supervised_loss(self, forward: Forward, head: HeadInfo, target: Tensor) -> Tensor | None:
        """Sees each labelled batch given to `cl.loss`. A scalar replaces the head's usual loss."""

    @hookspec
    def before_step(self, optimizer: Optimizer) -> None:
        """The attached optimizer is about to step. The gradients are complete, unscaled and not yet transformed."""

    @hookspec
    def transform_update(self, update: Update) -> Callable[[], None] | None:
        """Change `.grad` just before a step. It may return a function to call once the weights have changed."""

    @hookspec
    def after_step(self, optimizer: Optimizer) -> None:
        """The attached optimizer has changed the weights."""

    @hookspec
    def head_grown(self, head: HeadInfo, module: nn.Module, old_channels: int) -> None:
        """`add_classes` gave `head` more channels."""

    @hookspec
    def parameter_grown(self, name: str, axis: int, places: Tensor) -> None:
        """`add_classes` or `add_input` has enlarged a parameter. Along `axis`, its old rows now stand at `places`.

        Only state that is not shaped like its parameter needs this.
        """

    @hookspec
    def parameter_shrunk(self, name: str, axis: int, places: Tensor) -> None:
        """`remove_classes` or `rollback` has replaced a parameter. Along `axis`, the old rows at `places` remain.

        If it has lost rows along two axes, there is a call for each. Without this hook, densecl cuts each tensor of
        state whose key ends in "/" and the parameter's name. With it, it cuts only a `PerWeight` or a `Quadratic`.
        """

    @hookspec
    def classes_removed(self, head: HeadInfo, kept: list[int]) -> None:
        """`remove_classes` or `rollback` has left `head`, which is as it was, only the classes with the ids `kept`.

        Without this hook, densecl cuts the tensors that have a row for each class, in dicts that are keyed by head.
        """

    @hookspec
    def head_removed(self, head: HeadInfo) -> None:
        """`remove_head` or `rollback` has taken `head` away. The state of its parameters is gone already.

        Without this hook, densecl also drops its entry in each dict of tensors that is keyed by head.
        """


class Choice(NamedTuple):
    """The regularizers that densecl uses unless it is told otherwise.

    Attributes:
        strengths: Each regularizer's strength, by name.
        reason: Why, for `print(cl)`.
    """

    strengths: dict[str, float]
    reason: str
