"""Noting, while a model runs, each operation on some tensors and on all that is computed from them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from densecl._compat import remove_mode, tree_leaves, tree_map, tree_map_only, viewed
from densecl._heads.tracing.operations import (
    GEOMETRIC,
    PERMUTATIONS,
    SCALINGS,
    SIGMOIDS,
    SOFTMAXES,
    WEIGHTED,
    is_in_place,
    plain_name,
)
from densecl._isolation.hooks import eager

Activation = Literal["softmax", "sigmoid", "decision"]


@dataclass(eq=False, repr=False)
class Step:
    """How one tensor came about.

    Attributes:
        name: The operation's, or that of a mark which `Tape.mark` set.
        sources: The steps of the followed tensors that it read.
        heads: The heads that it descends from, with no other head in between.
        call: The function, its arguments with steps in place of followed tensors, and the result's position.
        activation: Whether it holds probabilities, or a decision such as an argmax, rather than logits.
        joined: Whether channels from elsewhere stand beside the heads'.
        module: The path of the module that was running, if the tape was told.
        value: The tensor, where it may be needed again.
    """

    name: str
    shape: tuple[int, ...]
    sources: list[Step]
    heads: frozenset[str]
    call: tuple[Callable[..., Any], Any, int] | None = None
    activation: Activation | None = None
    joined: bool = False
    module: str = ""
    value: Any = field(default=None)

    @property
    def constants(self) -> list[Any]:
        """Its other arguments."""
        return [each for each in tree_leaves(self.call[1]) if not isinstance(each, Step)] if self.call else []

    def again(self, values: Mapping[Step, Tensor]) -> Tensor:
        """The same operation, with these values for its sources."""
        assert self.call
        function, arguments, position = self.call
        args, kwargs = tree_map_only(Step, values.__getitem__, arguments)
        if _writes(function, kwargs):
            args = (args[0].clone(), *args[1:])
        result = function(*args, **kwargs)
        found: Tensor = args[0] if result is None else _results(result)[position]
        return found

    def ancestry(self, stop: Callable[[Step], bool] = lambda _: False) -> list[Step]:
        """This step and all that it was computed from, sources first. Those that meet `stop` end the search."""
        done: dict[Step, None] = {}
        waiting = [self]
        while waiting:
            step = waiting[-1]
            missing = [] if stop(step) else [each for each in step.sources if each not in done]
            if missing:
                waiting += reversed(missing)
            else:
                done[waiting.pop()] = None
        return list(done)

    def chain(self) -> Iterator[Step]:
        """This step, its source, that one's and so on, for as long as there is just one."""
        yield (step := self)
        while len(step.sources) == 1:
            yield (step := step.sources[0])


class Tape(TorchFunctionMode):
    """It runs from the first `mark` until `close`, and sees only its own thread.

    Attributes:
        module: What each new step is given as its `module`.
        steps: With `lists`, every operation's so far.
    """

    def __init__(self, *, lists: bool = False) -> None:
        super().__init__()
        self.module = ""
        self.steps: list[Step] | None = [] if lists else None
        self._steps = WeakIdKeyDictionary()
        self._running = False

    def __getitem__(self, tensor: Tensor) -> Step | None:
        step: Step | None = self._steps.get(tensor)
        return step

    def mark(self, tensor: Tensor, name: str, head: str | None = None) -> Step:
        """Follow `tensor` from now on. With `head`, it is kept, and what comes of it belongs to that head."""
        before = self[tensor]
        step = Step(name, tuple(tensor.shape), [before] if before else [], frozenset([head] if head else ()))
        if head:
            step.value, step.activation = tensor, before.activation if before else None
        self._steps[tensor] = step
        if not self._running:
            self._running = True
            self.__enter__()
        return step

    def close(self) -> None:
        if self._running:
            self._running = False
            remove_mode(self)

    @eager
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":  # an attribute
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            name = name if name in PERMUTATIONS else ""
        if not name:  # .shape and the like, which are most calls
            return func(*args, **kwargs)
        given = [each for value in (*args, *kwargs.values()) for each in _results(value)]
        name = plain_name(name)
        read = given[:1] if name == "to" or name.endswith("_as") else given  # the other lends only its type or shape
        sources = list(dict.fromkeys(filter(None, map(self._steps.get, read))))
        if not sources:
            return func(*args, **kwargs)
        target = args[0] if args and _writes(func, kwargs) and isinstance(args[0], Tensor) else None
        if name in SOFTMAXES or name in SIGMOIDS:
            sources[0].value = given[0]
        arguments = self._arguments(args, kwargs, sources, target)
        result = func(*args, **kwargs)
        for position, tensor in enumerate(_results(result) if target is None else [target]):
            if (tensor is target or all(tensor is not each for each in given)) and not _is_blank(name):
                self._note(tensor, name, sources, (func, arguments, position), given[0])
        if target is not None and (base := viewed(target)) is not None and (step := self[target]):
            self._steps[base] = Step("a write to a slice", tuple(base.shape), [step], step.heads)
        return result

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], sources: list[Step], target: Any) -> Any:
        """With steps for followed tensors. What is about to be overwritten, and is still needed, is copied."""
        if target is not None and (written := self[target]):
            for step in written.chain():
                if step.value is not None and step.value.is_set_to(target):
                    step.value = target.clone()
                if step.call and step.name not in GEOMETRIC:
                    break

        def noted(each: Any) -> Any:
            if not isinstance(each, Tensor):
                return each
            return self[each] if self[each] in sources else each.clone() if each is target else each

        return tree_map(noted, (args, kwargs))

    def _note(self, tensor: Tensor, name: str, sources: list[Step], call: Any, first: Tensor) -> None:
        heads = frozenset().union(*(each.heads for each in sources))
        step = Step(name, tuple(tensor.shape), sources, heads, call, module=self.module)
        step.activation = _activation(step, tensor)
        if step.activation == "decision" and sources[0].value is None and self[first] is sources[0]:
            sources[0].value = first
        widened = name in ("cat", "concat") and step.shape[1:2] != sources[0].shape[1:2]
        step.joined = name not in WEIGHTED and any(each.joined for each in sources)
        step.joined |= widened and any(isinstance(each, Tensor) for each in step.constants)
        step.value = tensor if step.activation and heads else None
        self._steps[tensor] = step
        if self.steps is not None:
            self.steps.append(step)


def _writes(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    return is_in_place(function.__name__) or bool(kwargs.get("inplace"))


def _results(value: Any) -> list[Tensor]:
    return [each for each in (value if isinstance(value, (tuple, list)) else [value]) if isinstance(each, Tensor)]


def _is_blank(name: str) -> bool:
    """Whether the operation takes only a shape and a type from its argument."""
    return name.endswith("_like") or name.startswith("new_")


def _activation(step: Step, tensor: Tensor) -> Activation | None:
    if step.name in SOFTMAXES:
        return "softmax"
    if step.name in SIGMOIDS:
        return "sigmoid"
    if not tensor.is_floating_point():
        return "decision"
    kinds = {each.activation for each in step.sources}
    numbers = [each for each in step.constants if isinstance(each, (int, float))]
    shrinks = all(0 < each <= 1 if step.name == "mul" else each >= 1 for each in numbers)
    averages = step.name in GEOMETRIC or step.name in ("add", "setitem") or (step.name in SCALINGS and shrinks)
    return kinds.pop() if averages and len(kinds) == 1 else None
