"""The fused penalty against its formula in float64, and as a citizen of autograd."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import densecl
from densecl_plugins.regularizers.ewc import EWC
from tiny import (
    HEADS,
    STRENGTH,
    Net,
    assert_gradients,
    assert_near,
    consolidated,
    disturb,
    images,
    masks,
    quadratic,
    weights,
)


class Logged(EWC):
    """Keeps each task's own Fisher and anchor for the reference."""

    name = "ewc"

    def __init__(self, **options):
        super().__init__(**options)
        self.tasks = []

    def measure(self, task):
        fisher = super().measure(task)
        self.tasks.append((fisher, {name: p.detach().double().clone() for name, p in task.parameters.items()}))
        return fisher


def three_tasks(dtype=torch.float32, device="cpu", **options):
    cl = densecl.wrap(Net().to(device, dtype), HEADS, [Logged(**options)])
    for task in range(3):
        if task:
            cl.add_head(f"task{task}", 1 + task, kind="regression" if task == 1 else "segmentation")
        disturb(cl, seed=task)
        cl.consolidate([images()])
    disturb(cl, seed=9)
    return cl, cl.regularizers["ewc"].tasks


@pytest.fixture
def moved():
    cl, tasks = three_tasks()
    return cl, quadratic(cl, tasks, STRENGTH)[1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_three_tasks_match_the_per_task_sum(dtype, tolerance, device):
    cl, tasks = three_tasks(dtype, device)
    value, gradient = quadratic(cl, tasks, STRENGTH)
    penalty = cl.penalty()  # needs no forward pass
    penalty.backward()
    assert penalty.item() == pytest.approx(value, rel=tolerance)
    assert_gradients(cl, gradient, tolerance=tolerance)
    for name, values in cl.regularizers["ewc"].importance.items():
        assert_near(values, sum(fisher.get(name, 0) for fisher, _ in tasks), tolerance)


def test_decay_anchors_at_the_latest_weights():
    cl, tasks = three_tasks(decay=0.5)
    decayed = [
        ({name: 0.5 ** (2 - age) * f for name, f in fisher.items()}, tasks[-1][1])
        for age, (fisher, _) in enumerate(tasks)
    ]
    assert cl.penalty().item() == pytest.approx(quadratic(cl, decayed, STRENGTH)[0], rel=1e-5)


@pytest.mark.parametrize("name", ["ewc", "l2"])
def test_one_weight_moved(name):
    cl = consolidated({name: {"strength": 7.0}})
    importance = cl.regularizers[name].importance["model.head.bias"][1].item()
    cl.model.head.bias.data[1] += 0.25
    penalty = cl.penalty()
    penalty.backward()
    assert importance > 0
    assert penalty.item() == pytest.approx(7 * importance * 0.25**2, rel=1e-5)
    assert cl.model.head.bias.grad.tolist() == pytest.approx([0, 14 * importance * 0.25, 0], rel=1e-5)


@pytest.mark.parametrize("name", ["distill", "ewc", "l2"])
def test_a_head_added_in_task_two_is_held_in_task_three(name):
    cl, x = consolidated([name]), images()
    cl.add_head("second", 2)
    disturb(cl.added)
    cl.consolidate([x])
    cl.add_head("third", 2)
    disturb(cl.added["third"])
    cl(x)
    assert abs(cl.penalty()) < 1e-6
    disturb(cl.added["second"], 0.3)
    cl(x)
    assert cl.penalty() > 1e-3


@pytest.mark.parametrize("name", ["ewc", "l2"])
def test_shared_scope_leaves_heads_out(name):
    cl = consolidated({name: {"scope": "shared"}})
    assert set(cl.regularizers[name].importance) == {key for key, _ in cl.named_parameters() if "body" in key}


@pytest.mark.parametrize("name", ["ewc", "l2"])
def test_only_the_old_rows_of_a_grown_head_are_held(name):
    cl = consolidated([name], Net(6))
    disturb(cl)
    before = cl.penalty().item()
    cl.add_classes("old", 4)
    cl.model.head.weight.data[6:] += 5
    cl.penalty().backward()
    assert cl.terms[name].item() == pytest.approx(before)
    assert cl.model.head.weight.grad[:6].all()
    assert not cl.model.head.weight.grad[6:].any()
    cl.consolidate([images()])
    assert cl.regularizers[name].importance["model.head.bias"].all()


def test_it_respects_what_scales_the_loss_and_adds_to_existing_gradients(moved):
    cl, gradient = moved
    x, y = images(), masks()
    nn.functional.cross_entropy(cl(x)["old"], y).backward()
    task = {name: 0 if p.grad is None else p.grad.clone() for name, p in cl.named_parameters()}
    cl.zero_grad()
    for scale in (1024, 0.5):
        (scale * (nn.functional.cross_entropy(cl(x)["old"], y) + cl.penalty())).backward()
    assert_gradients(cl, {name: values + task[name] for name, values in gradient.items()}, 1024.5)


def test_autograd_grad_and_inputs_touch_nothing_else(moved):
    cl, gradient = moved
    first = torch.autograd.grad(3 * cl.penalty(), list(cl.parameters()))
    torch.autograd.grad(5 * cl.penalty(), list(cl.parameters()))  # must not reuse the memory of the first
    for found, wanted in zip(first, gradient.values(), strict=True):
        assert_near(found, 3 * wanted)
    cl.penalty().backward(inputs=[cl.model.head.bias])
    assert [name for name, p in cl.named_parameters() if p.grad is not None] == ["model.head.bias"]


def test_gradients_that_the_user_kept_are_not_overwritten(moved):
    cl, gradient = moved
    cl.penalty().backward()
    kept = cl.model.head.bias.grad
    cl.zero_grad()
    (2 * cl.penalty()).backward()
    assert_near(kept, gradient["model.head.bias"])


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_on_a_parameter_see_the_penalty(moved, register):
    cl, gradient = moved
    bias, seen = cl.model.head.bias, []
    getattr(bias, register)(lambda value: seen.append((value.grad if value is bias else value).clone()))
    cl.penalty().backward()
    assert_near(seen[0], gradient["model.head.bias"])
    assert_gradients(cl, gradient)


def test_two_calls_a_retained_graph_and_second_derivatives(moved):
    cl, gradient = moved
    total = cl.penalty() + cl.penalty()
    total.backward(retain_graph=True)
    total.backward()
    assert_gradients(cl, gradient, 4)
    bias = cl.model.head.bias
    (slope,) = torch.autograd.grad(cl.penalty(), bias, create_graph=True)
    assert_near(
        torch.autograd.grad(slope.sum(), bias)[0], 2 * STRENGTH * cl.regularizers["ewc"].importance["model.head.bias"]
    )


def test_weights_changed_before_backward_are_an_error(moved):
    penalty = moved[0].penalty()
    disturb(moved[0])
    with pytest.raises(densecl.DenseCLError, match="changed between"):
        penalty.backward()


def test_it_is_one_node_and_allocates_nothing_of_a_parameters_size():
    cl = consolidated(["ewc", "l2"], Net(head=nn.Conv2d(4, 2**13, 1)))
    disturb(cl)
    cl.penalty().backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        penalty = cl.penalty()
        penalty.backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < 2048
    for term, _ in penalty.grad_fn.next_functions:
        assert {type(node).__name__ for node, _ in term.next_functions} == {"AccumulateGrad"}


def test_state_does_not_grow_with_tasks():
    cl, sizes = consolidated(), set()
    for task in range(10):
        disturb(cl, seed=task)
        cl.consolidate([images()])
        sizes.add(sum(tensor.nbytes for tensor in cl.state_dict().values()))
    assert len(sizes) == 1


def test_sparse_and_oddly_laid_out_gradients():
    table, matrix = nn.Embedding(5, 3, sparse=True), nn.Parameter(torch.randn(3, 4))
    parameters = {"table": table.weight, "matrix": matrix}
    penalty = densecl.Quadratic()
    penalty.add({"table": 1, "matrix": 1}, parameters)
    table.weight.data += 1
    matrix.data += torch.arange(4)
    matrix.grad = torch.ones(4, 3).T
    (table(torch.tensor([2])).sum() + penalty(parameters)).backward()
    assert_near(table.weight.grad[:, 0], torch.tensor([2, 2, 3, 2, 2]))
    assert_near(matrix.grad, (1 + 2 * torch.arange(4)).expand(3, 4))


LAYOUTS = [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 2)[:, ::2]]


@given(
    shapes=st.lists(
        st.tuples(st.integers(1, 400), st.integers(1, 900), st.sampled_from(LAYOUTS)), min_size=1, max_size=4
    ),
    tasks=st.integers(1, 3),
)
def test_any_shapes_layouts_and_patterns_of_zeros(shapes, tasks):
    torch.manual_seed(0)
    model = nn.ParameterList(layout(torch.randn(rows, columns)) for rows, columns, layout in shapes)
    parameters, penalty, history = dict(model.named_parameters()), densecl.Quadratic(), []
    for task in range(tasks):
        importance = {name: torch.randn(p.shape).relu() for name, p in parameters.items()}
        importance["0"][0, 0] = 1
        penalty.add(importance, parameters)
        history.append((importance, weights(model)))
        disturb(model, 0.5, seed=task)
    value, gradient = quadratic(model, history, 2.0)
    found = penalty(parameters, 2.0)
    found.backward()
    assert found.item() == pytest.approx(value, rel=1e-4)
    assert_gradients(model, gradient)
