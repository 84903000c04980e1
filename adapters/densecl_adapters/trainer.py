"""densecl in a Hugging Face `Trainer`. Needs the `transformers` extra."""

import inspect
from pathlib import Path
from typing import Any

import densecl

with densecl.extend.needs_extra("transformers", "DenseCLTrainer"):
    from transformers import Trainer
    from transformers.utils import SAFE_WEIGHTS_NAME


class DenseCLTrainer(Trainer):
    """Takes a learner as its `model`, and trains its current head on "labels" with `cl.loss`.

    It logs `cl.terms` as "densecl/NAME". A checkpoint's model.safetensors is what `cl.save` writes. With
    `compute_loss_func`, the loss is that function's, for {"logits": the current head's}, plus the penalty.
    """

    model_accepts_loss_kwargs: bool
    label_names: list[str]

    def __init__(self, model: densecl.Learner, *args: Any, **kwargs: Any) -> None:
        if not isinstance(model, densecl.Learner):
            raise densecl.DenseCLError("DenseCLTrainer takes a learner: DenseCLTrainer(densecl.wrap(model), ...).")
        self.cl = model
        super().__init__(model, *args, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.args.n_gpu > 1:
            raise densecl.DenseCLError(
                "DenseCLTrainer runs on one device, or with DDP under torchrun: not with DeepSpeed, the Trainer's "
                "FSDP or nn.DataParallel."
            )
        # The Trainer reads these from the signature of `forward`, and a learner's takes anything.
        self.model_accepts_loss_kwargs = False
        self.label_names = self.args.label_names or ["labels"]
        self._signature_columns = [*inspect.signature(model.model.forward).parameters, *self.label_names]
        for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable"):  # it asks its model for these
            if hasattr(model.model, name):
                setattr(model, name, getattr(model.model, name))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        self.cl.attach(optimizer)
        return optimizer

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        name = self.label_names[0]
        if name not in inputs:
            raise densecl.DenseCLError(f"The batch has {list(inputs)}, but no {name!r} to train on.")
        predictions = model(**{key: value for key, value in inputs.items() if key not in self.label_names})
        outputs = {"logits": predictions[self.cl.current]}
        if self.compute_loss_func is None:
            loss = self.cl.loss(inputs[name])
        else:  # such a function averages over accumulation steps by itself, and the Trainer then does not
            loss = self.compute_loss_func(outputs, inputs[name], num_items_in_batch=num_items_in_batch)
            loss = loss + self.cl.penalty() / (self.current_gradient_accumulation_steps if model.training else 1)
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= {f"densecl/{name}": float(term) for name, term in self.cl.terms.items()}
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            self.cl.save(Path(output_dir or self.args.output_dir) / SAFE_WEIGHTS_NAME)
