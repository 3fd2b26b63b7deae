"""Sampling, windows and correlation on random geometries, at hostile coordinates, and with bad arguments."""

import numpy as np
import pytest

import grid_reference as reference
import nbtensor as mx
from nbtensor import MXNetError, autograd, nd, sym


def with_gradients(function, *values, **settings):
    """The output, a random head gradient, and the gradient of each input."""
    arrays = [nd.array(value, dtype=value.dtype) for value in values]
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        out = function(*arrays, **settings)
    head = np.random.default_rng(0).normal(size=out.shape)
    out.backward(nd.array(head, dtype=out.dtype))
    return out.asnumpy(), head, [array.grad.asnumpy() for array in arrays]


def assert_like(expected, function, *values, **settings):
    """The output is `expected(*values)`, and each gradient gives its slope in a random direction."""
    out, head, grads = with_gradients(function, *values, **settings)
    np.testing.assert_allclose(out, expected(*values), atol=1e-10, strict=True)
    for at, grad in enumerate(grads):
        step = 1e-8 * np.random.default_rng(at).normal(size=grad.shape)
        ahead, behind = (expected(*values[:at], values[at] + move, *values[at + 1 :]) for move in (step, -step))
        assert (grad * step).sum() == pytest.approx(((ahead - behind) * head).sum() / 2, rel=1e-4, abs=1e-12)


def random_window(rng, rank):
    limits = {"kernel": (1, 4), "stride": (1, 4), "dilate": (1, 3), "pad": (0, 4)}
    return {key: tuple(rng.integers(*bounds, rank).tolist()) for key, bounds in limits.items()}


@pytest.mark.parametrize("seed", range(6))
def test_sampling_across_tiles_and_blocks_of_planes(seed):
    rng = np.random.default_rng(seed)
    images, grids = rng.normal(size=(2, 1 + seed, *rng.integers(1, 8, 2))), rng.normal(size=(2, 2, 19, 1 + 6 * seed))
    assert_like(reference.bilinear_sampler, nd.BilinearSampler, images, grids)


@pytest.mark.parametrize("seed", range(18))
def test_columns_of_any_window(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    window, size = random_window(rng, rank), (*rng.integers(5, 7, rank - 1).tolist(), int(rng.integers(5, 45)))
    x = rng.normal(size=(2, 2, *size))
    assert_like(lambda x: reference.im2col(x, **window), nd.im2col, x, **window)
    columns = rng.normal(size=reference.im2col(x, **window).shape)
    assert_like(lambda x: reference.col2im(x, size, **window), nd.col2im, columns, output_size=size, **window)


def test_taps_that_never_meet_the_image_give_zeros():
    columns = nd.im2col(nd.ones((1, 1, 1, 1)), (1, 3), stride=(1, 2**59), dilate=(1, 2**59), pad=(0, 2**59))
    assert columns.asnumpy().ravel().tolist() == [0, 1, 0]


@pytest.mark.parametrize("seed", range(8))
def test_correlation_with_any_settings(seed):
    rng = np.random.default_rng(seed)
    settings = {key: int(rng.integers(1, 4)) for key in ("stride1", "stride2", "pad_size")}
    settings |= {"kernel_size": 1 + seed // 4 * 2, "max_displacement": seed % 3, "is_multiply": seed % 2 == 0}
    a, b = rng.normal(size=(2, 2, 3, 5, 19))
    assert_like(lambda *x: reference.correlation(*x, **settings), nd.Correlation, a, b, **settings)


@pytest.mark.parametrize("seed", range(4))
def test_deformable_convolutions_with_any_window(seed):
    rng, groups, moving_groups = np.random.default_rng(seed), 1 + seed % 2, 1 + seed // 2
    window, x = random_window(rng, 2), rng.normal(size=(2, 4, 6, 7))
    settings = {"num_filter": 2, "num_group": groups, "num_deformable_group": moving_groups, **window}
    shapes = sym.contrib.ModulatedDeformableConvolution(sym.var("x"), **settings).infer_shape(x=x.shape)[0]
    offset, mask, weight, bias = (rng.normal(size=shape) for shape in shapes[1:])
    del window["kernel"]

    def expected(x, offset, *rest):
        return reference.deformable_convolution(x, offset, *[None] * (3 - len(rest)), *rest, **window)

    assert_like(expected, nd.contrib.DeformableConvolution, x, offset, weight, bias, **settings)
    assert_like(expected, nd.contrib.ModulatedDeformableConvolution, x, offset, mask, weight, bias, **settings)


def test_the_two_deformable_convolutions_have_the_borders_of_mxnet():
    x, one = nd.arange(1, 4).reshape(1, 1, 3, 1), nd.ones((1, 1, 1, 1))
    settings = {"kernel": (1, 1), "num_filter": 1, "no_bias": True}
    offset = nd.array([-0.5, 1.5, 1, 0, 0, 0]).reshape(1, 2, 3, 1)  # to the rows -0.5, 2.5 and 3
    plain = nd.contrib.DeformableConvolution(x, offset, one, **settings)
    modulated = nd.contrib.ModulatedDeformableConvolution(x, offset, nd.ones_like(x), one, **settings)
    assert plain.asnumpy().ravel().tolist() == [0, 3, 0] and modulated.asnumpy().ravel().tolist() == [0.5, 1.5, 0]


@pytest.mark.parametrize(("group_size", "pooled_size", "parts", "classes"), [(3, 3, 3, 2), (2, 5, 3, 1), (1, 2, 1, 4)])
def test_deformable_pooling_of_regions_inside_outside_and_reversed(group_size, pooled_size, parts, classes):
    rng = np.random.default_rng(group_size)
    rois = np.array([[0, 1.2, 2.5, 9, 11], [1, -6, -3, 30, 8], [1, 5, 5, 3, 3], [0, 40, 40, 50, 50]])
    x, trans = rng.normal(size=(2, 4 * group_size**2, 7, 8)), rng.normal(size=(4, 2 * classes, parts, parts))
    settings = {"spatial_scale": 0.47, "output_dim": 4, "group_size": group_size, "pooled_size": pooled_size}
    settings |= {"sample_per_part": 2, "trans_std": 0.1}

    def pooled(x, *trans):
        more = {"part_size": parts, "no_trans": not trans}
        return nd.contrib.DeformablePSROIPooling(x, nd.array(rois, dtype="f8"), *trans, **more, **settings)

    assert_like(lambda x, trans: reference.deformable_pooling(x, rois, trans, **settings), pooled, x, trans)
    assert_like(lambda x: reference.deformable_pooling(x, rois, 0 * trans, **settings), pooled, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_far_points_give_zero_and_nan_points_give_nan(dtype, axis):
    grid = np.zeros((1, 2, 1, 7), dtype)
    grid[0, axis, 0] = [np.inf, -np.inf, 3e38, -1e19, 2**31, 3, np.nan]
    images = np.full((1, 2, 3, 3), np.inf, dtype)  # any pixel that is read would show
    out, _, (of_images, of_grid) = with_gradients(nd.BilinearSampler, images, grid)
    assert not out[..., :6].any() and np.isnan(out[..., 6]).all()
    assert not of_images.any() and not of_grid[..., :6].any()
    offset = grid.transpose(3, 1, 0, 2).copy()
    arrays = np.full((7, 1, 1, 1), np.inf, dtype), offset, np.ones((1, 1, 1, 1), dtype)
    out = with_gradients(nd.contrib.DeformableConvolution, *arrays, kernel=(1, 1), num_filter=1, no_bias=True)[0]
    np.testing.assert_array_equal(out.ravel(), [0] * 6 + [np.nan])


def test_many_points_on_one_pixel_add_up_without_drift():
    x = nd.ones((1, 1, 1, 1))
    x.attach_grad()
    with autograd.record():
        out = nd.BilinearSampler(x, nd.zeros((1, 2, 1000, 1000))) * 0.1
    out.backward()
    assert x.grad.item() == pytest.approx(1e5, rel=1e-6)


def test_gradients_do_not_follow_the_number_of_threads():
    rng, results, before = np.random.default_rng(0), [], mx.get_num_threads()
    (a, b), grid = rng.normal(size=(2, 2, 9, 40, 40)).astype("f4"), rng.normal(size=(2, 2, 90, 90)).astype("f4")
    try:
        for threads in (1, 2):
            mx.set_num_threads(threads)
            calls = (nd.BilinearSampler, a, grid), (nd.Correlation, a, b), (lambda x: nd.im2col(x, (3, 3)), a)
            results.append([grad.tobytes() for call in calls for grad in with_gradients(*call)[2]])
    finally:
        mx.set_num_threads(before)
    assert results[0] == results[1]


def test_empty_batches_and_single_rows():
    none, pooling = np.zeros((0, 2, 3, 3), "f4"), {"spatial_scale": 1, "output_dim": 2, "group_size": 1}
    assert with_gradients(nd.BilinearSampler, none, none)[0].shape == (0, 2, 3, 3)
    assert with_gradients(nd.Correlation, none, none)[0].shape == (0, 9, 1, 1)
    assert with_gradients(nd.im2col, none, kernel=(2, 2))[0].shape == (0, 8, 4)
    inputs = none, none, np.ones((4, 2, 1, 1), "f4"), np.ones(4, "f4")
    assert with_gradients(nd.contrib.DeformableConvolution, *inputs, kernel=(1, 1), num_filter=4)[0].shape[:2] == (0, 4)
    inputs = np.ones((1, 2, 3, 3), "f4"), np.zeros((0, 5), "f4"), none
    out, _, grads = with_gradients(nd.contrib.DeformablePSROIPooling, *inputs, pooled_size=3, **pooling)
    assert out.shape == (0, 2, 3, 3) and not grads[0].any()
    grid = nd.GridGenerator(nd.array([[1, 0, 0, 0, 1, 0]]), "affine", (1, 3))
    assert grid.asnumpy().ravel().tolist() == [-1, 0, 1, 0, 0, 0]


def test_a_second_derivative_of_sampling_is_refused():
    x = nd.ones((1, 2, 2, 2))
    x.attach_grad()
    with autograd.record():
        (grad,) = autograd.grad([nd.BilinearSampler(x, x)], [x], create_graph=True)
    with pytest.raises(MXNetError, match="no second derivative"):
        grad.backward()


def ones(*shapes):
    return [nd.ones(shape) for shape in shapes]


def pool(*inputs, **changes):
    settings = {"spatial_scale": 1, "output_dim": 2, "group_size": 1, "pooled_size": 2, "no_trans": not inputs[1:]}
    return nd.contrib.DeformablePSROIPooling(nd.ones(X), *inputs, **settings | changes)


def deform(*shapes, **changes):
    settings = {"kernel": (1, 1), "num_filter": 1, "no_bias": True}
    return nd.contrib.DeformableConvolution(*ones(X, *shapes), **settings | changes)


X = (1, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nd.BilinearSampler(*ones(X, (2, 2, 3, 3))), r"grid must have shape \(1, 2,"),
        (lambda: nd.GridGenerator(*ones((1, 6)), "affine"), "target_shape"),
        (lambda: nd.GridGenerator(*ones((1, 5)), "affine", (2, 2)), r"\(batch, 6\)"),
        (lambda: nd.GridGenerator(*ones(X), "warp", (2, 2)), "keeps the flow's size"),
        (lambda: nd.GridGenerator(*ones((1, 2, 1, 3)), "warp"), "at least 2 by 2"),
        (lambda: nd.SpatialTransformer(*ones(X, (2, 6)), (2, 2), "affine", "bilinear"), "loc must have shape"),
        (lambda: nd.im2col(*ones(X), (4, 1)), "kernel spans"),
        (lambda: nd.im2col(*ones(X), (2,)), "axes NCW"),
        (lambda: nd.col2im(*ones((1, 4, 3)), (3, 3), (2, 2)), r"channels \* 4, 4"),
        (lambda: nd.Correlation(*ones(X, X), kernel_size=2), "must be odd"),
        (lambda: nd.Correlation(*ones(X, X), max_displacement=2), "too small"),
        (lambda: nd.Correlation(*ones(X, X), pad_size=-1), "not be negative"),
        (lambda: nd.Correlation(*ones(X, (1, 2, 3, 4))), "one shape"),
        (lambda: deform((1, 2, 2, 2), (1, 2, 1, 1)), "the offset must have shape"),
        (lambda: deform(X, (1, 2, 1, 1), num_deformable_group=3), "num_deformable_group 3 must divide"),
        (lambda: deform(X, (1, 2, 1, 1), (1,)), "although no_bias"),
        (lambda: deform(X, (1, 2, 1), kernel=1), "a height and a width"),
        (lambda: pool(nd.array([[1, 0, 0, 1, 1]])), "one of the 1 images"),
        (lambda: pool(nd.array([[-1, 0, 0, 1, 1]])), "one of the 1 images"),
        (lambda: pool(nd.zeros((1, 5)), group_size=2), "8 channels"),
        (lambda: pool(nd.zeros((1, 5)), nd.zeros(X)), "trans must have shape"),
        (lambda: pool(nd.zeros((1, 5)), nd.zeros((1, 6, 2, 2))), "must divide output_dim"),
        (lambda: pool(nd.zeros((1, 5)), nd.zeros((1, 2, 2, 2)), no_trans=True), "although no_trans"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(MXNetError, match=message):
        call()
