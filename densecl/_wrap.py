"""The way in."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ._compat import uncompiled
from ._editing import HeadSpec, find_heads
from ._errors import DenseCLError, check_choice, check_number
from ._learner import Learner
from ._methods import Methods, Selection
from ._network import Network, usual_layers
from ._registry import registry


def wrap(
    model: nn.Module,
    heads: Mapping[str, HeadSpec] | None = None,
    regularizers: Selection | None = ("distill", "ewc"),
    *,
    norm: Literal["frozen", "live"] = "frozen",
    balance: float | None = None,
) -> Learner:
    """Prepare a trained model to learn more. Its class, return value and `state_dict` keys stay as they are.

    Args:
        model: Any module. It may be compiled, sharded or inside DistributedDataParallel.
        heads: Name → dotted path, submodule or `Head`. Left out, an adapter finds the head and names it "main".
        regularizers: Names, instances, or a mapping from name to options.
        norm: Whether old BatchNorm layers keep their statistics after `consolidate`, or go on updating them.
        balance: Makes `cl.loss` return balance · penalty + (1 − balance) · supervised loss.
    """
    entry, model = model, _innermost(model)
    _check_model(model)
    check_choice("norm", norm, ("frozen", "live"))
    if balance is not None:
        check_number("balance", balance, 0, 1)
    methods = Methods(regularizers)
    known = registry().first("densecl_find_head", model=model)
    found = find_heads(model, heads, known)
    for regularizer in methods.values():
        if regularizer.needs_features and not regularizer.layers:
            regularizer.layers = tuple(usual_layers(model, found.values()))
    layers = [layer for regularizer in methods.values() for layer in regularizer.layers]
    root = nn.ModuleDict({"model": model, "added": nn.ModuleDict()})
    network = Network(root, found, layers, trusted=known is not None)
    for regularizer in methods.values():
        regularizer.network = network
    return Learner(network, methods, entry, norm=norm, balance=balance)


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
