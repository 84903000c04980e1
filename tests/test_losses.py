"""The supervised losses of `cl.loss`."""

import pytest
import torch
import torch.nn.functional as F

import densecl
from densecl import DenseCLError, Head
from tiny import Net, consolidated, disturb, images, masks


def forward(kind, channels, **options):
    cl = densecl.wrap(Net(channels), {"old": Head("head", kind=kind, **options)})
    return cl, cl(images())["old"].double()


@pytest.mark.parametrize("form", [lambda y: y, lambda y: y.to(torch.uint8), lambda y: y[:, None], lambda y: y.float()])
def test_segmentation(form):
    (cl, logits), y = forward("segmentation", 3), masks()
    y[0, :4] = 255
    assert cl.loss(form(y)).item() == pytest.approx(F.cross_entropy(logits, y, ignore_index=255).item())


def test_255_counts_where_it_is_a_real_value():
    cl, logits = forward("segmentation", 300)
    y = torch.full((4, 6, 5), 255)
    assert cl.loss(y).item() == pytest.approx(F.cross_entropy(logits, y).item())
    cl, depth = forward("regression", 1)
    assert cl.loss(y).item() == pytest.approx((255 - depth).mean().item())


def test_multilabel():
    (cl, logits), y = forward("multilabel", 3), torch.randint(2, (4, 3, 6, 5))
    y[1] = 255
    wanted = F.binary_cross_entropy_with_logits(logits[y != 255], y[y != 255].double())
    assert cl.loss(y).item() == pytest.approx(wanted.item())


def test_regression_leaves_out_invalid_pixels():
    (cl, depth), y = forward("regression", 1, ignore_index=0), 1 + torch.rand(4, 6, 5)
    y[0], y[1, 0], y[1, 1] = torch.nan, torch.inf, 0
    valid = y.isfinite() & (y != 0)
    loss = cl.loss(y)
    loss.backward()
    assert loss.item() == pytest.approx((depth[:, 0] - y)[valid].abs().mean().item())
    assert all(parameter.grad.isfinite().all() for parameter in cl.parameters())


@pytest.mark.parametrize(
    ("kind", "channels", "void"), [("segmentation", 3, 255), ("multilabel", 1, 255), ("regression", 1, torch.nan)]
)
def test_nothing_valid_gives_zero(kind, channels, void):
    cl, _ = forward(kind, channels)
    loss = cl.loss(torch.full((4, 6, 5), void))
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in cl.parameters())


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (masks() + 9, r"\[9, 10, 11\]"),
        (masks() / 255, "class ids"),
        (masks(2), "shape"),
        (images(), "shape"),
        (None, "tensor"),
    ],
)
def test_labels_that_do_not_fit_are_named(target, message):
    with pytest.raises(DenseCLError, match=message):
        forward("segmentation", 3)[0].loss(target)


def test_a_0_255_binary_mask_is_pointed_out():
    with pytest.warns(UserWarning, match="divide the masks by 255"):
        forward("multilabel", 1)[0].loss(255 * masks(classes=2))


def test_a_grown_head_with_a_background_gets_background_aware_terms():
    cl, x = consolidated({"distill": {"strength": 1}}, heads={"old": Head("head", background=1)}), images()
    teacher = cl(x)["old"].double().softmax(1)
    cl.add_classes("old", 2)
    disturb(cl, 0.5)
    p = cl(x)["old"].double().softmax(1)
    y = torch.tensor([1, 3, 4])[masks()]
    labelled = torch.where(y == 1, p[:, :3].sum(1), p.gather(1, y[:, None])[:, 0])
    merged = torch.stack([p[:, 0], p[:, 1] + p[:, 3:].sum(1), p[:, 2]], 1)
    distilled = (teacher * (teacher / merged).log()).sum(1)
    assert cl.loss(y).item() == pytest.approx(((distilled * (y == 1)).mean() - labelled.log().mean()).item(), rel=1e-5)
    with pytest.raises(DenseCLError, match=r"cl\.loss"):
        cl.penalty()
    assert cl.penalty(allow_background_shift=True).item() == pytest.approx(distilled.mean().item(), rel=1e-5)
    cl.consolidate()
    cl(x)
    assert abs(cl.penalty()) < 1e-6


@pytest.mark.parametrize("labels", [[1, 3, 4], [0, 1, 3]])
def test_a_criterion_allows_for_background_shift_as_the_usual_loss_does(labels):
    cl, y = consolidated(heads={"old": Head("head", background=1)}), torch.tensor(labels)[masks()]
    cl.add_classes("old", 2)
    disturb(cl, 0.5)
    cl(images())
    one_hot = F.one_hot(y, 5).movedim(-1, 1).float()
    losses = [cl.loss(y), *(cl.loss(target, criterion=F.cross_entropy) for target in (y, one_hot))]
    slopes = [torch.autograd.grad(each, cl.model.head.weight, retain_graph=True) for each in losses]
    torch.testing.assert_close((losses[1:], slopes[1:]), ([losses[0]] * 2, [slopes[0]] * 2))


def test_monais_dice_does_not_erase_old_classes_that_are_labelled_as_background():
    from monai.losses import DiceLoss

    dice, y = DiceLoss(to_onehot_y=True, softmax=True), 3 * masks(classes=2)[:, None]
    cl = consolidated(["l2"], heads={"old": Head("head", background=0)})
    cl.add_classes("old", 1)
    p = cl(images())["old"].double().softmax(1)
    merged = torch.stack([p[:, :3].sum(1), 0 * p[:, 1], 0 * p[:, 2], p[:, 3]], 1)
    assert cl.loss(y, criterion=dice).item() == pytest.approx(DiceLoss(to_onehot_y=True)(merged, y).item(), abs=1e-5)
    assert cl.report().gradient["supervised"] > 0
    with pytest.raises(DenseCLError, match="scalar"):
        cl.loss(y, criterion=lambda logits, target: logits)


def test_evaluate_reports_dice():
    (cl, _), x, y = forward("segmentation", 3), images(), masks()
    guess = cl.eval()(x)["old"].argmax(1)
    wanted = [
        2 * ((guess == each) & (y == each)).sum() / ((guess == each).sum() + (y == each).sum()) for each in range(3)
    ]
    scores = densecl.evaluate(cl, {"old": [(x[:1], y[:1]), (x[1:], y[1:])]})["old"]
    assert [*scores["Dice"], scores["mDice"]] == pytest.approx(list(map(float, [*wanted, sum(wanted) / 3])))
