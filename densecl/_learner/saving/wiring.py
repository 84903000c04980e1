"""Bringing a capacity its feature maps in a served model, with nothing but torch and the standard library."""

import functools
import inspect
import operator
import threading
from typing import Any

from torch import Tensor, fx, nn

from densecl._compat import forward_hooks
from densecl._heads.capacity import Capacity
from densecl._heads.graphs import HeadTracer, as_graph
from densecl._plugins.dispatch import blaming


def put_in_place(model: nn.Module, path: str, head: nn.Module) -> None:
    """A capacity stays as it is if it needs maps that only a trace of the whole model, or hooks, can bring."""
    model.set_submodule(path, head)
    if not isinstance(head, Capacity):
        return
    head.learning, neck = False, head.features.neck if head.features else None
    if neck is not None:  # the maps travel beside the head's argument
        graph = fx.Graph()
        maps = graph.placeholder("maps", list[Tensor])
        graph.output((maps, graph.call_module("neck", (maps,))))
        model.set_submodule(neck, fx.GraphModule({"neck": model.get_submodule(neck)}, graph, "Neck"))
    if neck is not None or (head.features is None and _has_one_argument(head)):
        model.set_submodule(path, _traced(head))


def wire_by_hooks(model: nn.Module, path: str) -> bool:
    """Hooks leave each map in a dict under their thread's id, and the head takes it out. False if that cannot serve."""
    capacity: Any = model.get_submodule(path)
    if not (capacity.features and _has_one_argument(capacity)):
        return False
    head, paths = nn.Sequential(_traced(capacity)).eval(), sorted(capacity.features.paths)
    # Unpickling traces a graph again, so it must reach all that changes through its arguments.
    shared = {"feature_maps": {}, "thread_id": threading.get_ident}
    for each in (head, *map(model.get_submodule, paths)):
        vars(each).update(shared)
    for tapped in paths:
        graph = fx.Graph()
        module, _, result = (fx.Proxy(graph.placeholder(name)) for name in ("module", "args", "result"))
        module.feature_maps.update([((module.thread_id(), tapped), result)])
        graph.output(None)
        model.get_submodule(tapped).register_forward_hook(fx.GraphModule({}, graph, "LeaveMap"))
    graph = fx.Graph()
    module, args = (fx.Proxy(graph.placeholder(name)) for name in ("module", "args"))
    maps = {each: module.feature_maps.pop((module.thread_id(), each)).node for each in paths}
    graph.output(((maps, graph.call_function(operator.getitem, (args.node, 0))),))
    head.register_forward_pre_hook(fx.GraphModule({}, graph, "TakeMaps"))
    model.set_submodule(path, head)
    return True


def forward_taps(skipped: nn.Module, twin: nn.Module) -> None:
    """`twin` runs in place of `skipped`, so its modules call the hooks that `wire_by_hooks` has put inside that."""
    for path, tapped in skipped.named_modules():
        for leave in forward_hooks(tapped).values() if path and "feature_maps" in vars(tapped) else ():
            graph = fx.Graph()
            hook, own, _, args, result = map(graph.placeholder, ("hook", "tapped", "module", "args", "result"))
            graph.output(graph.call_method("__call__", (hook, own, args, result)))
            if isinstance(leave, fx.GraphModule):
                passing = functools.partial(fx.GraphModule({}, graph, "PassMap"), leave, tapped)
                twin.get_submodule(path).register_forward_hook(passing)


def _has_one_argument(capacity: Capacity) -> bool:
    arguments = inspect.signature(capacity.head.forward).parameters.values()
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in arguments) <= 1


def _traced(capacity: Capacity) -> nn.Module:
    alone = _OneArgument(capacity)
    with blaming(capacity.name, "unwrap"):
        return as_graph(alone, _AroundHead(capacity.head).trace(alone))


class _AroundHead(HeadTracer):
    """Leaves a head of the user's own class as it is, since that may not be traceable."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self._own = None if type(head).__module__.startswith(("densecl", "torch.")) else head

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m is self._own or super().is_leaf_module(m, module_qualified_name)


class _OneArgument(nn.Module):
    def __init__(self, head: Capacity) -> None:
        super().__init__()
        self.branched = head

    def forward(self, argument: Any) -> Any:
        return self.branched(argument[0], argument[1]) if self.branched.features else self.branched({}, argument)
