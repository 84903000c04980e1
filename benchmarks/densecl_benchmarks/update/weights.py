"""Loading the weight files that training scripts write, without running any code in them."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from densecl import DenseCLError

LIKELIEST = "", "state_dict", "model", "model_state_dict"  # before an EMA's weights, say


class _Inert:
    """Stands in for every class and function that a checkpoint names beside its tensors, such as its settings."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _stand_in(name: str) -> Any:
    """torch fills only plain dictionaries with items, so one takes the place of any other kind."""
    if name.lower().endswith("dict") and not name.startswith("builtins."):
        return type("Items", (), {"__new__": lambda *args, **kwargs: OrderedDict()})
    return type("Inert", (_Inert,), {})


def is_learner(path: Path) -> bool:
    """Whether `cl.save` wrote it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "densecl.manifest" in file.keys()  # noqa: SIM118 - not a dict
    except OSError, safetensors.SafetensorError:
        return False


def load_weights(model: nn.Module, path: Path) -> None:
    """The weights may lie under a key such as "state_dict", and behind a prefix such as "module."."""
    own = model.state_dict()
    places = sorted(_states(_read(path)), key=lambda each: (*LIKELIEST, each[0]).index(each[0]))
    found = [below for _, state in places for below in _without_prefix(state, own)]
    if not found:
        raise DenseCLError(
            f"{path} holds no weights by name. If it is a whole pickled model, save its state_dict() instead."
        )
    state = min(found, key=lambda each: len(_problems(each, own)))
    if problems := _problems(state, own):
        more = f"; and {len(problems) - 3} more" if problems[3:] else ""
        raise DenseCLError(f"The weights in {path} do not fit the model: {'; '.join(problems[:3])}{more}.")
    model.load_state_dict(state, strict=False)


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            is_archive = file.read(2) == b"PK"
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in foreign]):
            return torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise DenseCLError(f"Could not read {path}: {error.strerror or error}.") from error
    except Exception as error:  # each format has errors of its own
        raise DenseCLError(
            f"{path} is damaged, or cannot be loaded without running code in it ({type(error).__name__}). "
            "Save the model's state_dict() alone."
        ) from error


def _states(saved: Any, name: str = "") -> Iterator[tuple[str, dict[str, Tensor]]]:
    if isinstance(saved, Mapping):
        named = {key: value for key, value in saved.items() if isinstance(key, str)}
        if tensors := {key.replace("_orig_mod.", ""): each for key, each in named.items() if isinstance(each, Tensor)}:
            yield name, tensors
        for key, value in named.items() if name.count("/") < 3 else ():
            yield from _states(value, f"{name}/{key}".removeprefix("/"))


def _without_prefix(state: dict[str, Tensor], own: Mapping[str, Any]) -> Iterator[dict[str, Tensor]]:
    first = next(iter(own), "")
    prefixes = {key.removesuffix(first) for key in state if key.endswith(f".{first}")}
    for prefix in ["", *sorted(prefixes, key=lambda each: ("ema" in each, each))]:
        yield {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}


def _problems(state: dict[str, Tensor], own: Mapping[str, Any]) -> list[str]:
    tensors = {name: each for name, each in own.items() if isinstance(each, Tensor)}
    covered = {tensors[name].data_ptr() for name in tensors.keys() & state.keys()}  # tied weights are stored once
    problems = [
        f"{name} is {tuple(state[name].shape)} there and {tuple(each.shape)} here"
        for name, each in tensors.items()
        if name in state and state[name].shape != each.shape
    ]
    needed = (name for name, each in tensors.items() if each.data_ptr() not in covered)
    problems += [f"{name} is missing" for name in needed if not name.endswith("num_batches_tracked")]
    return problems + [f"{name} is not in the model" for name in state if name not in own]
