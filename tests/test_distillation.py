"""The fused divergence and the `distill` plugin against float64 references."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import densecl
from densecl import Head
from tiny import Net, assert_near, consolidated, disturb, images, kl

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "first channels": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "cropped": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
}


def bernoulli_kl(student, teacher, temperature=1.0):
    pairs = [torch.stack([logits, torch.zeros_like(logits)], 1) for logits in (student, teacher)]
    return kl(*pairs, temperature).sum(1)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 160)).flatmap(
        lambda start: st.lists(st.integers(1, 40), max_size=2).map(lambda rest: (*start, *rest))
    ),
    layouts=st.tuples(st.sampled_from(list(LAYOUTS)), st.sampled_from(list(LAYOUTS))),
    temperature=st.sampled_from([0.5, 1.0, 4.0]),
    scale=st.sampled_from([1.0, 0.3]),
    masked=st.booleans(),
)
@pytest.mark.parametrize(
    ("multilabel", "dtype"), [(False, torch.float32), (False, torch.float64), (True, torch.float32)]
)
def test_value_and_gradient(shape, layouts, temperature, scale, masked, multilabel, dtype):
    torch.manual_seed(0)
    student, teacher = (4 * torch.randn(2, *shape, dtype=dtype)).unbind()
    student.requires_grad_()
    valid = torch.rand(shape[:1] + shape[2:]) > 0.3 if masked else None
    pixels = (bernoulli_kl if multilabel else kl)(student, teacher, temperature)
    wanted = (pixels * valid).sum() / valid.sum().clamp_min(1) if masked else pixels.mean()
    ours, theirs = LAYOUTS[layouts[0]](student), LAYOUTS[layouts[1]](teacher)
    found = densecl.kl_divergence(ours, theirs, temperature=temperature, multilabel=multilabel, valid=valid)
    assert found.item() == pytest.approx(wanted.item(), rel=2e-5, abs=1e-6)
    (gradient,) = torch.autograd.grad(scale * wanted, student)
    for _ in range(2):  # the second time, the gradient written early is gone
        (ours,) = torch.autograd.grad(scale * found, student, retain_graph=True)
        torch.testing.assert_close(ours, gradient, rtol=1e-4, atol=1e-6 * temperature / pixels.numel())


def test_large_inputs_and_half_precision(device):
    student, teacher = torch.randn(2, 2, 21, 200, 160, device=device).bfloat16().unbind()
    found, wanted = densecl.kl_divergence(student.requires_grad_(), teacher), kl(student, teacher).mean()
    assert found.dtype == torch.float32
    assert_near(found, wanted, 1e-5)
    assert_near(*(torch.autograd.grad(value, student)[0] for value in (found, wanted)), 1e-2)


def test_extreme_logits_stay_finite_and_nan_stays_nan(device):
    student = torch.tensor([[-1e4, 1e4, 0.0]], device=device, requires_grad=True)
    teacher = torch.tensor([[1e4, -1e4, -torch.inf]], device=device)
    value = densecl.kl_divergence(student, teacher)
    value.backward()
    assert value.item() == pytest.approx(2e4)
    assert student.grad[0].tolist() == pytest.approx([-1, 1, 0])
    for pair in [(student * torch.nan, teacher), (student, teacher * torch.nan)]:
        assert densecl.kl_divergence(*pair).isnan()


def test_second_derivatives():
    student, teacher = torch.randn(2, 2, 3, 2, 2, dtype=torch.float64).unbind()
    assert torch.autograd.gradgradcheck(
        lambda x: densecl.kl_divergence(x, teacher, temperature=2), [student.requires_grad_()]
    )


def test_shapes_that_differ_are_refused():
    with pytest.raises(densecl.DenseCLError, match="one shape"):
        densecl.kl_divergence(torch.randn(2, 3, 4), torch.randn(2, 4, 4))


def relative(student, teacher):
    return (student.double() - teacher) / teacher.double().std(correction=0)


@pytest.mark.parametrize(
    ("kind", "channels", "options", "reference"),
    [
        ("segmentation", 3, {}, lambda s, t: kl(s, t).mean()),
        ("segmentation", 3, {"temperature": 2, "strength": 3}, lambda s, t: 3 * kl(s, t, 2).mean()),
        ("segmentation", 3, {"reduction": "sum"}, lambda s, t: kl(s, t).sum() / len(s)),
        ("multilabel", 1, {}, lambda s, t: bernoulli_kl(s, t).mean()),
        ("regression", 1, {}, lambda s, t: relative(s, t).square().mean() / 2),
        ("regression", 2, {"regression": "l1"}, lambda s, t: relative(s, t).abs().sum(1).mean()),
    ],
)
def test_distill(kind, channels, options, reference):
    cl, x = (
        consolidated({"distill": {"strength": 1} | options}, Net(channels), {"old": Head("head", kind=kind)}),
        images(),
    )
    teacher = cl(x)["old"].detach()
    disturb(cl, 0.2)
    wanted, found = reference(cl(x)["old"], teacher), cl.penalty()
    assert_near(found, wanted)
    gradients = (torch.autograd.grad(value, cl.model.body[0].weight, retain_graph=True)[0] for value in (found, wanted))
    assert_near(*gradients)


def test_a_constant_regression_teacher_gives_a_finite_term():
    model = Net(1)
    model.head.weight.data.zero_()
    cl = consolidated({"distill": {"strength": 1}}, model, {"old": Head("head", kind="regression")})
    model.head.bias.data *= 1.5
    cl(images())
    assert cl.penalty().item() == pytest.approx(0.5**2 / 2, rel=1e-4)
