"""What regularizers keep between steps, and how tensors of it follow the parameters."""

import abc
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from densecl._common.errors import DenseCLError
from densecl._common.tensors import corner, sum_dtype
from densecl._distributed.shards import from_local, from_whole, is_sharded, local, whole
from densecl._heads.info import HeadInfo
from densecl._kernels import empty_like, zeros_like

Named = Mapping[str, Tensor]


class State(abc.ABC):
    """Base of a regularizer's state. As one of its attributes, it is saved, loaded and moved with the learner.

    Outside the optimizer's step it replaces its containers and never edits them, so a shallow copy is a backup.
    """

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """All that a checkpoint must hold."""

    @abc.abstractmethod
    def load_state_dict(self, state: Named) -> None:
        """Replace the contents with what `state_dict` gave."""

    @abc.abstractmethod
    def follow(self, parameters: Named) -> None:
        """Match the parameters' device, type, layout and sharding."""

    def head_removed(self, head: HeadInfo) -> None:  # noqa: B027 - most state has nothing of a head's
        """As the regularizer's hook of this name."""

    def classes_removed(self, head: HeadInfo, kept: Sequence[int]) -> None:  # noqa: B027
        """As the regularizer's hook of this name."""


class PerWeight(State, Named):
    """Running values, one for each weight. They start at zero or, with `copies`, at the weight."""

    def __init__(self, *, copies: bool = False) -> None:
        self._copies = copies
        self._values: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def whole(self) -> dict[str, Tensor]:
        """The values as plain tensors, also where FSDP has sharded them."""
        return {name: whole(values) for name, values in self.items()}

    def cover(self, parameters: Named) -> list[Tensor]:
        """The values of these parameters, to be changed in place. New parameters and new rows get theirs."""
        changed = {
            name: self._fitted(name, weight)
            for name, weight in parameters.items()
            if name not in self._values or not matches(self._values[name], weight)
        }
        self._values = self._values | changed if changed else self._values
        return [self._values[name] for name in parameters]

    def _fitted(self, name: str, weight: Tensor) -> Tensor:
        old = self._values.get(name)
        if old is not None and old.shape == weight.shape:
            return laid_like(old, weight)
        fresh = laid_like(weight, weight)
        if not self._copies:
            local(fresh).zero_()
        if old is None:
            return fresh
        check_growth(name, old, weight)
        with torch.inference_mode(False):
            fresh = whole(fresh)
            fresh[corner(old)] = old
        return laid_like(fresh, weight)

    def follow(self, parameters: Named) -> None:
        self.cover({name: parameters[name] for name in self._values if name in parameters})

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._values)

    def load_state_dict(self, state: Named) -> None:
        self._values = dict(sorted(state.items()))


def below(prefix: str, state: Named) -> dict[str, Tensor]:
    """The entries of a state dict that start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def check_growth(name: str, state: Tensor, weight: Tensor) -> None:
    if state.ndim != weight.ndim or any(map(int.__gt__, state.shape, weight.shape, strict=False)):
        raise DenseCLError(f"{name} was protected as {tuple(state.shape)} but is {tuple(weight.shape)}.")


def matches(state: Tensor, weight: Tensor) -> bool:
    if is_sharded(state) != is_sharded(weight):
        return False
    state, weight = local(state), local(weight)
    if (state.shape, state.device, state.dtype) != (weight.shape, weight.device, sum_dtype(weight.dtype)):
        return False
    return state.stride() == weight.stride() or state.stride() == torch.empty_like(weight, device="meta").stride()


def laid_like(values: Tensor, weight: Tensor) -> Tensor:
    """A copy of `values` laid out like `weight`, in float32 or wider, and filled up with zeros if that is larger."""
    with torch.inference_mode(False):
        if is_sharded(weight):
            if values.shape != weight.shape:
                values = laid_like(values, torch.empty(weight.shape, dtype=weight.dtype, device=weight.device))
            return from_local(laid_like(local(from_whole(values, weight)), local(weight)), weight)
        state = empty_like(weight, sum_dtype(weight.dtype)) if values.shape == weight.shape else zeros_like(weight)
        state[corner(values)] = whole(values).detach()
    return state
