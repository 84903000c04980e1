"""The suite that plugin authors import, on every installed regularizer."""

import pytest
import torch

import densecl
from densecl import testing


@pytest.mark.parametrize("check", testing.CHECKS)
@pytest.mark.parametrize("name", densecl.regularizers())
def test_conforms(name, check):
    check(name)


class Idle(densecl.Regularizer):
    def penalty(self):
        return torch.zeros(())


class Noisy(densecl.Regularizer):
    def penalty(self):
        return torch.rand(())


class Forgetful(densecl.Regularizer):
    def task_end(self, task):
        self.held = [weight.detach().clone() for weight in self.network.shared_parameters().values()]

    def penalty(self):
        pairs = zip(self.network.shared_parameters().values(), getattr(self, "held", []), strict=False)
        return sum(((now - then).square().sum() for now, then in pairs), torch.zeros(()))


@pytest.mark.parametrize(
    ("faulty", "check"),
    [(Idle, testing.has_an_effect), (Noisy, testing.no_side_effects), (Forgetful, testing.save_and_resume)],
)
def test_the_suite_finds_faults(faulty, check):
    with pytest.raises(AssertionError):
        check(faulty)
