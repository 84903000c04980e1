"""The way in."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError, check_choice, check_number
from densecl._compat import uncompiled
from densecl._heads.declaring import HeadSpec, find_heads
from densecl._learner.learner import Learner
from densecl._learner.options import Selection
from densecl._learner.regularizers import Regularizers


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
        heads: Each prediction's name, with a dotted path, a submodule or a `Head`. Left out, the model's prediction
            is the head "main".
        regularizers: Names, instances, or a mapping from name to options. Left out, densecl chooses, and `print(cl)`
            says what and why.
        norm: "frozen", the default, keeps old BatchNorm layers on their stored statistics after `consolidate`. With
            "live" they go on updating.
        balance: Makes `cl.loss` return balance · penalty + (1 − balance) · supervised loss.
        trained: False for a model that has no task to keep yet, and learns its first one in this learner.

    Returns:
        The learner, which the rest of the API hangs on.

    Raises:
        DenseCLError: If the model cannot take hooks, or a head, a regularizer or an option is unknown.

    Example:
        >>> cl = densecl.wrap(model, {"street": "head"}, {"ewc": {"strength": 500}})
    """
    entry, model = model, _innermost(model)
    _check_model(model)
    if norm is not None:
        check_choice("norm", norm, ("frozen", "live"))
    if balance is not None:
        check_number("balance", balance, 0, 1)
    chosen = Regularizers(regularizers)
    root = nn.ModuleDict({"model": model, "added": nn.ModuleDict()})
    network = Network(root, find_heads(model, heads), named=heads is not None)
    chosen.bind(network)
    stated = {name: value for name, value in {"norm": norm, "balance": balance}.items() if value is not None}
    return Learner(network, chosen, entry, stated, trained=trained)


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
