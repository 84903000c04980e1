"""Recorded responses that follow an image through crops, flips and rotations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from densecl._capture.captured_pass import Outputs
from densecl._common.errors import DenseCLError, needs_extra
from densecl._common.inputs import Inputs, resized
from densecl._common.late import uploaded
from densecl._teacher.store import Responses, input_key

ORIGIN = 2**17  # added to coordinates, so that no value that a transform fills with can pass for one


class WithResponses(Dataset[tuple[Any, ...]]):
    """A dataset that augments another, and adds to each item the recorded responses, moved as the image was.

    Pass the last element of each batch on, as `cl.penalty(responses=...)`. Pixels that the transform filled in, such as
    a rotation's corners, are left out of the distillation.

    Args:
        dataset: Gives the image that was recorded, alone or first in a tuple.
        responses: What `cl.record` returned.
        transform: A torchvision v2 transform. Tensors as large as the image go through it as masks.

    Raises:
        DenseCLError: If an item is no (C, H, W) tensor or was not recorded, or the transform leaves masks out.

    Example:
        >>> from torchvision.transforms import v2
        >>> dataset = torch.utils.data.TensorDataset(images, masks)
        >>> flipped = densecl.WithResponses(dataset, cl.record([images]), v2.RandomHorizontalFlip())
        >>> image, mask, recorded = flipped[0]
    """

    def __init__(self, dataset: Any, responses: Responses, transform: Callable[..., Any]) -> None:
        self.dataset, self.responses, self.transform = dataset, responses, transform
        if responses.check and not responses.verified and len(self):
            responses.check(Inputs((self._item(0)[0][None],)), responses)

    def _item(self, index: int) -> Sequence[Any]:
        item = self.dataset[index]
        parts = item if isinstance(item, (tuple, list)) else (item,)
        if not isinstance(parts[0], Tensor) or parts[0].ndim != 3:
            raise DenseCLError(f"Item {index} must start with a (C, H, W) tensor, ready for the model.")
        return parts

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        with needs_extra("vision", "WithResponses"):
            from torchvision import tv_tensors

        image, *rest = self._item(index)
        scores = self.responses.get(input_key(Inputs((image[None],))))
        if scores is None:
            raise DenseCLError(
                f"Image {index} has no recorded response. Record this dataset, and keep all its random "
                "augmentation in `transform`."
            )
        size = image.shape[1:]
        rest = [tv_tensors.Mask(each) if type(each) is Tensor and each.shape[-2:] == size else each for each in rest]
        # Two channels of coordinates are cheaper to move than every class at the image's resolution.
        grid = torch.meshgrid(torch.arange(size[1], device="cpu"), torch.arange(size[0], device="cpu"), indexing="xy")
        places = tv_tensors.Mask((torch.stack(grid) + ORIGIN).int())
        image, *rest, places = self.transform(tv_tensors.Image(image), *rest, places)
        if places.shape[1:] != image.shape[-2:]:
            raise DenseCLError("The transform did not move the masks with the image. Use torchvision.transforms.v2.")
        moved = {head: _moved(values, places.as_subclass(Tensor), size) for head, values in scores.items()}
        plain = [
            each.as_subclass(Tensor) if isinstance(each, tv_tensors.Mask | tv_tensors.Image) else each
            for each in (image, *rest)
        ]
        return *plain, {"teacher": self.responses.teacher, "heads": moved}


def _moved(scores: Tensor, places: Tensor, size: torch.Size) -> dict[str, Tensor]:
    """`scores`, sampled where each cell of the transformed image came from."""
    if scores.ndim != 3:
        return {"scores": scores}
    strides = [max(1, round(pixels / cells)) for pixels, cells in zip(size, scores.shape[1:], strict=True)]
    shape = tuple(math.ceil(pixels / stride) for pixels, stride in zip(places.shape[1:], strides, strict=True))
    source = resized((places - ORIGIN)[None].float(), shape).permute(0, 2, 3, 1)
    grid = (2 * source + 1) / torch.tensor(size[::-1], device="cpu") - 1
    sampled = F.grid_sample(scores[None], grid, padding_mode="border", align_corners=False)
    filled = F.adaptive_max_pool2d((places[:1] < ORIGIN).float(), shape)
    return {"scores": sampled[0], "valid": filled[0] == 0}


def as_outputs(batch: Any, teacher: str, student: Outputs) -> Outputs:
    """The last element of a `WithResponses` batch, on the student's device and at its resolution."""
    if not (isinstance(batch, Mapping) and batch.keys() == {"teacher", "heads"}):
        raise DenseCLError("responses= takes the last element of a batch from densecl.WithResponses.")
    if set(batch["teacher"]) != {teacher}:
        raise DenseCLError("These responses were recorded by another teacher. Record again after consolidate.")
    outputs = Outputs()
    for head, parts in batch["heads"].items():
        if (ours := student.scores.get(head)) is None:
            continue
        if len(parts["scores"]) != len(ours):
            raise DenseCLError(f"There are responses for {len(parts['scores'])} images, but the model saw {len(ours)}.")
        outputs.scores[head] = resized(uploaded(parts["scores"], ours.device), ours.shape[2:])
        if "valid" in parts:
            outputs.valid[head] = resized(uploaded(parts["valid"], ours.device)[:, None], ours.shape[2:])[:, 0]
    return outputs
