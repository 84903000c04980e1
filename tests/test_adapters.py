"""One suite for every family of models, and for a plain user-written module."""

import copy
import io
import pickle

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import segmentation

import densecl
from densecl_adapters import FCN8s
from tiny import STRENGTH, Net, assert_near, distilled, disturb, kl, observable, prediction, quadratic, weights

CLASSES = 6


def smp_model(arch, encoder="tu-test_resnet", **options):
    return lambda: smp.create_model(arch, encoder, encoder_weights=None, classes=CLASSES, **options)


def torchvision_model(create, **options):
    return lambda: create(weights=None, weights_backbone=None, num_classes=CLASSES, **options)


def fcn8s():
    model = FCN8s(CLASSES, pretrained=False, width=1 / 16)
    disturb(model.head)
    return model


MODELS = {
    "user": lambda: Net(CLASSES),
    "fcn8s": fcn8s,
    **{f"smp-{arch}": smp_model(arch) for arch in smp.MODEL_ARCHITECTURES_MAPPING},
    "smp-dpt": smp_model(
        "dpt",
        "tu-test_vit",
        img_size=64,
        decoder_intermediate_channels=(8, 8, 8, 8),
        decoder_fusion_channels=8,
    ),
    "smp-aux": smp_model("unet", "tu-test_efficientnet", aux_params={"classes": 2}),
    "torchvision-deeplab": torchvision_model(segmentation.deeplabv3_mobilenet_v3_large, aux_loss=True),
    "torchvision-fcn": torchvision_model(segmentation.fcn_resnet50),
    "torchvision-lraspp": torchvision_model(segmentation.lraspp_mobilenet_v3_large),
    "timm-resnet": lambda: timm.create_model("test_resnet", num_classes=CLASSES),
    "timm-vit": lambda: timm.create_model("test_vit", num_classes=CLASSES, img_size=64),
}


class Case:
    def __init__(self, name):
        self.name = name
        self.x = torch.randn(2, 3, *[128 if name == "smp-pan" else 64] * 2)
        self.model = self.create()
        disturb(self.model, 0.01)  # some layers start at zero
        torch.optim.swa_utils.update_bn([torch.cat([self.x, torch.randn_like(self.x)])], self.model)
        self.original = copy.deepcopy(self.model).eval()
        self.cl = self.wrap(self.model)
        self.kind = self.cl.heads["main"].kind

    def create(self):
        return MODELS[self.name]()

    def wrap(self, model):
        return densecl.wrap(model, {"main": "head"} if self.name == "user" else None)

    def labels(self, classes):
        return torch.randint(classes, (2,) if self.kind == "classification" else (2, *self.x.shape[2:]))


@pytest.fixture(params=MODELS)
def case(request):
    return Case(request.param)


def test_wrapping_and_consolidating_change_nothing(case):
    cl, model = case.cl, case.model
    assert cl.model is model
    assert list(model.state_dict()) == list(case.original.state_dict())
    prediction(model(case.x)).sum().backward()
    model.load_state_dict(case.original.state_dict())
    before = observable(cl)
    cl.consolidate(case.x.split(1))  # train-mode BatchNorm would raise on one image's 1×1 map
    cl.record([case.x])
    assert observable(cl) == before
    cl.eval()
    wanted = case.original(case.x)
    assert type(model(case.x)) is type(wanted)
    assert torch.equal(prediction(model(case.x)), prediction(wanted))
    assert_near(cl(case.x)["main"], prediction(wanted))
    assert abs(cl.penalty().item()) < 1e-5


def test_penalties_match_their_references_and_follow_the_model(case):
    cl = case.cl.eval()
    cl.consolidate([case.x])
    tasks = [(cl.regularizers["ewc"].importance, weights(cl))]
    disturb(cl, 0.003)
    output = cl(case.x)["main"]
    cl.penalty()
    terms = dict(cl.terms)
    assert terms["ewc"].item() == pytest.approx(quadratic(cl, tasks, STRENGTH)[0], rel=1e-4)
    # Within a factor, because distillation is taken before the upsampling, which smooths the logits.
    assert 0.8 < distilled(cl) / kl(output, prediction(case.original(case.x))).mean() < 5
    for convert in (lambda: cl.to(memory_format=torch.channels_last), cl.double):
        convert()
        case.model(case.x.to(next(cl.parameters()).dtype))
        cl.penalty().backward()
        for name, term in terms.items():
            assert cl.terms[name].item() == pytest.approx(term.item(), rel=1e-2, abs=1e-7)
    assert cl.penalty().dtype == torch.float64


def test_learns_a_new_head_and_new_classes_then_saves_and_exports(case, tmp_path):
    cl, x = case.cl, case.x
    cl.consolidate([x])
    statistics = {name: buffer.clone() for name, buffer in case.model.named_buffers()}
    optimizer = torch.optim.AdamW(cl.parameters(), 1e-4)
    cl.attach(optimizer)
    cl.add_head("second", 4, kind=case.kind)
    for head, classes in [("second", 4), ("main", CLASSES + 4)]:
        if head == "main":
            before = cl.eval()(x)["main"]
            cl.add_classes("main", 4)
            assert_near(cl(x)["main"][:, :CLASSES], before)
        cl.train()
        for _ in range(2):
            cl(x)
            loss = cl.loss(case.labels(classes))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        assert loss.isfinite()
        assert cl.terms["ewc"] > 0
        assert cl.terms["distill"] > 0
    assert all(torch.equal(buffer, statistics[name]) for name, buffer in case.model.named_buffers())

    outputs = cl.eval()(x)
    assert outputs["second"].shape == (2, 4, *case.labels(4).shape[1:])
    cl.save(tmp_path / "state")
    fresh = case.wrap(case.create())
    fresh.load(tmp_path / "state")
    for name, output in fresh.eval()(x).items():
        assert torch.equal(output, outputs[name])
        plain = cl.unwrap(name)
        assert_near(prediction(plain(x)), output)
        assert b"densecl" not in pickle.dumps(plain)
    assert fresh.penalty().item() == pytest.approx(cl.penalty().item(), rel=1e-5)


def test_copies_of_the_model_work_and_feed_no_records(case):
    cl = case.cl
    cl.consolidate([case.x[:1]])
    disturb(cl, 0.003)
    cl(case.x)
    wanted = cl.penalty().item()
    file = io.BytesIO()
    torch.save(case.model, file)
    file.seek(0)
    for duplicate in (copy.deepcopy(case.model), torch.load(file, weights_only=False)):
        assert prediction(duplicate(3 * case.x)).isfinite().all()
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
