"""`logsumexp` against SciPy, where plain exponentials fail."""

import numpy as np
import pytest
from scipy import special

from nbtensor import autograd, nd

INF = np.inf
ROWS = np.array([[1e4, 1e4 + 1, -INF], [0, -50, -INF], [7, 7, 7], [3e38, -3e38, 0], [-INF] * 3, [INF, 0, -INF]], "f")


def test_values_and_gradients_at_extremes():
    x = nd.array(np.r_[ROWS, [[np.nan, INF, 1]]])
    x.attach_grad()
    with autograd.record():
        out = nd.logsumexp(x, axis=1)
    out.backward()
    np.testing.assert_allclose(out.asnumpy(), [*special.logsumexp(ROWS[:4].astype("f8"), 1), -INF, INF, np.nan], 1e-6)
    slopes = np.r_[special.softmax(ROWS[:4].astype("f8"), 1), np.zeros((2, 3)), [[np.nan] * 3]]
    np.testing.assert_allclose(x.grad.asnumpy(), slopes, 1e-6)


@pytest.mark.parametrize("shape,axis,want", [((2, 0), 1, [-INF, -INF]), ((0, 2), 1, []), ((0,), None, [-INF])])
def test_empty_axes(shape, axis, want):
    assert nd.logsumexp(nd.zeros(shape), axis).asnumpy().tolist() == want


def test_integers_and_no_axes():
    x = np.array([[1, 900], [3, 4]])
    for axis in (0, ()):
        got = nd.logsumexp(nd.array(x, dtype="int64"), axis).asnumpy()
        np.testing.assert_allclose(got, special.logsumexp(x * 1.0, axis), strict=True)
