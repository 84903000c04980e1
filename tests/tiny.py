"""A tiny user-written network, and helpers that the tests share."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import densecl

HEADS = {"old": "head"}
BOTH = ("distill", "ewc")
STRENGTH = 2000  # of ewc, by default


class Net(nn.Module):
    def __init__(self, classes=3, head=None):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())
        self.head = head if head is not None else nn.Conv2d(4, classes, 1)

    def forward(self, x):
        return self.head(self.body(x))


class Viewing(Net):
    """Fails on channels-last input."""

    def forward(self, x):
        features = self.body(x)
        return self.head(features.view(len(x), -1).view(features.shape))


def with_slow(cases, slow):
    """All the `cases`, with those in `slow` marked as such."""
    assert set(slow) <= set(cases)
    return [pytest.param(each, marks=pytest.mark.slow) if each in slow else each for each in cases]


def images(count=4, height=6, width=5, dtype=torch.float32):
    return torch.randn(count, 3, height, width, dtype=dtype)


def masks(count=4, classes=3, height=6, width=5):
    return torch.randint(classes, (count, height, width))


def consolidated(regularizers=BOTH, model=None, heads=HEADS, **options):
    model = model if model is not None else Net()
    cl = densecl.wrap(model, heads, regularizers, **options)
    cl.consolidate([images(dtype=next(model.parameters()).dtype)])
    return cl


@torch.no_grad()
def disturb(module, size=0.05, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter)


def train(cl, optimizer, x, target, steps=2):
    for _ in range(steps):
        cl(x)
        loss = cl.loss(target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def weights(cl):
    return {name: parameter.detach().double().clone() for name, parameter in cl.named_parameters()}


def quadratic(cl, tasks, strength):
    """The float64 value and gradient of strength · Σ_tasks Σ F (θ − θ_t)², from (importance, anchor) pairs."""
    now = weights(cl)
    value, gradient = 0.0, {name: torch.zeros_like(weight) for name, weight in now.items()}
    for importance, anchor in tasks:
        for name, values in importance.items():
            offset = now[name] - anchor[name]
            value += strength * float((values.double() * offset**2).sum())
            gradient[name] += 2 * strength * values.double() * offset
    return value, gradient


def assert_gradients(cl, wanted, scale=1.0, tolerance=1e-4):
    for name, parameter in cl.named_parameters():
        found = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        assert_near(found, scale * wanted[name], tolerance)


def assert_near(found, wanted, tolerance=1e-4):
    """Close relative to the largest wanted value."""
    wanted = wanted.detach().double().cpu()
    bound = tolerance * float(wanted.abs().max())
    torch.testing.assert_close(found.detach().double().cpu(), wanted, rtol=0, atol=bound)


def kl(student, teacher, temperature=1.0):
    """Each pixel's float64 KL(teacher ‖ student) · T²."""
    p, q = (F.softmax(logits.double() / temperature, 1) for logits in (teacher, student))
    return temperature**2 * (torch.xlogy(p, p) - torch.xlogy(p, q)).sum(1)


def distilled(cl):
    """The last distillation term, without its strength."""
    return cl.terms["distill"].item() / cl.regularizers["distill"].strength


def observable(cl):
    """All that a pass without side effects must leave as it is."""
    return copy.deepcopy(
        {
            "buffers": {name: buffer.tolist() for name, buffer in cl.named_buffers()},
            "gradients": [None if p.grad is None else p.grad.sum().item() for p in cl.parameters()],
            "flags": [module.training for module in cl.modules()],
            "trainable": [parameter.requires_grad for parameter in cl.parameters()],
            "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]),
        }
    )


def assert_same_state(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert torch.equal(tensor, second[name]), name


def state_of(cl):
    return copy.deepcopy(cl.state_dict())


def prediction(returned):
    return returned["out"] if isinstance(returned, dict) else returned[0] if isinstance(returned, tuple) else returned
