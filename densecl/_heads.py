"""What a head is: as the user declares it, as it is built, and as the learner tracks it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from torch import nn

from ._errors import DenseCLError, check_choice, check_number

Kind = Literal["segmentation", "multilabel", "regression", "classification"]
KINDS: tuple[Kind, ...] = get_args(Kind)
VOID = 255


@dataclass(frozen=True)
class Head:
    """Declares one output of the model.

    Attributes:
        module: A submodule or its dotted path. `""` is the whole model.
        kind: Left out, it is "segmentation"; "classification" for a head that ends in a linear layer;
            "multilabel" for one that ends in a sigmoid. A one-channel head must state it.
        ignore_index: The target value that does not count. The default, 255, counts wherever it is
            a real value: in regression, and in a head with more than 255 classes.
        background: The class that stands for "none of this task's classes", if there is one.
        output: The key, field or position of the prediction, if the module returns several values.
    """

    module: str | nn.Module
    kind: Kind | None = None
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
    """

    layers: tuple[str, ...] = ()
    mixers: tuple[str, ...] = ()
    scores: str | None = None
    activation: Literal["none", "softmax", "sigmoid", "unknown"] = "none"
    channels_last: bool = False
    initialise: Callable[[nn.Module], None] | None = None
    root: str = ""


@dataclass(frozen=True)
class Features:
    """Where a side branch finds the encoder's (N, C, H, W) maps.

    Attributes:
        channels: The channels of each map to read, from coarse to fine, by the path of the module that returns it.
        context: How often the coarsest map must be halved to reach a stride of 32, where a pixel sees the scene.
        neck: For a model that cannot be traced: a module whose one argument lists the image and then the maps, and
            whose output is the head's one argument. `channels` is then keyed by position in that list.
    """

    channels: dict[str, int] | dict[int, int]
    context: int = 0
    neck: str | None = None


@dataclass(frozen=True)
class HeadInfo:
    """A head as the learner knows it.

    Attributes:
        path: The head's place in the model or, for an added head, that of the head whose input it shares.
        channels: None if the head's structure does not show it.
        origin: "model" for a head given to `wrap`; else how `add_head` made it.
        like: The head that an added head was modelled on.
        branch: The width of an added head's side branch, or 0.
        consolidated: Whether a task of this head has ended, so that it is protected.
        pending: Whether it was wrapped, added or grown since its last task ended.
        grown: Whether it has ever grown.
        grown_from: The channels it had when its last task ended, if it has grown since.
        untrained: A digest of an added head's starting weights.
    """

    name: str
    path: str
    layout: HeadLayout
    kind: Kind
    channels: int | None
    ignore_index: int | None = VOID
    background: int | None = None
    output: str | int | None = None
    origin: Literal["model", "new", "copy", "module"] = "model"
    like: str | None = None
    branch: int = 0
    consolidated: bool = False
    pending: bool = True
    grown: bool = False
    grown_from: int | None = None
    untrained: str | None = None

    def __post_init__(self) -> None:
        check_choice("head kind", self.kind, KINDS)
        if self.ignore_index is not None:
            check_number("ignore_index", self.ignore_index, -(2**63), whole=True)
        if self.channels is not None:
            self.check_channels(self.channels)
        if self.background is not None:
            if not self.exclusive:
                raise DenseCLError(f"Head {self.name!r} is a {self.kind} head, which has no background class.")
            check_number("background", self.background, 0, (self.channels or 2**31) - 1, whole=True)

    @property
    def exclusive(self) -> bool:
        """Whether the channels are classes that compete in a softmax."""
        return self.kind in ("segmentation", "classification")

    @property
    def background_shifted(self) -> bool:
        """Whether old classes may be labelled as background in the current task's masks."""
        return self.grown_from is not None and self.background is not None

    def check_channels(self, channels: int) -> None:
        if channels == 1 and self.exclusive:
            raise DenseCLError(
                f"Head {self.name!r} has one channel, and a softmax over one channel is constant. "
                'State kind="multilabel" for binary masks or kind="regression" for depth, '
                "in densecl.Head(...) or add_head(...)."
            )
