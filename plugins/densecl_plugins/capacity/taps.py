"""Finding any model's feature maps by running it: the last one at each stride on the way down."""

import collections
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import densecl
from densecl.extend import evaluating

SCENE_STRIDE = 32  # from where a pixel sees the whole scene
MOST_MAPS, OF_ONE_STRIDE = 5, 4
EXTRA_TOKENS = 8  # class and register tokens


class Map(NamedTuple):
    """`grid_from` is the module that shows the grid of one that returns tokens."""

    path: str
    channels: int
    grid: tuple[int, ...]
    last: bool = False
    grid_from: str | None = None

    @property
    def cells(self) -> int:
        return math.prod(self.grid)


@densecl.hookimpl(trylast=True)
def densecl_find_features(model: nn.Module, head: str, example: densecl.Inputs | None) -> densecl.Features | None:
    if example is None or not head:
        return None
    outputs, scores = _outputs_before(model, head, example)
    convolutions: Any = [each for each in model.modules() if hasattr(each, "kernel_size") and hasattr(each, "weight")]
    if scores is None or not convolutions:
        return None
    axes = convolutions[0].weight.ndim - 2
    maps = _as_maps(model, [(path, shape) for path, shape in outputs if shape[0] == scores[0]], axes)
    linear = any(isinstance(each, nn.Linear) for each in list(model.get_submodule(head).modules())[-1:])
    output: Any = "tokens" if linear and len(scores) == 3 else "last" if linear else "first"
    if len(scores) != axes + 2 and output != "tokens":
        return None
    cells = math.prod(scores[1:-1] if linear else scores[2:])
    image = math.prod(example.shape[2:])
    chosen = _stages([each for each in maps if 1 < each.cells <= cells], image)
    if not chosen:
        return None
    stride = (image / chosen[0].cells) ** (1 / axes)
    return densecl.Features(
        {each.path: each.channels for each in chosen},
        context=min(2, max(0, round(math.log2(SCENE_STRIDE / stride)))),
        axes=axes,
        last=[each.path for each in chosen if each.last],
        grids={each.path: each.grid_from for each in chosen if each.grid_from},
        output=output,
    )


def _outputs_before(model: nn.Module, head: str, example: densecl.Inputs) -> tuple[list[tuple[str, torch.Size]], Any]:
    """The shapes from the modules that run once before the head and return one tensor, and the head's own."""
    seen: list[tuple[str, Any]] = []
    for path, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, path=path: seen.append((path, _shape(output))))
    with torch.no_grad(), evaluating(model):
        model(*example.args, **example.kwargs)
    calls = collections.Counter(path for path, _ in seen)
    if calls[head] != 1:
        return [], None
    before = itertools.takewhile(lambda each: not f"{each[0]}.".startswith(f"{head}."), seen)
    return [(path, shape) for path, shape in before if shape and calls[path] == 1], dict(seen)[head]


def _shape(output: Any) -> torch.Size | None:
    return output.shape if isinstance(output, Tensor) and output.is_floating_point() else None


def _as_maps(model: nn.Module, outputs: list[tuple[str, torch.Size]], axes: int) -> list[Map]:
    """A convolution shows a grid for certain. Tokens and channels-last maps are known by having such a grid."""
    grids: dict[tuple[int, ...], str] = {}
    maps, coarser = [], set()
    for path, shape in outputs:
        module = model.get_submodule(path)
        first, last = tuple(shape[2:]), tuple(shape[1:-1])
        if len(shape) == axes + 2 and (hasattr(module, "kernel_size") or first in grids):
            grids.setdefault(first, path)
            maps.append(Map(path, shape[1], first))
        elif len(shape) == axes + 2 and (last in grids or last in coarser):
            maps.append(Map(path, shape[-1], last, last=True))
        elif len(shape) == 3 and (
            fitting := [each for each in grids if 0 <= shape[1] - math.prod(each) <= EXTRA_TOKENS]
        ):
            grid = max(fitting, key=math.prod)
            maps.append(Map(path, shape[-1], grid, grid_from=grids[grid]))
        coarser |= {tuple(-(-size // 2) for size in each.grid) for each in maps[-1:]}  # merging patches halves a grid
    return maps


def _stages(maps: list[Map], image: int) -> list[Map]:
    """From coarse to fine. A network with one stride, such as a ViT, gives blocks from several depths instead."""
    down = maps[:1]
    for each in maps[1:]:
        if each.cells > down[-1].cells:  # the decoder has begun
            break
        down.append(each)
    stages = list({each.cells: each for each in down}.values())[::-1]
    if len(stages) > 1:
        return ([each for each in stages if each.cells < image] if len(stages) > 2 else stages)[:MOST_MAPS]
    blocks = [each for each in down if each.path.rpartition(".")[2].isdigit()]
    blocks = [each for each in blocks if each.path.count(".") == min(other.path.count(".") for other in blocks)]
    return blocks[:: -max(1, len(blocks) // OF_ONE_STRIDE)][:OF_ONE_STRIDE] or stages
