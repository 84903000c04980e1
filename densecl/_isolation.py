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
    flags = [(module, module.training) for module in root.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in root.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        for module, _ in flags:
            module.training = False  # not eval(), which some layers override to change their weights
        with private_randomness(parameter.device for parameter in root.parameters()):
            yield
    finally:
        for module, training in flags:
            module.training = training
        for module, name, buffer, values in buffers:
            module._buffers[name] = buffer
            buffer.data.copy_(values)  # .data: a graph that is still to be backpropagated stays valid
