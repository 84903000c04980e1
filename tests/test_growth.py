"""Growing a head, and LoRA."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn

import densecl
import families
from densecl import DenseCLError, Head
from tiny import HEADS, Net, assert_near, assert_same_state, consolidated, disturb, images, masks, state_of, train


@pytest.mark.parametrize("name", ["hf-mask2former", "user-linear-pixels first"])
def test_rows_that_move_take_their_importance_anchor_and_optimizer_state_along(name):
    cl, x = densecl.wrap(families.MODELS[name](), regularizers=("ewc", "l2")), families.images_for(name)
    cl.consolidate([x])
    optimizer = torch.optim.Adam(cl.parameters())
    cl.attach(optimizer)
    train(cl, optimizer, x, masks(2, 6, 64, 64))
    layer = cl.model.get_submodule(cl.heads["main"].path)
    cl.penalty()
    terms, weight, moment = cl.terms, layer.weight.clone(), optimizer.state[layer.weight]["exp_avg"]
    cl.add_classes("main", 2)
    cl.penalty()
    torch.testing.assert_close(cl.terms, terms)
    rows = [*range(6), 8] if "mask2former" in name else [8 * pixel + each for pixel in range(16) for each in range(6)]
    assert torch.equal(layer.weight[rows], weight)
    assert torch.equal(optimizer.state[layer.weight]["exp_avg"][rows], moment)


def test_a_grown_mask2former_takes_the_new_classes_in_its_own_loss():
    cl = densecl.wrap(families.mask2former(), regularizers="distill")
    cl.consolidate()
    cl.add_classes("main", 2)
    output = cl.model(torch.randn(1, 3, 64, 64), [torch.ones(1, 64, 64)], [torch.tensor([7])])
    assert (output.loss + cl.penalty()).isfinite()
    with pytest.raises(DenseCLError, match="queries"):
        cl.add_head("new", 3)


class Adding(Net):
    def forward(self, x):
        return super().forward(x) + x


class Slicing(Net):
    def forward(self, x):
        return super().forward(x).view(len(x), 3, *x.shape[2:])


class Cosine(Net):
    def forward(self, x):
        return F.conv2d(self.body(x), F.normalize(self.head.weight))


@pytest.mark.parametrize(
    ("create", "cause"),
    [
        (Adding, "the model fails"),
        (Slicing, "the model fails"),
        (Cosine, "not the rows"),
        (lambda: Net(head=nn.Sequential(nn.Conv2d(4, 3, 1), nn.GroupNorm(1, 3))), "mixes its channels"),
    ],
)
def test_growth_that_would_not_be_right_is_refused_and_changes_nothing(create, cause):
    cl, x = consolidated(model=create().eval(), heads=None), images()
    output, before = cl(x)["main"], state_of(cl)
    with pytest.raises(DenseCLError, match=cause):
        cl.add_classes("main", 2)
    assert_same_state(cl.state_dict(), before)
    assert torch.equal(cl(x)["main"], output)


def test_naming_the_last_layer_of_a_residual_unit_grows_all_of_it():
    model, x = families.MODELS["monai-unet-2d"]().eval(), images(2, 16, 16)
    before = model(x)
    cl = densecl.wrap(model, {"main": Head("model.2.1.conv.unit0.conv", background=0)})
    cl.consolidate([x])
    cl.add_classes("main", 2)
    after = cl(x)["main"]
    assert_near(after[:, :6], before)
    assert torch.equal(after.argmax(1), before.argmax(1))


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(r=2, **{"target_modules": ["body.0"]} | options))


@pytest.mark.parametrize("attached", [False, True])
def test_only_the_new_rows_of_a_frozen_head_train(attached):
    cl, x = consolidated(model=with_lora(Net()), heads=None), images()

    def optimizer():
        return torch.optim.AdamW([each for each in cl.parameters() if each.requires_grad], 0.1, weight_decay=0.1)

    if attached:
        cl.attach(early := optimizer())
    head = cl.model.base_model.model.head
    before = head.weight.clone()
    cl.add_classes("main", 2)
    train(cl, early if attached else optimizer(), x, torch.full((4, 6, 5), 4), steps=40)
    assert cl(x)["main"].softmax(1)[:, 4].mean() > 0.8
    assert torch.equal(head.weight[:3], before)
    again = densecl.wrap(with_lora(Net()))
    again.load_state_dict(cl.state_dict())
    assert again.heads == cl.heads and again.model.base_model.model.head.weight.requires_grad


@pytest.mark.parametrize("options", [{}, {"target_modules": ["body.0", "head"]}, {"modules_to_save": ["head"]}])
@pytest.mark.parametrize("when", ["before wrap", "before consolidate", "after consolidate"])
@pytest.mark.parametrize("penalty", ["ewc", "ekfac"])
def test_lora_is_protected_whenever_it_is_added(penalty, when, options):
    model, x = Net().eval(), images()
    outer = with_lora(model, **options) if when == "before wrap" else model
    cl = densecl.wrap(outer, regularizers={"distill": {}, penalty: {"strength": 2000}})
    outer = with_lora(model, **options) if when == "before consolidate" else outer
    cl.consolidate([x])
    importance = cl.regularizers[penalty].importance
    outer = with_lora(model, **options) if when == "after consolidate" else outer
    outer(x)
    assert abs(cl.penalty()) < 1e-6
    disturb(model.body[0], 0.1)
    assert torch.equal(outer(x), cl(x)["main"])
    cl.penalty()
    assert min(cl.terms.values()) > 1e-5
    if when == "after consolidate" and penalty == "ewc":
        change = model.body[0].get_delta_weight("default")
        assert_near(cl.terms["ewc"], 2000 * (importance["model.body.0.weight"] * change**2).sum())
    cl.add_classes("main", 2)
    train(cl, torch.optim.Adam(cl.parameters()), x, masks(classes=5))
    fresh = Net().eval()
    wrapped = with_lora(fresh, **options)
    again = densecl.wrap(wrapped if when == "before wrap" else fresh)
    again.load_state_dict(cl.state_dict())
    for each in (cl, again):
        each(x)
        each.penalty()
    torch.testing.assert_close(again.terms, cl.terms)
    assert_near(copy.deepcopy(outer).merge_and_unload()(x), cl(x)["main"])


def test_growing_before_consolidate_is_an_error_at_the_first_step_and_at_consolidate():
    cl = densecl.wrap(Net(), HEADS)
    cl.add_classes("old", 2)
    before = state_of(cl.eval().model)
    with pytest.raises(DenseCLError, match=r"cl\.consolidate"):
        train(cl, torch.optim.Adam(cl.parameters()), images(), masks())
    assert_same_state(cl.model.state_dict(), before)
    with pytest.raises(DenseCLError, match="consolidate before add_classes"):
        cl.consolidate([images()])


@pytest.mark.parametrize("own_loss", [False, True])
def test_old_classes_labelled_as_an_undeclared_background_are_an_error_that_names_the_fix(own_loss):
    def step(target, **options):
        torch.manual_seed(0)
        cl = consolidated()
        cl.add_classes("old", 1, **options)
        output = cl(images())["old"]
        shifts = cl.heads["old"].background_shifted
        (F.cross_entropy(output, target) + cl.penalty() if own_loss and not shifts else cl.loss(target)).backward()
        torch.optim.Adam(cl.parameters()).step()

    shifted = torch.tensor([1, 1, 3])[masks()]
    with pytest.raises(DenseCLError, match="background=1"):
        step(shifted)
    step(shifted, background=1)
    step(shifted, background=None)
    step(masks(classes=4))


def test_a_new_class_is_never_taken_for_the_value_to_ignore():
    x, void = images(), torch.full((4, 6, 5), 255)
    cl = densecl.wrap(Net(250), HEADS, "replay")
    cl.consolidate([(x, void)])
    cl.add_classes("old", 10)
    logits = cl(x)["old"]
    assert_near(cl.loss(void), F.cross_entropy(logits, void))
    assert cl.terms["replay"] == 0  # its void pixels stay void
    street = consolidated(heads={"old": Head("head", ignore_index=3)})
    with pytest.raises(DenseCLError, match="ignore_index=255"):
        street.add_classes("old", 2)
    street.add_classes("old", 2, ignore_index=255)
    assert_near(F.cross_entropy(street(x)["old"], void - 252), street.loss(void - 252))


def test_a_copy_keeps_its_heads_kind_void_and_background():
    cl = consolidated(heads={"old": Head("head", ignore_index=7, background=1)})
    cl.add_head("twin", 3, copy=True)
    cl.add_head("other", 3, copy=True, ignore_index=255, background=None)
    cl.add_head("labels", 3, "multilabel", copy=True)
    found = [(head.kind, head.ignore_index, head.background) for head in cl.heads.values()]
    assert found[1:] == [("segmentation", 7, 1), ("segmentation", 255, None), ("multilabel", 255, None)]
