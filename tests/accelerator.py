"""A pretend accelerator on the CPU, which counts the host's waits and lacks what Apple's MPS lacks."""

import contextlib
import traceback

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from densecl_benchmarks.speed.timing import host_waits

READS = {"item", "tolist", "numpy", "equal", "__bool__", "__float__", "__int__", "__index__"}
READS |= {"nonzero", "bincount", "unique", "masked_select"}  # the result's size depends on the values
MISSING = {"take", "_lazy_clone"}


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


class Pretend(TorchFunctionMode):
    """Every tensor is on the accelerator, unless it was made without a `torch.device` or sent to "cpu"."""

    def __init__(self):
        super().__init__()
        self.host, self.waits = WeakIdKeyDictionary(), []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        given, options = _tensors((args, kwargs)), [*args[1:], *kwargs.values()]
        away = any(each not in self.host for each in given)
        if func == Tensor.is_cpu.__get__:
            return not away
        home = name == "cpu" or any(type(each) is str and each == "cpu" for each in options)
        masked = name == "__getitem__" and any(each.dtype == torch.bool for each in given[1:])
        if away and (name in READS or masked or (home and name in ("cpu", "to") and not kwargs.get("non_blocking"))):
            self.waits.append(traceback.format_stack(limit=3)[:2])
        assert not (away and name in MISSING), f"MPS has no {name}"
        result = func(*args, **kwargs)
        if home and name in ("cpu", "to"):
            result = result.clone()
        placed = any(isinstance(each, torch.device) for each in options)
        for each in _tensors(result):
            if home or not (away or placed):
                self.host[each] = None
            assert each in self.host or each.dtype != torch.float64, f"MPS has no float64, which {name} gave"
        return result


@contextlib.contextmanager
def accelerator(device):
    """Gives a function that tells the host's waits in a call: real ones on a GPU, and pretend ones on the CPU."""

    def waits(call):
        before = len(mode.waits)
        call()
        return mode.waits[before:]

    with Pretend() if device.type == "cpu" else contextlib.nullcontext() as mode:
        yield waits if mode else host_waits
