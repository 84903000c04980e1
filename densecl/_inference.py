"""Running the teacher as cheaply as gives the same outputs."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ._compat import tree_leaves, tree_map
from ._folding import foldable_pairs, speed_up
from ._hooks import skeleton
from ._inputs import Inputs
from ._network import Network
from ._record import Outputs, Record
from ._sharing import FrozenCall, Reuse

CHUNK_PIXELS = 2**17  # on a CPU, more at once only pushes the activations out of the cache


class _Variant:
    """One way to run the teacher."""

    def __init__(self, network: Network, stop_after: int, *, chunked: bool = False) -> None:
        self.network, self.stop_after, self.chunked = network, stop_after, chunked
        self.calls: dict[str, FrozenCall] = {}

    def step(self, inputs: Inputs) -> int:
        """The images to take at once."""
        return max(1, CHUNK_PIXELS // math.prod(inputs.shape[2:])) if self.chunked else inputs.count

    def __call__(self, inputs: Inputs, calls: dict[str, FrozenCall]) -> Outputs:
        step = self.step(inputs)
        if step >= inputs.count:
            return self._whole(inputs, calls)
        chunks = [slice(start, start + step) for start in range(0, inputs.count, step)]
        parts = [
            self._whole(inputs.rows(rows), {path: call.rows(rows, inputs.count) for path, call in calls.items()})
            for rows in chunks
        ]
        return Outputs(*tree_map(lambda *each: torch.cat(each), *((part.scores, part.features) for part in parts)))

    def _whole(self, inputs: Inputs, calls: dict[str, FrozenCall]) -> Outputs:
        self.calls.update(calls)
        try:  # on a copy, because some models normalise their input in place
            return self.network.recorder.run(inputs.map(Tensor.clone), self.stop_after).outputs
        finally:
            self.calls.clear()


class Inference:
    """Tries the quickest variants first, and keeps the first that agrees with the plain teacher."""

    def __init__(self, network: Network, example: Inputs, shared: frozenset[str]) -> None:
        pairs, record = _survey(network, example)
        self._plain = _Variant(network, record.captures)
        self._reference: Outputs | None = record.outputs  # of `example`, which is the first call's input
        self._variants = _candidates(self._plain, pairs, shared)
        self._variant = next(self._variants)
        self._checked: set[bool] = set()

    def __call__(self, inputs: Inputs, calls: dict[str, FrozenCall]) -> Outputs:
        reference, self._reference = self._reference, None
        while self._variant is not self._plain:
            split = self._variant.step(inputs) < inputs.count
            try:
                outputs = self._variant(inputs, calls)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError, TypeError:  # .view() of a channels-last tensor, for one
                outputs = None
            if outputs and split in self._checked:
                return outputs
            reference = reference or self._plain(inputs, {})  # raises if the input is to blame
            if outputs and _agree(outputs, reference):
                self._checked |= {split, False}
                return outputs
            self._variant, self._checked = next(self._variants), set()
        return reference or self._plain(inputs, {})


def _survey(network: Network, example: Inputs) -> tuple[dict[str, str], Record]:
    """A plain pass, and what can be folded in it. Heads that run only in training are made to run."""

    def run() -> Record:
        return network.run(example.map(Tensor.clone))

    pairs, record = foldable_pairs(network.root, run)
    asleep = [name for name in network.heads if name not in record.outputs.scores]
    for module in network.ancestors(asleep):
        module.training = True
    return foldable_pairs(network.root, run) if asleep else (pairs, record)


def _candidates(plain: _Variant, pairs: dict[str, str], shared: frozenset[str]) -> Iterator[_Variant]:
    source = plain.network
    on_cpu = source.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    for reused in dict.fromkeys([shared, frozenset()]):
        for pack in dict.fromkeys([on_cpu, False]):
            root = skeleton(source.root)
            model = root["model"]
            speed_up(root, pairs, map(model.get_submodule, reused), pack=pack)
            variant = _Variant(source.on(root), plain.stop_after, chunked=pack)
            for path in reused:
                module = model.get_submodule(path)
                module.forward = Reuse(path, module.forward, variant.calls)
            yield variant
    yield plain


def _agree(quick: Outputs, plain: Outputs) -> bool:
    found, wanted = (tree_leaves((each.scores, each.features)) for each in (quick, plain))
    return len(found) == len(wanted) and all(map(_close, found, wanted, strict=False))


def _close(found: object, wanted: object) -> bool:
    if not (isinstance(found, Tensor) and isinstance(wanted, Tensor) and wanted.is_floating_point()):
        return True
    # Rounding alone reaches 1e-4 in a deep network, and accelerators convolve float32 in a shorter format.
    tolerance = max(1e-3 if wanted.is_cpu else 1e-2, 4 * torch.finfo(wanted.dtype).eps)
    return found.shape == wanted.shape and bool((found - wanted).abs().max() <= tolerance * wanted.abs().max())
