"""A plain module that predicts one head, for serving without densecl."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.inputs import Inputs
from densecl._common.tensors import agree
from densecl._compat import tree_leaves
from densecl._heads.capacity import Capacity
from densecl._heads.corrections import Corrected
from densecl._heads.declaring import known_head
from densecl._heads.graphs import HeadTracer, as_graph, operation
from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.outputs import all_outputs, channels_first, enlarged, form_of, select_output
from densecl._heads.surgery import resize, set_counts
from densecl._heads.tracing.layout import moved
from densecl._heads.tracing.operations import SCALINGS, SUMS, VALUE_MAPS
from densecl._heads.tracing.tail import maps_values
from densecl._heads.tracing.trace import Trace
from densecl._isolation.copying import plain_copy
from densecl._isolation.randomness import private_randomness
from densecl._isolation.side_effects import evaluating
from densecl._learner.editing.add_classes import describe_in_settings
from densecl._learner.saving.wiring import put_in_place, wire_by_hooks


def export_head(network: Network, head: HeadInfo) -> nn.Module:
    """The first of several forms of the model that predicts what the learner does, on a made-up image."""
    own = [each for each in network.heads.values() if each.origin == "model"]
    host = next(each for each in own if each.path == head.path)
    if head.origin != "model" and not head.path:
        return plain_copy(network.added[head.name]).eval()
    example = network.example()
    if example is None and head.origin != "model" and not host.direct:
        raise DenseCLError(f"unwrap needs an input's shape to check head {head.name!r}. Run one batch first.")
    check = Check(network, head, example)
    model = _with_head(network, head, host)
    usable = _is_plain(model)
    as_it_is = len(own) == 1 and (head.found or host.found or known_head(network.model) is not None)
    if usable and (check.passes(model) if as_it_is else check.passes(model, alone=True)):
        return model
    for candidate in _graphs(model, head, check, whole=as_it_is):
        if check.passes(candidate):
            return candidate
    wired = not isinstance(model.get_submodule(head.path), Capacity) or wire_by_hooks(model, head.path)
    if wired and (
        check.passes(model, anywhere=True) or check.passes(_without_range(model, head, example), anywhere=True)
    ):
        return model
    cause = (
        "has capacity"
        if head.capacity or head.corrected
        else "predicts something else than the model's code makes of it"
    )
    raise DenseCLError(
        f"Head {head.name!r} {cause}, which unwrap can only wire into a model that torch.fx can trace. "
        "Serve the learner itself, or take out any wrappers that you have put inside the model."
    )


def export_part(network: Network, check: Check) -> nn.Module:
    """A plain model that has the head's prediction among its outputs. It keeps the model's own modules if it can."""
    head = check.head
    if head.path or head.origin == "model":
        host = next(each for each in network.heads.values() if each.origin == "model" and each.path == head.path)
        model = _with_head(network, head, host)
        wired = not isinstance(model.get_submodule(head.path), Capacity) or wire_by_hooks(model, head.path)
        if wired and _is_plain(model) and check.passes(model, anywhere=True):
            return model
    return export_head(network, head)


def _is_plain(model: nn.Module) -> bool:
    return not any(
        type(each).__module__.startswith("densecl") or isinstance(each, Capacity) for each in model.modules()
    )


class Check:
    """Compares a module's output with the learner's.

    Attributes:
        predicted, wanted: What the learner predicts on `example`, and the same as (N, C, ...).
    """

    def __init__(self, network: Network, head: HeadInfo, example: Inputs | None) -> None:
        self.head, self.example = head, example
        if example:
            plain = network.on(plain_copy(network.root)) if network.sharded else network
            with torch.no_grad(), evaluating(plain.root):
                captured = plain.run(example.map(Tensor.clone), [head.name])
            self.predicted = captured.prediction(head.name)
            self.wanted = self._usual(self.predicted)

    def is_prediction(self, values: Tensor) -> bool:
        return values.ndim > 0 and agree(self._usual(values), self.wanted, self.wanted.dtype)

    def _usual(self, values: Tensor) -> Tensor:
        assert self.example
        form = form_of(values, self.head, self.example, last=self.head.channels_last)
        return enlarged(channels_first(values, form), self.example)

    def passes(self, module: nn.Module, *, alone: bool = False, anywhere: bool = False) -> bool:
        """With `alone` the prediction must be all that `module` returns, and with `anywhere` any of its outputs."""
        if self.example is None:
            return not alone
        head, call = self.head, self.example.map(Tensor.clone)
        with contextlib.suppress(Exception), torch.no_grad(), evaluating(module):  # the user's code, on another head
            returned = module(*call.args, **call.kwargs)
            if head.layout.predict or anywhere:
                found = [each for _, each in all_outputs((head.layout.predict or (lambda same: same))(returned))]
            else:
                found = [returned if alone else select_output(returned, head.name, head.output if head.found else None)]
            return any(map(self.is_prediction, found))
        return False


def _with_head(network: Network, head: HeadInfo, host: HeadInfo) -> nn.Module:
    """A copy of the model. An added head takes the place of its host, and the model's settings follow it."""
    model = plain_copy(network.model).eval()
    if head.origin == "model":
        if head.corrected:
            corrections: Any = plain_copy(network.added[head.name])
            put_in_place(model, head.path, Corrected(head, model.get_submodule(head.path), corrections).eval())
        return model
    module = plain_copy(network.added[head.name]).eval()
    before, after = host.channels or 0, head.channels or 0
    if isinstance(module, Capacity):  # the model's own code may reshape by its number of classes
        set_counts(model, moved(host.layout, head.path, "") or HeadLayout(), before, after)
    put_in_place(model, head.path, module)
    if not isinstance(module, Capacity) and head.origin != "module":
        set_counts(model, moved(head.layout, head.path, "") or HeadLayout(), before, after)
        levels = [each for each in host.rest if each.layers and set(each.layers) <= set(host.levels)]
        for layout in levels if known_head(network.model) else ():  # its family's from_pretrained needs them alike
            with private_randomness():
                resize(model, layout, before, after)
        describe_in_settings(model, dataclasses.replace(head, labels=_labels(head, host)))
    return model


def _labels(head: HeadInfo, host: HeadInfo) -> dict[int, str]:
    same_ids = head.origin == "copy" and not (head.shrunk or host.shrunk)
    return host.labels | head.labels if same_ids else head.labels


@torch.no_grad()
def _without_range(model: nn.Module, head: HeadInfo, example: Inputs | None) -> nn.Module:
    """`model`, changed: activation modules after the head do nothing, and the head makes up for a constant factor."""
    with contextlib.suppress(Exception):  # the user's code
        assert example
        trace = Trace(model, example)
        outputs = set(trace.outputs[head.path])
        tail = next(each for step in trace.outputs[""] if outputs & set(each := step.ancestry(outputs.__contains__)))
        for step in (each for each in tail if each not in outputs and each.sources and maps_values(each)):
            if not model.get_submodule(step.module).state_dict() and trace.outputs[step.module] == [step]:
                model.set_submodule(step.module, nn.Identity())
            elif step.name == "mul":
                for path in head.layout.layers:
                    for weight in model.get_submodule(head.path).get_submodule(path).parameters():
                        weight.div_(float(*step.constants))
    return model


class _Spotter(HeadTracer):
    """Notes what the head returns, and hands added capacity its maps."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head
        self.returned: list[Any] = []
        self.outputs: dict[str, Any] = {}

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args = (self.outputs, *args) if isinstance(m, Capacity) else args
        result = self.outputs[self.path_of_module(m)] = super().call_module(m, forward, args, kwargs)
        if m is self.head:
            self.returned.append(self.create_arg(result))
        return result


def _graphs(model: nn.Module, head: HeadInfo, check: Check, *, whole: bool) -> Iterator[nn.Module]:
    """With `whole`, the model's graph. Then the graph cut off at each output that the head feeds, and at the head."""
    # A trace takes every optional argument as given, and would follow the wrong branch.
    if any(each.default is not each.empty for each in inspect.signature(model.forward).parameters.values()):
        return
    tracer = _Spotter(model.get_submodule(head.path))
    if (traced := tracer.try_trace(model)) is None:
        return
    if whole:
        yield as_graph(model, traced).eval()
    calls = tracer.returned if head.path else [traced.output_node().args[0]]
    outputs = [select_output(each, head.name, head.module_output) for each in calls]
    fed = _fed_by(traced, outputs, model, bare=head.tail != "whole")
    returned = [each for each in tree_leaves(traced.output_node().args[0]) if each in fed and head.tail != "none"]
    for result in dict.fromkeys([*returned, *outputs[-1:]]):
        if isinstance(result, fx.Node):
            yield _cut(model, traced, result, enlarge=result not in returned and _is_planar(check))


def _fed_by(graph: fx.Graph, outputs: list[Any], model: nn.Module, *, bare: bool) -> set[fx.Node]:
    """The nodes that descend from `outputs`. With `bare`, those that set a range or a unit are taken out."""
    fed, sums = set(outputs), set()
    for node in list(graph.nodes):
        sources, name = [each for each in node.all_input_nodes if each in fed], operation(node, model)
        if not sources or node.op == "output" or node in fed or name in ("getattr", "size"):
            continue
        if name in SUMS and (name == "sum" or len(sources) > 1):
            sums.add(node)
        elif bare and name in VALUE_MAPS and not (name in SCALINGS and sources[0] in sums):
            node.replace_all_uses_with(sources[0])
            graph.erase_node(node)
            continue
        fed.add(node)
    return fed


def _cut(model: nn.Module, traced: fx.Graph, result: fx.Node, *, enlarge: bool) -> nn.Module:
    graph = fx.Graph()  # a new one, since a traced graph pickles its tracer
    copies: dict[fx.Node, fx.Node] = {}
    for node in traced.nodes:  # nothing is pruned before the result, as any step may work in place
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node is result:
            break
    output = copies[result]
    if enlarge:
        images: Any = fx.Proxy(next(iter(graph.nodes)))
        output = graph.call_function(F.interpolate, (output, images.shape[-2:].node), {"mode": "bilinear"})
    graph.output(output)
    return fx.GraphModule(model, graph, type(model).__name__).eval()


def _is_planar(check: Check) -> bool:
    """Whether the head is known to give (N, C, H, W) of the input's size."""
    example = check.example
    return bool(example and check.wanted.ndim == 4 and check.wanted.shape[2:] == example.shape[2:])
