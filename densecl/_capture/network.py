"""The user's model together with the added heads."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from densecl._capture.captured_pass import CapturedPass
from densecl._capture.model_hooks import ModelHooks
from densecl._common.errors import DenseCLError, unknown
from densecl._common.inputs import Inputs
from densecl._heads.corrections import new_parameters
from densecl._heads.declaring import find_module
from densecl._heads.info import HeadInfo, WeightChange
from densecl._heads.kinds.base import VOID
from densecl._heads.stem import Bands
from densecl._heads.tracing.layout import UNKNOWN, stated_layout
from densecl._heads.tracing.survey import survey
from densecl._heads.tracing.trace import is_inside
from densecl._isolation.copying import plain_copy
from densecl._isolation.side_effects import flagged
from densecl._plugins.registry import registry

ATTEMPTS = 3  # at a survey. One may fail through no fault of the model's, on a wrong input.

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Network:
    """The model, its heads and its parameters, as regularizers see them in `self.network`.

    Attributes:
        root: Holds "model" and "added", the modules of the added heads.
        heads: Every head by name.
        named: Whether the user gave the heads to `wrap`.
        layers: The layers whose outputs are recorded as features.
        steps: The number of the training step, counted over all tasks and saved with them.
        seed: Of densecl's own random draws, which leave the global generators alone. It is saved too.
        checksum: Of the protected weights, as they were when the last task ended.
        listener: Gives the function to tell of new heads' places, and of parameters' new names.
    """

    def __init__(
        self, root: Any, heads: dict[str, HeadInfo], layers: Iterable[str] = (), *, named: bool = True
    ) -> None:
        self.root: nn.ModuleDict = root
        self.model: nn.Module = root["model"]
        self.added: nn.ModuleDict = root["added"]
        self.heads, self.named = heads, named
        self.steps, self.seed = 0, torch.initial_seed() % 2**31
        self.checksum: int | None = None
        self._attempts, self._guessed = ATTEMPTS, False
        self._asleep: set[str] = set()
        self._start(tuple(dict.fromkeys(layers)), None, None)

    def _start(self, layers: tuple[str, ...], outline: Inputs | None, bands: Bands | None) -> None:
        self.listener: Callable[[], Callable[[dict[str, str]], None] | None] = lambda: None
        self.hooks = ModelHooks(self.root, self.heads, layers, weakref.WeakMethod(self._before_pass))
        self.hooks.outline, self.hooks.bands = outline, bands
        self._changes: tuple[object, dict[str, tuple[WeightChange, list[str]]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        hooks = self.layers, self.hooks.outline, self.hooks.bands
        return vars(self) | {"hooks": hooks, "listener": None, "_changes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(*state["hooks"])

    def on(self, root: nn.Module, heads: dict[str, HeadInfo] | None = None) -> Network:
        """A network like this one, on a copy of its `root`."""
        other = Network(root, dict(self.heads if heads is None else heads), self.layers, named=self.named)
        other.steps, other.seed = self.steps, self.seed
        other.hooks.outline, other.hooks.bands = self.hooks.outline, self.hooks.bands
        return other

    @property
    def layers(self) -> tuple[str, ...]:
        return self.hooks.layers

    def watch_layers(self, layers: Iterable[str]) -> None:
        wanted = tuple(dict.fromkeys(layers))
        if wanted != self.layers:
            for layer in wanted:
                find_module(self.model, layer)
            self.hooks.layers = wanted
            self.hooks.refresh()

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Every parameter once, keyed like `cl.named_parameters()`."""
        return self.hooks.table.named()

    @property
    def weight(self) -> Tensor:
        """One that shows the device and the float type."""
        return next(each for each in self.parameters.values() if each.is_floating_point())

    @property
    def device(self) -> torch.device:
        return self.hooks.table.device()

    @property
    def sharded(self) -> bool:
        """Whether FSDP has been applied."""
        return bool(self.hooks.table.sharded_modules())

    @property
    def shares_batches(self) -> bool:
        """Whether the last training pass ran under DDP or FSDP."""
        return self.hooks.parallel

    @property
    def autocast(self) -> torch.dtype | None:
        """The autocast type of the last training pass."""
        return self.hooks.autocast

    def settle(self) -> None:
        """FSDP leaves gathered copies in the modules after a pass. Put the real parameters back."""
        for module in self.hooks.table.sharded_modules():
            module.reshard()

    @property
    def surveyed(self) -> bool:
        """Whether a run has shown how each of the model's own heads is built."""
        return all(head.surveyed or head.origin != "model" for head in self.heads.values())

    def follow_model(self) -> None:
        """Notice modules that have been replaced or wrapped, as by LoRA or convert_sync_batchnorm."""
        if not self.hooks.is_stale():
            return
        before, modules = self.parameters, dict(self.model.named_modules(remove_duplicate=False))
        for name, head in self.heads.items():
            if head.origin == "model":
                found = head.found or head.path not in modules
                path = head.path if head.path in modules else ""
                layout = stated_layout(self.model, path) or UNKNOWN
                changes: Any = {"path": path, "layout": layout, "found": found, "rest": (), "levels": ()}
                self.heads[name] = dataclasses.replace(head, surveyed=False, **changes)
        self._attempts = ATTEMPTS
        self.hooks.refresh()
        now = {parameter: name for name, parameter in self.parameters.items()}
        self._tell({name: now[each] for name, each in before.items() if now.get(each, name) != name})

    def survey(self, inputs: Inputs | None = None) -> None:
        """Run a copy of the model, unless that is done: on `inputs`, or else on a made-up image."""
        inputs = self.fitted(inputs) if inputs else (None if self.surveyed else self._made_up())
        if self.surveyed or not self._attempts or (inputs is None and self._guessed):
            return
        with torch.inference_mode(False), torch.autocast(self.device.type, enabled=self._casts(inputs)):
            found = survey(plain_copy(self.model) if self.sharded else self.model, self.heads, inputs)
        self._attempts, self._guessed = self._attempts - (inputs is not None), self._guessed or inputs is None
        if found:
            places = {self.heads[name].path: head.path for name, head in found[0].items()}
            for name, head in self.heads.items():
                self.heads[name] = found[0].get(name) or dataclasses.replace(head, path=places[head.path])
            self.hooks.outline = self.hooks.outline or found[1].outline()
            self.hooks.refresh()
            self._tell({})

    def _casts(self, inputs: Inputs | None) -> bool:
        """Whether the model may need the caller's autocast to take these inputs."""
        kinds = {each.dtype for each in inputs.tensors if each.is_floating_point()} if inputs else set()
        return torch.is_autocast_enabled(self.device.type) and bool(kinds - {self.weight.dtype})

    def example(self) -> Inputs | None:
        """A made-up input like those that the model has been given, or None if none is known."""
        if self.hooks.outline is None and not self._guessed:
            self._guessed = True
            found = survey(plain_copy(self.model) if self.sharded else self.model, {}, None)
            self.hooks.outline = found[1].outline() if found else None
        return self._made_up()

    def fitted(self, inputs: Inputs) -> Inputs:
        """`inputs` with as many bands as this network takes."""
        return self.hooks.bands.fitted(inputs) if self.hooks.bands else inputs

    def _made_up(self) -> Inputs | None:
        return self.hooks.outline and self.fitted(self.hooks.outline.filled(self.weight))

    def _before_pass(self, inputs: Inputs, *, users: bool) -> None:
        if users:
            self.follow_model()
        if not self.surveyed and not self.sharded:  # FSDP is in the middle of a pass, so that has to wait
            self.survey(inputs)

    def _tell(self, renamed: dict[str, str]) -> None:
        if listener := self.listener():
            listener(renamed)

    def located(self, name: str) -> HeadInfo:
        """The head, for a change that needs to know its layers."""
        self.survey()
        head = self.head(name)
        if head.found and not head.surveyed:
            raise DenseCLError(
                f"densecl finds head {name!r} by running the model, and could not make up an input that it takes. "
                "Run one batch through the model first, or name the last layer in wrap(heads=...)."
            )
        return head

    def see_target(self, name: str, target: Tensor) -> HeadInfo:
        """The head. One channel of bare values may be a depth or a binary mask, so its first target settles that."""
        head = self.head(name)
        if head.assumed and head.channels == 1 and head.kind == "regression" and (target != 0).any():
            binary = ((target == 0) | (target == 1) | (target == VOID)).all()
            self.heads[name] = dataclasses.replace(head, kind="multilabel" if binary else head.kind, assumed=False)
        return self.heads[name]

    def run(self, inputs: Inputs, heads: Collection[str] | None = None) -> CapturedPass:
        """An extra forward pass, which does not take the place of the user's last one.

        With `heads`, other added heads are skipped, and one of them that runs only in training is made to run.
        """
        if self._asleep.isdisjoint(heads or ()):
            captured = self.hooks.run(inputs, heads=heads)
            if not (asleep := {name for name in heads or () if name not in captured.predictions}):
                return captured
            self._asleep |= asleep
        with self.awake():
            return self.hooks.run(inputs, heads=heads)

    def awake(self, wanted: bool = True) -> contextlib.AbstractContextManager[None]:
        """Train mode for just the modules around the heads, whose flags decide which heads and levels run."""
        paths = [path.split(".") for head in self.heads.values() for path in (head.path, *head.levels)]
        around = {".".join(path[:end]) for path in paths for end in range(len(path))}
        return flagged(map(self.model.get_submodule, around if wanted else ()), training=True)

    def module(self, head: str) -> nn.Module:
        """The module of a head."""
        info = self.head(head)
        return self.model.get_submodule(info.path) if info.origin == "model" else self.added[head]

    def head(self, name: str) -> HeadInfo:
        """The head of that name, or an error that lists the heads."""
        if name not in self.heads:
            raise unknown("head", name, self.heads)
        return self.heads[name]

    def weight_changes(self) -> dict[str, tuple[WeightChange, list[str]]]:
        """By a weight's name: what an adapter such as LoRA adds to it, and the names of the adapter's parameters."""
        if self._changes is None or self._changes[0] is not self.hooks.table:
            names = {parameter: name for name, parameter in self.parameters.items()}
            changes = (registry().call("densecl_weight_change", module=each) or () for each in self.model.modules())
            found = {
                names[change.weight]: (change, [names[each] for each in change.parameters])
                for change in itertools.chain.from_iterable(changes)
                if change.weight in names
            }
            self._changes = self.hooks.table, found
        return self._changes[1]

    def shared_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters outside every head."""
        whole = [name for name, head in self.heads.items() if head.found and not head.path]
        outside = self._parameters_outside(self.heads.keys() - whole)
        return {name: each for name, each in outside.items() if not name.startswith("added.")}

    def new_parameters(self) -> set[nn.Parameter]:
        """Those of the modules that have been added for tasks that have not ended."""
        return new_parameters(self.added, self.heads)

    def protected_parameters(self, ending: str | None = None) -> dict[str, nn.Parameter]:
        """The shared parameters and those of old heads, once the task of head `ending` is over."""
        new = [name for name, head in self.heads.items() if not head.consolidated and name != ending]
        # A head that is the whole model holds the shared layers too.
        return self._parameters_outside(name for name in new if self.module(name) is not self.model)

    def protected_checksum(self) -> int | None:
        """The sum of the protected weights' bits. Unlike a version counter, it sees edits through `.data`."""
        if self.sharded:
            return None
        weights = [each.detach() for each in self.protected_parameters().values() if each.itemsize in BITS]
        sums = [each.view(BITS[each.itemsize]).sum().to(self.device) for each in weights]
        return int(torch.stack(sums).sum()) if sums else None

    def _parameters_outside(self, heads: Iterable[str]) -> dict[str, nn.Parameter]:
        inside = {parameter for head in heads for parameter in self.module(head).parameters()}
        return {name: parameter for name, parameter in self.parameters.items() if parameter not in inside}


def usual_layers(model: nn.Module, heads: Collection[HeadInfo], inside: str = "") -> Iterator[str]:
    """The largest modules with weights that lie outside every head, such as an encoder and a decoder."""
    places = [path for head in heads for path in head.places]
    for name, child in model.get_submodule(inside).named_children():
        path = f"{inside}.{name}".lstrip(".")
        if path in places or next(child.parameters(), None) is None:
            continue
        if type(child).forward is nn.Module.forward or any(is_inside(place, path) for place in places):
            yield from usual_layers(model, heads, path)
        else:
            yield path
