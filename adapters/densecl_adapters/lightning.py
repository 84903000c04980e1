"""densecl in a Lightning `Trainer`. Needs the `lightning` extra."""

from typing import Any

import densecl

with densecl.extend.needs_extra("lightning", "DenseCLCallback"):
    from lightning.pytorch import Callback, LightningModule, Trainer


class DenseCLCallback(Callback):
    """Attaches the optimizer, logs `cl.terms` as "densecl/NAME", and puts the learner into Lightning's checkpoints.

    `training_step` adds `cl.penalty()` to its loss, or returns `cl.loss(target)`.

    Args:
        cl: The learner. It may be left out if the LightningModule holds it, and not just its model.
    """

    def __init__(self, cl: densecl.Learner | None = None) -> None:
        self._given = cl
        self._terms_before: object = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        held = [module for module in pl_module.modules() if isinstance(module, densecl.Learner)]
        if self._given is None and len(held) != 1:
            raise densecl.DenseCLError(
                f"The LightningModule holds {len(held)} learners. Pass one: DenseCLCallback(cl)."
            )
        self.cl = held[0] if self._given is None else self._given
        self._held = self.cl in held
        if self.cl.model not in set(pl_module.modules()):
            raise densecl.DenseCLError("The learner's model is no part of the LightningModule. Wrap the one that is.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.cl.to(pl_module.device)
        weights = set(self.cl.parameters())
        for optimizer in trainer.optimizers:  # before Lightning restores its state, which has the added heads' too
            if any(not weights.isdisjoint(group["params"]) for group in optimizer.param_groups):
                self.cl.attach(optimizer)
                break

    def on_train_batch_start(self, *_: Any) -> None:
        self._terms_before = self.cl.terms

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if self.cl.terms is not self._terms_before:
            pl_module.log_dict({f"densecl/{name}": term for name, term in self.cl.terms.items()})
        elif outputs and self.cl.regularizers.implementing("penalty"):
            raise densecl.DenseCLError(
                "training_step did not ask for the penalty, so nothing is protected. Add cl.penalty() to its loss."
            )

    def state_dict(self) -> dict[str, Any]:
        return {} if self._held else self.cl.state_dict()  # the weights share their memory with the module's

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.cl.load_state_dict(state_dict)
