"""A head's prediction is what the model predicts, whatever follows its last layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import densecl
from densecl import DenseCLError, Head
from tiny import BOTH, HEADS, Net, assert_near, consolidated, distilled, disturb, images, kl, masks, train


class Tailed(Net):
    """Each tail is a method, so that a copy of the model has its own."""

    def __init__(self, tail, classes=3):
        super().__init__(classes)
        self.tail, self.temperature = tail, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return getattr(self, self.tail)(x)

    def scores(self, x):
        return self.head(self.body(x))

    def cropped(self, x):
        return self.scores(F.pad(x, (1, 2, 0, 3)))[..., :-3, 1:-2]

    def flipped(self, x):
        return (self.scores(x) + self.scores(x.flip(-1)).flip(-1)) / 2

    def stacked(self, x):
        return torch.stack([self.scores(x), self.scores(x.flip(-2)).flip(-2)]).mean(0)

    def dates(self, x):
        return self.scores(torch.cat([x, 2 * x])).unflatten(0, (2, -1)).mean(0)

    def tempered(self, x):
        return self.scores(x) / self.temperature

    def in_place(self, x):
        return self.scores(x).mul_(3)

    def summed(self, x):
        total = torch.zeros(len(x), self.head.out_channels, *x.shape[2:], dtype=x.dtype)
        total += self.scores(x)
        total += self.scores(-x)
        return total

    def residual(self, x):
        return x + self.scores(x)

    def metres(self, x):
        return 10 * self.scores(F.pad(x, (0, 1))).sigmoid()[..., :-1]

    def voted(self, x):
        return (self.scores(x).softmax(1) + self.scores(x.flip(-1)).softmax(1).flip(-1)) / 2

    def windows(self, x):
        out = x.new_zeros(len(x), self.head.out_channels, *x.shape[2:])
        for rows in (slice(4), slice(2, None)):
            out[:, :, rows] += self.scores(x[:, :, rows])
        return out


TAILS = ["cropped", "flipped", "stacked", "dates", "tempered", "in_place", "summed", "windows", "voted"]


@pytest.mark.parametrize("heads", [None, {"main": "head"}])
@pytest.mark.parametrize("tail", TAILS)
def test_every_use_of_a_head_takes_the_models_own_prediction(tail, heads):
    model, x, y = Tailed(tail).double().eval(), images(dtype=torch.float64), masks()
    original = copy.deepcopy(model)

    def logits(net, x):
        return net(x).log() if tail == "voted" else net(x)

    cl = densecl.wrap(model, heads, {"distill": {}, "ewc": {"fisher": "empirical"}})
    cl.consolidate([(x, y)])
    assert cl.heads["main"].path == "head"
    each = (F.cross_entropy(logits(original, image[None]), mask[None]) for image, mask in zip(x, y, strict=True))
    fisher = sum(torch.autograd.grad(loss, original.head.weight)[0] ** 2 for loss in each) / len(x)
    assert_near(cl.regularizers["ewc"].importance["model.head.weight"], fisher, 1e-9)
    disturb(cl, 0.1)
    wanted = logits(model, x)
    assert torch.equal(cl(x)["main"], model(x))
    assert_near(cl.loss(y) - sum(cl.terms.values()), F.cross_entropy(wanted, y), 1e-9)
    assert distilled(cl) == pytest.approx(kl(wanted, logits(original, x)).mean().item())
    assert densecl.evaluate(cl, {"main": [(x, wanted.argmax(1))]})["main"]["accuracy"] == 1
    assert torch.equal(cl.unwrap()(x), model(x))


@pytest.mark.parametrize(("tail", "channels"), [("metres", 1), ("residual", 3)])
def test_values_are_scored_in_the_models_own_unit(tail, channels):
    model, x = Tailed(tail, channels).eval(), images()
    cl = densecl.wrap(model)
    cl.consolidate([x])
    assert cl.heads["main"].kind == "regression"
    assert densecl.evaluate(cl, {"main": [(x, model(x).detach())]})["main"]["absolute error"] < 1e-6


@pytest.mark.parametrize("channels", [2, 7])
@pytest.mark.parametrize("tail", ["cropped", "flipped", "stacked", "dates", "metres", "voted"])
def test_a_new_head_is_cropped_and_averaged_but_not_scaled_and_a_copy_is_both(tail, channels):
    model, x = Tailed(tail, 1 if tail == "metres" else 3).eval(), images()
    cl = densecl.wrap(model)
    cl.consolidate([x])
    cl.add_head("twin", model.head.out_channels, copy=True)
    cl.add_head("new", channels, branch=False)
    other = copy.deepcopy(model)
    other.head, other.tail = cl.added["new"], "flipped" if tail == "voted" else tail
    wanted = other.scores(F.pad(x, (0, 1)))[..., :-1] if tail == "metres" else other(x)
    outputs = cl(x)
    assert torch.equal(outputs["twin"], outputs["main"])
    assert_near(outputs["new"], wanted)
    assert_near(cl.unwrap("new")(x), wanted)
    assert_near(cl.unwrap("twin")(x), outputs["main"])


@given(st.integers(1, 9), st.integers(1, 9))
def test_padding_that_only_some_sizes_need(height, width):
    class Padding(Net):
        def forward(self, x):
            rows, columns = (-size % 4 for size in x.shape[2:])
            if not rows + columns:
                return super().forward(x)
            return super().forward(F.pad(x, (0, columns, 0, rows)))[..., : x.shape[2], : x.shape[3]]

    model = Padding().eval()
    original, cl = copy.deepcopy(model), densecl.wrap(model, regularizers="distill")
    cl.consolidate()
    disturb(cl, 0.3)
    for x in (images(2, 4, 4), images(2, height, width)):
        assert torch.equal(cl(x)["main"], model(x))
        cl.penalty()
        assert distilled(cl) == pytest.approx(kl(model(x), original(x)).mean().item(), rel=1e-3)


def test_a_tail_that_a_new_head_cannot_take_is_refused_and_nothing_changes():
    cl = consolidated(model=Tailed("windows"))
    with pytest.raises(DenseCLError, match="cannot be applied to the new head"):
        cl.add_head("new", 2)
    assert list(cl(images())) == list(cl.heads) == ["old"]


@pytest.mark.parametrize("tail", ["cropped", "voted"])
def test_a_tail_under_torch_compile(tail):
    cl, x, y = consolidated(model=Tailed(tail)), images(), masks()
    cl.add_head("new", 3)
    disturb(cl)
    losses = []
    for module in (cl, torch.compile(cl, backend="aot_eager"), torch.compile(cl.model, backend="aot_eager")):
        module(x)
        losses.append(cl.loss(y))
    torch.testing.assert_close(losses[1:], [losses[0]] * 2)


class Levels(Net):
    """The auxiliary layer is the last one, and runs last."""

    def __init__(self, form):
        super().__init__()
        self.form, self.aux = form, nn.Sequential(nn.Conv2d(4, 5, 1), nn.ReLU(), nn.Conv2d(5, 3, 1))

    def forward(self, x):
        main = self.head(features := self.body(x))
        if not self.training and self.form not in ("list", "coarse first", "unused"):
            return main
        aux = self.aux(features[..., ::2, ::2] if self.form == "coarse first" else features)
        forms = {"list": [main, aux], "coarse first": [aux, main], "dict": {"aux": aux, "out": main}, "unused": main}
        return torch.stack([main, aux], 1) if self.form == "stack" else forms.get(self.form, (main, aux))


@pytest.mark.parametrize("form", ["list", "coarse first", "stack", "tuple", "dict", "unused"])
def test_deep_supervision_is_one_head_whose_levels_are_protected_and_grow(form, tmp_path):
    model, x = Levels(form), images()
    cl = densecl.wrap(model, regularizers=BOTH)
    cl.consolidate([x])
    assert (cl.heads["main"].path, cl.heads["main"].levels) == ("head", ("aux.2",))
    wanted = model.head(features := model.body(x))
    assert torch.equal(cl(x)["main"], wanted)
    assert abs(cl.penalty()) < 1e-6
    features = features[..., ::2, ::2] if form == "coarse first" else features
    before = model.aux(features)
    disturb(model.aux, 0.3)
    for _ in range(2):  # from the teacher, and then from the store
        cl(x)
        cl.penalty()
        assert distilled(cl) == pytest.approx(kl(model.aux(features), before).mean().item(), rel=1e-3)
        assert cl.terms["ewc"] > 0
        cl.record([x], tmp_path)
    cl.add_classes("main", 2)
    assert model.head.out_channels == model.aux[2].out_channels == 5
    train(cl, torch.optim.Adam(cl.parameters()), x, masks(classes=5))


def test_another_task_with_as_many_channels_is_no_level():
    class Two(Net):
        def __init__(self):
            super().__init__()
            self.normals = nn.Conv2d(4, 3, 1)

        def forward(self, x):
            features = self.body(x)
            return {"classes": self.head(features), "normals": F.normalize(self.normals(features))}

    model, x = Two().eval(), images()
    with pytest.raises(DenseCLError, match="output="):
        densecl.wrap(model)(x)
    cl = densecl.wrap(model, {"classes": Head(output="classes"), "normals": Head(output="normals")})
    assert [(head.path, head.kind) for head in cl.heads.values()] == [
        ("head", "segmentation"),
        ("normals", "regression"),
    ]
    torch.testing.assert_close(cl(x), model(x))
    assert_near(cl.unwrap("normals")(x), model(x)["normals"])
    cl.add_classes("classes", 1)
    assert model.normals.out_channels == 3


def test_a_model_that_takes_no_made_up_image_is_found_at_its_first_batch():
    class Pair(Net):
        def forward(self, before, after):
            return super().forward(after - before)

    cl, x = densecl.wrap(Pair(), regularizers="distill"), images()
    cl.consolidate()
    with pytest.raises(DenseCLError, match="Run one batch"):
        cl.add_classes("main", 1)
    before = cl(x, -x)["main"]
    cl.add_classes("main", 1)
    disturb(cl)
    after = cl(x, -x)["main"]
    cl.penalty()
    assert distilled(cl) == pytest.approx(kl(after[:, :3], before).mean().item(), rel=1e-3)
    again = densecl.wrap(Pair())
    again.load_state_dict(cl.state_dict())
    assert torch.equal(again(x, -x)["main"], after)


def test_channels_last_stay_last_and_a_larger_prediction_stays_large():
    class Last(Net):
        def forward(self, x):
            return self.head(self.body(x).movedim(1, -1))

    cl, x, y = consolidated(model=Last(head=nn.Linear(4, 5)), heads=None), images(), masks()
    cl.add_head("new", 2)
    outputs = cl(x)
    assert (outputs["main"].shape, outputs["new"].shape) == ((4, 6, 5, 5), (4, 6, 5, 2))
    assert_near(cl.loss(y, "main") - sum(cl.terms.values()), F.cross_entropy(outputs["main"].movedim(-1, 1), y))
    larger = densecl.wrap(Net(head=nn.ConvTranspose2d(4, 3, 2, 2)), HEADS)
    assert larger(x)["old"].shape == (4, 3, 12, 10)


@pytest.mark.parametrize(("target", "kind"), [(masks(classes=2), "multilabel"), (1 + masks() / 2, "regression")])
def test_the_first_target_says_what_one_bare_channel_is(target, kind):
    cl = densecl.wrap(Net(1))
    output = cl(images())["main"][:, 0]
    usual = F.binary_cross_entropy_with_logits if kind == "multilabel" else F.l1_loss
    assert_near(cl.loss(target), usual(output, target.float()))
    assert cl.heads["main"].kind == kind


def test_a_pass_that_raises_leaves_nothing_running():
    class Interrupted(Net):
        def forward(self, x):
            scores = super().forward(x)
            if len(x) == 3:
                raise ValueError("in the tail")
            return scores

    cl = consolidated(model=Interrupted())
    with pytest.raises(ValueError, match="in the tail"):
        cl(images(3))
    assert not torch.overrides.has_torch_function((torch.zeros(1),))
