"""The side branch that a new head gets by default."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from torchvision.models import segmentation

import densecl
from densecl_adapters import FCN8s
from tiny import BOTH, assert_near, disturb, masks, prediction, train, with_slow

MODELS = {
    "deeplab": lambda: smp.DeepLabV3Plus("resnet18", encoder_weights=None, classes=3, activation="softmax2d"),
    "pspnet": lambda: smp.PSPNet("tu-resnet18", encoder_weights=None, classes=3),
    "fcn8s": lambda: FCN8s(3, pretrained=False, width=1 / 8),
    "lraspp": lambda: segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3),
    "torchvision": lambda: segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, aux_loss=True),
}


def learner(name="pspnet", regularizers=BOTH, **options):
    cl = densecl.wrap(MODELS[name](), regularizers=regularizers, **options)
    disturb(cl, 0.01)
    cl.consolidate([torch.randn(1, 3, 64, 64)])
    return cl


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("name", with_slow(MODELS, ["deeplab", "torchvision"]))
def test_a_branch_stays_in_budget_and_survives_growing_copying_saving_and_export(name, tmp_path):
    cl, x = learner(name), torch.randn(2, 3, 64, 96)
    cl.add_head("new", 4)
    head = cl.added["new"]
    assert 0 < count(head) - sum(map(count, [head.head, head.corrections, head.offset])) < 0.02 * count(cl.model)
    assert not cl.eval()(x)["new"].any()
    disturb(head, 0.05)
    cl.consolidate([x])
    assert cl.regularizers["ewc"].importance["added.new.lateral.0.0.weight"].any()
    before = cl.eval()(x)["new"]
    assert cl.penalty().item() < 1e-5

    cl.add_head("twin", 4, like="new", copy=True)
    cl.add_head("depth", 1, "regression", like="new")
    cl.add_classes("new", 2)
    outputs = cl(x)
    assert_near(outputs["twin"], before)
    assert_near(outputs["new"][:, :4], before)
    assert outputs["depth"].shape == (2, 1, 64, 96)
    assert len(cl.added["depth"].lateral) == (3 if name == "pspnet" else 4)

    cl.save(tmp_path / "state")
    fresh = densecl.wrap(MODELS[name]())
    fresh.load(tmp_path / "state")
    assert all(torch.equal(output, outputs[head]) for head, output in fresh.eval()(x).items())
    saved = pickle.dumps(cl.unwrap("new"))
    assert b"densecl" not in saved
    assert_near(prediction(pickle.loads(saved)(x)), outputs["new"])
    assert_near(prediction(torch.export.export(cl.unwrap("new"), (x,)).module()(x)), outputs["new"])


def test_shared_layers_get_no_gradient_while_the_head_is_new():
    cl, x = learner(regularizers=["l2"]).eval().double(), torch.randn(2, 3, 32, 32, dtype=torch.float64)
    cl.add_head("new", 2)
    disturb(cl.added, 0.05)

    def slope(model, output):
        return torch.autograd.grad(output.square().sum(), next(model.encoder.parameters()), allow_unused=True)[0]

    plain = cl.unwrap("new")
    whole = slope(plain, plain(x))
    assert slope(cl.model, cl(x)["new"]) is None
    cl.consolidate()
    assert_near(slope(cl.model, cl(x)["new"]), whole)


@pytest.mark.parametrize("branch", [True, False])
def test_old_dropout_rests_while_a_branch_learns(branch):
    cl, x = learner().train(), torch.randn(2, 3, 32, 32)
    cl.add_head("new", 2, branch=branch)
    assert torch.equal(cl(x)["main"], cl(x)["main"]) == branch
    assert all(module.training for module in cl.modules())


def test_a_branch_trains_on_one_image_whose_coarsest_map_is_one_pixel():
    cl = learner("fcn8s").train()
    cl.add_head("new", 2)
    cl(torch.randn(1, 3, 32, 32))
    assert cl.heads["new"].capacity and cl.loss(torch.zeros(1, 32, 32)).isfinite()
    assert all(module.training for module in cl.modules())


@pytest.mark.parametrize(
    ("create", "strides"),
    [(segmentation.fcn_resnet50, [8, 8, 8, 4, 2]), (segmentation.lraspp_mobilenet_v3_large, [16, 16, 8, 4, 2])],
)
def test_a_branch_reads_every_stage_of_a_torchvision_backbone(create, strides):
    cl, shapes = densecl.wrap(create(weights_backbone=None)).eval(), []
    cl.add_head("new", 2)
    for lateral in cl.added["new"].lateral:
        lateral.register_forward_pre_hook(lambda module, args: shapes.append(args[0].shape))
    cl(torch.randn(1, 3, 64, 64))
    assert [64 // shape[-1] for shape in shapes] == strides
    assert strides[0] * 2 ** len(cl.added["new"].context) == 32


def test_the_teacher_feeds_an_old_branch_from_inside_a_frozen_backbone():
    cl, x = learner("lraspp").eval(), torch.randn(2, 3, 64, 64)
    cl.model.backbone.requires_grad_(False)
    cl.add_head("new", 2)
    disturb(cl.added, 0.05)
    cl.consolidate([x])
    for _ in range(2):  # the first pass checks the teacher's shortcuts
        cl(x)
        assert cl.penalty().item() < 1e-5
    disturb(cl.added, 0.05)
    cl(x)
    cl.penalty()
    assert cl.terms["distill"] > 1e-4


class Branching(torch.nn.Identity):
    def forward(self, x):
        return x if x.isfinite().all() else -x


def test_unwrap_keeps_torchvisions_outputs():
    cl, x = learner("torchvision"), torch.randn(1, 3, 32, 32)
    cl.add_head("new", 2)
    assert {name: each.shape[1] for name, each in cl.unwrap("new")(x).items()} == {"out": 2, "aux": 21}


def test_a_model_that_cannot_be_traced_is_wired_by_hooks_that_survive_copies_and_threads():
    cl, sizes = learner("torchvision").eval(), 4 * [32, 48, 64]
    cl.add_head("new", 2)
    disturb(cl.added)
    cl.model.backbone["0"].append(Branching())
    plain, inputs = cl.unwrap("new"), [torch.randn(1, 3, size, size) for size in sizes]
    assert type(plain) is type(cl.model) and b"densecl" not in pickle.dumps(plain)
    for served in (copy.deepcopy(plain), pickle.loads(pickle.dumps(plain))):
        with ThreadPoolExecutor(3) as threads:
            for x, found in zip(inputs, threads.map(served, inputs), strict=True):
                assert_near(found["out"], cl(x)["new"])


@pytest.mark.parametrize("create", [lambda p: torch.optim.AdamW(p, 2e-3), lambda p: torch.optim.SGD(p, 0.1, 0.9)])
def test_a_regression_branch_soon_reaches_values_far_from_zero(create):
    cl, x = learner().train(), torch.randn(2, 3, 32, 32)
    cl.add_head("depth", 1, "regression")
    optimizer = create(cl.added.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 50)
    for _ in range(50):
        cl(x)
        loss = cl.loss(torch.full((2, 32, 32), 4.0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    assert loss < 0.4


@pytest.mark.slow
def test_a_compiled_backbone_stays_one_graph_and_feeds_the_branch():
    cl, x, sizes = learner("lraspp").eval(), torch.randn(2, 3, 32, 32), []
    cl.add_head("new", 2)
    disturb(cl.added, 0.05)

    def backend(graph, inputs):
        sizes.append(sum("conv2d" in str(node.target) for node in graph.graph.nodes))
        return graph

    torch.compiler.reset()  # other tests may have used up the recompilations of shared code
    compiled = torch.compile(cl, backend=backend)
    for images in (x, -x):
        assert_near(compiled(images)["new"], cl(images)["new"])
    assert max(sizes) == sum(isinstance(each, torch.nn.Conv2d) for each in cl.model.backbone.modules())


def test_fine_tuning_and_copies_get_no_branch():
    for cl, options in [(learner(regularizers=()), {}), (learner(), {"copy": True})]:
        cl.add_head("new", 3, **options)
        assert count(cl.added) == count(cl.model.segmentation_head)


def test_one_image_a_batch_keeps_what_tells_images_apart():
    cl, x = learner().train(), torch.randn(16, 3, 32, 32)
    cl.model.requires_grad_(False)
    cl.add_head("new", 2)
    labels = (torch.arange(16) % 2)[:, None, None].expand(16, 32, 32)
    x = x / 4 + labels[:, None]  # only an image's brightness shows its class
    optimizer = torch.optim.AdamW(cl.added["new"].parameters(), 2e-4)
    cl.added["new"].head.requires_grad_(False)
    for row in 2 * list(range(16)):
        train(cl, optimizer, x[row, None], labels[row, None], steps=1)
    # After so few steps the stored statistics still lag, which shifts all margins alike. Plain BatchNorm leaves no gap.
    margins = cl.eval()(x)["new"].diff(dim=1).mean((1, 2, 3))
    assert margins[1::2].min() - margins[::2].max() > 0.2


def test_a_checkpoint_with_another_branch_is_refused(tmp_path):
    cl, other = learner(), learner()
    cl.add_head("new", 2)
    cl.save(tmp_path / "state")
    other.add_head("new", 2, branch=False)
    with pytest.raises(densecl.DenseCLError, match="side-branch"):
        other.load(tmp_path / "state")


def test_a_branch_learns_detail_that_the_head_alone_cannot():
    start, x = learner(), F.interpolate(torch.randn(4, 3, 8, 8), scale_factor=4)
    losses = {}
    for branch in (False, True):
        cl = copy.deepcopy(start).train()
        cl.model.requires_grad_(False)
        cl.add_head("new", 2, branch=branch)
        optimizer = torch.optim.AdamW(cl.parameters(), 2e-3)
        for _ in range(30):
            cl(x)
            losses[branch] = cl.loss((x[:, 0] > 0).long())
            optimizer.zero_grad()
            losses[branch].backward()
            optimizer.step()
    assert losses[True] < losses[False] / 2


def test_a_branch_changes_nothing_for_another_head_that_is_learning():
    x, y, found = torch.randn(2, 3, 32, 32), masks(2, 2, 32, 32), []
    for branched in (False, True):
        torch.manual_seed(0)
        cl = learner().train()
        cl.add_head("plain", 2, branch=False)
        disturb(cl.model, 0.003)
        if branched:
            cl.add_head("branched", 2)
        torch.manual_seed(0)
        cl(x)
        found.append(torch.autograd.grad(cl.loss(y, "plain"), next(cl.model.parameters())))
    torch.testing.assert_close(*found)


def test_a_consolidated_branch_has_its_true_gradient_and_stays_calm_under_sgd():
    cl, x = learner(), torch.randn(2, 3, 32, 32)
    cl.add_head("new", 2)
    train(cl, torch.optim.SGD(cl.parameters(), 0.1, 0.9), x, (x[:, 0] > 0).long(), steps=5)
    cl.consolidate([x])
    plain, name = cl.eval().unwrap("new"), "corrections.0.1.weight"
    wanted = torch.autograd.grad(plain(x).square().sum(), plain.get_parameter(f"segmentation_head.branched.{name}"))
    assert_near(torch.autograd.grad(cl(x)["new"].square().sum(), cl.added["new"].get_parameter(name))[0], wanted[0])
    cl.add_head("third", 2, branch=False)
    train(cl.train(), torch.optim.SGD(cl.parameters(), 0.01, 0.9), x, (x[:, 1] > 0).long(), steps=15)
    assert cl.terms["distill"] < 0.1


def test_a_batch_with_a_nan_does_not_spoil_a_branchs_statistics():
    cl = learner().train()
    cl.add_head("new", 2)
    for factor in (1, torch.nan):
        cl(factor * torch.randn(2, 3, 32, 32))
    assert all(each.isfinite().all() for each in cl.buffers())
    assert cl.added["new"].lateral[0][1].running_mean.any()


def test_a_checkpoint_holds_its_branchs_shape(tmp_path, monkeypatch):
    cl, x = learner("fcn8s").eval(), torch.randn(1, 3, 32, 32)
    cl.add_head("new", 2)
    disturb(cl.added)
    cl.save(tmp_path / "state")
    monkeypatch.setattr(densecl, "Features", lambda *_, **__: None)  # as if the adapter no longer described one
    fresh = densecl.wrap(MODELS["fcn8s"]()).eval()
    fresh.load(tmp_path / "state")
    assert torch.equal(fresh(x)["new"], cl(x)["new"])
