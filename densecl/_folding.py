"""Making a frozen copy of a network quicker without changing what it computes."""

import collections
import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ._compat import (
    BatchNorm,
    convolution_forward,
    forward_hooks,
    own_parameters,
    pack_weight,
    packed_convolution,
    tree_leaves,
)
from ._hooks import Handles, Hook, has_own_forward

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Readers(TorchFunctionMode):
    """Counts the operations that read each convolution's output."""

    def __init__(self) -> None:
        super().__init__()
        self.source = WeakIdKeyDictionary()
        self.reads: collections.Counter[nn.Module] = collections.Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.__setitem__ or any(isinstance(each, Tensor) for each in tree_leaves(result)):
            read = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            self.reads.update(self.source[each] for each in read if each in self.source)
        return result


def foldable_pairs[Result](root: nn.Module, run: Callable[[], Result]) -> tuple[dict[str, str], Result]:
    """Convolutions whose output, during `run`, only one batch normalisation reads, with that layer, by path.

    Also gives what `run` returned.
    """
    readers, handles = _Readers(), Handles()
    calls: collections.Counter[nn.Module] = collections.Counter()
    pairs: dict[nn.Module, nn.Module] = {}

    def after_convolution(convolution: nn.Module, args: Any, output: Tensor) -> None:
        calls[convolution] += 1
        readers.source[output] = convolution

    def before_norm(norm: nn.Module, args: Any) -> None:
        calls[norm] += 1
        if args and args[0] in readers.source:
            pairs[readers.source[args[0]]] = norm

    paths = {module: path for path, module in root.named_modules()}
    for module in paths:
        if _is_plain_convolution(module):
            handles.after(module, after_convolution)
        elif _after_norm(module) is not None:
            handles.before(module, before_norm)
    try:
        with readers:
            result = run()
    finally:
        handles.clear()
    return {
        paths[convolution]: paths[norm]
        for convolution, norm in pairs.items()
        if calls[convolution] == calls[norm] == readers.reads[convolution] == 1
    }, result


def speed_up(root: nn.Module, pairs: dict[str, str], untouched: Iterable[nn.Module], *, pack: bool) -> None:
    """Fold the pairs and, with `pack`, keep weights in the CPU library's own format. Changes no tensor."""
    spared = {part for module in untouched for part in module.modules()}
    convolution: Any
    for path, convolution in root.named_modules():
        if convolution in spared or not _is_plain_convolution(convolution):
            continue
        norm: Any = root.get_submodule(pairs[path]) if path in pairs else None
        if norm is None or norm in spared or convolution.weight.dtype not in (torch.float32, torch.float64):
            norm = None
        else:
            norm.forward = _after_norm(norm)
        # A shallow copy, because a reference cycle would keep the weights until the next garbage collection.
        original = copy.copy(convolution)
        vars(original).pop("forward", None)
        if pack and _can_pack(convolution):
            convolution.forward = _Packed(original, norm)
        elif norm is not None:
            weight, bias = _folded(original, norm)
            convolution.forward = functools.partial(
                convolution_forward(type(original))[1], original, weight=weight, bias=bias
            )


def _folded(convolution: Any, norm: Any) -> tuple[Tensor, Tensor | None]:
    if norm is None:
        return convolution.weight.clone(), convolution.bias  # packing the original would end its sharing
    statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
    return fuse_conv_bn_weights(convolution.weight, convolution.bias, *statistics)


def _is_plain_convolution(module: nn.Module) -> bool:
    plain = convolution_forward(type(module)) in map(convolution_forward, CONVOLUTIONS)
    return plain and _is_untouched(module) and "weight" in own_parameters(module)


def _is_untouched(module: nn.Module) -> bool:
    hooks = forward_hooks(module).values()
    return has_own_forward(module) and all(isinstance(hook, Hook) for hook in hooks)


def _after_norm(module: Any) -> Callable[[Tensor], Tensor] | None:
    """What a batch normalisation still has to do once it is folded. None if `module` cannot be."""
    if not isinstance(module, BatchNorm) or module.running_mean is None or not _is_untouched(module):
        return None
    if type(module).forward in (BatchNorm.forward, nn.SyncBatchNorm.forward):
        return nn.Identity().forward
    return getattr(module, "act", None) if type(module).__name__ == "BatchNormAct2d" else None  # timm's


def _can_pack(convolution: Any) -> bool:
    return (
        isinstance(convolution, nn.Conv2d)
        and convolution.weight.is_cpu
        and convolution.weight.dtype == torch.float32
        and convolution.padding_mode == "zeros"
        and not isinstance(convolution.padding, str)
        and torch.backends.mkldnn.is_available()
    )


class _Packed:
    """A convolution whose weights oneDNN rearranges once, not at every call.

    The arrangement suits one input shape and is slow for others. So an odd shape, such as a last small batch,
    takes the ordinary way, and the weights are only packed again for a shape that keeps coming.
    """

    def __init__(self, convolution: Any, norm: Any) -> None:
        self._convolution, self._norm = convolution, norm
        self._settings = (convolution.padding, convolution.stride, convolution.dilation, convolution.groups)
        self._shape: torch.Size | None = None
        self._recent: collections.deque[torch.Size] = collections.deque(maxlen=4)

    def __call__(self, images: Tensor) -> Tensor:
        images, shape = images.contiguous(memory_format=torch.channels_last), images.shape
        self._recent.append(shape)
        if shape != self._shape and len(set(self._recent)) == 1:
            weight, self._bias = _folded(self._convolution, self._norm)
            self._weight = pack_weight(weight, self._settings, shape)
            self._shape = shape
        output: Tensor
        if shape == self._shape:
            output = packed_convolution(images, self._weight, self._bias, self._settings)
        else:
            output = self._convolution.forward(images)
            output = output if self._norm is None else BatchNorm.forward(self._norm, output)
        return output
