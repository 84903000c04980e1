"""Each method against its formula, worked out in float64 by plain loops."""

import copy
import itertools
import math

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import densecl
from densecl import DenseCLError, Head
from densecl_adapters import FCN8s
from densecl_plugins.regularizers.gem import multipliers
from tiny import HEADS, Net, assert_gradients, assert_near, consolidated, disturb, images, kl, masks, quadratic, weights

BACKGROUND = {"old": Head("head", background=0)}


def slopes(cl, loss, x, y):
    """Of `loss(logits, y)`, on a float64 copy that densecl has no hand in."""
    model = copy.deepcopy(cl.model).double().eval()
    found = torch.autograd.grad(loss(model(x.double()), y), list(model.parameters()))
    return {f"model.{name}": each for (name, _), each in zip(model.named_parameters(), found, strict=True)}


def flat(named):
    return torch.cat([each.flatten().double() for each in named.values()])


def walk(cl, optimizer, steps):
    """Trains, and gives each step's task gradient and displacement."""
    cl.eval().attach(optimizer)
    for _ in range(steps):
        x, y, before = images(), masks(), weights(cl)
        gradient = slopes(cl, F.cross_entropy, x, y)
        optimizer.zero_grad()
        cl(x)
        cl.loss(y).backward()
        optimizer.step()
        yield gradient, {name: now - before[name] for name, now in weights(cl).items()}


@pytest.mark.parametrize("others", [{}, {"l2": {"strength": 3}}])
@pytest.mark.parametrize(
    "create", [torch.optim.Adam, lambda each, rate: torch.optim.SGD(each, rate, 0.9, nesterov=True)]
)
def test_si_integrates_the_tasks_gradient_without_the_penalties(create, others):
    cl, wanted = densecl.wrap(Net(), HEADS, {"si": {"strength": 5}} | others), {}
    for _ in range(3):
        steps = list(walk(cl, create(cl.parameters(), 0.05), 8))
        for name in steps[0][0]:
            gain, moved = -sum(g[name] * d[name] for g, d in steps), sum(d[name] for _, d in steps)
            wanted[name] = wanted.get(name, 0) + gain.clamp_min(0) / (moved**2 + 1e-3)
        cl.consolidate()
        assert_near(
            flat({name: cl.regularizers["si"].importance.get(name, 0 * wanted[name]) for name in wanted}),
            flat(wanted),
            1e-3,
        )
    anchor = weights(cl)
    disturb(cl)
    cl.penalty()
    assert cl.terms["si"].item() == pytest.approx(quadratic(cl, [(wanted, anchor)], 5)[0], rel=1e-3)


def test_rwalk():
    cl, fisher, earlier = densecl.wrap(Net(), HEADS, {"rwalk": {"interval": 3}}), 0, None
    for _ in range(3):
        score, steps = 0, [tuple(map(flat, step)) for step in walk(cl, torch.optim.Adam(cl.parameters(), 0.05), 7)]
        for chunk in (steps[:3], steps[3:6], steps[6:]):
            for gradient, _ in chunk:
                fisher = 0.9 * fisher + 0.1 * gradient**2
            score += -sum(g * d for g, d in chunk) / (fisher * sum(d for _, d in chunk) ** 2 / 2 + 1e-3)
        score = score.clamp_min(0) / score.max()
        earlier = score if earlier is None else (earlier + score) / 2
        cl.consolidate()
        found = cl.regularizers["rwalk"].importance
        assert_near(flat({name: found[name] for name in weights(cl)}), fisher / fisher.max() + earlier, 2e-3)


@pytest.mark.parametrize("name", ["si", "rwalk"])
def test_a_task_that_was_not_watched_is_refused(name):
    with pytest.raises(DenseCLError, match="trained already, use 'ewc' or 'mas'"):
        consolidated([name])


def test_a_new_optimizer_must_be_attached_too():
    cl = densecl.wrap(Net(), HEADS, "si")
    first, second = (torch.optim.SGD(cl.parameters(), 0.1) for _ in range(2))
    cl.attach(first)
    with pytest.raises(DenseCLError, match="attach"):
        second.step()


def test_mas():
    cl, wanted = densecl.wrap(Net(), HEADS, {"mas": {"strength": 2}}), {}
    for x in (images(3), images(5)):
        disturb(cl)
        for image in x.split(1):
            for name, each in slopes(cl, lambda logits, _: logits.square().mean(), image, None).items():
                wanted[name] = wanted.get(name, 0) + each.abs() / len(x)
        cl.consolidate([x])
    anchor = weights(cl)
    disturb(cl, seed=2)
    cl.penalty().backward()
    assert_gradients(cl, quadratic(cl, [(wanted, anchor)], 2)[1])


def stored(count=4):
    return images(count).half().float(), masks(count)


def test_replay_is_the_mean_loss_of_its_images_on_their_own_heads():
    (x, y), indoor = stored(), images(2, 8, 7).half().float()
    depth = (40000 + 10000 * torch.rand(2, 8, 7)).round()
    depth[0, :4] = 65535
    cl = densecl.wrap(Net(), HEADS, {"replay": {"strength": 2}})
    cl.consolidate([(x, y)])
    cl.add_head("depth", 1, "regression", ignore_index=65535)
    disturb(cl)
    cl.consolidate([(indoor, depth)])
    errors = (cl(indoor)["depth"][:, 0].double() - depth).abs()
    wanted = 4 * F.cross_entropy(cl(x)["old"].double(), y) + errors[0, 4:].mean() + errors[1].mean()
    assert cl.penalty().item() == pytest.approx(2 * wanted.item() / 6, rel=1e-3)
    sizes = {
        each.head: [part.values.element_size() for part in each.tensors]
        for each in cl.regularizers["replay"].memory.examples
    }
    assert sizes == {"old": [2, 1], "depth": [2, 2]}


def test_replayed_background_may_be_any_later_class():
    cl, (x, y) = densecl.wrap(Net(), BACKGROUND, "replay"), stored()
    cl.consolidate([(x, y)])
    cl.add_classes("old", 2)
    disturb(cl)
    p = cl(x)["old"].double().softmax(1)
    labelled = p.gather(1, y[:, None])[:, 0] + (y == 0) * p[:, 3:].sum(1)
    assert cl.penalty(allow_background_shift=True).item() == pytest.approx(-labelled.log().mean().item(), rel=1e-5)


def test_the_memory_keeps_its_budget_rare_classes_and_every_task_whatever_the_order():
    x, y = images(200), torch.zeros(200, 6, 5, dtype=torch.long)
    y[:100, 0], y[[7, 150], 1, 1], kept = 1, 2, []
    for order in (torch.arange(200), torch.randperm(200)):
        cl = densecl.wrap(Net(), HEADS, {"replay": {"capacity": 10}})
        cl.consolidate(zip(x[order].split(7), y[order].split(7), strict=True))
        memory = cl.regularizers["replay"].memory
        assert len(memory) == 10 and sum(2 in each.classes for each in memory.examples) == 2
        kept.append([each.key for each in memory.examples])
    assert kept[0] == kept[1]
    cl.add_head("new", 3)
    disturb(cl)
    cl.consolidate([stored(50)])
    assert sorted(each.task for each in memory.examples) == [0] * 5 + [1] * 5


def test_the_memory_takes_keyword_inputs_and_needs_labels(tmp_path):
    class Two(Net):
        def forward(self, x, *, shift, scale=1):
            return super().forward(x * scale + shift)

    cl, fresh = (densecl.wrap(Two(), HEADS, "replay") for _ in range(2))
    (x, y), shift = stored(), torch.tensor(0.5)
    with pytest.raises(DenseCLError, match="no target"):
        cl.consolidate([({"x": x, "shift": shift},)])
    cl.consolidate([({"x": x, "shift": shift, "scale": 2}, y)])
    cl.save(tmp_path / "state")
    fresh.load(tmp_path / "state")
    assert_near(fresh.penalty(), F.cross_entropy(cl(x, shift=shift, scale=2)["old"], y))


def projected(gradient, old):
    """The nearest point of the cone, by trying every set of active constraints."""
    feasible = []
    for count in range(len(old) + 1):
        for active in itertools.combinations(range(len(old)), count):
            rows = old[list(active)]
            point = gradient - np.linalg.pinv(rows, 1e-10) @ rows @ gradient if active else gradient
            feasible += [point] if (old @ point >= -1e-9).all() else []
    return min(feasible, key=lambda point: np.linalg.norm(point - gradient))


@given(st.integers(0, 10**6), st.lists(st.sampled_from([0, 1, -1, 1e-3, None]), max_size=4), st.sampled_from([0, 0.5]))
def test_gems_dual_with_duplicate_zero_and_opposite_gradients(seed, multiples, margin):
    gradient, first, *others = np.random.default_rng(seed).normal(size=(6, 7))
    old = np.array(
        [first, *(other if times is None else times * first for times, other in zip(multiples, others, strict=False))]
    )
    found = gradient + multipliers(old @ old.T, old @ gradient, margin) @ old
    np.testing.assert_allclose(found, projected(gradient + margin * old.sum(0), old), atol=1e-3)
    assert (old @ found >= -1e-3).all()


@pytest.mark.parametrize("options", [{"gem": {"margin": 0}}, {"agem": {}}])
def test_gem_and_agem_step_along_the_projection(options):
    cl, x = densecl.wrap(Net(), HEADS, options).eval(), stored()[0]
    tasks = [(x, torch.zeros(4, 6, 5).long()), (x + 1, torch.ones(4, 6, 5).long())]
    tasks = [(each.half().float(), y) for each, y in tasks]
    for task in tasks:
        cl.consolidate([task])
    old = torch.stack([flat(slopes(cl, F.cross_entropy, *task)) for task in tasks])
    old = old if "gem" in options else old.mean(0, keepdim=True)
    y, before = torch.full((4, 6, 5), 2), flat(weights(cl))
    gradient = flat(slopes(cl, F.cross_entropy, x, y))
    assert (old @ gradient < 0).any()
    cl.attach(optimizer := torch.optim.SGD(cl.parameters(), 1))
    cl(x)
    cl.loss(y).backward()
    optimizer.step()
    assert_near(before - flat(weights(cl)), torch.from_numpy(projected(gradient.numpy(), old.numpy())))


def test_gss_scores_by_cosine_and_makes_room_for_what_differs():
    cl = densecl.wrap(Net(), HEADS, {"gss": {"capacity": 4, "interval": 1}}).eval()
    memory, optimizer = cl.regularizers["gss"].memory, torch.optim.SGD(cl.parameters(), 0)

    def offer(x, label):
        cl(x)
        cl.loss(y := torch.full((len(x), 6, 5), label)).backward()
        optimizer.step()
        return flat(slopes(cl, F.cross_entropy, x, y))

    first, second = offer(stored(3)[0], 0), offer(stored(1)[0], 1)
    assert memory.examples[-1].score == pytest.approx(1 + F.cosine_similarity(first, second, 0).item(), abs=1e-4)
    for _ in range(5):
        offer(stored(2)[0], 0)
    assert sorted(each.classes for each in memory.examples) == [[0], [0], [0], [1]]
    for _ in range(5):
        offer(stored(2)[0], 2)
    assert len(memory) == 4 and [2] in [each.classes for each in memory.examples]
    assert cl.penalty() > 0 and not cl.heads["old"].consolidated


def relative(student, teacher, least=0):
    pairs = zip(student.detach(), teacher.detach(), strict=True)
    return np.mean([float((s - t).square().mean() / max(least, t.square().mean())) for s, t in pairs])


def test_features():
    cl, x = consolidated({"features": {"strength": 3, "layers": ["body.0", "body"]}}), images()
    teacher = copy.deepcopy(cl.model).double().eval()
    disturb(cl)
    cl(x)
    student, x = copy.deepcopy(cl.model).double().eval(), x.double()
    wanted = relative(student.body[0](x), teacher.body[0](x)) + relative(student.body(x), teacher.body(x))
    assert cl.penalty().item() == pytest.approx(3 * wanted / 2, rel=1e-4)


@pytest.mark.parametrize("name", ["features", "plop"])
def test_feature_terms_have_one_scale_on_other_networks_and_crops(name):
    terms = []
    for create, size in itertools.product([smp.PSPNet, smp.Unet], [(32, 32), (64, 160)]):
        cl, x = densecl.wrap(create("resnet18", encoder_weights=None, classes=3), None, name), images(2, *size)
        torch.optim.swa_utils.update_bn([images(8, *size)], cl.model)
        cl.consolidate()
        cl.model.encoder.conv1.weight.data *= 1.02
        cl.eval()(x)
        terms.append(cl.penalty().item())
    assert 0 < max(terms) < 8 * min(terms)


def grown(name, count=2):
    cl, x = consolidated([name], heads=BACKGROUND), images(3, 8, 12)
    teacher = copy.deepcopy(cl.model).double().eval()
    cl.add_classes("old", count)
    return cl, teacher, x


@pytest.mark.parametrize("name", ["mib", "plop"])
def test_new_classes_share_the_backgrounds_probability(name):
    cl, teacher, x = grown(name, 4)
    before, after = teacher(x.double()).softmax(1), cl(x)["old"].softmax(1)
    assert_near(after[:, 1:3], before[:, 1:])
    assert_near(after[:, [0, 3, 4, 5, 6]], before[:, [0] * 5] / 5)
    plain = consolidated([name])
    with pytest.raises(DenseCLError, match="needs a background"):
        plain.add_classes("old", 1)
    assert plain.heads["old"].channels == 3


def test_fcn8s_grows_from_its_background_too():
    model, x = FCN8s(3, False, 1 / 16), images(1, 96, 96)
    for layer in (model.head.score8, model.head.score16, model.head.score32):
        nn.init.normal_(layer.weight, std=0.3)
    cl = densecl.wrap(model, {"old": Head("head", background=0)}, "mib").eval()
    before = cl(x)["old"].softmax(1)[..., 4:-4, 4:-4]
    cl.add_classes("old", 2)
    assert_near(
        cl(x)["old"].softmax(1)[..., 4:-4, 4:-4],
        before[:, [0, 1, 2, 0, 0]] / torch.tensor([3, 1, 1, 3, 3])[:, None, None],
    )


def test_mib():
    cl, teacher, x = grown("mib")
    disturb(cl, 0.3)
    y, p = torch.tensor([0, 3, 4])[masks(3, 3, 8, 12)], cl(x)["old"].double().softmax(1)
    labelled = torch.where(y == 0, p[:, :3].sum(1), p.gather(1, y[:, None])[:, 0])
    merged = torch.stack([p[:, 0] + p[:, 3:].sum(1), p[:, 1], p[:, 2]], 1)
    wanted = cl.regularizers["mib"].strength * kl(merged.log(), teacher(x.double())).mean() - labelled.log().mean()
    assert cl.loss(y).item() == pytest.approx(wanted.item(), rel=1e-5)


def pooled(maps):
    parts = []
    for scale in (1, 2, 4):
        for band in maps.chunk(scale, 2):
            for region in band.chunk(scale, 3):
                parts += [region.mean(2).flatten(1), region.mean(3).flatten(1)]
    return torch.cat(parts, 1)


def test_plop():
    cl, teacher, x = grown("plop")
    disturb(cl, 0.3)
    y = torch.tensor([0, 0, 4])[masks(3, 3, 8, 12)]
    y[1], y[2, :2] = 3, 255  # an image with no background
    cl(x)
    student, x = copy.deepcopy(cl.model).double().eval(), x.double()
    pod = relative(pooled(student.body(x)), pooled(teacher.body(x))) + relative(
        pooled(student(x)[:, :3]), pooled(teacher(x)), 1
    )
    p = teacher(x).softmax(1)
    guesses, entropy = p.argmax(1), (100 * -(p * p.log()).sum(1) / math.log(3)).floor()
    labels = torch.where(y == 0, 255, y)
    for old in guesses[y == 0].unique():
        among = (y == 0) & (guesses == old)
        labels[among & (entropy <= entropy[among].median())] = old
    losses = [
        F.cross_entropy(logits[None], each[None], ignore_index=255)
        for logits, each in zip(student(x), labels, strict=True)
    ]
    shares = [
        float((each[mask == 0] != 255).float().mean()) if (mask == 0).any() else 1
        for each, mask in zip(labels, y, strict=True)
    ]
    wanted = np.mean([share * loss.item() for share, loss in zip(shares, losses, strict=True)])
    assert cl.loss(y).item() == pytest.approx(wanted + cl.regularizers["plop"].strength * pod / 2, rel=1e-4)
