"""The way in."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ._compat import uncompiled
from ._editing import HeadSpec, find_heads
from ._errors import DenseCLError, check_choice, check_number
from ._learner import Learner
from ._methods import Methods, Selection
from ._network import Network


def wrap(
    model: nn.Module,
    heads: Mapping[str, HeadSpec] | None = None,
    regularizers: Selection | EllipsisType | None = ...,
    *,
    norm: Literal["frozen", "live"] | None = None,
    balance: float | None = None,
    trained: bool = True,
) -> Learner:
    """Prepare a trained model to learn more. Its class, return value and `state_dict` keys stay as they are.

    Args:
        model: Any module. It may be compiled, sharded or inside DistributedDataParallel.
        heads: Name → dotted path, submodule or `Head`. Left out, the model's prediction is the head "main".
        regularizers: Names, instances, or a mapping from name to options. Left out, they are "distill" and "ewc".
        norm: Whether old BatchNorm layers keep their statistics after `consolidate` (the default), or go on updating.
        balance: Makes `cl.loss` return balance · penalty + (1 − balance) · supervised loss.
        trained: False for a model that has no task to keep yet, and learns its first one in this learner.
    """
    entry, model = model, _innermost(model)
    _check_model(model)
    if norm is not None:
        check_choice("norm", norm, ("frozen", "live"))
    if balance is not None:
        check_number("balance", balance, 0, 1)
    methods = Methods(regularizers)
    root = nn.ModuleDict({"model": model, "added": nn.ModuleDict()})
    network = Network(root, find_heads(model, heads), named=heads is not None)
    network.watch_layers(methods.layers(network))
    for regularizer in methods.values():
        regularizer.network = network
    stated = {name: value for name, value in {"norm": norm, "balance": balance}.items() if value is not None}
    return Learner(network, methods, entry, stated, trained=trained)


def _innermost(model: Any) -> Any:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _innermost(model.module)
    return model if uncompiled(model) is model else _innermost(uncompiled(model))


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise DenseCLError(f"wrap takes a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, Learner):
        raise DenseCLError("This is a Learner already. Keep using it, or wrap its .unwrap().")
    if isinstance(model, nn.DataParallel):
        raise DenseCLError(
            "nn.DataParallel hides the batch. Wrap the plain model, then use DistributedDataParallel (DDP)."
        )
    if type(model).__name__ == "FullyShardedDataParallel":
        raise DenseCLError("FullyShardedDataParallel (FSDP1) flattens the parameters. Use fully_shard (FSDP2).")
    if isinstance(model, torch.jit.ScriptModule):
        raise DenseCLError("A TorchScript module runs no hooks. Wrap the module that it was made from.")
    parameters = list(model.parameters())
    if not parameters:
        raise DenseCLError("The model has no parameters, so there is nothing to protect.")
    if any(map(is_lazy, parameters)):
        raise DenseCLError("The model has lazy layers without weights. Run it once, or load its weights, before wrap.")
