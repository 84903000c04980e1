"""Protection is never off in silence, and densecl leaves the rest of the process alone."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import DataLoader, TensorDataset

import densecl
from densecl import DenseCLError, Head, testing
from tiny import (
    HEADS,
    Net,
    assert_near,
    assert_same_state,
    consolidated,
    disturb,
    images,
    masks,
    state_of,
    train,
    weights,
)


def test_a_new_head_without_consolidate_is_an_error_unless_the_model_is_untrained():
    for trained in (False, True):
        cl = densecl.wrap(Net(), HEADS, trained=trained)
        cl.add_head("new", 3)
        optimizer, before = torch.optim.Adam(cl.parameters()), weights(cl)
        if not trained:
            train(cl, optimizer, images(), masks())
    with pytest.raises(DenseCLError, match=r"cl\.consolidate.*trained=False"):
        train(cl, optimizer, images(), masks())
    assert_same_state(weights(cl), before)


def test_training_the_only_head_before_consolidate_is_pointed_out():
    cl = densecl.wrap(Net(), HEADS)
    with pytest.warns(UserWarning, match="protects nothing"):
        train(cl, torch.optim.Adam(cl.parameters()), images(), masks())


def test_wrapping_a_protected_model_again_is_an_error_until_it_is_protected_again():
    first = consolidated()
    state, second = state_of(first), densecl.wrap(first.model, HEADS)
    with pytest.raises(DenseCLError, match="wrapped again"):
        train(second, torch.optim.Adam(second.parameters()), images(), masks())
    second.load_state_dict(state)
    train(second, torch.optim.Adam(second.parameters()), images(), masks())


@pytest.mark.filterwarnings("ignore:This step's loss")
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("mistake", [lambda cl: 0, lambda cl: cl.penalty().item()])
def test_a_penalty_that_is_left_out_is_made_up_for(mistake, scaled):
    results = []
    for penalty in (densecl.Learner.penalty, mistake):
        torch.manual_seed(0)
        cl, x, y = consolidated({"distill": {}, "ewc": {"strength": 5}}), images(), masks()
        cl.add_head("new", 3)
        optimizer, scaler = (
            torch.optim.SGD(cl.parameters(), 0.1, fused=True),
            torch.amp.GradScaler("cpu", enabled=scaled),
        )
        for _ in range(5):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(cl(x)["new"], y) + penalty(cl)).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(weights(cl))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


def test_a_penalty_that_cannot_be_made_up_for_is_an_error():
    cl = consolidated(heads={"old": Head("head", background=0)})
    cl.add_classes("old", 1)
    F.cross_entropy(cl(images())["old"], masks()).backward()
    with pytest.raises(DenseCLError, match=r"Add cl\.penalty"):
        torch.optim.Adam(cl.parameters()).step()


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.other = nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1))

    def forward(self, x):
        features = self.body(x)
        return self.head(features), self.other(features)


def test_update_bn_refreshes_only_the_statistics_of_heads_that_are_still_learning():
    model = TwoHeads()
    model(3 * images() + 2)
    cl = densecl.wrap(model, {"old": "head", "other": "other"})
    cl.consolidate([images()], "old")
    cl.add_head("new", 2, like="other")
    before = state_of(model.body)
    for learner in (cl, AveragedModel(cl).module):
        update_bn([images()] * 3, learner)
        assert_same_state(learner.model.body.state_dict(), before)
        assert learner.model.other[0].num_batches_tracked == learner.added["new"][0].num_batches_tracked == 3
    update_bn([images()], plain := copy.deepcopy(model))
    assert not torch.equal(plain.body[1].running_mean, before["1.running_mean"])


@pytest.mark.parametrize("key", ["lr", "pace"])
def test_the_step_limit_holds_for_an_optimizer_of_ones_own(key):
    class Heavy(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                speed = self.state[weight]["speed"] = 0.9 * self.state[weight].get("speed", 0) + weight.grad
                weight -= self.defaults[key] * speed

    cl = consolidated({"ewc": {"strength": 1e7}})
    anchor = weights(cl)
    train(cl, Heavy(cl.parameters(), {key: 0.1}), images(), masks(), steps=60)
    assert max((each - anchor[name]).abs().max() for name, each in weights(cl).items()) < 0.05


@pytest.mark.parametrize("name", densecl.regularizers())
def test_a_moving_average_of_the_learner(name):
    cl = testing.consolidated(name)
    cl.add_head("new", 3, branch=False)
    average, mean = ModelEmaV3(cl, decay=0.5), AveragedModel(cl)
    wanted = cl.added["new"].weight.clone()
    for seed in range(6):  # the step's number gains a digit
        testing.train(cl, testing.batches("segmentation", seed))
        average.update(cl)
        mean.update_parameters(cl)
        wanted = (wanted + cl.added["new"].weight) / 2
    assert_near(average.module.added["new"].weight, wanted)
    testing.learner(name).load_state_dict(average.module.state_dict())
    assert torch.no_grad()(mean)(images())["new"].isfinite().all()


@pytest.mark.parametrize("hole", [0, 65535])
@pytest.mark.parametrize(("name", "options"), [("depth", {}), ("range", {"ignore_index": 0})])
def test_holes_mean_the_same_to_the_loss_and_to_the_score(name, options, hole):
    cl, x, depth = consolidated(()), images(), torch.randint(1, 9, (4, 6, 5))
    cl.add_head(name, 1, "regression", **options)
    target = torch.where(depth > 3, depth, hole).to(torch.uint16)
    error = (cl.eval()(x)[name][:, 0] - depth)[depth > 3].abs()
    assert cl.loss(target).item() == pytest.approx(error.mean().item())
    scores = densecl.evaluate(cl, {name: [(x, target)]})[name]
    assert scores["absolute error"] == pytest.approx(error.mean().item())
    assert scores["relative error"] == pytest.approx((error / depth[depth > 3]).mean().item())


def test_zeros_that_may_or_may_not_be_holes_must_be_declared():
    cl, x, height = consolidated(()), images(), masks().float()
    cl.add_head("height", 1, "regression")
    cl.add_head("real", 1, "regression", ignore_index=None)
    output = cl(x)["real"][:, 0]
    assert_near(cl.loss(height), F.l1_loss(output, height))
    for call in (lambda: cl.loss(height, "height"), lambda: densecl.evaluate(cl, {"height": [(x, height)]})):
        with pytest.raises(DenseCLError, match="ignore_index=0"):
            call()


def test_nan_is_named_and_does_not_replace_a_good_checkpoint(tmp_path):
    cl = consolidated()
    cl.save(tmp_path / "state")
    good = (tmp_path / "state").read_bytes()
    cl.model.head.bias.data[1] = torch.nan
    with pytest.raises(DenseCLError, match="NaN"):
        densecl.evaluate(cl, {"old": [(images(), masks())]})
    with pytest.raises(DenseCLError, match=r"model\.head\.bias holds NaN"):
        cl.save(tmp_path / "state")
    assert (tmp_path / "state").read_bytes() == good


class Doubling(DataLoader):
    def __iter__(self):
        return ([2 * x] for (x,) in super().__iter__())


@pytest.mark.parametrize(
    "loader",
    [lambda x: Doubling(TensorDataset(x), 2), lambda x: list((2 * x).split(1)), lambda x: DataLoader(2 * x, 4)],
)
def test_samples_come_from_all_of_a_sorted_source(loader):
    cl, seen = densecl.wrap(Net(), HEADS, {"ewc": {"samples": 3}}), []
    cl.model.register_forward_pre_hook(lambda module, args: seen.append(int(args[0].mean())))
    cl.consolidate(loader(torch.arange(11.0).view(-1, 1, 1, 1).expand(-1, 3, 4, 4)))
    assert seen == [0, 10, 20]


def test_two_learners_in_two_threads_and_a_third_that_draws_numbers():
    def prepared(seed):
        torch.manual_seed(seed)
        return densecl.wrap(Net(), HEADS), images(16), masks(16)

    def live(cl, x, y):
        for _ in range(3):
            cl.consolidate(x.split(2))
            train(cl, torch.optim.SGD(cl.parameters(), 0.05), x, y, steps=5)
        return cl.state_dict()

    def draw():
        return [(torch.rand(()).item(), random.random()) for _ in range(20000)]

    results = []
    live(*prepared(0))  # some libraries draw a number when they are imported
    for workers in (1, 3):
        jobs = [prepared(seed) for seed in (1, 2)]
        random.seed(0)
        with ThreadPoolExecutor(workers) as pool:
            results.append([each.result() for each in [*(pool.submit(live, *job) for job in jobs), pool.submit(draw)]])
    assert results[0].pop() == results[1].pop()
    for alone, together in zip(*results, strict=True):
        assert_same_state(alone, together)


def test_what_torch_compile_has_cached_for_another_model_stays():
    graphs, x = [], images()
    other = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    other(x)
    settings = torch._dynamo.config.get_config_copy()
    cl = consolidated()
    cl.add_head("new", 2)
    cl.load_state_dict(cl.state_dict())
    other(x)
    assert len(graphs) == 1
    assert torch._dynamo.config.get_config_copy() == settings


def test_a_store_is_not_reused_once_the_models_normalisation_has_changed(tmp_path):
    class Normalising(Net):
        def forward(self, x):
            return super().forward(x / self.deviation)

    def learner(deviation):
        torch.manual_seed(0)
        model = Normalising()
        model.deviation = deviation
        return consolidated(["distill"], model)

    x = images()
    learner(1.0).record([x], tmp_path)
    same, changed = learner(1.0), learner(0.5)
    disturb(same)
    assert same.record([x], tmp_path).verified
    responses = changed.record(path=tmp_path)
    changed(x)
    uses = changed.penalty, lambda: changed.record([x], tmp_path), lambda: densecl.WithResponses(x, responses, None)
    for use in uses:
        with pytest.raises(DenseCLError, match="Record into a new folder"):
            use()
