"""Generated kernels against NumPy, on shapes that take their rarer routes."""

import numpy as np
import pytest

from nbtensor import nd
from nbtensor.gluon import nn
from nbtensor_ops.codegen.statements import Store, View

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
slow = pytest.mark.slow


def centred(F, x):
    return (y := x * x + 1) - y.mean(axis=-1, keepdims=True)


def case(name, function, *shapes, marks=slow):
    return pytest.param(function, shapes, id=name, marks=marks)


@pytest.mark.parametrize(
    "function,shapes",
    [
        case("too large for the stack", centred, (20, 40, 500), marks=()),
        case("a middle axis", lambda F, x: (y := x * x) - y.sum(axis=1, keepdims=True), (20, 300, 70)),
        case("one sample", centred, (1, 37)),
        case("no axes", lambda F, x, y: x * y + y * y, (), ()),
        case("by channel", lambda F, x, y: x * y + y, (17, 3, 50, 150), (1, 3, 1, 1)),
        case("few large samples", lambda F, x, y: x * y + y, (2, 3, 200, 150), (1, 3, 1, 150)),
        case("an outer sum", lambda F, x, y: (x + y) * x, (300, 1), (1, 300)),
        case("columns", lambda F, x: x[:, 1:2] * x[:, 3:4] + x[:, ::3], (100, 7)),
        case("rows", lambda F, x: (y := x * x)[1:] - y[:-1], (100, 7)),
        case("totals of columns", lambda F, x: (x * x + 1).sum(axis=(0, 2)), (333, 5, 9)),
        case("a long total", lambda F, x: (x * 0 + 0.1).mean(keepdims=True), (3_000_001,)),
        case("a long row", lambda F, x: (x * 0 + 0.1).sum(axis=1), (2, 1_000_001)),
        case("a mean near the largest number", lambda F, x: (x * 0 + 3e38).mean(axis=1), (20, 40)),
    ],
)
def test_a_region_gives_numpys_values(function, shapes):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape).astype("f") for shape in shapes]
    block = nn.HybridLambda(function)
    block.hybridize(jit=True)
    got = block(*[nd.from_numpy(np.array(value)) for value in values]).asnumpy()
    want = function(np, *[value.astype("f8") for value in values])
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-6 * np.abs(want).max())
    assert got.shape == want.shape


def test_a_view_is_reshaped_exactly_where_numpy_needs_no_copy():
    rng, memory = np.random.default_rng(0), np.arange(4 * 6 * 2 * 6)
    for _ in range(300):
        region = [
            range(rng.integers(size), size, rng.choice([1, 1, 2])) if rng.random() < 0.4 else range(size)
            for size in (4, 6, 2, 6)
        ]
        view = View.whole(Store(memory.size), (4, 6, 2, 6)).sliced(region)
        part = memory.reshape(4, 6, 2, 6)[tuple(slice(span.start, span.stop, span.step) for span in region)]
        first = rng.choice([size for size in range(1, part.size + 1) if part.size % size == 0])
        shape = tuple(map(int, rng.permutation([first, 1, part.size // first])))
        want, got = part.reshape(shape), view.reshaped(shape)
        assert (got is not None) == np.shares_memory(want, memory)
        if got is not None:
            assert (got.start + np.tensordot(got.strides, np.indices(shape), 1) == want).all()
