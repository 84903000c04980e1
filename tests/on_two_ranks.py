"""Run by torchrun. Each rank first takes the plain loop alone, and then expects the same of every stack."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import densecl
from densecl.testing import batches
from densecl_adapters import FCN8s
from life import Plain, assert_same, outcome

NAMES = [*densecl.regularizers(), ("distill", "ewc"), (), ...]


class Alone(Plain):
    def __init__(self, unused, grows):
        self.unused, self.grows = unused, grows


class DDP(Plain):
    ranks = 2

    def __init__(self, around, unused):
        self.around, self.unused, self.rank = around, unused, int(os.environ["RANK"])

    def prepare(self, cl):
        return DistributedDataParallel(cl if self.around == "learner" else cl.model, find_unused_parameters=self.unused)

    def loader(self, data):
        if self.around == "learner":  # every rank is given everything
            return data
        dataset = TensorDataset(*map(torch.cat, zip(*data, strict=True)))
        return DataLoader(dataset, 3, sampler=DistributedSampler(dataset))


class FSDP(DDP):
    grows = False

    def shard(self, model, root):
        mesh = init_device_mesh("cpu", (2,))
        for module in (model.stem, model.head, root):
            fully_shard(module, mesh=mesh)
        return root

    def before_wrap(self, model):
        return self.shard(model, model) if self.around == "model" else model

    def prepare(self, cl):
        return cl if self.around == "model" else self.shard(cl.model, cl)


def same_as_alone(stack, name, wanted):
    found = outcome(stack.live(name))
    assert_same(found, wanted[name, stack.unused, stack.grows], 1e-4)
    both = [None, None]
    dist.all_gather_object(both, found)
    assert_same(*both, 0)


def sharded_state_saves_and_loads(folder):
    names, stack = ("distill", "ewc", "si", "rwalk"), FSDP("model", False)
    cl = stack.live(names)
    for name in names[1:]:
        for state in (cl.regularizers[name].importance, cl.regularizers[name].quadratic.anchor):
            assert all(isinstance(each, DTensor) and each.placements[0].is_shard() for each in state.values())
    cl.save(folder / "sharded.safetensors")
    resumed, unsharded, data = stack.wrap(names), Plain().wrap(names), batches("segmentation", 4)
    for each in (resumed, unsharded):
        each.load(folder / "sharded.safetensors")
    assert_same(outcome(unsharded), outcome(cl), 0)
    for each in (cl, resumed):
        stack.train(each, each, data)
    assert_same(outcome(resumed), outcome(cl), 0)
    x = data[0][0]
    torch.testing.assert_close(cl.unwrap("depth")(x), cl.eval()(x)["depth"])
    assert cl.report().drift and "MB" not in repr(cl)
    with pytest.raises(densecl.DenseCLError, match="before fully_shard"):
        cl.add_classes("old", 1)


def refusals_and_evaluation():
    for name in ("gem", "agem", "gss"):
        with pytest.raises(densecl.DenseCLError, match=f"'{name}'.*FSDP"):
            FSDP("model", False).live(name)
    stack, data = DDP("model", False), batches("segmentation", 1)
    cl = stack.wrap("ewc")
    assert densecl.evaluate(cl, {"old": stack.loader(data)}) == densecl.evaluate(cl, {"old": data})
    module = stack.prepare(cl)
    cl.add_classes("old", 1)
    with pytest.raises(densecl.DenseCLError, match="Apply it again"):
        module(data[0][0])
    cl = stack.wrap("ewc")
    cl.model.body[0].bias.data += dist.get_rank()
    with pytest.raises(densecl.DenseCLError, match="different weights"):
        cl.consolidate(data)


def live_statistics_and_ddp_before_wrap():
    class Before(DDP):
        grows = False

        def before_wrap(self, model):
            return DistributedDataParallel(model)

        def prepare(self, cl):
            return cl

        def train(self, cl, module, data):
            super().train(cl.train(), module, data)

    cl = Before("model", False).live(("replay", "ewc", "distill"))
    both = [None, None]
    dist.all_gather_object(
        both, {name: each.float() for name, each in cl.state_dict().items() if "manifest" not in name}
    )
    assert_same(*both, 0)


def a_real_network_with_a_side_branch():
    x, y = torch.randn(2, 2, 3, 64, 64)[dist.get_rank()], torch.zeros(2, 64, 64)
    for sharded in (False, True):
        torch.manual_seed(0)
        model = FCN8s(3, False, 1 / 8) if sharded else smp.PSPNet("tu-resnet10t", encoder_weights=None, classes=3)
        if sharded:
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
        cl = densecl.wrap(model, regularizers=("distill", "ewc", "l2", "replay"))
        module = cl.model if sharded else DistributedDataParallel(model, find_unused_parameters=True)
        for head in ("second", "third"):
            cl.consolidate([(x, y)])
            cl.add_head(head, 2)
            Plain().train(cl, module, [(x, y)])
        both = [None, None]
        dist.all_gather_object(both, outcome(cl))
        assert_same(*both, 0)
        assert both[0]["added.third.offset.weight"].all()


def the_penalty_may_come_before_the_forward_pass():
    def gradients(stack, name, first):
        cl, data = stack.wrap(name), batches("segmentation", 1)
        module = stack.prepare(cl)
        cl.eval().consolidate(data)
        with torch.no_grad():
            for each in cl.parameters():
                each.mul_(1.1)
        for number, (x, y) in enumerate(2 * data[:1]):
            with module.no_sync() if type(stack) is DDP and not number else contextlib.nullcontext():
                early = cl.penalty() if first else 0
                scores = module(x.chunk(2)[stack.rank])
                scores = scores["old"] if isinstance(scores, dict) else scores
                loss = densecl.supervised_loss(cl.heads["old"], scores, y.chunk(2)[stack.rank])
                (loss + (early if first else cl.penalty())).backward()
        return {name: getattr(each.grad, "full_tensor", each.grad.clone)() for name, each in cl.named_parameters()}

    for stack in (DDP("model", False), FSDP("model", False)):
        for name in ("ewc", ...):
            assert_same(gradients(stack, name, first=True), gradients(stack, name, first=False))


def pairs(every):
    """Stacks with methods. Unless `every` pair is wanted, each method gets one DDP and one FSDP stack, in turn."""
    whole = [DDP("learner", False), DDP("learner", True), DDP("model", False), DDP("model", True)]
    sharded = [FSDP("model", True), FSDP("learner", False)]
    for number, name in enumerate(NAMES):
        for stacks in [whole] if name in ("gem", "agem", "gss") else [whole, sharded]:
            yield from ((each, name) for each in (stacks if every else [stacks[number % len(stacks)]]))


def main(folder, every):
    torch.set_default_dtype(torch.float64)  # or rounding would decide on which side of a kink some pixel falls
    chosen = list(pairs(every))
    settings = dict.fromkeys((name, stack.unused, stack.grows) for stack, name in chosen)
    wanted = {(name, *each): outcome(Alone(*each).live(name)) for name, *each in settings}
    dist.init_process_group("gloo")
    failures = []
    for stack, name in chosen:
        try:
            same_as_alone(stack, name, wanted)
        except AssertionError as error:  # both ranks raise it, so they can go on
            failures.append(f"{type(stack).__name__} {vars(stack)} {name}: {error}")
    assert not failures, "\n".join(failures)
    torch.set_default_dtype(torch.float32)
    sharded_state_saves_and_loads(folder)
    refusals_and_evaluation()
    the_penalty_may_come_before_the_forward_pass()
    live_statistics_and_ddp_before_wrap()
    a_real_network_with_a_side_branch()
    dist.destroy_process_group()
    (folder / f"passed-{os.environ['RANK']}").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "all")
