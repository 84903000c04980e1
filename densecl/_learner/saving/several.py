"""One plain module that predicts several heads, for serving without densecl."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.inputs import Inputs
from densecl._common.tensors import agree
from densecl._heads.info import HeadInfo
from densecl._heads.outputs import channels_first, form_of, in_form
from densecl._isolation.side_effects import evaluating
from densecl._learner.saving.export import Check, export_part
from densecl._learner.saving.sharing import share_layers
from densecl._plugins.registry import call_signature

Step = Callable[[Any], Any]


def export_heads(network: Network, heads: Sequence[HeadInfo]) -> nn.Module:
    """A graph that calls each head's plain model, and returns a dict as `cl(x)` does."""
    example = network.example()
    if example is None:
        raise DenseCLError("unwrap needs an input's shape to join several heads. Run one batch first.")
    checks = [Check(network, head, example) for head in heads]
    # On other values, which an output that was left over from the example would not fit.
    other = example.map(lambda each: each.flip(-1) if each.ndim > 2 else each)
    wanted = {head.name: Check(network, head, other).predicted for head in heads}
    for blocks in (True, False):
        models = [export_part(network, check) for check in checks]
        graph = _graph(network, example, checks, models)
        parts = {f"model_{number}": each for number, each in enumerate(models)}
        joined = fx.GraphModule(parts | {"start": share_layers(models, example, blocks=blocks)}, graph, "Heads").eval()
        if _predicts(joined, other, wanted):
            return joined
    raise DenseCLError(
        f"The heads {list(wanted)} cannot share this model's layers outside densecl: it predicts differently then. "
        "Unwrap each by itself, or serve the learner."
    )


def _graph(network: Network, example: Inputs, checks: list[Check], models: list[nn.Module]) -> fx.Graph:
    graph = fx.Graph()
    traced = functools.partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    named = [
        each.name
        for each in call_signature(network.model).parameters.values()
        if each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    names = [named[place] if place < len(named) else f"input_{place}" for place in range(len(example.args))]
    args, kwargs = tuple(map(graph.placeholder, names)), {name: graph.placeholder(name) for name in example.kwargs}
    given = [*example.args, *example.kwargs.values()]
    way = next(way for way, each in _tensors(given) if each is example.images)
    images = _follow([*map(traced, [*args, *kwargs.values()])], way)
    graph.call_module("start", (images.node,))
    outputs = {}
    for number, (check, model) in enumerate(zip(checks, models, strict=True)):
        output, changes_input = _run(model, example)
        own = _cloned(graph, example, args, kwargs) if changes_input else (args, kwargs)
        returned = traced(graph.call_module(f"model_{number}", *own))
        outputs[check.head.name] = _prediction(returned, output, check, images).node
    graph.output(outputs)
    return graph


@torch.no_grad()
def _run(model: nn.Module, example: Inputs) -> tuple[Any, bool]:
    """Its output, and whether it changes its input, as a model that normalises in place does."""
    call = example.map(Tensor.clone)
    with evaluating(model):
        output = model(*call.args, **call.kwargs)
    return output, not all(map(torch.equal, call.tensors, example.tensors, strict=True))


def _cloned(graph: fx.Graph, example: Inputs, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def cloned(node: fx.Node, like: object) -> fx.Node:
        return graph.call_method("clone", (node,)) if isinstance(like, Tensor) else node

    own = tuple(map(cloned, args, example.args, strict=True))
    return own, {name: cloned(node, example.kwargs[name]) for name, node in kwargs.items()}


def _prediction(returned: Any, output: Any, check: Check, images: Any) -> Any:
    """Trace the way from what a model has `returned`, which on the example is `output`, to the head's prediction."""
    head, example = check.head, check.example
    assert example
    if predict := head.layout.predict:
        returned, output = predict(returned), predict(output)
    way, values = next(((way, each) for way, each in _tensors(output) if check.is_prediction(each)), ((), None))
    if values is None:
        raise DenseCLError(
            f"No plain form of the model returns the prediction of head {head.name!r}. Serve the learner."
        )
    theirs, ours = (form_of(each, head, example, last=head.channels_last) for each in (values, check.predicted))
    found, smaller = _follow(returned, way), channels_first(values, theirs).shape != check.wanted.shape
    if theirs == ours and not smaller:
        return found
    found = channels_first(found, theirs)
    if smaller and values.is_floating_point():
        found = F.interpolate(found, images.shape[2:], mode=("linear", "bilinear", "trilinear")[check.wanted.ndim - 3])
    elif smaller:
        found = F.interpolate(found.float(), images.shape[2:], mode="nearest-exact").to(values.dtype)
    return in_form(found, ours)


def _tensors(value: Any, way: tuple[Step, ...] = ()) -> Iterator[tuple[tuple[Step, ...], Tensor]]:
    """Each tensor in `value`, with the steps that lead to it."""
    steps: list[Step] = []
    if isinstance(value, Tensor):
        yield way, value
    elif isinstance(value, Mapping | tuple | list):
        steps = [operator.itemgetter(key) for key in (value if isinstance(value, Mapping) else range(len(value)))]
    elif dataclasses.is_dataclass(value):
        steps = [operator.attrgetter(field.name) for field in dataclasses.fields(value)]
    for step in steps:
        yield from _tensors(step(value), (*way, step))


def _follow(value: Any, way: Sequence[Step]) -> Any:
    for step in way:
        value = step(value)
    return value


def _predicts(module: nn.Module, inputs: Inputs, wanted: dict[str, Tensor]) -> bool:
    call = inputs.map(Tensor.clone)
    with (
        contextlib.suppress(Exception),
        torch.no_grad(),
        evaluating(module),
    ):  # the user's code, without some of its work
        found = module(*call.args, **call.kwargs)
        return all(agree(found[name], each, each.dtype) for name, each in wanted.items())
    return False
