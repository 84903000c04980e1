"""Three tasks in a row, which every training stack must take to the same weights as the plain loop."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import densecl
from densecl.testing import batches


class Model(nn.Module):
    reentrant = None  # whether and how to checkpoint activations

    def __init__(self, unused=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.BatchNorm2d(5), nn.Tanh())
        self.body = nn.Sequential(nn.Conv2d(5, 5, 1), nn.Tanh())
        self.head = nn.Sequential(nn.Conv2d(5, 3, 1, stride=2), nn.Upsample(scale_factor=2))
        self.spare = nn.Conv2d(2, 2, 1) if unused else None

    def forward(self, x):
        x = self.stem(x)
        return self.head(
            self.body(x) if self.reentrant is None else checkpoint(self.body, x, use_reentrant=self.reentrant)
        )


class Plain:
    """Other stacks change some of these steps."""

    unused, grows, ranks, rank = False, True, 1, 0

    def before_wrap(self, model):
        return model

    def prepare(self, cl):
        return cl

    def loader(self, data):
        return data

    def optimizer(self, cl):
        return torch.optim.SGD(cl.parameters(), 0.03, momentum=0.5)

    def step(self, cl, module, optimizer, x, y):
        module(x.chunk(self.ranks)[self.rank])
        cl.loss(y.chunk(self.ranks)[self.rank]).backward()
        optimizer.step()

    def train(self, cl, module, data):
        optimizer = self.optimizer(cl)
        cl.attach(optimizer)
        for x, y in 2 * data:
            optimizer.zero_grad()
            self.step(cl, module, optimizer, x, y)

    def wrap(self, name):
        torch.manual_seed(0)
        model = self.before_wrap(Model(self.unused))
        return densecl.wrap(model, {"old": densecl.Head("head", background=0)}, name, trained=False)

    def live(self, name):
        cl = self.wrap(name)
        module = self.prepare(cl)
        cl.eval()  # live statistics depend on how a batch is split
        self.train(cl, module, data := batches("segmentation", 1))
        cl.train().consolidate(self.loader(data))
        torch.manual_seed(self.rank)  # ranks often start a new head from different seeds
        cl.add_head("depth", 1, "regression")
        self.train(cl, module, data := batches("regression", 2))
        torch.manual_seed(self.rank)
        cl.consolidate(self.loader(data))
        if self.grows:
            cl.add_classes("old", 1)
            del module
            module = self.prepare(cl)
        self.train(cl, module, batches("segmentation", 3, [0, 3] if self.grows else [1, 2]))
        return cl


def outcome(cl):
    found = dict(cl.named_parameters())
    for name, regularizer in cl.regularizers.items():
        found |= {f"{name}: {key}": values for key, values in getattr(regularizer, "importance", {}).items()}
    return {name: getattr(each, "full_tensor", each.clone)().detach() for name, each in found.items()}


def assert_same(found, wanted, tolerance=1e-4):
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        error = (found[name] - values).abs().max() / values.abs().max().clamp_min(1e-2)
        assert error <= tolerance, f"{name} is off by {error:.1e}"
