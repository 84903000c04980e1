"""One remembered image with its target, in few bytes."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from densecl import DenseCLError, HeadInfo, Inputs
from densecl.extend import checked_target, digest, required_target, tree_map, uploaded

HALF_EXPONENT = 15  # float16 holds less than 2 ** 16
VOID = 255  # a remembered label beyond its head's classes does not count, and this one fits a byte


class Packed(NamedTuple):
    """Whole numbers in the narrowest type that holds them; others as float16 times a power of two."""

    values: Tensor
    exponent: int
    dtype: str

    @classmethod
    def of(cls, tensor: Tensor) -> Packed:
        dtype = str(tensor.dtype).removeprefix("torch.")
        exact = tensor.detach() if tensor.is_floating_point() else tensor.long()
        exact = exact.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for narrow in (torch.uint8, torch.int16):
            if torch.equal(values := exact.to(narrow), exact):
                return cls(values, 0, dtype)
        if not exact.is_floating_point():
            return cls(exact, 0, dtype)
        exponent = int(exact.nan_to_num(0, 0, 0).abs().max().frexp().exponent) - HALF_EXPONENT
        return cls((exact.double() * 2.0**-exponent).half(), exponent, dtype)

    def unpacked(self, like: Tensor) -> Tensor:
        """On the device of the weight `like` and, if it was a float, in its type."""
        dtype = getattr(torch, self.dtype)
        if not dtype.is_floating_point:
            return uploaded(self.values, like.device).to(dtype, copy=True)
        wide = uploaded(self.values, like.device).to(torch.promote_types(like.dtype, torch.float32))
        return (wide * 2.0**self.exponent).to(like.dtype)


@dataclass(frozen=True, eq=False)
class Example:
    """One image's arguments and target.

    Attributes:
        key: A digest of its content, which serves as its random number.
        head, task: The head that it has labels for, and the number of its task.
        channels, grown_from: The head's at that time. They say what its background label means.
        classes: The classes that it shows.
        score: Free for a method's own use.
    """

    key: str
    head: str
    task: int
    channels: int | None
    grown_from: int | None
    classes: list[int]
    call: str = dataclasses.field(repr=False)  # the arguments as JSON, with a number in place of each tensor
    tensors: list[Packed] = dataclasses.field(repr=False)  # the last is the target
    score: float = 1.0

    def describe(self) -> dict[str, Any]:
        """All but the values, as JSON can hold it."""
        return vars(self) | {"tensors": [packed[1:] for packed in self.tensors]}

    @classmethod
    def restore(cls, described: dict[str, Any], values: Mapping[str, Tensor]) -> Example:
        tensors = [Packed(values[str(index)].cpu(), *rest) for index, rest in enumerate(described["tensors"])]
        fields: dict[str, Any] = described | {"tensors": tensors}
        return cls(**fields)


def split(inputs: Inputs, target: Tensor | None, head: HeadInfo, task: int) -> list[Example]:
    """The examples in a batch."""
    target = required_target(target, head.name)
    channels = head.channels or (int(target.max()) + 1 if head.exclusive else 1)
    dense = target.ndim > 2
    outline = torch.empty(inputs.count, channels, *inputs.shape[2:] * dense, device="meta")
    if head.channels:
        target = checked_target(head, outline, target)
    valid = head.rules.valid(head, target, channels)
    if head.rules.continuous:  # float16 could not tell a value to ignore from its neighbours
        target = torch.where(valid, target, torch.nan)
    examples = []
    for row in range(inputs.count):
        call, tensors = _flattened(inputs.rows(slice(row, row + 1)))
        packed = list(map(Packed.of, [*tensors, target[row : row + 1]]))
        classes = packed[-1].values[valid[row : row + 1].cpu()].unique().long().tolist() if head.exclusive else []
        key = digest([task, call, *(each.values for each in packed)])
        examples.append(Example(key, head.name, task, head.channels, head.grown_from, classes, call, packed))
    return examples


def with_classes(example: Example, head: HeadInfo, kept: Sequence[int]) -> Example | None:
    """For a head that keeps only these classes. Pixels of the others no longer count. None if no label is left."""
    before = example.channels or head.channels or 0
    ids = {old: new for new, old in enumerate(kept) if old < before}
    if len(ids) == before:
        return example
    *inputs, target = example.tensors
    classes = [ids[old] for old in example.classes if old in ids]
    if not (classes if head.exclusive else ids):
        return None
    if head.exclusive:
        void, labels = VOID if len(ids) <= VOID else -1, target.values.long()
        table = [ids.get(old, void) if old in example.classes else void for old in range(before + 1)]
        target = Packed.of(labels.new_tensor(table)[torch.where((labels >= 0) & (labels < before), labels, before)])
    else:
        target = target._replace(values=target.values[:, list(ids)])
    grown_from = example.grown_from and sum(old < example.grown_from for old in ids)
    return dataclasses.replace(
        example, channels=len(ids), grown_from=grown_from or None, classes=classes, tensors=[*inputs, target]
    )


def _flattened(image: Inputs) -> tuple[str, list[Tensor]]:
    tensors: list[Tensor] = []

    def mark(leaf: Any) -> int | str:
        if not isinstance(leaf, Tensor):
            return json.dumps(leaf)
        tensors.append(leaf)
        return len(tensors) - 1

    try:
        return json.dumps(tree_map(mark, [image.args, image.kwargs])), tensors
    except TypeError as error:
        raise DenseCLError("A memory can hold only inputs made of tensors, numbers and strings.") from error


def batch_key(example: Example) -> object:
    """Examples with equal keys can share a forward pass. An argument without a row for each image is not joined."""
    inputs = example.tensors[:-1]
    joinable = all(packed.values.shape[:1] == (1,) for packed in inputs)
    return (example.call, *(packed.values.shape for packed in inputs)) if joinable else example.key


def joined(examples: Sequence[Example], like: Tensor) -> Inputs:
    columns = zip(*(example.tensors[:-1] for example in examples), strict=True)
    parts = ([packed.unpacked(like) for packed in column] for column in columns)
    tensors = [torch.cat(each) if each[0].shape[:1] == (1,) else each[0] for each in parts]
    call = json.loads(examples[0].call)
    args, kwargs = tree_map(lambda mark: tensors[mark] if isinstance(mark, int) else json.loads(mark), call)
    return Inputs(tuple(args), kwargs)
