"""Catching the first optimizer step that would harm an old task because protection was left out."""

import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._heads.info import HeadInfo, is_exact
from densecl._heads.outputs import Form, channels_first
from densecl._isolation.side_effects import unchanged
from densecl._learner.regularizers import Regularizers

WATCHED_PASSES = 100  # after growth, for labels that call old classes background
CONTESTED = 0.05  # the share of a batch's pixels that makes that certain enough

_protected: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # models whose learner has had old tasks


class Guards:
    """`trained` is False for a model that has no old task yet."""

    def __init__(self, network: Network, regularizers: Regularizers, *, trained: bool) -> None:
        self._network, self._regularizers, self.trained = network, regularizers, trained
        self._wrapped_again = network.model in _protected
        self._penalties = 0
        self._warned = False
        self.restart()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Guards, trained=self.trained), (self._network, self._regularizers)

    def restart(self) -> None:
        """A task has ended, or a head has changed."""
        self._at_restart = self._penalties
        self._at_last_step: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._passes_left = WATCHED_PASSES
        self._shift: tuple[str, int] | None = None
        if self._regularizers and any(head.consolidated for head in self._network.heads.values()):
            _protected.add(self._network.model)

    def see_penalty(self, penalty: Tensor) -> None:
        """Count `penalty` once a backward pass reaches it."""
        if not penalty.requires_grad:
            return
        penalty.register_hook(self._count)
        captured = self._network.hooks.last.get(True)
        for name, found in (
            captured.predictions.items() if captured and self._passes_left and self._regularizers else ()
        ):
            head = self._network.heads[name]
            undeclared = head.background is None and not head.fully_labelled
            if head.grown_from and head.exclusive and not head.rules.per_image and undeclared:
                guesses = found.logits.detach()[:, : head.grown_from].max(1).indices
                # A loss of the user's own starts at the model's output, and `cl.loss` at the logits.
                for tensor, form in {found.logits: "first", found.value: found.form}.items():
                    if tensor.requires_grad:
                        tensor.register_hook(functools.partial(self._see_labels, head, guesses, form))

    def _count(self, gradient: Tensor) -> None:
        self._penalties += 1

    def _see_labels(self, head: HeadInfo, guesses: Tensor, form: Form, gradient: Tensor | None) -> None:
        """Whatever the loss, a pixel's label is the class whose score it pushes up."""
        if gradient is None or not self._passes_left:
            return
        self._passes_left -= 1
        push, labels = channels_first(gradient, form).min(1)
        counted, first_new = push < 0.1 * push.min(), head.grown_from or 0
        sizes = labels[counted].bincount(minlength=first_new)
        old = (sizes[:first_new] > 0.01 * sizes[:first_new].sum()).nonzero().flatten().tolist()
        if len(old) > 1:
            self._passes_left = 0
        elif old and sizes[first_new:].any():
            contested = counted & (labels == old[0]) & (guesses != old[0])
            self._shift = (head.name, old[0]) if contested.float().mean() > CONTESTED else self._shift

    def before_step(self, optimizer: Optimizer, owned: set[int]) -> None:
        network = self._network
        if not self._regularizers or (is_exact(network.heads.values()) and not self._shift):
            return
        if not any(head.consolidated for head in network.heads.values()):
            if self.trained and not self._warned and self._moves_old_weights(owned, network.model.parameters()):
                self._check_first_task()
        elif self._at_last_step.get(optimizer, self._at_restart) == self._penalties:
            protected = network.protected_parameters().values()
            if self._regularizers.implementing("penalty") and self._moves_old_weights(owned, protected):
                self._make_up_for_penalty(optimizer)
        elif self._shift and self._moves_old_weights(owned, network.module(self._shift[0]).parameters()):
            name, label = self._shift
            raise DenseCLError(
                f"The masks of head {name!r} have no old class but {label}, even where the model sees others, so "
                f"training would erase those. If {label} stands for them, pass background={label} to add_classes and "
                "use cl.loss(target). If the masks are right as they are, pass background=None."
            )

    def after_step(self, optimizer: Optimizer) -> None:
        self._at_last_step[optimizer] = self._penalties

    @staticmethod
    def _moves_old_weights(owned: set[int], weights: Iterable[nn.Parameter]) -> bool:
        # Ownership first: reading a gradient that another thread is dropping crashes torch.
        return any(id(each) in owned and each.grad is not None for each in weights)

    def _make_up_for_penalty(self, optimizer: Optimizer) -> None:
        """Run the step's batch again for the penalty's gradient, unless that would not protect."""
        hooks, learner = self._network.hooks, self._network.hooks.table.outer()
        problem = "This step's loss did not ask for the penalty"
        fix = "Add cl.penalty() to the loss, or use cl.loss(target). To train unprotected, wrap with regularizers=()."
        shifted = any(head.background_shifted for head in self._network.heads.values())
        if hooks.latest is None or hooks.parallel or shifted or learner is None:
            raise DenseCLError(f"{problem}, so nothing is protected. {fix}")
        warnings.warn(f"{problem}, so densecl adds its gradient, at the cost of a second pass. {fix}", stacklevel=2)
        call, scale = hooks.latest.map(Tensor.clone), getattr(optimizer, "grad_scale", None)
        with torch.enable_grad(), unchanged(self._network.root.modules()):
            with torch.autocast(self._network.device.type, hooks.autocast, enabled=hooks.autocast is not None):
                self._network.model(*call.args, **call.kwargs)
                terms, penalty = learner.terms, learner.penalty()
            learner.terms = terms  # they tell of the user's calls
            (penalty if scale is None else penalty * scale).backward()  # a fused optimizer has yet to unscale

    def _check_first_task(self) -> None:
        fix = (
            "Call cl.consolidate(loader) first, or cl.load a checkpoint. If the model has no task to keep yet, "
            "say so: wrap(..., trained=False)."
        )
        if all(each.task_free for each in self._regularizers.values()):
            return
        if self._wrapped_again:
            raise DenseCLError(f"This model was wrapped again, and its old tasks stayed with the first learner. {fix}")
        if changed := [name for name, head in self._network.heads.items() if head.grown or head.origin != "model"]:
            raise DenseCLError(f"Head {changed[0]!r} was added or grown, but no task has been consolidated. {fix}")
        # With no new head, this is also how a first task is trained.
        self._warned = True
        if not any(each.watches_training for each in self._regularizers.values()):
            warnings.warn(f"No task has been consolidated, so densecl protects nothing. {fix}", stacklevel=2)
