"""Quick access to a module's parameters, which every training step needs several times."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from densecl._compat import fsdp_originals, fsdp_units, own_parameters, version
from densecl._distributed.ranks import is_distributed


class ParameterTable:
    """Remembers where each parameter is kept, so it sees replaced ones without walking the modules.

    Attributes:
        outer: Gives the learner, if there is one. FSDP may have been applied to that.
    """

    def __init__(self, root: nn.Module, outer: Callable[[], Any]) -> None:
        self.outer, self._modules = outer, list(root.modules())
        self._slots: list[tuple[str, dict[str, Any], str]] = []
        for name, _ in root.named_parameters():
            path, _separator, key = name.rpartition(".")
            self._slots.append((name, own_parameters(root.get_submodule(path)), key))

    def sharded_modules(self) -> list[Any]:
        return fsdp_units([self.outer(), *self._modules]) if is_distributed() else []

    def named(self) -> dict[str, nn.Parameter]:
        found = {name: owner[key] for name, owner, key in self._slots}
        if sharded := self.sharded_modules():
            originals = fsdp_originals(sharded)
            return {name: originals.get(id(each), each) for name, each in found.items()}
        return found

    def device(self) -> torch.device:
        _, owner, key = self._slots[0]
        device: torch.device = owner[key].device
        return device

    def version(self) -> int:
        """A number that rises whenever a parameter is changed in place."""
        return sum(map(version, self.named().values()))
