"""Keeping added heads equal on all ranks when DistributedDataParallel wraps only the user's model."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Synchroniser:
    """Does for the parameters and buffers outside a running DDP module what DDP does for its own."""

    def __init__(self) -> None:
        self._seen = WeakIdKeyDictionary()

    def cover(self, added: nn.Module) -> None:
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is None or not torch.is_grad_enabled():
            return
        group = ddp.process_group

        def average(gradient: Tensor) -> Tensor:
            mean = gradient / dist.get_world_size(group)
            dist.all_reduce(mean, group=group)
            return mean

        if ddp.broadcast_buffers:
            for buffer in added.buffers():
                dist.broadcast(buffer.data, dist.get_global_rank(group, 0), group=group)
        for parameter in added.parameters():
            if parameter in self._seen or not parameter.requires_grad:
                continue
            self._seen[parameter] = True
            if parameter not in set(ddp.parameters()):
                dist.broadcast(parameter.data, dist.get_global_rank(group, 0), group=group)
                parameter.register_hook(average)
