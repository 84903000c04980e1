"""The odd things that users' models do."""

import copy
import dataclasses
import io
import pickle

import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import densecl
from densecl import DenseCLError, Head
from tiny import (
    BOTH,
    HEADS,
    STRENGTH,
    Net,
    assert_gradients,
    assert_near,
    consolidated,
    distilled,
    disturb,
    images,
    kl,
    masks,
    quadratic,
    weights,
)


class Odd(Net):
    """Tied, frozen and unused weights, a module called twice, and in-place work on its input and output."""

    def __init__(self):
        super().__init__()
        self.twice, self.tied, self.unused = (nn.Conv2d(4, 4, 1) for _ in range(3))
        self.tied.weight = self.twice.weight
        self.body[0].requires_grad_(False)

    def scores(self, x):
        return self.head(self.tied(self.twice(self.twice(self.body(x)).tanh()))).tanh_()

    def forward(self, x):
        return self.scores(x.mul_(2))


def test_frozen_unused_tied_and_in_place():
    model, x, y = Odd().double().eval(), images(dtype=torch.float64), masks()
    original = copy.deepcopy(model).requires_grad_()
    cl = densecl.wrap(model, HEADS, {"distill": {}, "ewc": {"fisher": "empirical"}})
    cl.consolidate([(x, y)])
    fisher = {}
    for image, mask in zip(x, y, strict=True):
        original.zero_grad()
        F.cross_entropy(original.scores(2 * image[None]), mask[None]).backward()
        for name, parameter in original.named_parameters(prefix="model"):
            if parameter.grad is not None:
                fisher[name] = fisher.get(name, 0) + parameter.grad**2 / len(x)
    torch.testing.assert_close(cl.regularizers["ewc"].importance, fisher)
    anchor = weights(cl)
    disturb(cl)
    wanted = model.scores(2 * x)
    assert torch.equal(cl(x.clone())["old"], wanted)
    cl.penalty().backward()
    assert cl.terms["ewc"].item() == pytest.approx(quadratic(cl, [(fisher, anchor)], STRENGTH)[0])
    assert distilled(cl) == pytest.approx(kl(wanted, original.scores(2 * x)).mean().item())
    assert model.body[0].weight.grad is None
    assert model.unused.weight.grad is None


def test_a_layer_frozen_at_consolidate_is_protected_once_unfrozen():
    model = Net()
    model.body.requires_grad_(False)
    original = copy.deepcopy(model).eval()
    cl = consolidated(model=model)
    anchor = weights(cl)
    model.body.requires_grad_()
    disturb(model.body)
    x = images()
    output = cl(x)["old"]
    cl.penalty()
    assert cl.terms["ewc"].item() == pytest.approx(
        quadratic(cl, [(cl.regularizers["ewc"].importance, anchor)], STRENGTH)[0], rel=1e-4
    )
    assert cl.terms["ewc"] > 0
    assert distilled(cl) == pytest.approx(kl(output, original(x)).mean().item(), rel=1e-3)


class FunctionalHead(nn.Module):
    def __init__(self, channels, activation):
        super().__init__()
        self.conv, self.activation = nn.Conv2d(4, channels, 1), activation

    def forward(self, x):
        if x.shape[1] != 4:  # cannot be traced
            raise ValueError
        return self.activation(self.conv(x)).contiguous()


def smp_head(channels, activation):
    return smp.base.SegmentationHead(4, channels, activation=activation, upsampling=2)


def functional_head(channels, activation):
    functions = {None: lambda x: x, "sigmoid": torch.sigmoid, "softmax2d": lambda x: x.softmax(1)}
    functions |= {"logsoftmax": lambda x: x.log_softmax(1), "argmax2d": lambda x: x.argmax(1)}
    return FunctionalHead(channels, functions[activation])


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("make_head", [smp_head, functional_head])
@pytest.mark.parametrize(
    ("kind", "channels", "activation"),
    [
        ("segmentation", 3, "softmax2d"),
        ("segmentation", 3, "logsoftmax"),
        ("segmentation", 3, "argmax2d"),
        ("multilabel", 3, "sigmoid"),
        ("multilabel", 1, "sigmoid"),
    ],
)
def test_a_final_activation_gives_the_same_result_as_logits(make_head, kind, channels, activation):
    results = []
    for chosen in (None, activation):
        torch.manual_seed(0)
        cl = consolidated(model=Net(head=make_head(channels, chosen)), heads={"old": Head("head", kind=kind)})
        disturb(cl, 0.5)
        cl(images())
        loss = cl.loss(masks() if kind == "segmentation" else torch.rand(4, channels, 6, 5).round())
        loss.backward()
        assert min(cl.terms.values()) > 1e-3
        results.append((loss, cl.terms, [parameter.grad for parameter in cl.parameters()]))
    torch.testing.assert_close(*results)


class Gated(nn.Module):
    """One sigmoid is part of the head, and the other is a function at its end."""

    def __init__(self):
        super().__init__()
        self.conv, self.gate = nn.Conv2d(4, 3, 1), nn.Sigmoid()

    def forward(self, x):
        return self.conv(self.gate(x)).softmax(1)


@pytest.mark.parametrize("head", [smp_head(3, "softmax2d"), nn.Sequential(nn.Conv2d(4, 3, 1), nn.ReLU()), Gated()])
def test_a_new_head_has_no_activation_and_a_copy_keeps_it(head):
    cl, fresh, x = consolidated(model=Net(head=head)), densecl.wrap(Net(head=copy.deepcopy(head)), HEADS), images()
    cl.add_head("depth", 1, kind="regression")
    cl.add_head("twin", 3, copy=True)
    cl.add_classes("depth", 1)
    next(layer for layer in cl.added["depth"].modules() if isinstance(layer, nn.Conv2d)).bias.data -= 9
    fresh.load_state_dict(cl.state_dict())
    outputs = fresh(x)
    assert outputs["depth"].max() < -5
    assert torch.equal(outputs["twin"], outputs["old"])
    assert torch.equal(outputs["depth"], cl(x)["depth"])
    assert b"densecl" not in pickle.dumps(cl.unwrap("depth"))
    assert isinstance(head, Gated) == any(isinstance(layer, nn.Sigmoid) for layer in cl.added["depth"].modules())


def test_a_linear_head_on_each_pixel():
    class PerPixel(Net):
        def forward(self, x):
            return self.head(self.body(x).movedim(1, -1)).movedim(-1, 1)

    cl, x, y = consolidated(model=PerPixel(head=nn.Linear(4, 3))), images(), masks()
    before = cl.model(x)
    disturb(cl, 0.3)
    after = cl.model(x)
    assert torch.equal(cl(x)["old"], after)
    assert_near(cl.loss(y) - sum(cl.terms.values()), F.cross_entropy(after, y), 1e-3)
    assert distilled(cl) == pytest.approx(kl(after, before).mean().item(), rel=1e-3)


def test_added_heads_follow_the_models_train_flag():
    cl, x = consolidated(model=Net(head=nn.Sequential(nn.Dropout(), nn.Conv2d(4, 3, 1)))), images()
    cl.add_head("new", 2)
    for training in (False, True):
        cl.model.train(training)
        assert torch.equal(cl(x)["new"], cl(x)["new"]) != training


def test_frozen_weights_in_shared_memory():
    model = Net().share_memory()
    model.body.requires_grad_(False)
    cl = consolidated(model=model)
    cl(images())
    assert abs(cl.penalty()) < 1e-6


def test_a_regression_heads_activation_is_part_of_its_prediction():
    model = Net(head=nn.Sequential(nn.Conv2d(4, 1, 1), nn.Sigmoid()))
    cl = densecl.wrap(model, {"depth": Head("head", kind="regression")})
    output = cl(images())["depth"]
    assert cl.loss(torch.ones(4, 6, 5)).item() == pytest.approx(1 - output.mean().item())


@dataclasses.dataclass
class Result:
    features: torch.Tensor
    logits: torch.Tensor


class Packing(Net):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x):
        features = self.body(x)
        return self.pack(self.head(features), features)


PACKS = {
    "tuple": lambda scores, features: (scores, features),
    "dict": lambda scores, features: {"aux": features, "seg": scores},
    "dataclass": lambda scores, features: Result(features, scores),
}


@pytest.mark.parametrize("path", ["head", ""])
@pytest.mark.parametrize("pack", PACKS)
def test_structured_outputs(pack, path):
    cl = consolidated(model=Packing(PACKS[pack]), heads={"old": path})
    x = images()
    before = cl(x)["old"]
    disturb(cl)
    after = cl(x)["old"]
    cl.penalty()
    assert after.shape == (4, 3, 6, 5)
    assert distilled(cl) == pytest.approx(kl(after, before).mean().item(), rel=1e-3)
    assert_near(cl.unwrap()(x), after)
    cl.add_classes("old", 2)
    assert cl(x)["old"].shape[1] == 5


def test_an_ambiguous_output_must_be_named():
    model = Packing(lambda scores, features: {"a": features, "b": scores})
    with pytest.raises(DenseCLError, match="output="):
        densecl.wrap(model, {"old": ""})
    assert densecl.wrap(model, {"old": Head("", output="b")})(images())["old"].shape[1] == 3


class WithAuxiliary(Net):
    def __init__(self):
        super().__init__()
        self.aux = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        features = self.body(x)
        return (self.head(features), self.aux(features)) if self.training else self.head(features)


def test_a_head_that_runs_only_in_training_is_protected_too():
    cl = densecl.wrap(WithAuxiliary(), {"old": "head", "aux": "aux"}, BOTH)
    x = images()
    for head in ("old", "aux"):
        cl.consolidate([x], head=head)
    before = cl(x)["aux"]
    disturb(cl.model.aux, 0.3)
    after = cl(x)["aux"]
    cl.penalty()
    assert distilled(cl) == pytest.approx(kl(after, before).mean().item(), rel=1e-3)
    assert cl.terms["ewc"] > 0
    assert list(cl.eval()(x)) == ["old"]
    assert cl.penalty().isfinite()


class TwoInputs(Net):
    def forward(self, image, offset, *, gain=1.0):
        return self.head(self.body(gain * image + offset))


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, z, y: ((x, z), y), None),
        (lambda x, z, y: {"image": x, "offset": z, "mask": y, "file": ["a"] * 4}, None),
        (lambda x, z, y: [y, z, x], lambda batch: ({"image": batch[2], "offset": batch[1]}, batch[0])),
    ],
)
def test_several_and_keyword_inputs(pack, unpack):
    x, z = images(), images()
    cl = densecl.wrap(TwoInputs(), HEADS, {"distill": {}, "ewc": {"fisher": "empirical"}})
    cl.consolidate([pack(x, z, masks())], unpack=unpack)
    cl.record([pack(x, z, masks())], unpack=unpack)
    before = cl(x, offset=z, gain=2.0)["old"]
    disturb(cl)
    after = cl(x, offset=z, gain=2.0)["old"]  # another gain than was recorded
    cl.penalty()
    assert distilled(cl) == pytest.approx(kl(after, before).mean().item(), rel=1e-3)


def test_low_resolution_and_squeezed_outputs_come_at_the_inputs_size():
    class Squeezing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).squeeze(1)

    low = consolidated(model=Net(head=nn.Conv2d(4, 3, 2, stride=2)))
    assert low(images())["old"].shape == (4, 3, 6, 5)
    flat = consolidated(model=Net(head=Squeezing(4, 1, 1)), heads={"d": Head("head", kind="regression")})
    output = flat(images())["d"]
    assert flat.loss(torch.zeros(4, 6, 5)).item() == pytest.approx(output.abs().mean().item(), abs=1e-6)


def test_a_head_that_starts_in_place_does_not_spoil_the_input_of_another():
    model = Net(head=nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Conv2d(4, 3, 1)))
    del model.body[2]
    cl = consolidated(model=model)
    cl.add_head("twin", 3, copy=True)
    with torch.no_grad():
        outputs = cl(images())
    assert torch.equal(outputs["twin"], outputs["old"])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(4, 3, 1), nn.Conv2d(4, 3, 3, padding=1)

    def forward(self, x):
        return self.left(x) + self.right(x)


def test_an_unknown_head_with_several_branches_is_copied_and_grown():
    cl, x = consolidated(model=Net(head=Branches())), images()
    before = cl(x)["old"]
    cl.add_head("new", 2)
    cl.add_classes("old", 2)
    outputs = cl(x)
    assert (outputs["new"].shape[1], outputs["old"].shape[1]) == (2, 5)
    assert_near(outputs["old"][:, :3], before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cl: pickle.loads(pickle.dumps(cl))])
def test_a_copy_of_the_learner_is_independent(duplicate):
    cl, x = consolidated(), images()
    cl.add_head("new", 2)
    disturb(cl)
    cl(x)
    wanted = cl.penalty().item()
    other = duplicate(cl)
    other(x)
    assert other.penalty().item() == pytest.approx(wanted)
    disturb(other)
    other(2 * x)
    assert other.penalty().item() != pytest.approx(wanted)
    assert cl.penalty().item() == wanted


def test_a_copy_of_the_model_updates_its_statistics_again():
    duplicate = copy.deepcopy(consolidated().model)
    torch.save(duplicate, io.BytesIO())
    duplicate(images())
    assert duplicate.body[1].running_mean.any()


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_state_follows_the_learner_or_the_model(whole, dtype, device):
    cl = consolidated(("distill", "ewc", "l2"))
    cl.add_head("new", 2)
    disturb(cl, 0.3)
    x = images()
    cl(x)
    wanted = cl.penalty().item()
    (cl if whole else cl.model).to(device, dtype)
    assert cl(x.to(device, dtype))["new"].dtype == dtype
    assert cl.penalty().item() == pytest.approx(wanted, rel=0.03)
    importance = cl.regularizers["ewc"].importance["model.head.weight"]
    assert (importance.device.type, importance.dtype) == (device.type, torch.promote_types(dtype, torch.float32))


class Checkpointed(Net):
    reentrant = None

    def forward(self, x):
        if self.reentrant is None:
            return super().forward(x)
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


def test_activation_checkpointing():
    cl = consolidated(model=Checkpointed())
    cl.add_head("new", 3)
    disturb(cl)
    x, y = images().requires_grad_(), masks()
    cl(x)
    cl.loss(y).backward()
    wanted = {name: parameter.grad for name, parameter in cl.named_parameters()}
    cl.zero_grad()
    cl.model.reentrant = False
    cl(x)
    cl.loss(y).backward()
    assert_gradients(cl, wanted)
    cl.model.reentrant = True
    with pytest.raises(DenseCLError, match="use_reentrant=False"):
        cl(x)


def test_replaced_modules_keep_their_statistics():
    cl = consolidated()
    nn.SyncBatchNorm.convert_sync_batchnorm(cl.model)
    cl.train()(images())
    assert not cl.model.body[1].running_mean.any()


def test_unwrap_leaves_out_what_follows_the_head():
    cl = consolidated(model=Packing(lambda scores, features: scores.softmax(1)))
    cl.add_head("depth", 1, kind="regression")
    x = images()
    plain = cl.unwrap()
    assert_near(plain(x), cl(x)["depth"])
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in plain.modules())
    assert type(consolidated().unwrap()) is Net
