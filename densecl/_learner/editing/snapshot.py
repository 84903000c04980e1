"""What `rollback` needs of the last `consolidate`. It copies nothing that the teacher or a steady penalty holds."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from densecl._capture.network import Network
from densecl._distributed.shards import whole
from densecl._heads.info import HeadInfo
from densecl._heads.surgery import Replacements
from densecl._importance.quadratic import Quadratic
from densecl._importance.state import PerWeight, State
from densecl._learner.editing.cutting import tensors_of
from densecl._learner.editing.following import holder, subject
from densecl._learner.regularizers import Regularizers
from densecl._teacher.teacher import Teacher


@dataclass(frozen=True)
class Snapshot:
    """A learner as it was when its last task ended. Its tensors are whole, and in the host's memory.

    Attributes:
        widths: The numbers of bands that the input had had, if it had been widened.
        current, steps, training: The learner's head, the step's number and the model's mode.
        weights: The parameters and buffers that the teacher lacks.
        states: For each regularizer, the part of its state that may change before the next task ends.
        grown: The parameters that have grown since. All of their state is in `states`.
        thawed: Those of them that were frozen until then.
        renamed: The present name of each of the teacher's tensors that has another, as after LoRA.
    """

    heads: dict[str, HeadInfo]
    widths: tuple[int, ...]
    current: str | None
    steps: int
    training: bool
    weights: dict[str, Tensor] = field(default_factory=dict)
    states: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    grown: tuple[str, ...] = ()
    thawed: tuple[str, ...] = ()
    renamed: dict[str, str] = field(default_factory=dict)

    @classmethod
    def take(
        cls, network: Network, regularizers: Regularizers, teacher: Teacher | None, current: str | None
    ) -> Snapshot:
        bands, taught = network.hooks.bands, tensors_of(teacher.network) if teacher else {}
        weights = {name: on_host(each) for name, each in _saved(network).items() if not _same(each, taught.get(name))}
        empty = cls(dict(network.heads), bands.widths if bands else (), current, network.steps, network.model.training)
        return dataclasses.replace(empty, weights=weights, states=empty.unsteady_states(regularizers))

    def all_weights(self, teacher: Teacher | None) -> dict[str, Tensor]:
        taught = tensors_of(teacher.network) if teacher else {}
        return {self.renamed.get(name, name): each for name, each in taught.items()} | self.weights

    def without_teacher(self, teacher: Teacher) -> Snapshot:
        weights = {name: on_host(each) for name, each in self.all_weights(teacher).items()}
        return dataclasses.replace(self, weights=weights, renamed={})

    def is_steady(self, regularizers: Regularizers, name: str, key: str) -> bool:
        """Whether a tensor of state stays as it is until the next task ends, and so needs no copy."""
        own = holder(regularizers, name, key)
        if subject(key) in self.grown or isinstance(own, PerWeight):
            return False
        learns = regularizers[name].watches_training or name in regularizers.implementing("before_step", "after_step")
        return isinstance(own, Quadratic) or (not learns and (isinstance(own, State) or is_per_weight(key)))

    def unsteady_states(self, regularizers: Regularizers) -> dict[str, dict[str, Tensor]]:
        """Copies of all that is not steady in the regularizers as they are now."""
        return {
            name: {
                key: on_host(each)
                for key, each in regularizers.state_of(name).items()
                if not self.is_steady(regularizers, name, key)
            }
            for name in regularizers
        }

    def restore_states(self, regularizers: Regularizers, device: torch.device) -> None:
        for name in regularizers:
            now, then = regularizers.state_of(name), self.states.get(name, {})
            steady = {key: each for key, each in now.items() if self.is_steady(regularizers, name, key)}
            if then or len(steady) < len(now):
                regularizers.load_state(name, steady | {key: each.to(device, copy=True) for key, each in then.items()})

    def restored(self, regularizers: Regularizers) -> Snapshot:
        """After a rollback, nothing has grown."""
        fresh = dataclasses.replace(self, grown=(), thawed=())
        return dataclasses.replace(fresh, states=fresh.unsteady_states(regularizers))

    def before_growth(self, network: Network, regularizers: Regularizers, replacements: Replacements) -> Snapshot:
        """Keep the grown parameters' state, which has yet to follow them. Cutting it back need not be exact."""
        names = {parameter: name for name, parameter in network.parameters.items()}
        grown = {names[new.parameter]: old for old, new in replacements.items()}
        thawed = [name for name, old in grown.items() if network.parameters[name].requires_grad > old.requires_grad]
        states = {
            name: self.states.get(name, {})
            | {
                key: on_host(each)
                for key, each in regularizers.state_of(name).items()
                if subject(key) in grown and self.is_steady(regularizers, name, key)
            }
            for name in regularizers
        }
        return dataclasses.replace(
            self, states=states, grown=_union(self.grown, grown), thawed=_union(self.thawed, thawed)
        )

    def following(self, network: Network, teacher: Teacher | None, renamed: Mapping[str, str]) -> Snapshot:
        """The model's modules may have been wrapped. What that added, as LoRA does, is kept as it starts."""

        def new(key: str) -> str:
            return key.removesuffix(subject(key)) + renamed.get(subject(key), subject(key))

        taught = tensors_of(teacher.network) if teacher else {}
        moved = dataclasses.replace(
            self,
            weights={new(name): each for name, each in self.weights.items()},
            states={name: {new(key): each for key, each in state.items()} for name, state in self.states.items()},
            grown=tuple(map(new, self.grown)),
            thawed=tuple(map(new, self.thawed)),
            renamed={name: now for name in taught if (now := new(self.renamed.get(name, name))) != name},
        )
        known = moved.all_weights(teacher)
        fresh = {
            name: each for name, each in _saved(network).items() if name.startswith("model.") and name not in known
        }
        return dataclasses.replace(moved, weights=moved.weights | {name: on_host(each) for name, each in fresh.items()})


def is_per_weight(key: str) -> bool:
    return "/" in key and subject(key).startswith(("model.", "added."))


def on_host(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return whole(tensor).detach().to("cpu", copy=True)


def _saved(network: Network) -> dict[str, Tensor]:
    """Without the buffers that a checkpoint leaves out, such as caches."""
    names = network.root.state_dict().keys() | network.parameters.keys()
    return {name: each for name, each in tensors_of(network).items() if name in names}


def _same(live: Tensor, taught: Tensor | None) -> bool:
    return taught is not None and taught.dtype == live.dtype and torch.equal(whole(live), taught.to(live.device))


def _union(first: Collection[str], second: Collection[str]) -> tuple[str, ...]:
    return tuple(sorted({*first, *second}))
