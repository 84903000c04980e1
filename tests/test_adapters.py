"""One suite for every family of models, and for a plain user-written module."""

import copy
import io

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import densecl
import families
from densecl_adapters import FCN8s
from families import CLASSES, MODELS, images_for, predicted
from tiny import BOTH, STRENGTH, assert_near, distilled, disturb, kl, observable, quadratic, weights, with_slow

SLOW = [
    *(f"smp-{arch}" for arch in ("deeplabv3", "fpn", "linknet", "manet", "pan", "segformer", "upernet")),
    "smp-unetplusplus",
    *(f"torchvision-{arch}" for arch in ("deeplab", "fcn", "lraspp")),
    *(f"monai-{arch}-{axes}d" for arch in ("segresnet", "swinunetr", "unetr") for axes in (2, 3)),
    "monai-dynunet-3d",
    "monai-unet-2d",
    "hf-beit",
]
FAMILIES = with_slow(MODELS, SLOW)


class Case:
    def __init__(self, name, regularizers=BOTH):
        self.name, self.x, self.model = name, images_for(name), MODELS[name]()
        trained = [each.requires_grad for each in self.model.parameters()]
        disturb(self.model, 0.01)  # some layers start at zero
        torch.optim.swa_utils.update_bn([torch.cat([self.x, torch.randn_like(self.x)])], self.model.train())
        with torch.no_grad():
            self.model(self.x)  # or it would hold tensors of a graph, which deepcopy refuses
        self.original = copy.deepcopy(self.model).eval()
        self.cl = densecl.wrap(self.model, regularizers=regularizers)
        self.kind = self.cl.heads["main"].kind
        assert trained == [each.requires_grad for each in self.model.parameters()]

    def labels(self, classes):
        return torch.randint(classes, (2,) if self.kind == "classification" else (2, *self.x.shape[2:]))

    def predicted(self, model, x=None):
        return predicted(model(self.x if x is None else x), self.x)


@pytest.fixture(params=FAMILIES)
def case(request):
    return Case(request.param)


def test_wrapping_and_consolidating_change_nothing(case):
    cl, model = case.cl, case.model
    assert cl.model is model
    assert list(model.state_dict()) == list(case.original.state_dict())
    case.predicted(model).sum().backward()
    model.load_state_dict(case.original.state_dict())
    before = observable(cl)
    cl.consolidate(case.x.split(1))  # train-mode BatchNorm would raise on one image's 1×1 map
    cl.record([case.x])
    assert observable(cl) == before
    cl.eval()
    assert type(model(case.x)) is type(case.original(case.x))
    assert torch.equal(case.predicted(model), case.predicted(case.original))
    assert_near(cl(case.x)["main"], case.predicted(case.original))
    assert abs(cl.penalty().item()) < 1e-5


def test_penalties_match_their_references_and_follow_the_model(case):
    cl = case.cl.eval()
    cl.consolidate([case.x])
    tasks = [(cl.regularizers["ewc"].importance, weights(cl))]
    disturb(cl, 0.003)
    output, wanted = cl(case.x)["main"], case.predicted(case.original)
    cl.penalty()
    terms = dict(cl.terms)
    assert terms["ewc"].item() == pytest.approx(quadratic(cl, tasks, STRENGTH)[0], rel=1e-4)
    if case.kind == "regression":
        reference = (output - wanted).square().mean() / (2 * wanted.var())
    else:
        reference = kl(*(each.log() if "mask2former" in case.name else each for each in (output, wanted))).mean()
    # Within a factor, because distillation is taken before the upsampling, which smooths, and on each level.
    assert 0.8 < distilled(cl) / reference < (5 if not cl.heads["main"].levels else 50)
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(case.x.ndim, torch.contiguous_format)
    for convert in (lambda: cl.to(memory_format=layout), cl.double):
        convert()
        case.model(case.x.to(next(cl.parameters()).dtype))
        cl.penalty().backward()
        for name, term in terms.items():
            assert cl.terms[name].item() == pytest.approx(term.item(), rel=1e-2, abs=1e-7)
    assert cl.penalty().dtype == torch.float64


@pytest.mark.parametrize("family", FAMILIES)
def test_learns_a_new_head_and_new_classes_then_saves_and_exports(family, tmp_path):
    large = family.startswith(("torchvision", "smp")) and family != "smp-unet"  # on which ekfac takes seconds
    case, held = (Case(family), "ewc") if large else (Case(family, ...), "ekfac")
    cl, x, queries = case.cl, case.x, "mask2former" in case.name
    cl.consolidate([x])
    statistics = {name: buffer.clone() for name, buffer in case.model.named_buffers() if "running" in name}
    optimizer = torch.optim.AdamW([each for each in cl.parameters() if each.requires_grad], 1e-3)
    cl.attach(optimizer)
    second = CLASSES if queries else 4
    cl.add_head("second", second, kind="classification" if case.kind == "classification" else None, copy=queries)
    for head, classes in [("second", second), ("main", CLASSES + 4)][: 1 if case.kind == "regression" else 2]:
        if head == "main":
            before = cl.eval()(x)["main"]
            cl.add_classes("main", 4)
            assert_near(cl(x)["main"][:, :CLASSES], before, 1e-2 if queries else 1e-4)
        cl.train()
        for _ in range(2):
            cl(x)
            loss = cl.loss(case.labels(classes))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        assert loss.isfinite()
        assert [cl.terms[name] > 0 for name in ("distill", held)] == 2 * [not cl.heads[head].detached]
    assert all(torch.equal(case.model.get_buffer(name)[: len(each)], each) for name, each in statistics.items())

    outputs = cl.eval()(x)
    assert outputs["second"].shape == (2, second, *case.labels(4).shape[1:])
    cl.save(tmp_path / "state")
    fresh = densecl.wrap(MODELS[case.name]())
    fresh.load(tmp_path / "state")
    for name, output in fresh.eval()(x).items():
        assert torch.equal(output, outputs[name])
        plain = cl.unwrap(name)
        assert_near(case.predicted(plain), output)
        assert not any("densecl" in repr((type(each), vars(each))) for each in plain.modules())
    assert fresh.penalty().item() == pytest.approx(cl.penalty().item(), rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_alone_is_protected(family):
    cl = (case := Case(family, ...)).cl.eval()
    cl.consolidate()
    disturb(cl, 0.003)
    cl(case.x)
    cl.penalty().backward()
    assert cl.terms["restyle"] > 0
    assert all(each.grad.isfinite().all() for each in cl.parameters() if each.grad is not None)


@pytest.mark.parametrize("name", ["user-signal-1d", "timm-vit", "monai-unet-3d", "hf-segformer", "peft-segformer"])
def test_ekfac_is_zero_until_the_weights_move(name):
    case = Case(name)
    cl = densecl.wrap(case.model, regularizers="ekfac")
    cl.consolidate([case.x])
    assert cl.penalty() < 1e-10
    disturb(cl, 0.003)
    assert cl.penalty() > 1e-7


def test_a_grown_model_is_a_whole_model_of_its_family(case, monkeypatch, tmp_path):
    cl = densecl.wrap(case.model, regularizers="distill")
    cl.consolidate()
    if case.kind == "regression":
        assert_reopens(cl.unwrap(), case, tmp_path)
        return
    cl.add_classes("main", 2, labels=["bus", "tram"])
    served = cl.unwrap()
    monkeypatch.setattr(families, "CLASSES", CLASSES + 2)
    larger = MODELS[case.name]()
    larger.load_state_dict(cl.model.state_dict())
    assert_near(case.predicted(larger.eval()), case.predicted(served))
    if case.name.startswith("hf"):
        assert list(assert_reopens(served, case, tmp_path).config.label2id)[-2:] == ["bus", "tram"]
    elif case.name.startswith("smp"):
        assert_reopens(served, case, tmp_path)


def assert_reopens(served, case, folder):
    served.save_pretrained(folder)
    reopened = type(served).from_pretrained(folder).eval()
    assert_near(case.predicted(reopened), case.predicted(served))
    return reopened


def test_copies_of_the_model_work_and_feed_no_records(case):
    cl = case.cl
    cl.consolidate([case.x[:1]])
    disturb(cl, 0.003)
    with torch.no_grad():
        cl(case.x)
        wanted = cl.penalty().item()
        duplicates = [copy.deepcopy(case.model)]
        if "hf-" not in case.name and "segformer" not in case.name:  # pickle refuses transformers' own hooks
            torch.save(case.model, file := io.BytesIO())
            duplicates.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        for duplicate in duplicates:
            assert case.predicted(duplicate, 3 * case.x).isfinite().all()
            assert cl.penalty().item() == wanted


def test_torchvision_deeplab_shares_its_decoder_between_heads():
    cl = densecl.wrap(MODELS["torchvision-deeplab"](), {"street": "classifier"})
    cl.add_head("depth", 1, kind="regression", branch=False)
    assert isinstance(cl.added["depth"], nn.Conv2d)


@pytest.mark.parametrize("size", [(1, 1), (17, 45), (64, 64), (97, 33)])
def test_fcn8s_takes_any_size_and_starts_at_zero(size):
    output = FCN8s(5, pretrained=False, width=1 / 16)(torch.randn(1, 3, *size))
    assert output.shape == (1, 5, *size)
    assert not output.any()


def test_fcn8s_upsamples_bilinearly_also_in_new_and_grown_heads():
    cl = densecl.wrap(FCN8s(2, pretrained=False, width=1 / 16))
    cl.add_head("new", 3, branch=False)
    cl.add_classes("main", 1)
    scores = torch.randn(1, 3, 5, 5)
    for head in (cl.model.head, cl.added["new"]):
        wanted = F.interpolate(scores, scale_factor=8, mode="bilinear")
        assert_near(head.up8(scores)[..., 4:-4, 4:-4], wanted[..., 4:-4, 4:-4])
        assert not head.score32.weight.any()


@pytest.mark.slow
def test_fcn8s_takes_timms_vgg16_weights(monkeypatch):
    vgg = timm.create_model("vgg16.tv_in1k").eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: vgg)
    model = FCN8s(2).eval()
    features = []
    model.fc7.register_forward_hook(lambda module, args, output: features.append(output))
    x = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        model(x)
        assert_near(features[0][:, :, 3, 3], vgg.forward_head(vgg.forward_features(x), pre_logits=True))
    assert sum(isinstance(module, nn.Dropout) for module in model.modules()) == 2
