"""Pooling over regions against plain loops, on regions that leave the image, and on those that make no sense."""

import numpy as np
import pytest

import detection_reference as reference
import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.operators.vision.detection import cells

SIZES = {"pooled_size": (2, 4), "spatial_scale": 0.5}
VARIANTS = [
    ("ROIPooling", reference.roi_pooling, SIZES),
    ("ROIAlign", reference.roi_align, SIZES),
    ("ROIAlign", reference.roi_align, SIZES | {"sample_ratio": 3, "aligned": True}),
    ("ROIAlign", reference.roi_align, SIZES | {"position_sensitive": True}),
    ("RROIAlign", reference.rotated_roi_align, SIZES),
    ("RROIAlign", reference.rotated_roi_align, SIZES | {"sampling_ratio": 2}),
    ("PSROIPooling", reference.position_sensitive_pooling, {"spatial_scale": 0.5, "pooled_size": 4, "group_size": 2}),
]
every_variant = pytest.mark.parametrize(("name", "expected", "options"), VARIANTS)


def run(name, options, x, rois, dtype="float64"):
    """The output, a head gradient and the data's gradient. The regions get an angle where they need one."""
    x, rois = nd.array(x, dtype=dtype), nd.array(np.array(rois)[:, : 6 if name == "RROIAlign" else 5], dtype=dtype)
    options = options | ({"output_dim": x.shape[1] // 4} if name == "PSROIPooling" else {})
    x.attach_grad()
    with autograd.record():
        out = getattr(nd if name == "ROIPooling" else nd.contrib, name)(x, rois, **options)
    head = np.random.default_rng(0).normal(size=out.shape)
    out.backward(nd.array(head, dtype=dtype))
    return out.asnumpy(), head, x.grad.asnumpy()


def regions(rng, count):
    starts = rng.uniform(-8, 14, (count, 2))
    return np.c_[
        rng.integers(-1, 2, count), starts, starts + rng.uniform(0, 25, (count, 2)), rng.uniform(0, 360, count)
    ]


@every_variant
def test_values_and_gradients(name, expected, options, monkeypatch):
    monkeypatch.setattr(cells, "_SAMPLES_PER_BLOCK", 50)
    rng = np.random.default_rng(1)
    x, rois = rng.normal(size=(2, 88, 5, 7)), regions(rng, 12)
    out, head, grad = run(name, options, x, rois)
    own = rois[:, : 6 if name == "RROIAlign" else 5]
    np.testing.assert_allclose(out, expected(x, own, **options), atol=1e-12)
    step = 1e-9 * rng.normal(size=x.shape)
    assert (grad * step).sum() == pytest.approx(((expected(x + step, own, **options) - out) * head).sum(), 1e-4, 0)


@every_variant
def test_results_do_not_depend_on_the_threads(name, expected, options):
    rng, before, results = np.random.default_rng(2), mx.get_num_threads(), []
    x, rois = rng.normal(size=(2, 200, 5, 7)), regions(rng, 200)
    try:
        for threads in (1, 3):
            mx.set_num_threads(threads)
            results.append(run(name, options, x, rois, "float32"))
    finally:
        mx.set_num_threads(before)
    np.testing.assert_equal(*results)


@every_variant
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_huge_regions_cost_no_more_than_the_image(name, expected, options, dtype):
    far = 2e9
    rois = [
        [0, -far, -far, far, far, 0],
        [0, 0, 0, far, far, 45],
        [0, far, far, 2 * far, 2 * far, 9],
        [0, 1, 0, 2, far, 0],
    ]
    out, _, grad = run(name, options, np.ones((1, 8, 5, 7)), rois, dtype)
    assert ((out >= 0) & (out <= 1.0001)).all() and np.isfinite(grad).all()
    assert name == "RROIAlign" or not out[2].any()


def test_a_large_region_has_every_point_that_is_on_the_image():
    x, rois = np.random.default_rng(0).normal(size=(1, 1, 3, 4)), np.array([[0, -30.3, -21.2, 40.1, 33.7]])
    options = {"pooled_size": (1, 2), "spatial_scale": 1}
    np.testing.assert_allclose(run("ROIAlign", options, x, rois)[0], reference.roi_align(x, rois, **options))
    turned = np.array([[0, 9.1, -7.3, 50.2, 41.7, 33]])
    want = reference.rotated_roi_align(x, turned, **options)
    np.testing.assert_allclose(run("RROIAlign", options, x, turned)[0], want)
    assert want.any()


@every_variant
def test_padding_and_no_regions_read_nothing(name, expected, options):
    x = np.full((1, 8, 2, 2), np.nan)
    out, _, grad = run(name, options, x, [[-1, np.nan, 0, np.inf, 1, 0], [0, 50, 50, 60, 60, 0]])
    assert not out.any() and not grad.any()
    out, _, grad = run(name, options, x, np.zeros((0, 6)))
    assert len(out) == 0 and not grad.any()


@every_variant
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e10])
def test_a_coordinate_that_is_no_place_is_refused(name, expected, options, value):
    with pytest.raises(ValueError, match=f"{name}: row 1 of rois"):
        run(name, options, np.ones((1, 8, 2, 2)), [[0, 0, 0, 1, 1, 0], [0, 0, value, 1, 1, 0]])


@every_variant
@pytest.mark.parametrize("image", [2, 1e30, np.nan])
def test_an_image_outside_the_batch(name, expected, options, image):
    arguments = name, options, np.ones((2, 8, 2, 2)), [[image, 0, 0, 1, 1, 0]]
    if name == "ROIPooling" and image > 0:
        assert not run(*arguments)[0].any()
    else:
        with pytest.raises(IndexError, match=r"names image .* in a batch of 2"):
            run(*arguments)


def test_the_first_maximum_gets_the_gradient_and_nan_is_kept():
    x = np.array([[1, 7, 7, 7], [1, np.nan, 9, 3], [-np.inf] * 4]).reshape(1, 3, 2, 2)
    out, head, grad = run("ROIPooling", {"pooled_size": (1, 1), "spatial_scale": 1}, x, [[0, 0, 0, 1, 1]])
    np.testing.assert_equal(out.ravel(), [7, np.nan, -np.inf])
    np.testing.assert_equal(grad.reshape(3, 4), np.eye(4)[[1, 1, 0]] * head.reshape(3, 1))


@pytest.mark.parametrize(
    ("shape", "rois", "options", "message"),
    [
        ((1, 8, 2, 2), [[0, 0, 0, 1]], {}, r"rois must have shape \(regions, 5\)"),
        ((8, 2, 2), [[0, 0, 0, 1, 1]], {}, "NCHW"),
        ((1, 8, 0, 2), [[0, 0, 0, 1, 1]], {}, "no pixels"),
        ((1, 9, 2, 2), [[0, 0, 0, 1, 1]], {"position_sensitive": True}, "8 groups"),
        ((1, 8, 2, 2), [[0, 2, 0, 1, 1]], {"aligned": True}, "negative side"),
        ((1, 8, 2, 2), [[0, 0, 0, 1, 1]], {"sample_ratio": 10**9}, "limit of 256"),
        ((1, 8, 2, 2), [[0, 0, 0, 1, 1]], {"pooled_size": (0, 2)}, "pooled_size"),
        ((1, 8, 2, 2), [[0, 0, 0, 1, 1]], {"spatial_scale": np.nan}, "spatial_scale"),
    ],
)
def test_bad_input_is_named(shape, rois, options, message):
    with pytest.raises(ValueError, match=f"ROIAlign: .*{message}"):
        run("ROIAlign", SIZES | options, np.ones(shape), rois)
