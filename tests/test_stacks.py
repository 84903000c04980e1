"""DistributedDataParallel and torch.compile."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import densecl
from tiny import HEADS, Net, consolidated, disturb, images, masks, weights


def problem():
    torch.manual_seed(0)
    cl = consolidated()
    cl.add_head("new", 3)
    return cl, images(), masks()


def fit(cl, module, x, y):
    optimizer = torch.optim.SGD(cl.parameters(), 0.05, momentum=0.9)
    for _ in range(4):
        module(x)
        loss = cl.loss(y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return weights(cl)


def on_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    for whole in (True, False):
        cl, x, y = problem()
        disturb(cl.added, rank)  # ranks often start a new head from different seeds
        module = DistributedDataParallel(cl if whole else cl.model)
        torch.save(fit(cl, module, x.chunk(2)[rank], y.chunk(2)[rank]), folder / f"{rank}-{whole}.pt")
    dist.destroy_process_group()


def test_ddp_around_the_learner_or_the_model_matches_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    torch.multiprocessing.spawn(on_rank, (tmp_path,), nprocs=2)
    cl, x, y = problem()
    wanted = fit(cl, cl, x, y)
    results = list(tmp_path.glob("*.pt"))
    assert len(results) == 4
    for path in results:
        torch.testing.assert_close(torch.load(path), wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize("whole", [True, False])
def test_compiling_after_wrap_gives_the_same_weights(whole):
    torch.compiler.reset()
    cl, x, y = problem()
    found = fit(cl, torch.compile(cl if whole else cl.model, backend="aot_eager"), x, y)
    cl, x, y = problem()
    torch.testing.assert_close(found, fit(cl, cl, x, y), rtol=0, atol=1e-5)


def test_a_model_that_was_compiled_and_run_before_sees_each_change():
    model, x = Net().eval(), images()
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x)
    cl = densecl.wrap(model.train(), HEADS)
    for change in (lambda: None, lambda: cl.consolidate([x]), lambda: cl.add_head("new", 3)):
        change()
        disturb(cl)
        losses = []
        for module in (compiled, model):
            module(x)
            losses.append(cl.loss(torch.zeros(4, 6, 5)))
        torch.testing.assert_close(*losses)
    assert model.body[1].num_batches_tracked == 2
