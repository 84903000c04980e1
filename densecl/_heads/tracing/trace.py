"""One whole pass of a module, with every operation noted, to read the module's structure from."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from densecl._common.inputs import Inputs
from densecl._compat import Convolution
from densecl._heads.outputs import all_outputs
from densecl._heads.tracing.tape import Step, Tape
from densecl._isolation.hooks import Handles
from densecl._isolation.randomness import private_randomness
from densecl._isolation.side_effects import in_mode, unchanged

SCORE_LAYERS = (nn.Linear, Convolution)
SIZES = {1: (64, 256, 1024), 2: (64, 224, 256, 128, 96, 32, 384, 512), 3: (32, 64, 96)}  # by the number of axes


class Trace:
    """Runs `root.forward`, so `root` should be a copy without densecl's hooks. Any error of the pass is raised.

    Attributes:
        returned: What `root` gave.
        outputs: For each module that ran, the steps of the tensors that it returned, over all its calls.
        single: The modules that return just a tensor.
    """

    def __init__(self, root: nn.Module, inputs: Inputs, *, training: bool = False) -> None:
        self.root, self.inputs, self.tape = root, inputs, Tape(lists=True)
        self.outputs: dict[str, list[Step]] = collections.defaultdict(list)
        self.single: set[str] = set()
        self._running = [""]
        modules, handles = dict(root.named_modules()), Handles()
        for path, module in list(modules.items())[1:]:
            handles.before(module, functools.partial(self._enter, path))
            handles.after(module, functools.partial(self._leave, path))
        try:
            with torch.no_grad(), unchanged(modules.values()), in_mode(root, training=training), private_randomness():
                self._run(inputs.map(Tensor.clone))
        finally:
            handles.clear()

    def _run(self, inputs: Inputs) -> None:
        try:
            for tensor in inputs.tensors:
                self.tape.mark(tensor, "input")
            self.returned = self.root.forward(*inputs.args, **inputs.kwargs)
            self._leave("", self.root, (), self.returned)
        finally:
            self.tape.close()

    def _enter(self, path: str, *_: Any) -> None:
        self._running.append(path)
        self.tape.module = path

    def _leave(self, path: str, module: nn.Module, args: Any, returned: Any) -> None:
        self.outputs[path] += filter(None, (self.tape[each] for _, each in all_outputs(returned)))
        if isinstance(returned, Tensor):
            self.single.add(path)
        self._running.pop()
        self.tape.module = self._running[-1] if self._running else ""

    def home(self, paths: list[str]) -> str:
        """The smallest module that holds all of `paths` and returns one tensor."""
        parts = paths[0].split(".")
        around = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
        return next((each for each in around if each in self.single and all(is_inside(p, each) for p in paths)), "")


def is_inside(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def guessed_trace(root: nn.Module, hint: tuple[int, ...] | None = None) -> Trace | None:
    """A trace on a made-up image, of the first shape that `root` takes. None if it takes none of them."""
    weight = next((each for each in root.parameters() if each.is_floating_point()), None)
    if weight is None:
        return None
    for shape in dict.fromkeys([*([] if hint is None else [(1, *hint)]), *_shapes(root)]):
        try:
            return Trace(root, Inputs((torch.empty(shape, device="meta"),)).filled(weight))
        except Exception:  # the user's code, on an input that it may not expect
            continue
    return None


def _shapes(root: nn.Module) -> Iterator[tuple[int, ...]]:
    layers: list[Any] = [each for each in root.modules() if isinstance(each, SCORE_LAYERS)]
    convolutions = [each for each in layers if isinstance(each, Convolution)]
    owners = [each for module in root.modules() for each in (module, vars(module).get("config"))]
    stated = [getattr(owner, name, None) for owner in owners for name in ("img_size", "image_size")]
    for layer in [convolutions[0], min(convolutions, key=lambda each: each.in_channels)] if convolutions else ():
        axes = len(layer.kernel_size)
        for size in [*stated, *SIZES[axes]]:
            if isinstance(size, int) or (isinstance(size, (tuple, list)) and len(size) == axes):
                yield (1, layer.in_channels, *([size] * axes if isinstance(size, int) else size))
    if layers and isinstance(layers[0], nn.Linear):
        yield 2, layers[0].in_features
