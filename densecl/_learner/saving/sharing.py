"""Several plain models that run their common layers once, with nothing but torch and the standard library.

Each model runs its own code. Where an earlier one has run the same layers on the same values, a hook has left their
output in a queue, and the later model's layers only take it out. There is a queue for each thread.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from densecl._common.inputs import Inputs
from densecl._common.tensors import digest
from densecl._compat import own_parameters, version
from densecl._heads.outputs import all_outputs
from densecl._isolation.side_effects import evaluating
from densecl._learner.saving.wiring import forward_taps

Work = tuple[type, tuple[str, ...]]  # a module's class, and a digest of its output in each call


class _Run(NamedTuple):
    """What each module with weights did in one pass, and a copy of any output that was changed in place afterwards."""

    work: dict[nn.Module, Work]
    changed: dict[Work, Any]


def share_layers(models: Sequence[nn.Module], example: Inputs, *, blocks: bool) -> nn.Module:
    """Change `models`, which must then run in this order, after a call of the module that this returns.

    With `blocks`, the largest common modules are shared. Without it, only single layers are: that also serves a model
    whose blocks have effects beside their outputs.
    """
    runs, slot = [_run(each, example) for each in models], 0
    queues: dict[int, dict[int, list[Any]]] = {}
    changed = {work: output for run in runs for work, output in run.changed.items()}
    sources: dict[Work, nn.Module] = {}
    for model, run in zip(models, runs, strict=True):
        for module in list(_common(model, run, sources, blocks=blocks)):
            work, slot = run.work[module], slot + 1
            sources[work].register_forward_hook(_bound(_leaving(slot, changed.get(work)), queues))
            vars(module)["forward"] = _bound(_taking(slot), queues)
            forward_taps(module, sources[work])
            _tie(module, sources[work])
        sources = {work: module for module, work in reversed(run.work.items())} | sources
        _tie(model, models[0])
    start = nn.Identity()
    start.register_forward_pre_hook(_bound(_emptying(), queues))
    return start


def _run(model: nn.Module, example: Inputs) -> _Run:
    calls: dict[nn.Module, list[str]] = collections.defaultdict(list)
    outputs: list[tuple[nn.Module, Any, Any, list[int]]] = []

    def versions(output: Any) -> list[int]:
        return [version(each) for _, each in all_outputs(output)]

    def see(module: nn.Module, args: Any, output: Any) -> None:
        if tensors := [each for _, each in all_outputs(output)]:
            calls[module].append(digest(tensors))
            outputs.append((module, output, _copied(output, output, lambda same: same), versions(output)))

    with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.no_grad(), evaluating(model):
        for module in model.modules():
            if module is not model and not isinstance(module, fx.GraphModule) and list(module.parameters()):
                stack.enter_context(module.register_forward_hook(see))
        call = example.map(Tensor.clone)
        model(*call.args, **call.kwargs)
    work = {module: (type(module), tuple(each)) for module, each in calls.items()}
    return _Run(work, {work[module]: copy for module, output, copy, then in outputs if versions(output) != then})


def _common(parent: nn.Module, run: _Run, done: Mapping[Work, nn.Module], *, blocks: bool) -> Iterator[nn.Module]:
    def search(module: nn.Module) -> Iterator[nn.Module]:
        if (blocks or not any(list(each.parameters()) for each in module.children())) and run.work.get(module) in done:
            yield module
        else:
            for child in module.children():
                yield from search(child)

    return iter(dict.fromkeys(search(parent)))


def _tie(module: nn.Module, source: nn.Module) -> None:
    """Equal weights are held once."""
    theirs = dict(source.named_parameters(remove_duplicate=False))
    for name, own in list(module.named_parameters(remove_duplicate=False)):
        if name in theirs and own is not theirs[name] and torch.equal(own, theirs[name]):
            path, _, key = name.rpartition(".")
            own_parameters(module.get_submodule(path))[key] = theirs[name]


def _copied(value: Any, like: Any, copy: Callable[[Any], Any]) -> Any:
    """`value`, which is built as `like` is, in new containers and with `copy` of each tensor."""
    if type(like) in (list, tuple):
        return type(like)(_copied(value[place], each, copy) for place, each in enumerate(like))
    if type(like) in (dict, collections.OrderedDict):
        return {key: _copied(value[key], each, copy) for key, each in like.items()}
    return copy(value) if isinstance(like, Tensor) else value


def _bound(graph: fx.Graph, queues: dict[int, Any]) -> Callable[..., Any]:
    """Unpickling traces a graph again, so it must reach all that changes through its arguments."""
    return functools.partial(fx.GraphModule({}, graph, "Share"), queues, threading.get_ident)


def _graph(*names: str) -> tuple[fx.Graph, list[Any]]:
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    return graph, [fx.Proxy(graph.placeholder(name), tracer) for name in ("queues", "thread_id", *names)]


def _emptying() -> fx.Graph:
    """A pass that failed may have left outputs behind."""
    graph, (queues, thread_id, *_) = _graph("module", "args")
    queues.update([(thread_id(), {})])
    graph.output(None)
    return graph


def _leaving(slot: int, changed: Any) -> fx.Graph:
    graph, (queues, thread_id, _, _, result) = _graph("module", "args", "result")
    queues[thread_id()].setdefault(slot, []).append(_copied(result, changed, lambda each: each.clone()))
    graph.output(None)
    return graph


def _taking(slot: int) -> fx.Graph:
    graph, (queues, thread_id, *_) = _graph("*args", "**kwargs")
    graph.output(queues[thread_id()][slot].pop(0).node)
    return graph
