"""What the defaults do in each case: a new domain, only a checkpoint, a new head and new classes; and `keep`."""

import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import densecl
from densecl import DenseCLError, Head
from densecl.testing.examples import reloaded
from densecl_benchmarks.demo import SmallUNet
from densecl_plugins.defaults import HOLDING, YIELDING
from tiny import BOTH, Net, assert_near, assert_same_state, disturb, images, masks, state_of, train

BACKGROUND = {"main": Head(background=0)}


def strengths(cl):
    return [each.strength for each in cl.regularizers.values()]


def test_only_strengths_that_are_left_to_densecl_follow_what_is_learned():
    usual, named, assigned = (densecl.wrap(SmallUNet(3), BACKGROUND, each) for each in (..., BOTH, ...))
    assigned.regularizers["ekfac"].strength = 7
    changes = [
        (lambda cl: cl.consolidate([images(2, 16, 16)]), [0, HOLDING["ekfac"]]),
        (lambda cl: cl.add_head("new", 2), [0.05, HOLDING["ekfac"]]),
        (lambda cl: cl.add_classes("main", 1), [1, YIELDING["ekfac"]]),
    ]
    for change, wanted in changes:
        for cl in (usual, named, assigned):
            change(cl)
        assert list(map(strengths, (usual, named, assigned))) == [[*wanted, 0], [1, 2000], [wanted[0], 7, 0]]
    assert "chosen by densecl: the shared layers must make room" in repr(usual)
    assert "chosen" not in repr(named)


def test_a_checkpoint_alone_is_protected_also_after_later_tasks_with_data():
    cl = densecl.wrap(Net())
    for batches in (None, [images()], None):
        cl.consolidate(batches)
        cl = reloaded(cl, densecl.wrap(Net()))
        cl(images())
        assert cl.penalty() < 1e-6
        disturb(cl)
        cl(images())
        assert cl.penalty() > 0 and cl.terms["restyle"] > 0


def test_layers_that_are_put_into_the_model_later_are_held_by_the_teacher():
    cl = densecl.wrap(Net())
    cl.consolidate([images()])
    cl.model.body.append(adapter := nn.Conv2d(4, 4, 1))
    cl(images())
    cl.penalty().backward()
    assert adapter.weight.grad.any() and "has new weights" in repr(cl)
    cl.consolidate([images()])
    assert cl.regularizers["distill"].strength == 0


def test_a_depth_head_keeps_its_teacher_in_a_new_domain():
    cl = densecl.wrap(Net(1), {"depth": Head("head", kind="regression")})
    cl.consolidate([images()])
    disturb(cl)
    cl(images())
    assert cl.penalty() > cl.terms["distill"] > 0


class Volume(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv3d(a, b, 3, s, 1) for a, b, s in [(1, 32, 1), (32, 64, 2), (64, 64, 2)])
        self.up, self.head = nn.ConvTranspose3d(64, 8, 4, 4), nn.Conv3d(8, 3, 1)

    def forward(self, x):
        for layer in self.down:
            x = layer(x).relu()
        return self.head(self.up(x))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"embed_dim": 64, "depth": 4, "num_heads": 2, "patch_size": 4, "dynamic_img_size": True}
        self.vit, self.head = timm.models.VisionTransformer(32, num_classes=0, **sizes), nn.Linear(64, 3)

    def forward(self, x):
        scores = self.head(self.vit.forward_features(x)[:, 1:]).mT.unflatten(2, (x.shape[2] // 4, x.shape[3] // 4))
        return F.interpolate(scores, x.shape[2:], mode="bilinear")


UNKNOWN = {
    "U-Net": (lambda: SmallUNet(3), (2, 3, 32, 48), 3),
    "3-D": (Volume, (2, 1, 8, 8, 12), 2),
    "ViT": (Tokens, (2, 3, 32, 48), 4),
}


@pytest.fixture(params=UNKNOWN)
def unknown(request):
    create, shape, maps = UNKNOWN[request.param]
    blocks = torch.randn(*shape[:2], *[2] * len(shape[2:]))
    cl, x = densecl.wrap(create(), BACKGROUND), F.interpolate(blocks, shape[2:])
    cl.consolidate([x])
    return cl, x, create, maps


@pytest.mark.parametrize("exact", [None, True])
def test_a_new_head_on_an_unknown_model_learns_and_moves_nothing_old(unknown, exact):
    cl, x, create, maps = unknown
    before, y = state_of(cl.model), (x[:, 0] > 0).long()
    cl.add_head("new", 2, exact=exact)
    assert (cl.heads["new"].capacity, len(cl.added["new"].lateral)) == ("side-branch", maps)
    start = F.cross_entropy(cl(x)["new"], y)
    train(cl, torch.optim.AdamW(cl.parameters(), 6e-4, weight_decay=0.1), x, y, steps=10)
    assert F.cross_entropy(cl(x)["new"], y) < 0.8 * start
    assert_same_state(cl.model.state_dict(), before)
    assert not any(cl.terms.values())
    assert_near(cl.unwrap()(x), cl.eval()(x)["new"])
    assert torch.equal(reloaded(cl, densecl.wrap(create())).eval()(x)["new"], cl(x)["new"])


def test_exact_holds_against_a_loss_on_the_old_head_and_none_leaves_that_to_the_penalty():
    for exact in (True, None):
        cl, x = densecl.wrap(SmallUNet(3)), torch.randn(2, 3, 16, 16)
        cl.consolidate([x])
        cl.add_head("new", 2, exact=exact)
        before, optimizer = state_of(cl.model), torch.optim.AdamW(cl.parameters(), fused=True)
        for _ in range(2):
            optimizer.zero_grad()
            (sum(each.square().mean() for each in cl(x).values()) + cl.penalty()).backward()
            optimizer.step()
        assert torch.equal(cl.model.head.weight, before["head.weight"]) == (cl.terms["ekfac"] == 0) == bool(exact)


def test_a_model_without_maps_gets_low_rank_capacity_or_a_warning():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Conv2d(4, 3, 1), nn.Conv2d(4, 3, 1)

        def forward(self, x):
            return self.left(x) + self.right(x)

    plain, forked = densecl.wrap(Net()), densecl.wrap(Net(head=Forked()), {"main": "head"})
    plain.add_head("new", 2)
    assert plain.heads["new"].capacity == "low-rank"
    with pytest.warns(UserWarning, match="gets no capacity"):
        forked.add_head("new", 2)


def test_exact_new_classes_get_capacity_at_every_step_and_unwrap_gives_one_output(unknown):
    cl, x, create, _ = unknown
    for known in (3, 4):
        before, y = cl.eval()(x)["main"].detach(), known * (x[:, 0] > 0)
        cl.add_classes("main", 1, exact=True)
        start = cl.loss(y).item() if cl(x) else None
        train(cl.train(), torch.optim.AdamW(cl.parameters(), 6e-4, weight_decay=0.1), x, y, steps=10)
        assert cl(x) and cl.loss(y) < start
        scores = cl.eval()(x)["main"]
        assert_near(scores[:, :known], before, 1e-6)
        assert torch.equal(reloaded(cl, densecl.wrap(create())).eval()(x)["main"], scores)
        cl.consolidate([x])
    plain = cl.unwrap()
    assert_near(plain(x), scores)
    assert not any(type(each).__module__.startswith(("densecl.", "densecl_plugins")) for each in plain.modules())
    assert torch.equal(pickle.loads(pickle.dumps(cl))(x)["main"], scores)
    disturb(cl.added)
    cl(x)
    assert cl.penalty() > 0


def test_by_default_a_grown_model_is_whole_by_itself():
    cl = densecl.wrap(SmallUNet(3), BACKGROUND)
    cl.consolidate([torch.randn(2, 3, 16, 16)])
    cl.add_classes("main", 2)
    SmallUNet(5).load_state_dict(cl.unwrap().state_dict())
    assert not cl.added


@pytest.mark.parametrize("regularizers", [..., "l2"])
def test_keep_goes_back_only_as_far_as_it_must(regularizers):
    model, x = Net().eval(), images(16)
    loaders, old = {"main": [(x, model(x).argmax(1))]}, copy.deepcopy(model)
    cl = densecl.wrap(model, regularizers=regularizers)
    cl.consolidate([x])
    disturb(cl, 0.3)
    trained = copy.deepcopy(model)
    tried = cl.keep(0.8, loaders)
    back = min(point for point, scores in tried.items() if scores["main"] >= 0.8)
    assert 0 < back < 1 and tried[back - 1 / 32]["main"] < 0.8 <= densecl.evaluate(cl, loaders)["main"]["mIoU"]
    assert_near(model.head.weight, trained.head.weight.lerp(old.head.weight, back))
    kept = state_of(cl)
    with pytest.raises(DenseCLError, match="no target"):
        cl.keep(1, {"main": [x]})
    with pytest.raises(DenseCLError, match="share"):
        cl.keep(99, {"main": [(x, masks(16))]})
    assert_same_state(cl.state_dict(), kept)


def test_keep_goes_by_the_classes_that_the_labels_show():
    model, x = Net(4).eval(), images(16)
    labels = model(x).argmax(1)
    labels[labels == labels[0, 0, 0]] = 255
    cl = densecl.wrap(model)
    cl.consolidate([x])
    disturb(cl, 0.3)
    by_class = densecl.evaluate(cl, {"main": [(x, labels)]})["main"]["IoU"]
    shown = [by_class[each] for each in labels.unique()[:-1]]
    assert 0 in by_class and cl.keep(0, {"main": [(x, labels)]})[0]["main"] == pytest.approx(sum(shown) / len(shown))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("regularizers", [..., *densecl.regularizers()])
def test_a_whole_life_on_a_gpu(regularizers, dtype):
    """A first task, a new domain, a new head and new classes, under autocast. The result then loads on a CPU."""
    cl = densecl.wrap(SmallUNet(3).cuda(), BACKGROUND, regularizers, trained=False)
    x, scaler = F.interpolate(images(4, 2, 2), (16, 16)).cuda(), torch.amp.GradScaler(init_scale=64)
    y = (x[:, 0] > 0).long()
    cl.attach(optimizer := torch.optim.AdamW(cl.parameters(), 1e-3, fused=True))
    stages = [(None, 1), (None, 2), (lambda: cl.add_head("new", 2), 1), (lambda: cl.add_classes("main", 1), 3)]
    for change, label in stages:
        if change:
            change()
        for _ in range(3):
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                cl(x)
                loss = cl.loss(label * y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert loss.isfinite()
        cl.consolidate([(x.cpu(), label * y.cpu())])
    on_cpu = reloaded(cl, densecl.wrap(SmallUNet(3))).eval()(x.cpu())
    for name, scores in on_cpu.items():
        assert_near(cl.unwrap(name)(x), scores, 0.01)
