"""Quick access to a module's parameters, which every training step needs several times."""

from typing import Any

import torch
from torch import nn

from ._tensors import version


class ParameterTable:
    """Remembers where each parameter is kept, so it sees replaced ones without walking the modules."""

    def __init__(self, root: nn.Module) -> None:
        self._slots: list[tuple[str, dict[str, Any], str]] = []
        for name, _ in root.named_parameters():
            path, _separator, key = name.rpartition(".")
            self._slots.append((name, root.get_submodule(path)._parameters, key))

    def named(self) -> dict[str, nn.Parameter]:
        return {name: owner[key] for name, owner, key in self._slots}

    def device(self) -> torch.device:
        _, owner, key = self._slots[0]
        device: torch.device = owner[key].device
        return device

    def version(self) -> int:
        """A number that rises whenever a parameter is changed in place."""
        return sum(version(owner[key]) for _, owner, key in self._slots)
