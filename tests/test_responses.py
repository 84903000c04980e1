"""Recorded responses: in memory, on disk, and through augmentation."""

import copy
import pickle
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import tv_tensors
from torchvision.transforms import v2

import densecl
from densecl import DenseCLError, Head
from tiny import HEADS, Net, assert_near, consolidated, disturb, images, masks


def term(cl, x, **options):
    cl(x)
    return cl.penalty(**options).item()


@pytest.fixture
def cl():
    learner = consolidated(["distill"])
    disturb(learner, 0.3)
    return learner


@pytest.mark.parametrize("on_disk", [False, True])
def test_responses_are_found_by_content_and_the_rest_goes_to_the_teacher(cl, on_disk, tmp_path):
    x = images(6)
    shuffled, mixed = x[[4, 0, 2]], torch.stack([x[1], x[2].flip(-1), x[3], x[4] + 1e-3])
    wanted = [term(cl, batch) for batch in (shuffled, mixed)]
    store = cl.record(x.split(4), tmp_path / "new folder" if on_disk else None)
    cl(shuffled)
    with torch.profiler.profile() as profile:
        assert cl.penalty().item() == pytest.approx(wanted[0], rel=1e-4)
    assert not any("conv" in event.name for event in profile.events())
    assert term(cl, mixed) == pytest.approx(wanted[1], rel=1e-4)
    assert (len(store), store.hits, store.misses) == (6, 5, 2)


def test_the_store_is_compact_and_holds_any_range():
    model = Net(head=nn.Sequential(nn.Conv2d(4, 1, 4, stride=4), nn.Upsample(scale_factor=4)))
    model.head[0].weight.data *= 1000
    model.head[0].bias.data += 80000  # more than float16 holds
    cl, x = consolidated(["distill"], model, {"depth": Head("head", kind="regression")}), images(2, 64, 64)
    assert cl.record([x]).nbytes == 2 * (16 * 16 * 2 + 8)
    assert term(cl, x) < 1e-8


def test_a_store_reopens_after_a_load_and_refuses_another_teacher(cl, tmp_path, monkeypatch):
    monkeypatch.setattr("densecl._teacher.store.SHARD_IMAGES", 2)
    x = images(5)
    cl.record([x[:3]], tmp_path / "store")
    cl.record([x])
    cl.save(tmp_path / "state")
    fresh = densecl.wrap(Net(), HEADS, ["distill"])
    fresh.load(tmp_path / "state")
    store = fresh.record(path=tmp_path / "store")
    assert term(fresh, x) == term(cl, x)
    assert (store.hits, len(pickle.loads(pickle.dumps(store)))) == (5, 5)
    fresh.consolidate()
    assert abs(term(fresh, x)) < 1e-6  # the old responses went with the old teacher
    with pytest.raises(DenseCLError, match="another teacher"):
        fresh.record([x], tmp_path / "store")


def test_a_damaged_or_missing_store_is_named(cl, tmp_path):
    with pytest.raises(DenseCLError, match="no recorded responses"):
        cl.record(path=tmp_path)
    copy.deepcopy(cl).record([images()], tmp_path)
    (shard,) = tmp_path.iterdir()
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(DenseCLError, match=f"{shard.name} is truncated"):
        cl.record(path=tmp_path)


def test_a_full_disk_is_a_clear_error_and_loses_nothing(cl, tmp_path):
    resource = pytest.importorskip("resource")
    x = images(8, 32, 32)
    wanted = term(cl, x)
    cl.record([x[:2]], tmp_path)
    cl.save(tmp_path / "state")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        for write in (lambda: cl.record([x]), lambda: cl.save(tmp_path / "state")):
            with pytest.raises(DenseCLError, match="Free disk space"):
                write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert term(cl, x) == pytest.approx(wanted, rel=1e-4)
    assert len(cl.record([x])) == 8


def test_too_much_for_memory_is_refused_after_one_batch(cl, monkeypatch):
    monkeypatch.setattr("densecl._teacher.store_filling.MEMORY_LIMIT", 10_000)
    read = []
    loader = DataLoader(TensorDataset(images(100)), 4)
    with pytest.raises(DenseCLError, match="path="):
        cl.record(loader, unpack=lambda batch: read.append(1) or batch)
    assert len(read) == 1


def smooth_images():
    return nn.functional.interpolate(images(3, 3, 3), size=(48, 64), mode="bicubic")


def pointwise(stride):
    """A teacher that commutes with every geometric transform, so that it is the reference for them."""
    model = Net()
    model.body = nn.Sequential(nn.AvgPool2d(stride), nn.Conv2d(3, 4, 1))
    cl = densecl.wrap(model, HEADS, ["distill"])
    cl.consolidate()
    return cl


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize(
    ("transform", "tolerance"),
    [
        (v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)]), 1e-4),
        (v2.RandomCrop((32, 40)), 0.05),
        (v2.RandomCrop((48, 64), padding=8, fill={tv_tensors.Mask: 255, "others": 0}), 0.05),
        (v2.RandomRotation((10, 25), fill={tv_tensors.Mask: 255, "others": 0}), 0.05),
        (v2.RandomResizedCrop((40, 40)), 0.06),
    ],
)
def test_responses_move_with_the_image(transform, tolerance, stride):
    cl, x = pointwise(stride), smooth_images()
    data = TensorDataset(x, (x[:, 0] > 0).long())
    store = cl.record(DataLoader(data))
    moved, labels, responses = next(iter(DataLoader(densecl.WithResponses(data, store, transform), 3)))
    found, wanted = responses["heads"]["old"], cl.model(moved)
    valid = found["valid"][:, None].expand_as(wanted)
    assert valid.float().mean() > 0.6
    assert_near(found["scores"][valid], wanted[valid], tolerance)
    assert ((moved[:, 0] > 0) == labels)[labels != 255].float().mean() > 0.98
    assert cl.penalty(responses=responses) < 1e-3  # filled-in pixels are left out
    assert store.hits + store.misses == 0
    disturb(cl, 0.5)
    assert term(cl, moved, responses=responses) == pytest.approx(term(cl, moved), rel=0.25)


def test_colour_transforms_leave_responses_alone_also_in_workers(tmp_path):
    cl, x = pointwise(4), smooth_images()
    data = densecl.WithResponses(x, cl.record([x], tmp_path), v2.Normalize([1.0] * 3, [2.0] * 3))
    _, responses = next(iter(DataLoader(data, 3, num_workers=1)))
    assert_near(responses["heads"]["old"]["scores"], cl.model(x))


def test_responses_that_do_not_belong_are_refused(cl):
    x = images()
    data = densecl.WithResponses(TensorDataset(x, masks()), cl.record([x[:3]]), v2.Identity())
    with pytest.raises(DenseCLError, match="Image 3 has no recorded response"):
        data[3]
    batch, _, responses = next(iter(DataLoader(data, 3)))
    with pytest.raises(DenseCLError, match="for 3 images"):
        term(cl, x, responses=responses)
    cl.consolidate()
    with pytest.raises(DenseCLError, match="another teacher"):
        term(cl, batch, responses=responses)
