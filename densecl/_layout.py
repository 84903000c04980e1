"""Reading a head's structure from a symbolic trace, for heads that no adapter knows."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, Literal

from torch import fx, nn

from ._activations import SIGMOIDS, SOFTMAXES
from ._heads import HeadLayout
from ._hooks import skeleton
from ._isolation import private_randomness
from ._outputs import select_output

SCORE_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
FIXED = {"identity", "interpolate", "upsample", "upsamplingbilinear2d", "upsamplingnearest2d"}
FIXED |= {"contiguous", "float"}
ACTIVATIONS = SOFTMAXES | SIGMOIDS | {"relu", "relu_", "relu6", "leaky_relu", "leakyrelu", "elu", "gelu", "silu"}
ACTIVATIONS |= {"softplus", "tanh", "exp", "abs", "clamp", "clamp_min", "hardtanh"}
# Operations without weights that keep channels apart, so that the layer before them decides the channels.
CHANNELWISE = ACTIVATIONS | {"dropout", "dropout2d", "squeeze", "flatten", "add", "sub", "mul", "truediv"}
CHANNELWISE |= {"adaptiveavgpool2d", "adaptive_avg_pool2d", "adaptivemaxpool2d"}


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
            with warnings.catch_warnings(), private_randomness():
                warnings.simplefilter("ignore")
                return self.trace(module)
        except Exception:  # tracing runs the user's code on stand-ins, which can fail in any way
            return None


def operation(node: fx.Node, root: nn.Module) -> str:
    """The lower-case name of the module class, function or method that `node` calls."""
    if node.op == "call_module":
        return type(root.get_submodule(str(node.target))).__name__.lower()
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call") else ""


def unbranched(node: Any, root: nn.Module) -> Iterator[tuple[fx.Node, str]]:
    """Walk back from `node` until an operation that joins branches, which is the last one given."""
    while isinstance(node, fx.Node):
        name = operation(node, root)
        sources = node.all_input_nodes
        if len(sources) > 1 and name != "interpolate":  # its other input is a size
            yield node, "join"
            return
        yield node, name
        node = sources[0] if sources else None


def infer_layout(head: nn.Module, name: str, output: str | int | None) -> HeadLayout:
    if isinstance(head, SCORE_LAYERS):
        return HeadLayout(layers=("",), scores="", channels_last=isinstance(head, nn.Linear))
    head = skeleton(head).eval()
    graph = HeadTracer().try_trace(head)
    if graph is None:
        return HeadLayout(activation="unknown")
    calls = [node.target for node in graph.nodes if node.op == "call_module"]
    activation: Literal["none", "softmax", "sigmoid"] = "none"
    fixed = True
    for node, step in unbranched(select_output(graph.output_node().args[0], name, output), head):
        if node.op == "call_module" and isinstance(head.get_submodule(str(node.target)), SCORE_LAYERS):
            if calls.count(node.target) > 1:
                break
            layer = str(node.target)
            linear = isinstance(head.get_submodule(layer), nn.Linear)
            return HeadLayout((layer,), scores=layer if fixed else None, activation=activation, channels_last=linear)
        if step in SOFTMAXES or step in SIGMOIDS:
            activation = "softmax" if step in SOFTMAXES else "sigmoid"
        elif step in CHANNELWISE:
            fixed = False
        elif step not in FIXED:
            break
    return HeadLayout(activation="unknown" if activation == "none" else activation)


def without_activation(head: nn.Module, name: str, output: str | int | None) -> nn.Module:
    """`head`, which may be changed, without the activations that follow its last layer."""
    graph = None if isinstance(head, SCORE_LAYERS) else HeadTracer().try_trace(skeleton(head).eval())
    if graph is None:
        return head
    tail = unbranched(select_output(graph.output_node().args[0], name, output), head)
    after_last_layer = itertools.takewhile(lambda each: each[1] in CHANNELWISE | FIXED, tail)
    found = [node for node, step in after_last_layer if step in ACTIVATIONS]
    calls = [node.target for node in graph.nodes if node.op == "call_module"]
    if all(node.op == "call_module" and calls.count(node.target) == 1 for node in found):
        for node in found:
            head.set_submodule(str(node.target), nn.Identity())
        return head
    for node in found:  # a function call can only be removed from a trace
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    return as_graph(head, graph)


def as_graph(module: nn.Module, traced: fx.Graph) -> fx.GraphModule:
    plain = fx.Graph()  # a new one, since a traced graph pickles its tracer
    plain.output(plain.graph_copy(traced, {}))
    return fx.GraphModule(module, plain, type(module).__name__)


def count_channels(head: nn.Module, layout: HeadLayout) -> int | None:
    if not layout.layers:
        return None
    layer = head.get_submodule(layout.layers[0])
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels)  # type: ignore[arg-type]
