"""Modules that `fully_shard` has been applied to."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ._ranks import take_from_first_rank


def units(modules: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def _groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def originals(sharded: list[Any]) -> dict[int, nn.Parameter]:
    """During a step FSDP puts gathered copies into the modules. This gives the real parameter for each one's id."""
    parameters = (each for unit in sharded for group in _groups(unit) for each in group.fsdp_params)
    return {id(each._unsharded_param): each.sharded_param for each in parameters if hasattr(each, "_unsharded_param")}


def shard_like(module: nn.Module, sharded: list[Any]) -> None:
    """An optimizer cannot mix sharded and plain parameters, so an added head is sharded like the model."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    group = next(group for unit in sharded for group in _groups(unit))
    # In its own type, whatever the model's: BatchNorm cannot take cast weights beside its uncast statistics.
    precision = MixedPrecisionPolicy(next((weight.dtype for weight in module.parameters()), None))
    take_from_first_rank([*module.parameters(), *module.buffers()])
    fully_shard(module, mesh=group.mesh_info.mesh, mp_policy=precision, offload_policy=group.offload_policy)


@contextlib.contextmanager
def disguised(root: nn.Module) -> Iterator[None]:
    """For the length of the block, `root` has its own classes and nothing of FSDP's, so that it can be copied."""
    managed = [module for module in root.modules() if "_is_fsdp_managed_module" in vars(module)]
    before = [(module, type(module), vars(module)) for module in dict.fromkeys(managed + units(root.modules()))]
    try:
        for module, cls, attributes in before:
            module.__class__ = cls.__bases__[1] if units([module]) else cls
            module.__dict__ = {
                name: _users_hooks(value) if name.endswith("_hooks") else value
                for name, value in attributes.items()
                if "fsdp" not in name and not name.startswith("__composable_api")
            }
        yield
    finally:
        for module, cls, attributes in before:
            module.__class__, module.__dict__ = cls, attributes


def _users_hooks(hooks: Any) -> Any:
    def is_fsdps(hook: Any) -> bool:
        return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")

    return type(hooks)((key, hook) for key, hook in hooks.items() if not is_fsdps(hook))
