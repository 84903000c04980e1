"""Running the teacher as cheaply as gives the same outputs."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from densecl._capture.captured_pass import CapturedPass, Outputs
from densecl._capture.network import Network
from densecl._common.inputs import Inputs
from densecl._common.tensors import agree
from densecl._compat import BatchNorm, tree_leaves, tree_map
from densecl._isolation.copying import skeleton
from densecl._isolation.side_effects import unchanged
from densecl._teacher.frozen_reuse import FrozenCall, Reuse
from densecl._teacher.packing import pack_convolutions

CHUNK_PIXELS = 2**17  # on a CPU, more at once only pushes the activations out of the cache


class _Variant:
    """One way to run the teacher. `awake` also runs the heads and levels that only training does."""

    def __init__(self, network: Network, *, awake: bool, chunked: bool = False) -> None:
        self.network, self.awake, self.chunked = network, awake, chunked
        self.calls: dict[str, FrozenCall] = {}
        # An observer, for one, writes to its buffers in any mode.
        self._stateful = [each for each in network.root.modules() if not isinstance(each, BatchNorm)]

    def step(self, inputs: Inputs) -> int:
        """The images to take at once."""
        return max(1, CHUNK_PIXELS // math.prod(inputs.shape[2:])) if self.chunked else inputs.count

    def __call__(self, inputs: Inputs, calls: dict[str, FrozenCall], stop_after: int | None) -> Outputs:
        step = self.step(inputs)
        if step >= inputs.count:
            return self.capture(inputs, calls, stop_after).outputs
        parts = []
        for rows in (slice(start, start + step) for start in range(0, inputs.count, step)):
            own = {path: call.rows(rows, inputs.count) for path, call in calls.items()}
            parts.append(self.capture(inputs.rows(rows), own, stop_after).outputs)
        return Outputs(*tree_map(lambda *each: torch.cat(each), *((part.scores, part.features) for part in parts)))

    def capture(self, inputs: Inputs, calls: dict[str, FrozenCall], stop_after: int | None) -> CapturedPass:
        self.calls.update(calls)
        try:  # on a copy, because some models normalise their input in place
            with unchanged(self._stateful), self.network.awake(self.awake):
                return self.network.hooks.run(inputs.map(Tensor.clone), stop_after)
        finally:
            self.calls.clear()


def plain_pass(network: Network, inputs: Inputs, *, awake: bool) -> CapturedPass:
    return _Variant(network, awake=awake).capture(inputs, {}, None)


class Shortcuts:
    """Tries the quickest variants first, and keeps the first that agrees with the plain teacher."""

    def __init__(self, network: Network, example: Inputs, shared: frozenset[str], *, awake: bool) -> None:
        self._plain = _Variant(network, awake=awake)
        captured = self._plain.capture(example, {}, None)
        self._stop_after = captured.captures if all(each.early for each in captured.predictions.values()) else None
        self._reference: Outputs | None = captured.outputs  # of `example`, which is the first call's input
        self._variants = _candidates(self._plain, shared)
        self._variant = next(self._variants)
        self._checked: set[bool] = set()

    def __call__(self, inputs: Inputs, calls: dict[str, FrozenCall], *, early: bool) -> Outputs:
        """`early` says that on these inputs, nothing but a resizing follows the heads' scores."""
        reference, self._reference = self._reference, None
        stop_after = self._stop_after if early else None
        while self._variant is not self._plain:
            split = self._variant.step(inputs) < inputs.count
            try:
                outputs = self._variant(inputs, calls, stop_after)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError, TypeError:  # .view() of a channels-last tensor, for one
                outputs = None
            if outputs and split in self._checked:
                return outputs
            reference = reference or self._plain(inputs, {}, stop_after)  # raises if the input is to blame
            if outputs and _agree(outputs, reference):
                self._checked |= {split, False}
                return outputs
            self._variant, self._checked = next(self._variants), set()
        return reference or self._plain(inputs, {}, stop_after)


def _candidates(plain: _Variant, shared: frozenset[str]) -> Iterator[_Variant]:
    source = plain.network
    on_cpu = (
        source.device.type == "cpu" and not torch.is_autocast_enabled("cpu") and torch.backends.mkldnn.is_available()
    )
    for reused in dict.fromkeys([shared, frozenset()]):
        for pack in dict.fromkeys([on_cpu, False] if reused else [True] * on_cpu):
            root = skeleton(source.root)
            model = root["model"]
            if pack:
                pack_convolutions(root, map(model.get_submodule, reused))
            variant = _Variant(source.on(root), awake=plain.awake, chunked=pack)
            for path in reused:
                module = model.get_submodule(path)
                module.forward = Reuse(path, module.forward, variant.calls)
            yield variant
    yield plain


def _agree(quick: Outputs, plain: Outputs) -> bool:
    found, wanted = (tree_leaves((each.scores, each.features)) for each in (quick, plain))
    pairs = [pair for pair in zip(found, wanted, strict=False) if all(isinstance(each, Tensor) for each in pair)]
    return len(found) == len(wanted) and all(agree(ours, theirs, theirs.dtype) for ours, theirs in pairs)
