"""The channels-last kernels against a NumPy reference that visits each tap."""

import itertools

import numpy as np
import pytest

from nbtensor_ops.cpu.vision.channels_last.dense import prepare_dense
from nbtensor_ops.cpu.vision.channels_last.depthwise import prepare_depthwise, prepare_max_pool
from nbtensor_ops.cpu.vision.channels_last.packing import pack_filters
from nbtensor_ops.cpu.vision.channels_last.separable import prepare_separable
from nbtensor_ops.cpu.vision.channels_last.tiles import Finish
from nbtensor_ops.launcher import get_num_threads, set_num_threads
from nbtensor_ops.windows import Window

POINT = Window((1, 1), (1, 1), (1, 1), (0, 0))


@pytest.fixture(autouse=True)
def restored_threads():
    count = get_num_threads()
    yield
    set_num_threads(count)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_geometry(rng, rank=2, most_gap=3, longest=15):
    """An input's size, a window, and the output's size. Some windows lie wholly on the padding."""
    fields = [tuple(rng.integers(*bounds, rank).tolist()) for bounds in ((1, 5), (1, 4), (1, most_gap + 1), (0, 5))]
    window = Window(*fields)
    spare = [span - 2 * pad for span, pad in zip(window.spans(), window.pad, strict=True)]
    size = tuple(max(least, 1) + int(rng.integers(longest)) for least in spare)
    return (
        size,
        window,
        tuple((n - least) // step + 1 for n, least, step in zip(size, spare, window.stride, strict=True)),
    )


def taps(size, window, out_size):
    """Each tap, with the outputs for which it lies on the input, and where."""
    for tap in itertools.product(*map(range, window.kernel)):
        outputs, inputs = [], []
        for k, length, count, step, gap, pad in zip(tap, size, out_size, *window[1:], strict=True):
            places = np.arange(count) * step + k * gap - pad
            outputs.append(np.flatnonzero((places >= 0) & (places < length)))
            inputs.append(places[outputs[-1]])
        yield tap, (slice(None), *np.ix_(*outputs)), (slice(None), *np.ix_(*inputs))


def convolved(x, weight, window, out_size, groups):
    out = np.zeros((len(x), *out_size, groups, len(weight) // groups))
    x = x.astype(float).reshape(*x.shape[:-1], groups, -1)
    for tap, outputs, inputs in taps(x.shape[1:-2], window, out_size):
        out[outputs] += np.einsum("...gc,gfc->...gf", x[inputs], weight[:, *tap].reshape(groups, -1, x.shape[-1]))
    return out.reshape(*out.shape[:-2], -1)


def random_finish(rng, shape, may_add=True):
    """A Finish, its inputs, and what it does."""
    low, high = [(-np.inf, np.inf), (0, np.inf), (-0.5, 2)][rng.integers(3)]
    finish = Finish(rng.random() < 0.7, may_add and rng.random() < 0.4, rng.random() < 0.3, low, high)
    inputs = normal(rng, 3, shape[-1]), normal(rng, *shape), normal(rng, rng.choice([1, shape[-1]]))

    def apply(y):
        y = (y + inputs[0][0]) * inputs[0][1] + inputs[0][2] if finish.terms else y
        y = y + inputs[1] if finish.residual else y
        return np.clip(np.where(y > 0, y, y * inputs[2]) if finish.slopes else y, low, high)

    return finish, list(itertools.compress(inputs, finish)), apply


@pytest.mark.parametrize("is_depthwise", [False, True])
def test_random_convolutions_match_numpy(is_depthwise):
    for seed in range(80):
        rng = np.random.default_rng(seed)
        size, window, out_size = random_geometry(rng, 1 + (seed % 5 > 0))
        groups, depth, share = int(rng.integers(1, 4)), int(rng.choice([1, 3, 16, 70])), int(rng.choice([3, 8, 32, 37]))
        if is_depthwise:
            groups, depth, share = share, 1, 1
        x = normal(rng, rng.integers(1, 4), *size, groups * depth)
        weight, shape = normal(rng, groups * share, *window.kernel, depth), (len(x), *out_size, groups * share)
        finish, inputs, apply = random_finish(rng, shape)
        if is_depthwise:
            found = prepare_depthwise(x.shape, window, shape, finish)(x, pack_filters(weight, 1), *inputs)
        else:
            found = prepare_dense(x.shape, window, shape, groups, finish)(x, pack_filters(weight, groups), *inputs)
        np.testing.assert_allclose(found, apply(convolved(x, weight, window, out_size, groups)), 1e-5, 5e-4)


@pytest.mark.parametrize("groups", [1, 20])
def test_padding_meets_no_infinite_weight_and_nan_passes_the_bounds(groups):
    rng, window = np.random.default_rng(0), Window((3, 3), (1, 1), (1, 1), (1, 1))
    x, weight = np.abs(normal(rng, 2, 5, 9, 20)), normal(rng, 20, 3, 3, 20 // groups)
    weight[:, 0, 0], x[1, 3, 3] = np.inf, np.nan
    finish = Finish(low=0, high=6)
    if groups == 1:
        run = prepare_dense(x.shape, window, x.shape, 1, finish)
    else:
        run = prepare_depthwise(x.shape, window, x.shape, finish)
    found = run(x, pack_filters(weight, 1))
    assert np.isnan(found).sum() == 9 * 20
    np.testing.assert_allclose(found, convolved(x, weight, window, (5, 9), groups).clip(0, 6), 1e-5, 1e-5)


def test_a_deep_sum_does_not_drift():
    x, weight = np.full((1, 1, 7, 100_000), 0.1, np.float32), np.ones((16, 1, 1, 100_000), np.float32)
    found = prepare_dense(x.shape, POINT, (1, 1, 7, 16), 1, Finish())(x, pack_filters(weight, 1))
    np.testing.assert_allclose(found, 10_000, 1e-5)


def test_a_pixel_has_the_same_bits_whatever_the_threads_and_the_batch():
    rng, window = np.random.default_rng(0), Window((3, 3), (1, 1), (1, 1), (1, 1))
    x, packed = normal(rng, 5, 7, 9, 100), pack_filters(normal(rng, 120, 3, 3, 100), 1)

    def run(images):
        return prepare_dense(images.shape, window, (*images.shape[:3], 120), 1, Finish())(images, packed)

    alone = np.concatenate([run(image[None]) for image in x])
    for threads in (1, 3):
        set_num_threads(threads)
        assert run(x).tobytes() == alone.tobytes()


def test_random_max_pooling_matches_numpy():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        size, window, out_size = random_geometry(rng, 1 + (seed % 5 > 0), most_gap=1)
        x = normal(rng, 2, *size, rng.choice([5, 16, 40]))
        x.flat[rng.integers(x.size, size=9)] = [np.nan, -np.inf, np.inf] * 3
        expected, is_empty = np.full((2, *out_size, x.shape[-1]), -np.inf), np.ones((2, *out_size), bool)
        for _, outputs, inputs in taps(size, window, out_size):
            expected[outputs], is_empty[outputs] = np.maximum(expected[outputs], x[inputs]), False
        expected[is_empty] = -7
        np.testing.assert_array_equal(prepare_max_pool(x.shape, window, expected.shape, -7)(x), expected)


def test_joined_layers_give_the_bits_of_separate_ones():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        size, window, out_size = random_geometry(rng, longest=25)
        window = window._replace(dilate=(1, window.dilate[1]))
        depth, channels, filters = rng.choice([5, 16, 24, 48], 3).tolist()
        x = expected = normal(rng, rng.integers(1, 4), *size, depth if seed % 3 else channels)
        layers = [(POINT, size, channels, depth), (window, out_size, channels, 1), (POINT, out_size, filters, channels)]
        finishes, arguments = [], []
        for layer in layers[seed % 3 == 0 :]:
            shape, weight = (len(x), *layer[1], layer[2]), normal(rng, layer[2], *layer[0].kernel, layer[3])
            finish, inputs, _ = random_finish(rng, shape, layer is layers[2])
            if layer is layers[1]:
                run = prepare_depthwise(expected.shape, window, shape, finish)
            else:
                run = prepare_dense(expected.shape, POINT, shape, 1, finish)
            inputs.insert(0, pack_filters(weight, 1))
            expected, finishes, arguments = run(expected, *inputs), [*finishes, finish], arguments + inputs
        set_num_threads(1 + seed % 4)
        found = prepare_separable(x.shape, window, channels, expected.shape, finishes)(x, *arguments)
        assert found.tobytes() == expected.tobytes(), seed
