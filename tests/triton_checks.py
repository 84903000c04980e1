"""The Triton kernels against float64 references, on a GPU or, run by test_triton.py, in the interpreter."""

import pytest
import torch

from densecl._kernels import Term, cuda
from tiny import assert_near, kl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float64: 1e-12}


def term(shape, dtype, layout=torch.contiguous_format, uniform=False):
    weight = torch.randn(shape, device=DEVICE).to(dtype, memory_format=layout)
    importance, anchor = (torch.rand_like(weight, dtype=torch.promote_types(dtype, torch.float32)) for _ in range(2))
    return Term(weight, None if uniform else importance, anchor)


@pytest.mark.parametrize("dtypes", [[dtype] for dtype in TOLERANCES] + [list(TOLERANCES)])
def test_quadratic(dtypes):
    terms = [
        each
        for dtype in dtypes
        for each in (
            term((), dtype),
            term((cuda.BLOCK,), dtype, uniform=True),
            term((7, 33, 5, 9), dtype, torch.channels_last),
        )
    ]
    kernel = cuda.Quadratic(terms)
    offsets = [each.weight.double() - each.anchor for each in terms]
    pulls = [
        offset * (1 if each.importance is None else each.importance)
        for each, offset in zip(terms, offsets, strict=True)
    ]
    value = sum((pull * offset).sum() for pull, offset in zip(pulls, offsets, strict=True))
    assert_near(kernel.value(), value, 1e-12 if dtypes == [torch.float64] else 1e-5)
    for parity in (0, 1):
        add = [index % 2 == parity for index in range(len(terms))]
        outputs = [
            torch.full_like(each.weight, 2 if adding else torch.nan) for each, adding in zip(terms, add, strict=True)
        ]
        kernel.gradient(outputs, add, torch.tensor(3.0, device=DEVICE))
        for output, adding, pull in zip(outputs, add, pulls, strict=True):
            assert_near(output, 2 * adding + 3 * pull, TOLERANCES[output.dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("shape", "weighted"), [((2, 21, 300), False), ((1, 151, 37), True), ((3, 2, 1), True)])
def test_divergence(shape, weighted, dtype):
    student, teacher = (3 * torch.randn(2, *shape, device=DEVICE)).to(dtype).unbind()
    teacher = teacher.mT.contiguous().mT
    teacher[0, 0, 0] = -torch.inf
    weights = torch.rand(shape[::2], device=DEVICE) if weighted else None
    reference = student.double().requires_grad_()
    wanted = (kl(reference, teacher, 2.0) / 4 * (weights if weighted else 1)).sum()
    gradient = torch.empty_like(student)
    assert_near(cuda.softmax_divergence(student, teacher, weights, 2.0, None, 1.0), wanted, 1e-5)
    cuda.softmax_divergence(student, teacher, weights, 2.0, gradient, torch.tensor(0.5, device=DEVICE))
    assert_near(gradient, torch.autograd.grad(wanted, reference)[0], max(1e-6, TOLERANCES[dtype]))
