"""The user's model together with the added heads."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ._errors import unknown
from ._heads import HeadInfo
from ._inputs import Inputs
from ._record import Record
from ._recorder import Recorder


class Network:
    """The model, its heads and its parameters, as regularizers see them.

    Attributes:
        root: Holds "model" and "added", the modules of the added heads.
        heads: Every head by name.
        layers: The layers whose outputs are recorded as features.
        trusted: Whether the model is known never to change a head's output in place.
        steps: The number of the training step, counted over all tasks and saved with them.
    """

    def __init__(self, root: Any, heads: dict[str, HeadInfo], layers: Iterable[str], *, trusted: bool) -> None:
        self.root: nn.ModuleDict = root
        self.model: nn.Module = root["model"]
        self.added: nn.ModuleDict = root["added"]
        self.heads, self.layers, self.trusted = heads, tuple(dict.fromkeys(layers)), trusted
        self.steps = 0
        for layer in self.layers:
            find_module(self.model, layer)
        self.recorder = Recorder(root, heads, self.layers, trusted=trusted)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recorder": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.recorder = Recorder(self.root, self.heads, self.layers, trusted=self.trusted)

    def on(self, root: nn.Module, heads: dict[str, HeadInfo] | None = None) -> Network:
        """A network like this one, on a copy of its `root`."""
        return Network(root, dict(self.heads if heads is None else heads), self.layers, trusted=self.trusted)

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Every parameter once, keyed like `cl.named_parameters()`."""
        return self.recorder.table.named()

    @property
    def device(self) -> torch.device:
        return self.recorder.table.device()

    @property
    def sharded(self) -> bool:
        """Whether FSDP has been applied."""
        return bool(self.recorder.table.sharded_modules())

    def settle(self) -> None:
        """FSDP leaves gathered copies in the modules after a pass. Put the real parameters back."""
        for module in self.recorder.table.sharded_modules():
            module.reshard()

    def run(self, inputs: Inputs, heads: Collection[str] | None = None) -> Record:
        """An extra forward pass, which does not take the place of the user's last one.

        With `heads`, other added heads are skipped. If one of them runs only in training, the train flags around it
        are raised, for the caller's `evaluating` to put back.
        """
        record = self.recorder.run(inputs, heads=heads)
        asleep = self.ancestors(name for name in heads or () if name not in record.raw_logits)
        for module in asleep:
            module.training = True
        return self.recorder.run(inputs, heads=heads) if asleep else record

    def module(self, head: str) -> nn.Module:
        """The module of a head."""
        info = self.head(head)
        return self.model.get_submodule(info.path) if info.origin == "model" else self.added[head]

    def head(self, name: str) -> HeadInfo:
        if name not in self.heads:
            raise unknown("head", name, self.heads)
        return self.heads[name]

    def shared_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters outside every head."""
        return self._parameters_outside(self.heads)

    def protected_parameters(self, ending: str) -> dict[str, nn.Parameter]:
        """The shared parameters and those of old heads, once the task of head `ending` is over."""
        new = [name for name, head in self.heads.items() if not head.consolidated and name != ending]
        # A head that is the whole model holds the shared layers too.
        return self._parameters_outside(name for name in new if self.module(name) is not self.model)

    def _parameters_outside(self, heads: Iterable[str]) -> dict[str, nn.Parameter]:
        inside = {parameter for head in heads for parameter in self.module(head).parameters()}
        return {name: parameter for name, parameter in self.parameters.items() if parameter not in inside}

    def ancestors(self, heads: Iterable[str]) -> set[nn.Module]:
        """The modules around `heads`. Their train flags decide whether a training-only head runs."""
        paths = [self.heads[head].path.split(".") for head in heads]
        return {self.model.get_submodule(".".join(path[:end])) for path in paths for end in range(len(path))}


def usual_layers(model: nn.Module, heads: Collection[HeadInfo], inside: str = "") -> Iterator[str]:
    """The largest modules with weights that lie outside every head, such as an encoder and a decoder."""
    places = [head.path for head in heads]
    for name, child in model.get_submodule(inside).named_children():
        path = f"{inside}.{name}".lstrip(".")
        if path in places or next(child.parameters(), None) is None:
            continue
        if type(child).forward is nn.Module.forward or any(place.startswith(f"{path}.") for place in places):
            yield from usual_layers(model, heads, path)
        else:
            yield path


def find_module(model: nn.Module, path: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if path not in modules:
        raise unknown("module", path, modules)
    module: nn.Module = modules[path]
    return module
