"""A plain module that predicts one head, for serving without densecl."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn

from ._branch import Branched
from ._errors import DenseCLError
from ._heads import HeadInfo
from ._hooks import plain_copy
from ._layout import FIXED, HeadTracer, as_graph, unbranched
from ._network import Network
from ._outputs import select_output


def export_head(network: Network, head: HeadInfo) -> nn.Module:
    """A copy of the model with this head in place or, if that would predict something else, cut off after it."""
    model = plain_copy(network.model)
    if head.origin != "model":
        if not head.path:
            return plain_copy(network.added[head.name]).eval()
        _put_in_place(model, head.path, plain_copy(network.added[head.name]).eval())
    model.eval()
    needs_densecl = any(type(module).__module__.startswith("densecl") for module in model.modules())
    whole = network.trusted and len({each.path for each in network.heads.values()}) == 1
    if whole and not needs_densecl:
        return model
    traced = _traced(model, head, whole=whole, always=needs_densecl)
    if traced is None and isinstance(model.get_submodule(head.path), Branched):
        raise DenseCLError(
            f"Head {head.name!r} has a side branch, which unwrap can only wire into a model that torch.fx can trace. "
            "Serve the learner itself, or take out any wrappers that you have put inside the model."
        )
    return traced or model


def _put_in_place(model: nn.Module, path: str, head: nn.Module) -> None:
    if not isinstance(head, Branched) or (neck := head.features.neck) is None:
        model.set_submodule(path, head)
    else:  # no hook will bring the maps, so they travel beside the head's argument
        graph = fx.Graph()
        maps = graph.placeholder("maps", list[Tensor])
        graph.output((maps, graph.call_module("neck", (maps,))))
        model.set_submodule(neck, fx.GraphModule({"neck": model.get_submodule(neck)}, graph, "Neck"))
        paired = _TakesPair(head)
        model.set_submodule(path, as_graph(paired, HeadTracer().trace(paired)))


class _TakesPair(nn.Module):
    def __init__(self, head: Branched) -> None:
        super().__init__()
        self.branched = head

    def forward(self, pair: tuple[list[Tensor], Tensor]) -> Tensor:
        return self.branched(pair[0], pair[1])


class _Spotter(HeadTracer):
    """Notes what the head returns, and hands a side branch its maps."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head
        self.returned: Any = None
        self.outputs: dict[str, Any] = {}

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args = (self.outputs, *args) if isinstance(m, Branched) else args
        result = self.outputs[self.path_of_module(m)] = super().call_module(m, forward, args, kwargs)
        if m is self.head:
            self.returned = self.create_arg(result)
        return result


def _traced(model: nn.Module, head: HeadInfo, *, whole: bool, always: bool) -> nn.Module | None:
    """Cut off after the head, unless `whole`. None if that fails or, unless `always`, would change nothing."""
    # A trace takes every optional argument as given, and would follow the wrong branch.
    if any(each.default is not each.empty for each in inspect.signature(model.forward).parameters.values()):
        return None
    tracer = _Spotter(model.get_submodule(head.path))
    traced = tracer.try_trace(model)
    if traced is None:
        return None
    if whole:
        return as_graph(model, traced).eval()
    returned = traced.output_node().args[0]
    wanted = select_output(tracer.returned if head.path else returned, head.name, head.output)
    if not isinstance(wanted, fx.Node):
        return None
    last = next((node for node, step in unbranched(returned, model) if node is wanted or step not in FIXED), None)
    if last is wanted and not always:
        return None
    result: Any = returned if last is wanted else wanted
    graph = fx.Graph()  # a new one, since a traced graph pickles its tracer
    copies: dict[fx.Node, fx.Node] = {}
    for node in traced.nodes:  # nothing is pruned before the result, as any step may work in place
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node is result:
            break
    output = copies[result]
    if last is not wanted and _is_planar(tracer.head, head):
        images: Any = fx.Proxy(next(iter(graph.nodes)))
        size = images.shape[-2:]
        output = graph.call_function(F.interpolate, (output, size.node), {"mode": "bilinear"})
    graph.output(output)
    return fx.GraphModule(model, graph, type(model).__name__).eval()


def _is_planar(module: nn.Module, head: HeadInfo) -> bool:
    """Whether the head is known to give (N, C, H, W), so that it can be brought to the input's size."""
    if head.kind == "classification" or head.layout.scores is None or not head.layout.layers:
        return False
    return isinstance(module.get_submodule(head.layout.layers[0]), (nn.Conv2d, nn.ConvTranspose2d))
