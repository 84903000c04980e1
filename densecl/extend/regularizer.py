"""The base class of every method."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from densecl._common.errors import check_number
from densecl._importance.state import State
from densecl._plugins.registry import Extension

if TYPE_CHECKING:
    from densecl._capture.network import Network


class Arguments:
    """The options that a regularizer was made with, for its checkpoints.

    Attributes:
        initial: Its attributes of those names when it was made. Any that differs from this later has been assigned.
        chosen: Whether its strength is densecl's choice, and not the user's.
    """

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.initial: dict[str, Any] = {}
        self.chosen = False


class Regularizer(Extension):
    """One method against forgetting. A subclass defines methods named like those of `RegularizerHooks`.

    The arguments of `__init__` are its options. Attributes that are tensors, dicts of tensors or `State`s are its
    state: they are saved, loaded and moved with the learner.

    Args:
        strength: The factor of its term. It is an attribute too, which may be assigned at any time.

    Attributes:
        name: What users pass to `wrap`. The class name in lower case, unless it is set.
        needs_batches: `consolidate` must be given the old task's data.
        needs_teacher: The learner keeps a copy of the consolidated model, for `forward.teacher`.
        needs_features: If `layers` is empty, `wrap` fills it with the model's largest parts outside the heads.
        watches_training: It learns from a task's training steps, so it should be in use while the task is trained.
            For `rollback`, the learner then keeps a copy of all its state.
        shardable: Whether it works under FSDP.
        task_free: `penalty` is called even before the first `consolidate`.
        rests: Its term only holds old weights in place, so it is left out while nothing has moved them.
        layers: Paths in the model whose outputs are recorded as `features`.
        network: The wrapped `Network`, set by `wrap`.
    """

    role = "regularizer"
    needs_batches = False
    needs_teacher = False
    needs_features = False
    watches_training = False
    shardable = True
    task_free = False
    rests = False
    layers: tuple[str, ...] = ()
    network: Network
    _strength = 1.0
    _arguments: Arguments

    def __new__(cls, *args: Any, **options: Any) -> Self:
        instance = super().__new__(cls)
        instance._arguments = Arguments(dict(zip(cls.options(), args, strict=False)) | options)
        return instance

    def __init__(self, strength: float = 1.0) -> None:
        self.strength = strength

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        check_number("strength", value)
        self._strength, self._arguments.chosen = value, False

    @classmethod
    def options(cls) -> dict[str, Any]:
        """Each option's default, including those that `**options` passes on to a base class."""
        found: dict[str, Any] = {}
        for base in cls.__mro__[:-1]:
            if "__init__" not in vars(base):
                continue
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
            found |= {each.name: each.default for each in named if each.name not in found}
            if named == parameters:
                break
        return found

    def __repr__(self) -> str:
        options = (f"{name}={getattr(self, name)!r}" for name in self.options() if hasattr(self, name))
        return f"{self.name}({', '.join(options)})"

    def state_dict(self) -> dict[str, Tensor]:
        """All that a checkpoint must hold. Override it and `load_state_dict` for state of other types."""
        state = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                state[name] = value.detach()
            elif isinstance(value, State) or _is_tensor_dict(value):
                parts = value.state_dict() if isinstance(value, State) else value
                state |= {f"{name}/{key}": tensor.detach() for key, tensor in parts.items()}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Replace the state with what `state_dict` gave."""
        groups: dict[str, dict[str, Tensor]] = {
            name: {} for name, value in vars(self).items() if isinstance(value, State) or _is_tensor_dict(value)
        }
        for key, tensor in state.items():
            name, nested, part = key.partition("/")
            if nested:
                groups.setdefault(name, {})[part] = tensor
            else:
                setattr(self, name, tensor)
        for name, parts in groups.items():
            if isinstance(holder := getattr(self, name, None), State):
                holder.load_state_dict(parts)
            else:
                setattr(self, name, parts)

    def move(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Follow the learner through `.to()`, `.double()` and the like."""
        for name, value in vars(self).items():
            if isinstance(value, State):
                value.follow(self.network.parameters)
            elif isinstance(value, Tensor):
                setattr(self, name, convert(value))
            elif _is_tensor_dict(value):
                setattr(self, name, {key: convert(tensor) for key, tensor in value.items()})


def _is_tensor_dict(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(item, Tensor) for item in value.values())
