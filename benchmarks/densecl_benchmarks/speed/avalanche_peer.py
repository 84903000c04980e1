"""Avalanche's own plugins, given just the parts of a strategy that it reads."""

import copy
import importlib.util
import itertools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

INSTALLED = importlib.util.find_spec("avalanche") is not None


def _training() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about solvers that these plugins do not use
        import avalanche.training.plugins
        import avalanche.training.utils
    return avalanche.training


class EWC:
    def __init__(self, model: nn.Module, strength: float) -> None:
        self._model, self._plugin = model, _training().plugins.EWCPlugin(strength)
        self._device = next(model.parameters()).device

    def end_task(self, importance: dict[str, Tensor]) -> None:
        """What `after_training_exp` stores, with the given importance in place of its own."""
        utils, task = _training().utils, len(self._plugin.saved_params)
        stored = utils.zerolike_params_dict(self._model)
        for name, values in importance.items():
            stored[name].data = values.clone()
        self._plugin.update_importances(stored, task)
        self._plugin.saved_params[task] = utils.copy_params_dict(self._model)

    def penalty(self, tasks: int = 1) -> Tensor:
        clock = SimpleNamespace(train_exp_counter=tasks)
        loss = torch.zeros((), device=self._device)
        strategy = SimpleNamespace(model=self._model, device=self._device, clock=clock, loss=loss)
        self._plugin.before_backward(strategy)
        return loss

    def fisher(self, images: Tensor, masks: Tensor) -> None:
        """At batch size 1, the only one at which Avalanche's Fisher is per image."""
        optimizer = torch.optim.SGD(self._model.parameters())
        data = TensorDataset(images, masks, torch.zeros(len(images), dtype=torch.long))
        self._plugin.compute_importances(self._model, nn.CrossEntropyLoss(), optimizer, data, self._device, 1)
        self._model.zero_grad()


def lwf(model: nn.Module, classes: int, strength: float) -> Callable[[Tensor, Tensor], Tensor]:
    """The term for (images, old head's output). This is its single-head path: the multi-head one costs more."""
    plugin = _training().plugins.LwFPlugin(alpha=strength, temperature=1)
    plugin.lwf.prev_model = copy.deepcopy(model)
    plugin.lwf.prev_classes_by_task[0] = set(range(classes))

    def term(images: Tensor, output: Tensor) -> Tensor:
        loss = output.new_zeros(())
        plugin.before_backward(SimpleNamespace(mb_x=images, mb_output=output, model=model, loss=loss))
        return loss

    return term


def stepper(method: str, model: nn.Module, optimizer: Any, batch: Any, old: list[Any]) -> Callable[[], None]:
    """One training step through the callbacks of SI, MAS, GEM or A-GEM, after a task for each batch in `old`."""
    plugins, criterion = _training().plugins, nn.CrossEntropyLoss()
    plugin = {
        "si": lambda: plugins.SynapticIntelligencePlugin(1.0),
        "mas": lambda: plugins.MASPlugin(1.0),
        "gem": lambda: plugins.GEMPlugin(len(batch[0]), 0.5),
        "agem": lambda: plugins.AGEMPlugin(len(batch[0]), len(batch[0])),
    }[method]()
    clock, tasks = SimpleNamespace(train_exp_counter=0), torch.zeros(len(batch[0]), dtype=torch.long)
    strategy = SimpleNamespace(model=model, optimizer=optimizer, device=batch[0].device, clock=clock)
    strategy._criterion, strategy.train_mb_size = criterion, len(batch[0])

    def step() -> None:
        plugin.before_training_iteration(strategy)
        optimizer.zero_grad()
        strategy.loss = criterion(model(batch[0]), batch[1])
        plugin.before_backward(strategy)
        strategy.loss.backward()
        plugin.after_backward(strategy)
        optimizer.step()
        plugin.after_training_iteration(strategy)

    for images, labels in old:
        plugin.before_training_exp(strategy)
        step()
        strategy.experience = SimpleNamespace(dataset=TensorDataset(images, labels, tasks))
        if method == "agem":  # a ready batch, in place of its loader
            plugin.buffers, plugin.buffer_dliter = (
                [strategy.experience.dataset],
                itertools.repeat((images, labels, tasks)),
            )
        else:
            plugin.after_training_exp(strategy)
        clock.train_exp_counter += 1
    plugin.before_training_exp(strategy)
    return step
