"""Symbolic traces, for taking steps out of a module's code. They are needed only where a step is no submodule."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from densecl._heads.info import HeadInfo
from densecl._heads.outputs import select_output
from densecl._heads.tracing.operations import ACTIVATIONS, GEOMETRIC, VALUE_MAPS, plain_name
from densecl._heads.tracing.trace import SCORE_LAYERS
from densecl._isolation.copying import skeleton
from densecl._isolation.randomness import private_randomness

POOLS = {"adaptiveavgpool2d", "adaptivemaxpool2d"}


class HeadTracer(fx.Tracer):
    """Treats subclasses of convolutions and linear layers as single steps, like torch's own."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, SCORE_LAYERS) or super().is_leaf_module(m, module_qualified_name)

    def create_arg(self, a: Any) -> Any:
        if dataclasses.is_dataclass(type(a)):
            a = vars(a)
        return super().create_arg(a)

    def try_trace(self, module: nn.Module) -> fx.Graph | None:
        """The graph of `module`, or None if its code depends on the values that it is given."""
        try:
            with warnings.catch_warnings(action="ignore"), private_randomness():
                return self.trace(module)
        except Exception:  # tracing runs the user's code on stand-ins, which can fail in any way
            return None


def operation(node: fx.Node, root: nn.Module) -> str:
    """The lower-case name of the module class, function or method that `node` calls."""
    if node.op == "call_module":
        return type(root.get_submodule(str(node.target))).__name__.lower()
    return plain_name(getattr(node.target, "__name__", str(node.target))) if node.op.startswith("call") else ""


def _unbranched(node: Any, root: nn.Module) -> Iterator[tuple[fx.Node, str]]:
    """Walk back from `node` until an operation that joins branches."""
    while isinstance(node, fx.Node):
        name, sources = operation(node, root), node.all_input_nodes
        if len(sources) > 1 and name != "interpolate":  # its other input is a size
            return
        yield node, name
        node = sources[0] if sources else None


def without_activation(module: nn.Module, like: HeadInfo) -> nn.Module:
    """`module`, which may be changed, without the activations that follow its last layer."""
    bare = like.layout.activation == "none" and like.layout.scores is not None
    graph = None if bare or like.layout.mixers else HeadTracer().try_trace(skeleton(module).eval())
    if graph is None:
        return module
    tail = _unbranched(select_output(graph.output_node().args[0], like.name, like.module_output), module)
    after_last_layer = itertools.takewhile(lambda each: each[1] in VALUE_MAPS | GEOMETRIC | POOLS, tail)
    found = [node for node, step in after_last_layer if step in ACTIVATIONS]
    calls = [node.target for node in graph.nodes if node.op == "call_module"]
    if all(node.op == "call_module" and calls.count(node.target) == 1 for node in found):
        for node in found:
            module.set_submodule(str(node.target), nn.Identity())
        return module
    for node in found:  # a function call can only be removed from a trace
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    return as_graph(module, graph)


def as_graph(module: nn.Module, traced: fx.Graph) -> fx.GraphModule:
    plain = fx.Graph()  # a new one, since a traced graph pickles its tracer
    plain.output(plain.graph_copy(traced, {}))
    return fx.GraphModule(module, plain, type(module).__name__)
