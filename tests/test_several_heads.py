"""`unwrap` with a list of heads."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import densecl
import families
from densecl import DenseCLError
from tiny import Net, assert_near, disturb, images

pytestmark = pytest.mark.filterwarnings("ignore")


class Untraceable(nn.Module):
    """It pads and crops, edits its input and its blocks' outputs in place, and averages a flipped pass."""

    def __init__(self):
        super().__init__()
        self.near = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.far = nn.Sequential(nn.Conv2d(8, 64, 3, 2, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1))
        self.up, self.head = nn.Conv2d(64, 8, 1), nn.Conv2d(8, 3, 1)

    def once(self, x):
        near = self.near(x)
        features = self.up(self.far(near))
        features += near[..., ::2, ::2]
        return F.interpolate(self.head(features), scale_factor=2.0)

    def forward(self, x):
        height, width = x.shape[2:]
        x -= 0.5
        x = F.pad(x, (0, width % 2, 0, height % 2)) if height % 2 or width % 2 else x
        return {"out": ((self.once(x) + self.once(x.flip(3)).flip(3)) / 2)[..., :height, :width]}


class Softmax(Net):
    def forward(self, x):
        return super().forward(x).softmax(1)


class Stashing(nn.Sequential):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last.mean(1, keepdim=True)


class SideEffects(Net):
    def __init__(self):
        super().__init__()
        self.body = Stashing(*self.body)

    def forward(self, x):
        return self.head(self.body(x) * self.body.last)


class TwoDecoders(Net):
    def __init__(self):
        super().__init__()
        self.neck, self.other = nn.Conv2d(4, 16, 3, padding=1), nn.Linear(16, 2)

    def forward(self, x, gain):
        features = self.body(x) * gain
        return self.head(features), self.other(self.neck(features).mean((2, 3)))


def with_heads(model, x):
    cl = densecl.wrap(model.eval(), regularizers="l2")
    cl.consolidate([x.clone()])
    cl.add_head("depth", 1, "regression")
    cl.add_head("parts", 4)
    disturb(cl.added)
    return cl.eval()


@torch.no_grad()
def assert_serves(served, cl, x, *more, **options):
    """The same predictions, for no more multiplications than the learner's one pass."""
    with FlopCounterMode(display=False) as ours:
        found = served(x.clone(), *more, **options)
    with FlopCounterMode(display=False) as theirs:
        wanted = cl(x.clone(), *more, **options)
    assert type(found) is dict and found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert_near(found[name], values)
    assert 0 < ours.get_total_flops() <= theirs.get_total_flops()


MODELS = {"untraceable": Untraceable, "softmax": Softmax, "side effects": SideEffects} | families.MODELS


@pytest.mark.parametrize("name", ["untraceable", "softmax", "side effects", "smp-linknet", "hf-segformer"])
def test_the_trunk_runs_once_without_densecl(name):
    cl = with_heads(MODELS[name](), images(2, 32, 32))
    served = cl.unwrap(["depth", "main", "parts"])
    assert sum(map(torch.numel, served.parameters())) <= sum(map(torch.numel, cl.parameters()))
    assert not any(type(each).__module__.startswith("densecl") for each in served.modules())
    if not name.startswith("hf"):  # its own hooks cannot be pickled
        saved = pickle.dumps(served)
        assert b"densecl" not in saved
        served = pickle.loads(saved)
    assert_serves(served, cl, images(3, 64, 32) if "smp" in name else images(3, 37, 41))


def test_heads_of_the_models_own_and_further_arguments():
    cl, x = densecl.wrap(TwoDecoders(), {"dense": "head", "whole": densecl.Head("other", "classification")}), images()
    cl(x, gain=torch.tensor(2.0))
    cl.add_head("tags", 5, like="whole", branch=False)
    assert_serves(cl.unwrap(cl.heads), cl.eval(), x, gain=torch.tensor(3.0))


def test_a_copy_serves_threads_and_outlives_a_bad_input():
    cl, inputs = with_heads(Untraceable(), images(2, 16, 16)), [images(1, size, 9) for size in range(8, 20)]
    served = copy.deepcopy(cl.unwrap(["main", "depth"]))
    with served.model_1.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        served(images())
    wanted = [cl(each.clone())["depth"] for each in inputs]
    assert_near(served(inputs[0].clone())["depth"], wanted[0])
    with ThreadPoolExecutor(3) as threads:
        for found, each in zip(threads.map(served, inputs), wanted, strict=True):
            assert_near(found["depth"], each)


def test_it_goes_through_onnx_with_each_shared_layer_once():
    cl, x = with_heads(Untraceable(), images(2, 16, 16)), images(2, 16, 16)
    names, sizes = ["main", "depth"], ({0: torch.export.Dim.DYNAMIC},)
    program = torch.onnx.export(cl.unwrap(names), (x.clone(),), output_names=names, dynamic_shapes=sizes, verbose=False)
    weights = [node.input[1] for node in program.model_proto.graph.node if node.op_type == "Conv"]
    assert sum(".far.2." in each for each in weights) == 2  # the plain pass and the flipped one
    onnxruntime, x = pytest.importorskip("onnxruntime"), images(3, 16, 16)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    for name, found in zip(names, session.run(names, {"x": x.numpy().copy()}), strict=True):
        assert_near(torch.from_numpy(found), cl(x.clone())[name])


@pytest.mark.parametrize(("names", "cause"), [([], "empty list"), (["main", "dept"], "'dept'"), (3, "3")])
def test_bad_names(names, cause):
    with pytest.raises(DenseCLError, match=cause):
        densecl.wrap(Net()).unwrap(names)
