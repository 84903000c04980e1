"""The memory of old examples that replay, GEM and their kin share."""

import collections
import contextlib
import dataclasses
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from densecl import Forward, HeadInfo, State, Task, check_number, supervised_loss
from densecl.extend import Network, add_up, below, evaluating, from_json, gathered, place, to_json, widened

from ..background import old_scores
from .examples import Example, batch_key, joined, split, with_classes

Named = Mapping[str, Tensor]


class Memory(State):
    """At most `capacity` images over all tasks, in the host's memory and the same on every rank.

    Attributes:
        examples: What it holds. A method with a policy of its own assigns a new list.
        tasks: The number of tasks that have ended.
    """

    def __init__(self, capacity: int) -> None:
        check_number("capacity", capacity, 1, whole=True)
        self.capacity, self.tasks = capacity, 0
        self.examples: list[Example] = []

    def __len__(self) -> int:
        return len(self.examples)

    def add_task(self, task: Task) -> None:
        """Read all of a task's data, and keep a random sample in which heads, and then classes, have equal shares."""
        kept = list(self.examples)
        for inputs, target in task.batches():
            kept += split(inputs, target, task.head, self.tasks)
            if len(kept) > 3 * self.capacity:  # the slack makes the result all but independent of the order
                kept = _fair_order(kept)[: 2 * self.capacity]
        self.examples = _fair_order(each for part in gathered(kept) for each in part)[: self.capacity]
        self.tasks += 1

    def offered(self, forward: Forward, head: HeadInfo, target: Tensor) -> list[Example]:
        """The examples in a training batch, over all ranks."""
        own = split(forward.inputs, target, head, self.tasks)
        return [each for part in forward.gathered(own) for each in part]

    def draw(self, network: Network, count: int, *, task: int | None = None, turn: int = 0) -> list[Example]:
        """A random batch that depends on the step's number alone, so ranks and resumed runs draw the same."""
        among = [each for each in self.examples if task in (None, each.task)]
        return random.Random(f"{network.steps} {task} {turn}").sample(among, min(count, len(among)))

    def loss(self, network: Network, examples: Sequence[Example]) -> Tensor:
        """The mean of the examples' supervised losses, from a pass in the network's current mode."""
        with contextlib.nullcontext() if network.model.training else evaluating(network.root):
            return _mean_loss(network, examples)

    def gradient(self, network: Network, examples: Sequence[Example], parameters: Named) -> dict[str, Tensor]:
        """The gradient of `loss` in eval mode, for those of `parameters` that it reaches. `.grad` stays as it is."""
        fast = network.autocast == torch.bfloat16  # float16 would underflow without the loss's scale
        with evaluating(network.root), torch.enable_grad():
            with torch.autocast(network.device.type, torch.bfloat16, enabled=fast, cache_enabled=False):
                loss = _mean_loss(network, examples)
            if not loss.requires_grad:
                return {}
            slopes = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        found = {name: each.to_dense() for name, each in zip(parameters, slopes, strict=True) if each is not None}
        ranks = place()[1]
        if network.shares_batches and ranks > 1:  # accelerators round differently, and the ranks must not drift
            found = {name: add_up(each.clone()).div_(ranks) for name, each in found.items()}
        return found

    def follow(self, parameters: Named) -> None:
        """Examples stay on the host until they are drawn."""

    def head_removed(self, head: HeadInfo) -> None:
        self.examples = [each for each in self.examples if each.head != head.name]

    def classes_removed(self, head: HeadInfo, kept: Sequence[int]) -> None:
        left = (with_classes(each, head, kept) if each.head == head.name else each for each in self.examples)
        self.examples = list(filter(None, left))

    def state_dict(self) -> dict[str, Tensor]:
        index = to_json(
            {"tasks": self.tasks, "examples": [each.describe() for each in self.examples]}, 2048 * self.capacity
        )
        return {"index": index} | {
            f"{row}/{column}": packed.values
            for row, example in enumerate(self.examples)
            for column, packed in enumerate(example.tensors)
        }

    def load_state_dict(self, state: Named) -> None:
        index, rows = from_json(state["index"]), _groups(state, lambda name: name.partition("/")[0])
        self.tasks = index["tasks"]
        self.examples = [
            Example.restore(described, below(f"{row}/", {name: state[name] for name in rows[str(row)]}))
            for row, described in enumerate(index["examples"])
        ]


def _groups(items: Iterable, key: Callable[..., Hashable]) -> dict[Hashable, list]:  # type: ignore[type-arg]
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _fair_order(examples: Iterable[Example]) -> list[Example]:
    """Each class of each task queues its images by key, and an image stands where it is furthest ahead."""
    queued: collections.Counter[tuple[int, int]] = collections.Counter()
    places: dict[Example, int] = {}
    for _, example in sorted({each.key: each for each in examples}.items()):
        queues = [(example.task, label) for label in example.classes or [0]]
        places[example] = min(queued[queue] for queue in queues)
        queued.update(queues)
    by_head = _groups(sorted(places, key=places.__getitem__), lambda each: each.head).values()
    turns = {example: (turn, example.key) for line in by_head for turn, example in enumerate(line)}
    return sorted(turns, key=turns.__getitem__)


def _mean_loss(network: Network, examples: Sequence[Example]) -> Tensor:
    parts = [_summed_loss(network, group) for group in _groups(examples, batch_key).values()]
    return torch.stack(parts).sum() / len(examples)


def _summed_loss(network: Network, examples: list[Example]) -> Tensor:
    heads = dict.fromkeys(each.head for each in examples)
    # A live BatchNorm layer refuses a single image's 1×1 map.
    twice = len(examples) == 1 and network.model.training and isinstance(batch_key(examples[0]), tuple)
    captured = network.run(joined(examples * (1 + twice), network.weight), heads)
    rows = {head: widened(captured.logits(head)).split(1) for head in heads}
    losses = []
    for row, example in enumerate(examples):
        head, logits = network.head(example.head), rows[example.head][row]
        # Classes that came later were background in its mask. Without a background, they were not in its image.
        if head.background is not None or not head.exclusive:
            logits = old_scores(head, logits, example.channels)
        then, target = dataclasses.replace(head, grown_from=example.grown_from), example.tensors[-1].unpacked(logits)
        if head.exclusive and example.channels:  # what meant "ignore" then may be a class now
            target = torch.where((target >= 0) & (target.long() < example.channels), target.long(), -1)
            then = dataclasses.replace(then, ignore_index=-1)
        losses.append(supervised_loss(then, logits, target))
    return captured.tied(torch.stack(losses).sum())
