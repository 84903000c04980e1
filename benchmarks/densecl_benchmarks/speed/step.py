"""A whole training step: forward, loss, backward and optimizer."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import densecl
from densecl_plugins.regularizers.restyle import STEPS

from . import avalanche_peer
from .models import CLASSES, MODELS, VOLUMES, batch, build
from .timing import Comparison, Settings, host_waits, race

CASES = [("deeplab", 8, 512), ("deeplab", 8, 128), ("fcn8s", 1, 352), ("pspnet", 8, 256), ("unet", 8, 128)]
CASES += [("vit", 8, 256), (VOLUMES, 2, 48)]
GPU_CASES = [(name, 8, 512) for name in MODELS if name != VOLUMES] + [("deeplab", 8, 128), (VOLUMES, 2, 128)]
PLAIN, FROZEN = "fine-tuning", "fine-tuning, statistics frozen"
DOMAIN, CHECKPOINT, EXACT = "new domain", "only a checkpoint", "exact new head"
OURS = ("distill + ewc, teacher", "distill + ewc, recorded")


def compare(settings: Settings) -> Iterator[Comparison]:
    cases = CASES if settings.device.type == "cpu" else GPU_CASES
    for name, count, side in dict.fromkeys((name, 2, 64) for name, _, _ in cases) if settings.small else cases:
        if name in settings.models:
            yield _defaults(name, count, side, settings)
            if name != VOLUMES:
                yield _with_a_teacher(name, count, side, settings)


def _defaults(name: str, count: int, side: int, settings: Settings) -> Comparison:
    title, plain = build(name, settings.device)
    images, masks = batch(count, side, settings.device, 3 if name == VOLUMES else 2)
    little = F.interpolate(images[:2], 32 if name == VOLUMES else 64)
    domain, checkpoint, exact = (densecl.wrap(_alias(plain)) for _ in range(3))
    domain.consolidate([little])
    for cl in (checkpoint, exact):
        cl.consolidate()
    for _ in range(STEPS):  # in which the style is fitted. That is paid once, and not timed.
        checkpoint(little)
        checkpoint.penalty()
    exact.add_head("new", CLASSES, exact=True)

    def own_loss(cl: densecl.Learner) -> Tensor:
        return F.cross_entropy(cl(images)[cl.current], masks) + cl.penalty()

    def whole_loss() -> Tensor:
        domain(images)
        return domain.loss(masks)

    losses: dict[str, tuple[nn.Module, Callable[[], Tensor]]] = {
        PLAIN: (plain, lambda: F.cross_entropy(plain(images), masks)),
        f"{DOMAIN}, model(x)": (domain, lambda: F.cross_entropy(domain.model(images), masks) + domain.penalty()),
        f"{DOMAIN}, cl(x)": (domain, functools.partial(own_loss, domain)),
        f"{DOMAIN}, cl.loss": (domain, whole_loss),
        CHECKPOINT: (checkpoint, functools.partial(own_loss, checkpoint)),
        EXACT: (exact, functools.partial(own_loss, exact)),
    }
    moments: dict[int, dict[str, Any]] = {}
    steps = {label: functools.partial(_step, loss, _optimizer(each, moments)) for label, (each, loss) in losses.items()}
    comparison = race("step", f"{title}, {count}×{side}{'²³'[name == VOLUMES]}, the defaults", steps, settings)
    for label in list(steps)[1:]:
        comparison.time_ratio(label, PLAIN)
    for label, cl in {DOMAIN: domain, CHECKPOINT: checkpoint}.items():
        held, weights = (sum(each.nbytes for each in part.state_dict().values()) for part in (cl, plain))
        comparison.ratios[f"state held, {label} / weights"] = held / weights - 1
    if settings.device.type == "cuda":
        comparison.ratios["host synchronisations, in all of these steps"] = sum(map(host_waits, steps.values()))
    return comparison


def _with_a_teacher(name: str, count: int, side: int, settings: Settings) -> Comparison:
    title, model = build(name, settings.device)
    images, masks = batch(count, side, settings.device)
    live, recorded = _learner(model, images), _learner(model, images)
    recorded.record([images])
    path = live.heads["main"].path
    new_head = copy.deepcopy(model.get_submodule(path))
    plain, frozen = _alias(model), _alias(model)
    for tuned in (plain, frozen):
        tuned.set_submodule(path, _alias(new_head))
    for module in frozen.modules():
        module.training = not isinstance(module, nn.BatchNorm2d)

    losses: dict[str, Callable[[], Tensor]] = {
        PLAIN: lambda: F.cross_entropy(plain(images), masks),
        FROZEN: lambda: F.cross_entropy(frozen(images), masks),
        OURS[0]: lambda: F.cross_entropy(live(images)["new"], masks) + live.penalty(),
        OURS[1]: lambda: F.cross_entropy(recorded(images)["new"], masks) + recorded.penalty(),
    }
    trained: dict[str, nn.Module] = {PLAIN: plain, FROZEN: frozen, OURS[0]: live, OURS[1]: recorded}
    if avalanche_peer.INSTALLED:
        peer = trained["Avalanche"] = nn.ModuleList([_alias(model), _alias(new_head)])
        losses["Avalanche"] = _avalanche(live, peer[0], peer[1], images, masks)
    moments: dict[int, dict[str, Any]] = {}
    steps = {label: functools.partial(_step, losses[label], _optimizer(trained[label], moments)) for label in losses}

    comparison = race("step", f"{title}, {count}×{side}², a copied head", steps, settings)
    times = {label: result.best_ms for label, result in comparison.results.items()}
    for ours in OURS:
        comparison.time_ratio(ours, PLAIN)
        if "Avalanche" in times:
            theirs = times["Avalanche"] - times[PLAIN]
            comparison.ratios[f"time added, {ours} / Avalanche"] = (times[ours] - times[PLAIN]) / theirs
            # Frozen statistics change a step's cost by themselves. This leaves that out.
            comparison.ratios[f"time added over frozen statistics, {ours} / Avalanche"] = (
                times[ours] - times[FROZEN]
            ) / theirs
    return comparison


def _alias(model: nn.Module) -> nn.Module:
    """Other parameters in the same memory: contenders read the same bytes, but no learner sees another's step."""
    return copy.deepcopy(model, {id(each): nn.Parameter(each.data) for each in model.parameters()})


def _optimizer(module: nn.Module, moments: dict[int, dict[str, Any]]) -> torch.optim.Optimizer:
    """Aliases share their `moments` too."""
    optimizer = torch.optim.AdamW(module.parameters(), 1e-6, fused=True)
    optimizer.state.update({each: moments.setdefault(each.data_ptr(), {}) for each in module.parameters()})
    return optimizer


def _learner(model: nn.Module, images: Tensor) -> densecl.Learner:
    """With a copied head, which is the same as the peers'."""
    cl = densecl.wrap(_alias(model), regularizers=["distill", "ewc"])
    cl.consolidate([images[:2]])
    cl.add_head("new", CLASSES, copy=True)
    return cl


def _avalanche(
    cl: densecl.Learner, model: nn.Module, new_head: nn.Module, images: Tensor, masks: Tensor
) -> Callable[[], Tensor]:
    """The same two heads and the same two terms, from one pass of the student."""
    ours: Any = cl.regularizers["ewc"]
    ewc = avalanche_peer.EWC(model, ours.strength)
    ewc.end_task({name.removeprefix("model."): values for name, values in ours.importance.items()})
    lwf = avalanche_peer.lwf(model, CLASSES, cl.regularizers["distill"].strength / masks[0].numel())  # it sums pixels
    outputs: list[Tensor] = []
    model.get_submodule(cl.heads["main"].path).register_forward_pre_hook(
        lambda _, args: outputs.append(new_head(*args))
    )

    def loss() -> Tensor:
        old = model(images)
        return F.cross_entropy(outputs.pop(), masks) + lwf(images, old) + ewc.penalty()

    return loss


def _step(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> None:
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()
