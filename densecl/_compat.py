"""Every private name of torch that densecl uses. If a new torch drops one, this is the file to mend."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as Normalisation
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "BatchNorm",
    "Convolution",
    "Dropout",
    "Normalisation",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

COMPILED_PREFIX = "_orig_mod."

# torch 2.16 dropped this decorator, and MONAI 1.6 cannot be imported without it. It matters only to TorchScript.
if not hasattr(torch.jit, "interface") and importlib.util.find_spec("monai"):
    vars(torch.jit)["interface"] = lambda interface: interface


def version(tensor: Tensor) -> int:
    """How often `tensor` has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def viewed(tensor: Tensor) -> Tensor | None:
    """The tensor that `tensor` is a view of."""
    return tensor._base


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def writes_grad() -> bool:
    """Whether the running backward pass is a `backward()` without inputs=, and not `autograd.grad`."""
    return bool(torch.autograd._is_checkpoint_valid())


def in_custom_function() -> bool:
    """Tell a reentrant checkpoint from a plain no_grad: only the first turns forward-mode AD off too."""
    return not torch._C._is_fwd_grad_enabled()  # type: ignore[attr-defined]


def outside_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """What the block saves for the backward pass is kept as it is, and no activation checkpoint counts it."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:  # type: ignore[attr-defined]
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def remove_mode(mode: object) -> None:
    """Take a TorchFunctionMode off this thread's stack, wherever in it that is."""
    stack = [torch.overrides._pop_mode() for _ in torch.overrides._get_current_function_mode_stack()]
    for each in reversed(stack):
        if each is not mode:
            torch.overrides._push_mode(each)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The very dict in which `module` keeps its parameters."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """Those that run before `module` and after it, by handle."""
    return {**module._forward_pre_hooks, **module._forward_hooks}


def remove_forward_hook(module: nn.Module, handle: int) -> None:
    for name, table in vars(module).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
            table.pop(handle, None)


def uncompiled(compiled: Any) -> Any:
    """The module or function that `torch.compile` was given. Anything else passes through."""
    if isinstance(compiled, nn.Module):
        return own_modules(compiled).get(COMPILED_PREFIX[:-1], compiled)
    return getattr(compiled, "_torchdynamo_orig_callable", compiled)


def is_replica(module: nn.Module) -> bool:
    """Whether nn.DataParallel made it."""
    return bool(vars(module).get("_is_replica"))


def convolution_forward(kind: Any) -> tuple[Any, Any]:
    """The two methods that a subclass of a convolution may have changed."""
    return kind.forward, getattr(kind, "_conv_forward", None)


def pack_weight(weight: Tensor, settings: tuple[Any, ...], shape: torch.Size) -> Any:
    """In oneDNN's own arrangement for inputs of that shape."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *settings, shape)


def packed_convolution(images: Tensor, weight: Any, bias: Tensor | None, settings: tuple[Any, ...]) -> Any:
    return torch.ops.mkldnn._convolution_pointwise(images, weight, bias, *settings, "none", [], "")


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward pass is running, or None."""
    return DistributedDataParallel._get_active_ddp_module()


def ddp_parameters(ddp: Any) -> set[nn.Parameter]:
    """Those that the module had when DDP was applied."""
    return set(ddp._module_parameters)


def shard_of(tensor: Any) -> Any:
    """Unlike a DTensor's `to_local`, this is outside autograd."""
    return tensor._local_tensor


def fsdp_units(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that `fully_shard` has been applied to."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def fsdp_groups(units: list[Any]) -> list[Any]:
    return [group for unit in units for group in unit._get_fsdp_state()._fsdp_param_groups]


def fsdp_originals(units: list[Any]) -> dict[int, nn.Parameter]:
    """During a step FSDP puts gathered copies into the modules. This gives the real parameter for each one's id."""
    parameters = (each for group in fsdp_groups(units) for each in group.fsdp_params)
    return {id(each._unsharded_param): each.sharded_param for each in parameters if hasattr(each, "_unsharded_param")}


@contextlib.contextmanager
def without_fsdp(root: nn.Module) -> Iterator[None]:
    """For the length of the block, `root` has its own classes and nothing of FSDP's, so that it can be copied."""
    managed = [module for module in root.modules() if "_is_fsdp_managed_module" in vars(module)]
    before = [(module, type(module), vars(module)) for module in dict.fromkeys(managed + fsdp_units(root.modules()))]
    try:
        for module, cls, attributes in before:
            module.__class__ = cls.__bases__[1] if fsdp_units([module]) else cls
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
