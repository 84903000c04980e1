"""Lightning, the Hugging Face Trainer, Accelerate and ONNX, against the real libraries and the plain loop."""

import copy
import csv
import runpy
from pathlib import Path

import lightning
import pytest
import segmentation_models_pytorch as smp
import torch
import transformers
from accelerate.state import AcceleratorState

import densecl
from densecl.testing import batches
from densecl_adapters import FCN8s
from densecl_adapters.lightning import DenseCLCallback
from densecl_adapters.trainer import DenseCLTrainer
from life import Plain, assert_same, outcome
from tiny import assert_near, disturb

METHODS = ("distill", "ewc", "si", "replay", "agem")
DEPTH = batches("regression", 2)


def after_a_task():
    stack = Plain()
    cl = stack.wrap(METHODS)
    stack.train(cl, cl, data := batches("segmentation", 1))
    cl.consolidate(data)
    cl.add_head("depth", 1, "regression")
    return cl


class Lit(lightning.LightningModule):
    def __init__(self, cl, holds, forgets=False):
        super().__init__()
        self.net, self.learner, self.forgets = cl if holds else cl.model, [cl], forgets

    def training_step(self, batch):
        output = self.net(batch[0])
        return output["depth"].mean() if self.forgets else self.learner[0].loss(batch[1])

    def validation_step(self, batch):
        self.net(batch[0])
        self.log("validation", self.learner[0].loss(batch[1]), batch_size=4)

    def configure_optimizers(self):
        return Plain().optimizer(self.net)


def fit(cl, folder, epochs, holds, resume=None, **options):
    callback = DenseCLCallback(None if holds else cl)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1, "accelerator": "cpu"}
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], logger=logger, **quiet)
    loader = torch.utils.data.DataLoader(DEPTH, None)
    trainer.fit(Lit(cl, holds, **options), loader, loader, ckpt_path=resume)
    return trainer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("holds", [True, False])
def test_lightning_matches_the_plain_loop_logs_and_resumes(holds, tmp_path):
    wanted = after_a_task()
    Plain().train(wanted, wanted, DEPTH)
    first = fit(after_a_task(), tmp_path, 1, holds)
    with Path(first.logger.log_dir, "metrics.csv").open() as file:
        assert {"densecl/distill", "densecl/ewc", "densecl/replay"} <= set(next(csv.reader(file)))
    resumed = Plain().wrap(METHODS)  # the checkpoint brings the heads and every method's state
    fit(resumed, tmp_path, 2, holds, first.checkpoint_callback.best_model_path)
    for cl in (resumed, wanted):
        torch.manual_seed(0)
        cl.consolidate(DEPTH)
    assert_same(outcome(resumed), outcome(wanted))


@pytest.mark.filterwarnings("ignore")
def test_lightning_refuses_a_step_without_the_penalty(tmp_path):
    with pytest.raises(densecl.DenseCLError, match=r"Add cl\.penalty"):
        fit(after_a_task(), tmp_path, 1, True, forgets=True)


def segformer():
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    steady = {"drop_path_rate": 0.0, "classifier_dropout_prob": 0.0, "initializer_range": 0.2}
    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=3, **sizes, **steady))


def dpt(task):
    sizes = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 1, "intermediate_size": 8}
    neck = {"neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8, "backbone_out_indices": [0, 1, 2, 3]}
    steady = {"semantic_classifier_dropout": 0.0, "initializer_range": 0.12}
    model = task(transformers.DPTConfig(image_size=32, num_labels=3, **sizes, **neck, **steady))
    last = model.head.head[4]
    if task is transformers.DPTForDepthEstimation:  # depths with a spread, as a trained model's have
        last.weight.data.abs_().mul_(30)
    return model


TRANSFORMERS = {
    "segformer": segformer,
    "dpt": lambda: dpt(transformers.DPTForSemanticSegmentation),
    "dpt depth": lambda: dpt(transformers.DPTForDepthEstimation),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_the_trainer_matches_the_plain_loop_logs_and_resumes(name, tmp_path):
    x, y = torch.randn(4, 3, 32, 32), torch.randint(4, (4, 32, 32))
    rows = [{"pixel_values": image, "labels": mask, "id": "unused"} for image, mask in zip(x, y, strict=True)]
    model = TRANSFORMERS[name]()

    def learner():
        torch.manual_seed(0)
        cl = densecl.wrap(
            copy.deepcopy(model).train(), None, {"distill": {"strength": 1e-4}, "ewc": {"strength": 1e-4}}
        )
        cl.consolidate([{"pixel_values": x}])
        cl.add_head("new", 4, branch=False)
        return cl

    def trainer(cl, **options):
        plain = {"optim": "sgd", "learning_rate": 1e-4, "lr_scheduler_type": "constant", "max_grad_norm": 0}
        steps = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 4}
        steps["train_sampling_strategy"] = "sequential"  # the depth model magnifies the rounding of another order
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(str(tmp_path), **plain | steps | quiet | options)
        return DenseCLTrainer(cl, arguments, train_dataset=rows)

    wanted = learner()
    optimizer = torch.optim.SGD(wanted.parameters(), 1e-4)
    for _ in range(4):
        optimizer.zero_grad()
        Plain().step(wanted, wanted, optimizer, x, y)
    whole = trainer(learner(), activation_checkpointing=name == "dpt")
    whole.train()
    assert_same(outcome(whole.cl), outcome(wanted), 1e-3)
    assert whole.state.log_history[-2]["densecl/ewc"] == pytest.approx(float(wanted.terms["ewc"]), rel=1e-2)
    assert whole.state.log_history[-2]["densecl/ewc"] > 0
    assert whole.predict(rows).predictions.shape == (4, 4, 32, 32)

    resumed = trainer(learner())
    disturb(resumed.cl)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_same(outcome(resumed.cl), outcome(wanted), 1e-3)
    served = densecl.wrap(copy.deepcopy(model))
    served.load(tmp_path / "checkpoint-4" / "model.safetensors")
    assert_near(served.eval()(x)["new"], wanted.eval()(x)["new"], 1e-3)
    assert type(served.unwrap("main")) is type(model)


def test_the_accelerate_example_matches_the_plain_loop_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    AcceleratorState._reset_state(True)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "accelerate_loop.py"))
    example["main"](tmp_path, 1)
    found = example["main"](tmp_path, 2)
    model, old, new = example["problem"]()
    cl = densecl.wrap(model)
    cl.consolidate(old)
    cl.add_head("depth", 1, "regression")
    optimizer = torch.optim.AdamW(cl.parameters(), 6e-4)
    for x, y in 2 * list(new):
        optimizer.zero_grad()
        Plain().step(cl, cl, optimizer, x, y)
    assert_same(outcome(found), outcome(cl))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "create", [lambda: smp.PSPNet("resnet18", encoder_weights=None, classes=3), lambda: FCN8s(3, False, 1 / 8)]
)
def test_an_unwrapped_head_goes_through_export_and_onnx(create):
    cl, x = densecl.wrap(create(), regularizers="l2"), torch.randn(1, 3, 96, 96)
    cl.consolidate()
    cl.add_head("depth", 1, "regression")
    disturb(cl, 0.02)
    wanted = cl.eval()(x)["depth"]
    program = torch.export.export(cl.unwrap("depth"), (x,))
    assert_near(program.module()(x), wanted)
    model = torch.onnx.export(program, (x,), dynamo=True, verbose=False).model_proto
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert_near(torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]), wanted)
