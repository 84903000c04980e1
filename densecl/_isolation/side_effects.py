"""Running the user's model without leaving a trace."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from densecl._compat import Dropout, Normalisation, own_buffers
from densecl._isolation.randomness import private_randomness

TORCHS_OWN = frozenset(vars(nn.Module()))
NOISY = (Dropout, nn.MultiheadAttention, nn.RNNBase)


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
            # A flag alone notes something that stays done, such as that a library has installed its hooks.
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
    # Through each module's dict, which is quicker: some methods come here at every step.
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
    """Run a block in eval mode. Afterwards train flags, buffers, caches and the random state are as before."""
    modules = list(root.modules())
    with unchanged(modules), flagged(modules, training=False), private_randomness():
        yield


def in_mode(root: nn.Module, *, training: bool) -> Any:
    """With `training`, all but the layers that add noise or gather statistics are in train mode."""
    return _awake(root) if training else flagged(root.modules(), training=False)


@contextlib.contextmanager
def _awake(root: nn.Module) -> Iterator[None]:
    steady = [each for each in root.modules() if not isinstance(each, Normalisation) and not is_noisy(each)]
    with flagged(root.modules(), training=False), flagged(steady, training=True):
        yield


def is_noisy(module: nn.Module) -> bool:
    """Whether `module` is dropout of any kind. Each library has its own stochastic depth, known by its name."""
    return isinstance(module, NOISY) or type(module).__name__.endswith(("DropPath", "StochasticDepth"))
