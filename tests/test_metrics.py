"""The metrics against scikit-learn, and against tables worked out by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from densecl import metrics


@given(st.integers(2, 8), st.integers(0, 1000))
def test_iou_and_accuracy(classes, seed):
    random = np.random.default_rng(seed)
    predicted, target = random.integers(classes, size=(2, 3, 20))
    target[:, ::7] = 255
    batches = zip(torch.from_numpy(predicted), torch.from_numpy(target), strict=True)
    confusion = sum(metrics.confusion_matrix(*batch, classes + 1) for batch in batches)
    pair = target[target != 255], predicted[target != 255]
    by_class = metrics.class_iou(confusion)
    np.testing.assert_allclose(by_class[~by_class.isnan()], reference.jaccard_score(*pair, average=None))
    assert by_class[-1].isnan()
    assert metrics.mean_iou(confusion) == pytest.approx(reference.jaccard_score(*pair, average="macro"))
    assert metrics.accuracy(confusion) == pytest.approx(reference.accuracy_score(*pair))


@given(st.integers(0, 1000))
def test_depth_errors(seed):
    predicted, depth = np.random.default_rng(seed).uniform(0.5, 2, (2, 3, 20))
    depth[0, :9], depth[1, 0], predicted[2, 0] = 0, np.nan, -1
    batches = zip(torch.from_numpy(predicted), torch.from_numpy(depth), strict=True)
    found = metrics.depth_errors(sum(metrics.depth_sums(*batch) for batch in batches))
    wanted, given = depth[depth > 0], predicted[depth > 0]
    assert found["relative error"] == pytest.approx(reference.mean_absolute_percentage_error(wanted, given))
    assert found["RMSE"] == pytest.approx(reference.root_mean_squared_error(wanted, given))
    assert found["δ<1.25"] == pytest.approx(np.mean((np.maximum(given / wanted, wanted / given) < 1.25) & (given > 0)))


def test_transfer():
    matrix = [[50], [56, 40], [44, 41, 30]]
    assert metrics.backward_transfer(matrix) == (-6 + 1) / 2
    assert metrics.forgetting(matrix) == (12 - 1) / 2
    assert metrics.forward_transfer(matrix, [50, 38, 31]) == (2 - 1) / 2
    assert (metrics.ratio(30, 40), metrics.ratio(0.4, 0.2, error=True)) == (0.75, 0.5)
