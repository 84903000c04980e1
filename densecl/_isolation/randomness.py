"""Random draws of densecl's own, which leave the program's generators alone."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
DRAWS = {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm", "poisson", "multinomial"}
DRAWS |= {"bernoulli", "bernoulli_", "normal", "normal_", "uniform_", "random_", "exponential_", "kaiming_uniform_"}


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
