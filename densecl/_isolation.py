"""Running the user's model without leaving a trace."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._compat import own_buffers
from ._operations import DROPOUTS

DRAWS = {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm", "poisson", "multinomial"}
DRAWS |= {"bernoulli", "bernoulli_", "normal", "normal_", "uniform_", "random_", "exponential_", "kaiming_uniform_"}
TORCHS_OWN = frozenset(vars(nn.Module()))


class PrivateDraws(TorchFunctionMode):
    """In this thread, torch's random functions use generators of their own, and dropout is off.

    Attributes:
        drawn: Whether any of them has been called.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.drawn = False
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in DROPOUTS and args and kwargs.get("training", True):
            self.drawn = True
            return args[0]
        if name == "scaled_dot_product_attention" and kwargs.get("dropout_p"):
            kwargs = kwargs | {"dropout_p": 0.0}
        if name in DRAWS and kwargs.get("generator") is None:
            self.drawn = True
            like = next((each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
            device = torch.device(kwargs.get("device") or like or torch.get_default_device())
            if device.type != "meta":
                if device not in self._generators:
                    self._generators[device] = torch.Generator(device).manual_seed(self._seed)
                kwargs = kwargs | {"generator": self._generators[device]}
        return func(*args, **kwargs)


@contextlib.contextmanager
def private_randomness(seed: int = 0) -> Iterator[PrivateDraws]:
    """Keep the block's random draws apart from the program's."""
    with global_randomness_kept(), PrivateDraws(seed) as draws:
        yield draws


@contextlib.contextmanager
def global_randomness_kept() -> Iterator[None]:
    """Undo draws that no generator can be handed to, such as NumPy's in a dataset.

    Not if the program has other threads, whose draws that would undo as well.
    """
    this = threading.current_thread()
    if this.daemon or any(not each.daemon and each is not this for each in threading.enumerate()):
        yield
        return
    python, numpy, own = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)


@contextlib.contextmanager
def unchanged(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards, these modules' buffers and attributes are as before."""
    modules = list(modules)
    slots = [(owner, *item) for owner in map(own_buffers, modules) for item in owner.items() if item[1] is not None]
    values = [buffer.detach().clone() for _, _, buffer in slots]
    try:
        with attributes_kept(modules):
            yield
    finally:
        for (owner, name, buffer), value in zip(slots, values, strict=True):
            owner[name] = buffer
            if buffer.shape == value.shape:
                buffer.data.copy_(value)  # .data: graphs stay valid
            else:
                buffer.data = value


@contextlib.contextmanager
def attributes_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put back the attributes, such as caches, of modules that are not torch's. Meanwhile they are off any graph."""
    spaces = [vars(module) for module in modules if not type(module).__module__.startswith("torch.nn.")]
    attributes = list(map(_state, spaces))
    contents = [(each, each.copy()) for state in attributes for each in state.values() if type(each) in (list, dict)]
    tables: list[Any] = [*zip(spaces, attributes, strict=True), *contents]
    try:
        for table, before in tables:
            for key, value in before.items() if isinstance(before, dict) else enumerate(before):
                if isinstance(value, Tensor) and value.grad_fn:
                    table[key] = value.detach()
        yield
    finally:
        for space, before in zip(spaces, attributes, strict=True):
            now = _state(space)
            # A flag alone notes something that stays done, such as that transformers has installed its hooks.
            if any(not isinstance(value, bool) and value is not before.get(name) for name, value in now.items()):
                for name in now.keys() - before.keys():
                    del space[name]
                space.update(before)
        for container, before in contents:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)


def _state(space: dict[str, Any]) -> dict[str, Any]:
    return {name: space[name] for name in space.keys() - TORCHS_OWN if not callable(space[name])}


@contextlib.contextmanager
def flagged(modules: Iterable[nn.Module], *, training: bool) -> Iterator[None]:
    """Set the train flags of just these modules for a while. Unlike `eval`, this cannot merge weights."""
    # Through each module's dict, which is quicker: GEM comes here at every step.
    before = [(space, space["training"]) for space in map(vars, modules)]
    try:
        for space, _ in before:
            space["training"] = training
        yield
    finally:
        for space, flag in before:
            space["training"] = flag


@contextlib.contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    """Eval mode, after which train flags, buffers, caches and the random state are as before."""
    modules = list(root.modules())
    with unchanged(modules), flagged(modules, training=False), private_randomness():
        yield
