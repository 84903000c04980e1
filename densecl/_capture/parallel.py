"""A training pass under DistributedDataParallel or FSDP2.

Both watch only what the wrapped module returns, and only the parameters that it had when they were built. But a
loss may reach the weights through a recorded score, an added head or a penalty. This module closes those gaps.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import queue_callback
from torch.utils.weak import WeakIdKeyDictionary

from densecl._capture.parameters import ParameterTable
from densecl._common.errors import DenseCLError
from densecl._compat import ddp_parameters, fsdp_groups, running_ddp, tree_leaves, writes_grad
from densecl._distributed.ranks import add_up, take_from_first_rank
from densecl._distributed.shards import is_sharded

_equal_on_all_ranks = WeakIdKeyDictionary()


class ParallelPass:
    """`group` is the process group that shares the batch. None is the default one."""

    def __init__(self, ddp: Any = None, outside: Collection[nn.Parameter] = (), *, alone: bool = False) -> None:
        self.group = ddp and ddp.process_group
        self._ends: list[Tensor] = []
        self._spent = _Flag()
        syncs = ddp is None or ddp.require_backward_grad_sync
        self._average = _Average(list(outside), self.group) if outside and syncs else None
        searches = ddp and syncs and alone and ddp.find_unused_parameters and not ddp.static_graph
        self._reducer = ddp.reducer if searches else None

    def reach(self, outputs: Any) -> None:
        """Note tensors that DDP or FSDP may be waiting on."""
        for tensor in tree_leaves(outputs):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                self._ends.append(tensor)
                tensor.register_hook(self._spent)
                if self._average:
                    tensor.register_hook(self._average)

    @property
    def is_spent(self) -> bool:
        """Whether a backward pass has been through it."""
        return self._spent.raised

    def tied(self, value: Tensor) -> Tensor:
        """`value`, whose backward pass also visits every end of this pass, with no gradient and so at no cost."""
        result: Tensor = _Tie.apply(value, *self._ends)
        return result

    def announce(self, loss: Tensor) -> None:
        """Make DDP look for unused parameters again, now that the penalty is part of the graph."""
        if self._reducer and running_ddp() is None:
            self._reducer.prepare_for_backward([loss])


def begin_parallel_pass(table: ParameterTable, added: nn.Module, *, sharded: bool) -> ParallelPass | None:
    """None unless the training pass that starts now is one rank's part of a step."""
    ddp = running_ddp()
    if not (ddp or sharded):
        return None
    parameters = table.named().values()
    known = ddp_parameters(ddp) if ddp else set()
    if ddp and not known.issubset(ddp.parameters()):
        raise DenseCLError(
            "A head has grown, shrunk or gone since DistributedDataParallel was applied. Apply it again afterwards."
        )
    outside = [each for each in parameters if each.requires_grad and each not in known and not is_sharded(each)]
    group = ddp and ddp.process_group
    take_from_first_rank((each for each in outside if each not in _equal_on_all_ranks), group)
    _equal_on_all_ranks.update(dict.fromkeys(outside))
    if outside and ddp and ddp.broadcast_buffers:
        take_from_first_rank(added.buffers(), group)
    return ParallelPass(ddp, outside, alone=known.issubset(parameters))


def shard_like(module: nn.Module, units: list[Any]) -> None:
    """An optimizer cannot mix sharded and plain parameters, so an added head is sharded like the model."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    group = fsdp_groups(units)[0]
    # In its own type, whatever the model's: BatchNorm cannot take cast weights beside its uncast statistics.
    precision = MixedPrecisionPolicy(next((weight.dtype for weight in module.parameters()), None))
    take_from_first_rank([*module.parameters(), *module.buffers()])
    fully_shard(module, mesh=group.mesh_info.mesh, mp_policy=precision, offload_policy=group.offload_policy)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, *ends: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.count = len(ends)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return gradient, *[None] * ctx.count


class _Flag:
    """A tensor hook that holds no tensor, so that it makes no reference cycle."""

    raised = False

    def __call__(self, gradient: Tensor | None) -> None:
        self.raised |= writes_grad()


class _Average:
    """A tensor hook. Once the backward pass is over, it averages these parameters' gradients in one message."""

    def __init__(self, parameters: list[nn.Parameter], group: Any) -> None:
        self._parameters, self._group, self._queued = parameters, group, False

    def __call__(self, gradient: Tensor | None) -> None:
        if writes_grad() and not self._queued:
            self._queued = True
            queue_callback(self._run)

    @torch.no_grad()
    def _run(self) -> None:
        self._queued = False
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._parameters]
        used = gradients[0].new_tensor([each.grad is not None for each in self._parameters])
        *means, used = _averaged([*gradients, used], self._group)
        for parameter, gradient, mean, share in zip(self._parameters, gradients, means, used.tolist(), strict=True):
            parameter.grad = gradient.copy_(mean) if share else None


def _averaged(tensors: Iterable[Tensor], group: Any) -> list[Tensor]:
    tensors = list(tensors)
    flat = add_up(torch.cat([each.flatten() for each in tensors]).div_(dist.get_world_size(group)), group)
    parts = flat.split([each.numel() for each in tensors])
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]
