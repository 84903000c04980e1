"""Finding the logits behind an output that went through a softmax or a sigmoid."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

SOFTMAXES = {"softmax", "softmax2d", "log_softmax", "logsoftmax", "argmax"}
SIGMOIDS = {"sigmoid", "sigmoid_", "expit", "special_expit"}
# Operations that move values around, and so apply to logits as well as to probabilities.
RESHAPES = {"interpolate", "contiguous", "clone", "float", "to", "squeeze", "flatten", "view", "reshape"}


class ActivationWatch(TorchFunctionMode):
    """Remembers, while a head runs, which tensors are activations of which logits."""

    def __init__(self) -> None:
        super().__init__()
        self._logits = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        source = args[0] if args else kwargs.get("input")
        if name == "sigmoid_" and source is not None:
            source = source.clone()
        result = func(*args, **kwargs)
        if not (isinstance(source, Tensor) and isinstance(result, Tensor)) or result is source:
            return result
        if name in SOFTMAXES or name in SIGMOIDS:
            self._logits[result] = source
        elif name in RESHAPES and args and source in self._logits and self._logits[source].shape == source.shape:
            self._logits[result] = func(self._logits[source], *args[1:], **kwargs)
        return result

    def logits(self, output: Tensor) -> Tensor:
        logits: Tensor = self._logits.get(output, output)
        return logits
