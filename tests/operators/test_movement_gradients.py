"""The gradients of joins, splits and borders, on each of their routes, against NumPy."""

import numpy as np
import pytest

from nbtensor import MXNetError, autograd, nd


def whole_numbers(rng, shape, dtype="float32"):
    return rng.integers(-9, 10, shape).astype(dtype)


def recorded(function, values, wanted):
    arrays = [nd.array(x, dtype=x.dtype) for x in values]
    for position in wanted:
        arrays[position].attach_grad()
    with autograd.record():
        return arrays, function(*arrays)


@pytest.mark.parametrize("wanted", [[0, 1, 2], [0, 2], [1]])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5, 2), (300, 257), (0, 4)])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_join_hands_each_part_its_gradient(is_stacked, shape, axis, wanted):
    rng = np.random.default_rng(0)
    values = [whole_numbers(rng, shape) for _ in range(3)]
    join = (lambda *x: nd.stack(*x, axis=axis)) if is_stacked else (lambda *x: nd.concat(*x, dim=axis))
    parts, out = recorded(join, values, wanted)
    np.testing.assert_array_equal(out.asnumpy(), (np.stack if is_stacked else np.concatenate)(values, axis))
    head = whole_numbers(rng, out.shape)
    out.backward(nd.array(head))
    for at in wanted:
        np.testing.assert_array_equal(parts[at].grad.asnumpy(), np.split(head, 3, axis)[at].reshape(shape))


@pytest.mark.parametrize(("shape", "axis"), [((3,), 0), ((3, 4), 0), ((4, 3), -1), ((2, 3, 1), -2)])
def test_a_squeezed_split_joins_its_gradients(shape, axis):
    x = whole_numbers(np.random.default_rng(0), shape)
    (array,), parts = recorded(lambda x: nd.split(x, 3, axis=axis, squeeze_axis=True), [x], [0])
    autograd.backward(parts, [part.detach() for part in parts])
    np.testing.assert_array_equal(array.grad.asnumpy(), x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_borders_are_added_to_the_elements_that_they_repeat(mode, dtype):
    rng = np.random.default_rng(0)
    for _ in range(25):
        shape = tuple(rng.choice([1, 2, 3, 6, 21], rng.integers(1, 5)).tolist())
        widths = [rng.integers(0, min(size, 4) if mode == "reflect" else 4, 2).tolist() for size in shape]
        flat, x = sum(widths, []), whole_numbers(rng, shape, dtype)  # noqa: RUF017
        (array,), out = recorded(lambda x, flat=flat: nd.pad(x, mode, flat), [x], [0])
        np.testing.assert_array_equal(out.asnumpy(), np.pad(x, widths, mode))
        head = whole_numbers(rng, out.shape, dtype)
        out.backward(nd.array(head, dtype=dtype))
        origins = np.pad(np.arange(1, x.size + 1).reshape(shape), widths, mode)
        np.testing.assert_array_equal(array.grad.asnumpy().ravel(), np.bincount(origins.ravel(), head.ravel())[1:])


def test_each_constant_of_a_border_is_its_own():
    for value in (0.0, -0.0, np.nan, 2.0):
        assert nd.pad(nd.ones(1), "constant", (1, 0), value).asnumpy()[0].tobytes() == np.float32(value).tobytes()


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_a_border_too_wide_to_address_is_refused(shape):
    with pytest.raises(MXNetError, match="Pad"):
        nd.pad(nd.ones(shape), "constant", (0, 0, 2**63, 0))
