"""remove_head, remove_classes and rollback. `densecl.testing` checks them with each regularizer too."""

import copy

import pytest
import segmentation_models_pytorch as smp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn

import densecl
import families
from densecl import DenseCLError, Head
from densecl.testing.examples import reloaded
from tiny import (
    BOTH,
    HEADS,
    Net,
    assert_near,
    assert_same_state,
    consolidated,
    distilled,
    disturb,
    images,
    kl,
    masks,
    quadratic,
    state_of,
    train,
    weights,
)


def attached(cl, kind=torch.optim.Adam, **options):
    optimizer = kind(cl.named_parameters(), 0.01, **options)
    cl.attach(optimizer)
    return optimizer


def assert_in_step(cl, optimizer):
    [group] = optimizer.param_groups
    assert dict(zip(group["param_names"], map(id, group["params"]), strict=True)) == {
        name: id(each) for name, each in cl.named_parameters()
    }
    assert set(optimizer.state) <= set(cl.parameters())


@torch.no_grad()
def predictions(cl, x):
    return cl.eval()(x)


def test_removed_classes_leave_the_penalty_the_teacher_and_the_optimizer():
    model, x, kept = Net(5), images(), [0, 2, 4]
    old = copy.deepcopy(model).eval()
    cl = consolidated(model=model)
    task = cl.regularizers["ewc"].importance, weights(cl)
    train(cl, optimizer := attached(cl), x, masks(classes=5))
    moment, before = optimizer.state[model.head.weight]["exp_avg"], predictions(cl, x)["old"]
    assert cl.remove_classes("old", [3, 1]) == {0: 0, 2: 1, 4: 2}
    assert_near(scores := cl(x)["old"], before[:, kept])
    cl.penalty()
    task = [{name: each[kept] if "head" in name else each for name, each in part.items()} for part in task]
    assert cl.terms["ewc"].item() == pytest.approx(quadratic(cl, [task], cl.regularizers["ewc"].strength)[0], 1e-4)
    assert distilled(cl) == pytest.approx(kl(scores, old(x)[:, kept]).mean().item(), 1e-3)
    assert torch.equal(optimizer.state[model.head.weight]["exp_avg"], moment[kept])
    assert_in_step(cl, optimizer)


@pytest.mark.parametrize("name", ["hf-mask2former", "user-linear-pixels first", "monai-dynunet-2d", "peft-user"])
def test_every_layer_with_rows_for_the_classes_loses_them(name):
    cl, x = densecl.wrap(families.MODELS[name](), regularizers=("distill", "l2")), families.images_for(name)
    cl.consolidate([x])
    before = predictions(cl, x)["main"]
    cl.add_classes("main", 2, background=0)
    train(cl.train(), attached(cl), x, masks(2, 8, 64, 64), steps=1)
    cl.remove_classes("main", [2, 6])
    cl = reloaded(cl, densecl.wrap(families.MODELS[name]()))
    cl.rollback()
    after = cl.eval()(x)["main"]
    assert after.shape[1] == 5 and cl.penalty() < 1e-6
    if "mask2former" not in name:  # its classes share a softmax inside the model
        assert_near(after, before[:, [0, 1, 3, 4, 5]])


def test_a_configs_labels_follow_removal_loading_and_rollback(tmp_path):
    def create():
        model = families.segformer()
        model.config.id2label = dict(enumerate("abcdef"))
        return model

    cl, x = densecl.wrap(create(), regularizers="distill"), images(2, 64, 64)
    cl.consolidate()
    cl.remove_classes("main", 1)
    cl.add_classes("main", 1)  # as many as at first, so that only the names differ
    cl = reloaded(cl, densecl.wrap(create()))
    assert list(cl.model.config.id2label.values()) == [*"acdef", "LABEL_5"]
    cl.add_input(1)
    cl.rollback()
    cl.unwrap().save_pretrained(tmp_path)
    opened = type(cl.model).from_pretrained(tmp_path)
    assert opened.config.label2id == {name: number for number, name in enumerate("acdef")}
    assert_near(families.predicted(opened(x), x), predictions(cl, x)["main"])


def test_classes_with_capacity_go_one_by_one(tmp_path):
    def create():
        return smp.Linknet("tu-test_resnet", encoder_weights=None, classes=3)

    cl, x = densecl.wrap(create(), regularizers="distill"), images(2, 32, 32)
    for count in (1, 2):
        cl.consolidate()
        cl.add_classes("main", count, exact=True, background=0)
        train(cl.train(), attached(cl), x, masks(2, 3 + count, 32, 32), steps=1)
    before = predictions(cl, x)["main"]
    cl.remove_classes("main", [1, 3, 4])
    cl = reloaded(cl, densecl.wrap(create()))
    assert_near(predictions(cl, x)["main"], before[:, [0, 2, 5]])
    train(cl.train(), attached(cl), x, masks(2, 3, 32, 32), steps=1)
    cl.rollback()
    cl.model.save_pretrained(tmp_path)
    assert not cl.added
    assert_near(smp.from_pretrained(tmp_path).eval()(x), before[:, [0, 2]])


@pytest.mark.parametrize("kind", ["segmentation", "multilabel"])
def test_a_memory_follows_the_new_ids(kind):
    cl, x, labels = densecl.wrap(Net(4), {"old": Head("head", kind)}, "replay"), images(), masks(classes=4)
    target = labels if kind == "segmentation" else nn.functional.one_hot(labels).movedim(-1, 1).float()
    cl.consolidate([(x, target)])
    cl.remove_classes("old", [1])
    scores = cl.eval()(x)["old"].double()
    if kind == "segmentation":
        ids = torch.tensor([0, -100, 1, 2])[labels]
        wanted = sum(map(nn.functional.cross_entropy, scores.split(1), ids.split(1), strict=True)) / len(x)
    else:
        wanted = nn.functional.binary_cross_entropy_with_logits(scores, target[:, [0, 2, 3]].double())
    assert cl.penalty().item() == pytest.approx(wanted.item(), 1e-3)


def test_the_background_and_an_ignored_class_are_renumbered_also_in_a_checkpoint():
    heads = {"old": Head("head", ignore_index=2, background=3)}
    cl = consolidated(model=Net(5), heads=heads)
    cl.remove_classes("old", torch.tensor([0]))
    head = reloaded(cl, densecl.wrap(Net(5), heads)).heads["old"]
    assert (head.ignore_index, head.background) == (1, 2)
    cl.remove_classes("old", 1)
    assert (cl.heads["old"].ignore_index, cl.heads["old"].background) == (255, 1)


class Fixed(Net):
    def forward(self, x):
        return super().forward(x).view(len(x), 3, *x.shape[2:])


class Fragile(densecl.Regularizer):
    def classes_removed(self):
        raise ValueError("no")

    head_removed = classes_removed


@pytest.mark.parametrize(
    ("create", "ids", "cause"),
    [
        (Net, [3], "no class 3"),
        (Net, [-1], "no class -1"),
        (Net, ["car"], "no class 'car'"),
        (Net, [], "no ids"),
        (Net, [0], "background"),
        (Net, [1, 2], "at least 2"),
        (Fixed, [1], "the model fails"),
        (lambda: Net(head=nn.Sequential(nn.Conv2d(4, 3, 1), nn.GroupNorm(1, 3))), [1], "mixes its channels"),
        (Net, [1], "fragile"),
    ],
)
def test_a_removal_that_fails_changes_nothing(create, ids, cause):
    cl, x = consolidated([*BOTH, Fragile()], create().eval(), {"old": Head(background=0)}), images()
    optimizer, output, before = attached(cl), cl(x)["old"], state_of(cl)
    with pytest.raises(DenseCLError, match=cause):
        cl.remove_classes("old", ids)
    assert_same_state(cl.state_dict(), before)
    assert torch.equal(cl(x)["old"], output) and cl.penalty() < 1e-6
    assert_in_step(cl, optimizer)


@pytest.mark.parametrize("undo", [lambda cl: cl.remove_head("new"), densecl.Learner.rollback])
def test_a_head_that_cannot_go_stays_whole(undo):
    cl = consolidated([*BOTH, Fragile()])
    cl.add_head("new", 2)
    train(cl, optimizer := attached(cl), images(), masks(classes=2))
    before = state_of(cl)
    with pytest.raises(DenseCLError, match="fragile"):
        undo(cl)
    assert_same_state(cl.state_dict(), before)
    assert_in_step(cl, optimizer)


def test_what_cannot_be_undone_is_named():
    cl = densecl.wrap(Net(), HEADS)
    for call, cause in [(cl.rollback, "No task has ended"), (lambda: cl.remove_head("old"), "only one")]:
        with pytest.raises(DenseCLError, match=cause):
            call()
    with pytest.raises(DenseCLError, match="'olt'"):
        cl.remove_head("olt")
    cl = consolidated("l2")
    cl.model.extra = nn.Parameter(torch.ones(1))
    cl.add_head("new", 2)
    with pytest.raises(DenseCLError, match="extra has been added"):
        cl.rollback()


def test_an_optimizer_that_is_not_attached_is_caught_with_the_old_rows():
    cl, x = consolidated(), images()
    optimizer = torch.optim.SGD(cl.parameters(), 0.01)
    cl.remove_classes("old", [2])
    with pytest.raises(DenseCLError, match="no optimizer updates them"):
        train(cl, optimizer, x, masks(classes=2))


def test_a_head_goes_from_between_those_that_were_modelled_on_it():
    cl, x = consolidated(), images()
    optimizer = attached(cl)
    for name, options in [("first", {}), ("twin", {"like": "first", "copy": True}), ("third", {"like": "twin"})]:
        cl.add_head(name, 2, **options)
        train(cl.train(), optimizer, x, masks(classes=2))
        cl.consolidate([x])
    before = predictions(cl, x)
    cl.remove_head("first")
    assert_in_step(cl, optimizer)
    del before["first"]
    torch.testing.assert_close(predictions(reloaded(cl, densecl.wrap(Net())), x), before)


def test_the_models_own_head_can_be_given_up():
    cl, x = consolidated(), images()
    cl.add_head("depth", 1, "regression", branch=False)
    cl.remove_head("old")
    cl = reloaded(cl, densecl.wrap(Net(), HEADS))
    train(cl, attached(cl), x, x[:, :1])
    assert list(cl(x)) == list(cl.heads) == ["depth"] and cl.penalty() == 0
    with pytest.raises(DenseCLError, match="'old'"):
        cl.unwrap("old")
    cl.consolidate([x])
    assert cl(x) and cl.penalty() < 1e-6  # nothing pulls back to the task that was given up
    assert_near(cl.unwrap()(x), predictions(cl, x)["depth"])


class Counting(densecl.Regularizer):
    """A stranger's, which knows nothing of undoing. It edits its state in place, and has some for each class."""

    def __init__(self):
        self.moved, self.seen = {}, {}

    def task_end(self, task):
        self.moved = {name: torch.ones_like(each) for name, each in task.parameters.items()}
        self.seen = {task.head.name: torch.arange(task.head.channels)}

    def after_step(self):
        for each in [*self.moved.values(), *self.seen.values()]:
            each += 1


def test_a_strangers_state_follows():
    cl = consolidated([own := Counting()])
    train(cl, attached(cl), images(), masks())
    cl.remove_classes("old", [1])
    assert own.seen["old"].tolist() == [2, 4] and own.moved["model.head.bias"].tolist() == [3, 3]
    cl.rollback()
    assert own.seen["old"].tolist() == [0, 2] and own.moved["model.head.bias"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad, torch.optim.Adafactor])
def test_after_rollback_an_attached_optimizer_is_like_a_new_one(kind):
    cl, x, target = consolidated(), images(), masks()
    other, optimizer = copy.deepcopy(cl), attached(cl, kind)
    train(cl, optimizer, x, target)
    cl.add_classes("old", 1)
    cl.add_input(2)
    cl.add_head("new", 3)
    train(cl, optimizer, x, target)
    cl.rollback()
    assert_in_step(cl, optimizer)
    assert_same_state(cl.state_dict(), other.state_dict())
    train(cl, optimizer, x, target)
    train(other, attached(other, kind), x, target)
    assert_same_state(cl.state_dict(), other.state_dict())


def test_rollback_freezes_what_growth_thawed_and_takes_back_a_later_lora():
    model, x = Net().eval(), images()
    before = model(x)
    cl = consolidated(model=model)
    get_peft_model(model, LoraConfig(r=2, target_modules=["body.0"]))
    cl.add_classes("old", 1)
    train(cl, attached(cl), x, masks(classes=4))
    cl = reloaded(cl, densecl.wrap(get_peft_model(Net(), LoraConfig(r=2, target_modules=["body.0"])).base_model.model))
    cl.rollback()
    assert torch.equal(cl.eval()(x)["old"], before)
    assert all(each.requires_grad == ("lora_" in name) for name, each in cl.named_parameters())


def test_rollback_goes_to_the_learners_weights_and_not_to_a_given_teachers():
    cl, other = densecl.wrap(Net(), HEADS, "distill"), Net()
    before = copy.deepcopy(cl.model.state_dict())
    cl.consolidate(teacher=other)
    disturb(cl)
    cl.rollback()
    assert_same_state(cl.model.state_dict(), before)


def test_rollback_costs_the_default_no_copy_of_the_weights():
    layers = [each for inputs in (3, 64, 64, 64) for each in (nn.Conv2d(inputs, 64, 3, padding=1), nn.ReLU())]
    cl = densecl.wrap(model := nn.Sequential(*layers, nn.Conv2d(64, 3, 1)))
    cl.consolidate([images()])
    one, state = sum(each.nbytes for each in model.parameters()), cl.state_dict()
    assert not [name for name in state if name.startswith("densecl.rollback.")]
    assert sum(each.nbytes for name, each in state.items() if name.startswith("densecl.")) < 4 * one


def test_an_earlier_checkpoint_says_why_it_cannot_go_back():
    cl = consolidated("l2")
    cl._past = None
    with pytest.raises(DenseCLError, match="from before rollback"):
        reloaded(cl, densecl.wrap(Net())).rollback()


STEPS = ["train", "consolidate", "head", "classes", "exact", "input", "drop head", "drop class", "reload", "rollback"]


@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 20)), min_size=6, max_size=10), st.booleans())
def test_any_life_ends_with_the_last_consolidates_predictions(life, teacher):
    torch.manual_seed(0)
    regularizers = ... if teacher else "l2"
    cl, x = consolidated(regularizers, Net(4)), images()
    wanted = predictions(cl, x)
    for step, number in [*life, ("rollback", 0)]:
        name = list(cl.heads)[number % len(cl.heads)]
        head, before = cl.heads[name], predictions(cl, x)
        if step in ("train", "consolidate"):
            cl.train()(x)
            train(cl, attached(cl), x, masks(classes=cl.heads[name := cl.current].channels), steps=1)
        if step == "consolidate":
            cl.consolidate([x], name)
            wanted = predictions(cl, x)
        elif step == "head" and f"head {number}" not in cl.heads:
            cl.add_head(f"head {number}", 3, like=name)
        elif step in ("classes", "exact"):
            capacity = "low-rank" if step == "exact" and name == "old" else None
            cl.add_classes(name, 2, capacity=capacity, background=None)
        elif step == "input":
            cl.add_input(1)
        elif step == "drop head" and name != "old":
            cl.remove_head(name)
            wanted.pop(name, None)
            cl.add_classes("old", 1, background=None)  # so that there is a current head
        elif step == "drop class" and min(head.grown_from or 9, wanted.get(name, before[name]).shape[1]) > 2:
            kept = list(cl.remove_classes(name, [number % head.channels]))
            assert_near(predictions(cl, x)[name], before[name][:, kept])
            if name in wanted:
                wanted[name] = wanted[name][:, [each for each in kept if each < wanted[name].shape[1]]]
        elif step == "reload":
            cl = reloaded(cl, densecl.wrap(Net(4), HEADS))
            torch.testing.assert_close(predictions(cl, x), before)
        elif step == "rollback":
            cl.rollback()
            torch.testing.assert_close(predictions(cl, x), wanted)
