"""Running the user's model without leaving a trace."""

import contextlib
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import nn


@contextlib.contextmanager
def private_randomness(devices: Iterable[torch.device] = (), seed: int | None = None) -> Iterator[None]:
    """Restore every global generator afterwards. Data loaders draw from Python's and NumPy's too."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerators = list({device for device in devices if device.type not in ("cpu", "meta")})
    try:
        with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
            if seed is not None:
                reseed(accelerators, seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def reseed(devices: Iterable[torch.device], seed: int) -> None:
    """Unlike `torch.manual_seed`, this leaves other devices' generators alone."""
    torch.default_generator.manual_seed(seed)
    for device in devices:
        if device.type not in ("cpu", "meta"):
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    """Eval mode, after which train flags, buffers and the random state are as before."""
    # Through each module's dict, as GEM comes here at every step; and not eval(), which may change weights.
    modules = [vars(module) for module in root.modules()]
    flags = [module["training"] for module in modules]
    slots = [(owner, *item) for owner in (each["_buffers"] for each in modules) for item in owner.items()]
    buffers = [buffer.data for _, _, buffer in slots if buffer is not None]  # .data: graphs stay valid
    values = [buffer.clone() for buffer in buffers]
    devices = {each.device for module in modules for each in module["_parameters"].values() if each is not None}
    try:
        for module in modules:
            module["training"] = False
        with private_randomness(devices):
            yield
    finally:
        for module, training in zip(modules, flags, strict=True):
            module["training"] = training
        for owner, name, buffer in slots:
            owner[name] = buffer
        for buffer, before in zip(buffers, values, strict=True):
            buffer.copy_(before)
