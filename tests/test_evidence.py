"""`cl.report` and `densecl.evaluate`."""

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score

import densecl
from tiny import Net, assert_same_state, consolidated, disturb, images, masks, observable, state_of, train, weights


def test_the_report_has_the_true_shares_and_changes_nothing(tmp_path):
    cl, x, y = consolidated(), images(), masks()
    before = weights(cl)
    with pytest.raises(densecl.DenseCLError, match="Pass a batch"):
        cl.report()
    cl.add_head("new", 3)
    train(cl, torch.optim.SGD(cl.parameters(), 0.01), x, y)
    seen, state = observable(cl), state_of(cl)
    with torch.no_grad():
        report = cl.report()
    assert observable(cl) == seen
    assert_same_state(cl.state_dict(), state)
    assert cl.report((x, y)) == report

    def length(loss):
        found = torch.autograd.grad(loss, list(cl.parameters()), allow_unused=True)
        return torch.cat([each.flatten() for each in found if each is not None]).norm().item()

    lengths = {"supervised": length(F.cross_entropy(cl(x)["new"], y))}
    for name, other in [("distill", "ewc"), ("ewc", "distill")]:
        strength, cl.regularizers[other].strength = cl.regularizers[other].strength, 0
        cl(x)
        lengths[name] = length(cl.penalty())
        cl.regularizers[other].strength = strength
    assert report.gradient == pytest.approx(
        {name: each / sum(lengths.values()) for name, each in lengths.items()}, 1e-4
    )
    then, now = (
        torch.cat([each[f"model.head.{part}"].flatten() for part in ("weight", "bias")])
        for each in (before, weights(cl))
    )
    assert report.drift["model.head"] == pytest.approx(float((now - then).norm() / then.norm()), 1e-3)
    importance = {name: float(each.sum()) for name, each in cl.regularizers["ewc"].importance.items()}
    share = sum(each for name, each in importance.items() if "head" in name) / sum(importance.values())
    assert report.importance["ewc"]["model.head"] == pytest.approx(share)
    assert f"{share:.2%}" in str(report)
    report.plot(tmp_path / "report.png")
    assert Image.open(tmp_path / "report.png").width > 1000


def test_evaluate_scores_each_head_over_its_whole_loader():
    cl, x, y = consolidated(), images(7), masks(7)
    cl.add_head("depth", 1, "regression", ignore_index=0)
    cl.add_head("tags", 2, "multilabel")
    disturb(cl)
    depth, tags = 1 + torch.rand(7, 6, 5), torch.randint(2, (7, 2, 6, 5))
    y[0], depth[1] = 255, 0
    loaders = {"old": y, "depth": depth, "tags": tags}
    seen = observable(cl)
    found = densecl.evaluate(cl, {name: zip(x.split(3), each.split(3), strict=True) for name, each in loaders.items()})
    assert observable(cl) == seen
    outputs = {name: each.detach() for name, each in cl.eval()(x).items()}
    classes = y[1:].flatten(), outputs["old"].argmax(1)[1:].flatten()
    assert found["old"]["IoU"] == pytest.approx(list(jaccard_score(*classes, average=None)))
    labels = (each.movedim(1, -1).reshape(-1, 2) for each in (tags, (outputs["tags"] > 0).long()))
    assert found["tags"]["mIoU"] == pytest.approx(jaccard_score(*labels, average="macro"))
    error = (outputs["depth"][:, 0] - depth).abs()[depth > 0]
    assert found["depth"]["absolute error"] == pytest.approx(error.mean().item())
    assert found["depth"]["relative error"] == pytest.approx((error / depth[depth > 0]).mean().item())


@pytest.mark.parametrize(
    ("loaders", "message"),
    [
        ({"olt": []}, "Did you mean 'old'"),
        ({"old": [images()]}, "no target"),
        ([], "head name"),
        ({"old": []}, "empty"),
    ],
)
def test_evaluate_names_mistakes(loaders, message):
    with pytest.raises(densecl.DenseCLError, match=message):
        densecl.evaluate(densecl.wrap(Net(), {"old": "head"}), loaders)
