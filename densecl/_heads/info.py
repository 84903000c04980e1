"""What a head is: as the user declares it, as it is built, and as the learner tracks it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from densecl._common.errors import DenseCLError, check_number
from densecl._heads.kinds.base import VOID, HeadKind
from densecl._heads.kinds.lookup import head_kind


@dataclass(frozen=True)
class Head:
    """Declares one prediction of the model, for `wrap(heads=...)`.

    Attributes:
        module: The head's last layer, or a block that ends in it: a submodule or its dotted path. `""` is the whole
            model. Left out, densecl finds it by running the model.
        kind: "segmentation", "classification", "multilabel", "regression", or a plugin's kind. Left out, it is
            "segmentation"; "classification" for one prediction an image; "multilabel" after a sigmoid. A one-channel
            module that you name must state it.
        ignore_index: The target value that does not count, or None. The default, 255, does count where it is a real
            value: in regression, and in a head with more than 255 classes.
        background: The class that stands for "none of this task's classes", if there is one.
        output: The key, field or position of the prediction, if `module` (or, without one, the model) returns several
            values. Left out, it is a tuple's first item, the key named like the head, a usual key such as "out" or
            "logits", or the only one.

    Example:
        >>> cl = densecl.wrap(model, {"street": densecl.Head("head", background=0)})
    """

    module: str | nn.Module | None = None
    kind: str | None = None
    ignore_index: int | None = VOID
    background: int | None = None
    output: str | int | None = None


@dataclass(frozen=True)
class HeadLayout:
    """How a head is built. Paths are relative to the head.

    Attributes:
        layers: The convolutions or linear layers with one row for each output channel.
            Empty if they are unknown: the head can then be neither copied nor grown.
        mixers: Later layers whose inputs are the output channels too, such as a learned upsampling.
        scores: The submodule whose output only fixed upsampling and an activation still follow.
        activation: "none", "softmax" or "sigmoid"; "unknown" if it can only be seen at run time.
        channels_last: Whether the channels are the output's last dimension, as after a linear layer.
        initialise: Gives a new copy its starting weights, after torch's default initialisation.
        root: The part of the named module that is the head, if the rest is shared between tasks.
        channelwise: Parameters and buffers with one value for each row, such as a normalisation layer's.
        rows: The rows for each channel: more than one where a layer predicts a whole patch.
        interleaved: Whether such rows run through all channels for one pixel, before the next pixel.
        trailing: The rows after the last channel's, such as a query's "no object". They stay last.
        predict: Turns what the model returns into (N, C, ...) class probabilities, where it returns only their parts.
    """

    layers: tuple[str, ...] = ()
    mixers: tuple[str, ...] = ()
    scores: str | None = None
    activation: Literal["none", "softmax", "sigmoid", "unknown"] = "none"
    channels_last: bool = False
    initialise: Callable[[nn.Module], None] | None = None
    root: str = ""
    channelwise: tuple[str, ...] = ()
    rows: int = 1
    interleaved: bool = False
    trailing: int = 0
    predict: Callable[[Any], Tensor] | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return self.layers + self.mixers + self.channelwise

    def size(self, channels: int) -> int:
        """The rows of each layer."""
        return channels * self.rows + self.trailing

    def class_rows(self, channels: int) -> Tensor:
        """The numbers of each channel's rows, as (channels, rows)."""
        rows = torch.arange(channels * self.rows, device="cpu")
        return rows.view(self.rows, channels).T if self.interleaved else rows.view(channels, self.rows)

    def kept_rows(self, channels: int, kept: int) -> Tensor:
        """The rows of the first `kept` channels and the trailing ones, in order."""
        return self.rows_of(channels, range(min(channels, kept)))

    def rows_of(self, channels: int, kept: Iterable[int]) -> Tensor:
        """The rows of the channels `kept` and the trailing ones, in order."""
        trailing = torch.arange(channels * self.rows, self.size(channels), device="cpu")
        return torch.cat([self.class_rows(channels)[list(kept)].flatten().sort().values, trailing])


@dataclass(frozen=True)
class Features:
    """Where added capacity finds the encoder's feature maps.

    Attributes:
        channels: The channels of each map to read, from coarse to fine, by the path of the module that returns it.
        context: How often the coarsest map must be halved to reach a stride of 32, where a pixel sees the scene.
        neck: For a model that cannot be traced: a module whose one argument lists the image and then the maps, and
            whose output is the head's one argument. `channels` is then keyed by position in that list.
        axes: The number of spatial dimensions.
        last: The paths of the modules that return their channels last.
        grids: For each module that returns tokens, the path of one that returns an (N, C, ...) map on the same grid.
        output: Set if the head's output must keep its shape. It says where that has its channels, or that it is tokens.
    """

    channels: dict[str, int] | dict[int, int]
    context: int = 0
    neck: str | None = None
    axes: int = 2
    last: Sequence[str] = ()
    grids: dict[str, str] = field(default_factory=dict)
    output: Literal["first", "last", "tokens"] | None = None

    @property
    def paths(self) -> set[str]:
        """Of the modules whose outputs are needed."""
        return set() if self.neck is not None else {*map(str, self.channels), *self.grids.values()}

    def read(self, maps: Any) -> list[Tensor]:
        """From a capacity's `maps`, each one in `channels` as (N, C, ...)."""
        found = []
        for key in self.channels:
            values = maps[key]
            if key in self.grids:  # any class or register tokens come first
                grid = maps[self.grids[key]]
                sizes = [grid.shape[2 + axis] for axis in range(self.axes)]
                values = values[:, values.shape[1] - math.prod(sizes) :].unflatten(1, sizes)
            found.append(values.movedim(-1, 1) if key in self.grids or key in self.last else values)
        return found


@dataclass(frozen=True)
class WeightChange:
    """What a module adds to a weight inside it, without writing to that weight.

    Attributes:
        weight: The parameter that it adds to.
        delta: Gives the addition, shaped like the weight and differentiable.
        parameters: Those that it is made of.
    """

    weight: nn.Parameter
    delta: Callable[[], Tensor]
    parameters: list[nn.Parameter]


@dataclass(frozen=True)
class HeadInfo:
    """A head as the learner knows it: a value of `cl.heads`.

    Attributes:
        name, kind, ignore_index, background, output: As they were given or found.
        layout: How it is built.
        path: The head's place in the model or, for an added head, that of the head whose input it shares.
        channels: None if the head's structure does not show it.
        origin: "model" for a head given to `wrap`; else how `add_head` made it.
        like: The head that an added head was modelled on.
        capacity: The name of an added head's `Capacity`, if it has one.
        corrected: Whether a capacity adds to the scores of classes that it has grown by.
        exact: Whether only what is new trains, until its task ends.
        detached: Whether its gradient stops short of the shared layers, until its task ends.
        measured: Whether `consolidate` has had batches for each of its tasks.
        consolidated: Whether a task of this head has ended, so that it is protected.
        pending: Whether it was wrapped, added or grown since its last task ended.
        grown, shrunk: Whether it has ever gained classes, and lost some.
        removed: Set for one of the model's own heads after `remove_head`. It still runs, and feeds added heads.
        grown_from: The channels it had when its last task ended, if it has grown since.
        untrained: A digest of its weights, if they include some that have not been trained.
        found: Whether densecl finds its place, by running the model.
        assumed: Whether densecl chose its kind.
        declared: Its path and kind when it was wrapped or added.
        surveyed: Whether a run has shown the next four.
        channels_last: Whether the channels are the last dimension of the model's prediction.
        direct: Whether at most a resizing lies between its output and that prediction.
        levels: The paths of auxiliary and deep-supervision layers that predict the same classes.
        rest: All that grows with it outside its own layout. These paths start at the model.
        tail: How much it takes of the model's work after the head: all, only crops, flips and means, or none.
        labels: The names that `add_classes` gave to classes. Once it has shrunk, all that are known.
        fully_labelled: Whether the user has said that no class stands for old ones in the current task's masks.
        held: For each parameter that was frozen until it grew, the axis and the rows that stay as they are.
    """

    name: str
    path: str
    layout: HeadLayout
    kind: str
    channels: int | None
    ignore_index: int | None = VOID
    background: int | None = None
    output: str | int | None = None
    origin: Literal["model", "new", "copy", "module"] = "model"
    like: str | None = None
    capacity: str | None = None
    corrected: bool = False
    exact: bool = False
    detached: bool = False
    measured: bool = True
    consolidated: bool = False
    pending: bool = True
    grown: bool = False
    grown_from: int | None = None
    untrained: str | None = None
    found: bool = False
    assumed: bool = False
    declared: tuple[str, str] = ("", "")
    surveyed: bool = False
    channels_last: bool = False
    direct: bool = True
    levels: tuple[str, ...] = ()
    rest: tuple[HeadLayout, ...] = ()
    tail: Literal["whole", "places", "none"] = "whole"
    labels: dict[int, str] = field(default_factory=dict, hash=False)
    fully_labelled: bool = False
    held: dict[str, tuple[int, list[int]]] = field(default_factory=dict, hash=False)
    shrunk: bool = False
    removed: bool = False

    def __post_init__(self) -> None:
        head_kind(self.kind)
        if self.ignore_index is not None:
            check_number("ignore_index", self.ignore_index, -(2**63), whole=True)
        if self.channels is not None:
            self.check_channels(self.channels)
        if self.background is not None:
            if not self.exclusive:
                raise DenseCLError(f"Head {self.name!r} is a {self.kind} head, which has no background class.")
            check_number("background", self.background, 0, (self.channels or 2**31) - 1, whole=True)

    @property
    def rules(self) -> HeadKind:
        """The loss, divergence and metrics of its kind."""
        return head_kind(self.kind)

    @property
    def exclusive(self) -> bool:
        """Whether the channels are classes that compete in a softmax."""
        return self.rules.exclusive

    @property
    def background_shifted(self) -> bool:
        """Whether old classes may be labelled as background in the current task's masks."""
        return self.grown_from is not None and self.background is not None

    @property
    def score_layer(self) -> str | None:
        """The submodule whose output only upsampling and an activation follow, if there is one."""
        return None if self.corrected else self.layout.scores

    @property
    def may_hide_logits(self) -> bool:
        """Whether its module has to be watched from its start, for a softmax or a sigmoid."""
        return self.layout.activation != "none" and not self.layout.scores and not self.rules.continuous

    @property
    def level_keys(self) -> list[str]:
        """Under which its levels' scores are recorded."""
        return [f"{self.name}.{number}" for number in range(1, len(self.levels) + 1)]

    @property
    def module_output(self) -> str | int | None:
        """`output`, unless that is a key of what the whole model returns."""
        return None if self.found and self.path else self.output

    @property
    def places(self) -> list[str]:
        """The paths of the modules that belong to it."""
        own = [self.path] if self.path else self.layout.layers + self.layout.mixers
        return [*own, *(path for layout in self.rest for path in layout.layers + layout.mixers)]

    def check_channels(self, channels: int) -> None:
        if self.rules.channels not in (None, channels):
            raise DenseCLError(
                f"Head {self.name!r} has {channels} channels, and {self.kind} needs {self.rules.channels}."
            )
        if channels == 1 and self.exclusive:
            raise DenseCLError(
                f"Head {self.name!r} has one channel, and a softmax over one channel is constant. "
                'State kind="multilabel" for binary masks or kind="regression" for depth, '
                "in densecl.Head(...) or add_head(...)."
            )


def is_exact(heads: Iterable[HeadInfo]) -> bool:
    """Whether only what is new may train."""
    return any(head.exact for head in heads)


def only_detached_heads_learn(heads: Iterable[HeadInfo]) -> bool:
    """Whether no task that is being learned moves the shared layers."""
    pending = [head for head in heads if head.pending]
    return is_exact(pending) or (bool(pending) and all(head.detached for head in pending))
