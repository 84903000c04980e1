"""The store of the teacher's responses, found again by the content of the input."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from densecl._common.errors import DenseCLError
from densecl._common.files import Location, check_format, open_mapped, write_tensors
from densecl._common.inputs import Inputs
from densecl._common.tensors import digest

FORMAT = 1
SHARD_BYTES = 2**26
SHARD_IMAGES = 4096
LEVELS = 32767
TOLERANCE = 0.03  # of the scores' standard deviation. They may have been recorded in half precision.


def input_key(image: Inputs) -> str:
    """The key of a call on one image."""
    return digest(image.leaves)


class Responses:
    """What `cl.record` returns: old heads' scores for each recorded image, in 16 bits over the range of each channel.

    On disk they are a folder of files that are written once and memory-mapped.

    Attributes:
        teacher: The fingerprint of the teacher that gave them.
        heads: The heads and levels that each image has scores of.
        verified: Whether the stored scores are known to be the teacher's.
        check: Has the teacher verify them on one call's inputs, while the teacher is there.
        hits, misses: How many training images were and were not found.
    """

    def __init__(self, teacher: str, heads: list[str], path: Location | None = None) -> None:
        self.teacher, self.heads = teacher, heads
        self.path = None if path is None else Path(path).expanduser().resolve()
        self.hits = self.misses = self.nbytes = 0
        self._memory: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._files: dict[str, Any] = {}
        if self.path and self.path.is_file():
            raise DenseCLError(f"{self.path} is a file. Responses are stored in a folder.")
        for shard in sorted(self.path.glob("responses-*.safetensors")) if self.path else ():
            self._open(shard)
        self.verified = not self._files
        self.check: Callable[[Inputs, Responses], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"check": None}

    def __reduce_ex__(self, protocol: Any) -> Any:  # a loader's workers map the files themselves
        return (Responses, (self.teacher, self.heads, self.path)) if self.path else super().__reduce_ex__(protocol)

    def __len__(self) -> int:
        return len(self._files) + len(self._memory) // (2 * len(self.heads))

    def __contains__(self, key: str) -> bool:
        return key in self._files or f"{key}/levels/{self.heads[0]}" in self._memory

    def __repr__(self) -> str:
        where = f"in {self.path}" if self.path else "in memory"
        return f"{len(self)} images {where}; {self.hits} hits, {self.misses} misses"

    def get(self, key: str) -> dict[str, Tensor] | None:
        if key not in self:
            return None
        read = self._files[key].get_tensor if key in self._files else self._memory.__getitem__
        return {head: _decode(read(f"{key}/levels/{head}"), read(f"{key}/range/{head}")) for head in self.heads}

    def look_up(self, keys: list[str]) -> list[dict[str, Tensor] | None]:
        found = list(map(self.get, keys))
        misses = sum(each is None for each in found)
        self.hits, self.misses = self.hits + len(found) - misses, self.misses + misses
        return found

    def verify(self, stored: dict[str, Tensor], computed: dict[str, Tensor]) -> None:
        for head, values in stored.items():
            wanted = computed.get(head, values).float().cpu()
            if (
                values.shape != wanted.shape
                or (values - wanted).square().mean() > (TOLERANCE * wanted.std(correction=0)) ** 2
            ):
                raise DenseCLError(
                    f"The responses in {self.path} are not what the teacher gives now: its code or its normalisation "
                    "has changed. Record into a new folder."
                )
        self.verified = True

    def add(self, key: str, scores: dict[str, Tensor]) -> None:
        if key in self:
            return
        self.heads, entry = self.heads if len(self) else list(dict.fromkeys([*self.heads, *scores])), {}
        for head in self.heads:
            if head not in scores or not scores[head].isfinite().all():
                raise DenseCLError(f"Head {head!r} gave no finite response to an image. Look for NaN in the input.")
            entry[f"{key}/levels/{head}"], entry[f"{key}/range/{head}"] = _encode(scores[head])
        self._memory |= entry
        size = sum(tensor.nbytes for tensor in entry.values())
        self.nbytes, self._pending_bytes = self.nbytes + size, self._pending_bytes + size
        if self._pending_bytes >= SHARD_BYTES or len(self) - len(self._files) >= SHARD_IMAGES:
            self.flush()

    def flush(self) -> None:
        """Write what is only in memory, if the store is on disk."""
        if self.path is None or not self._memory:
            return
        shard = self.path / f"responses-{digest(self._memory)}.safetensors"
        pending, self._memory = self._memory, {}
        self.nbytes, self._pending_bytes = self.nbytes - self._pending_bytes, 0
        write_tensors(shard, pending, {"format": str(FORMAT), "teacher": self.teacher})
        self._open(shard)

    def _open(self, shard: Path) -> None:
        file = open_mapped(shard)
        metadata = file.metadata() or {}
        check_format(metadata.get("format"), FORMAT, shard)
        if metadata.get("teacher") != self.teacher:
            raise DenseCLError(
                f"The responses in {self.path} were recorded by another teacher: other weights or other old heads. "
                "Record into a new folder."
            )
        entries = [name.split("/", 2) for name in file.keys()]  # noqa: SIM118 - not a dict
        self.heads = self.heads if self._files else list(dict.fromkeys([*self.heads, *(each[-1] for each in entries)]))
        self._files |= {key: file for key, *_ in entries}
        self.nbytes += shard.stat().st_size


def _encode(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Unlike float16, this neither overflows on depth in millimetres nor loses small differences on an offset."""
    scores = scores.float()
    lowest, highest = scores.reshape(len(scores), -1).aminmax(dim=1)
    shape = (2, len(scores), *[1] * (scores.ndim - 1))
    middle, step = extent = torch.stack([(highest + lowest) / 2, (highest - lowest) / (2 * LEVELS)]).view(shape)
    levels = ((scores - middle) / torch.where(step > 0, step, 1)).round_().clamp_(-LEVELS, LEVELS)
    return levels.to("cpu", torch.int16, memory_format=torch.contiguous_format), extent.cpu()


def _decode(levels: Tensor, extent: Tensor) -> Tensor:
    return levels.float().mul_(extent[1]).add_(extent[0])
