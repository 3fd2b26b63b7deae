import json
import random
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import nbtensor as mx
from image_files import jpeg, marked, picture, png, white_box
from nbtensor import MXNetError, autograd, image, nd
from nbtensor.core.errors import FormatError

PIXELS = picture()
SOURCE = nd.array(PIXELS, dtype="uint8")


def seeded(function, *args):
    random.seed(1)
    np.random.seed(1)
    return function(*args)


def test_importing_needs_no_opencv_and_using_names_the_extra():
    code = """if True:
        import sys; sys.modules["cv2"] = None
        import nbtensor as mx, nbtensor.image.detection, nbtensor.gluon.data.vision.transforms
        from nbtensor.image.image import _get_interp_method
        mx.io.ImageRecordIter, mx.sym.image.resize(size=3), mx.recordio.pack((0, 0, 0, 0), b"")
        mx.image.imdecode(b"x")
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "pip install 'nbtensor[images]'" in done.stderr.splitlines()[-1]


def test_every_kind_of_file_gives_8_bit_rgb(tmp_path):
    grey, path = PIXELS[..., 0], tmp_path / "画像.png"
    for stored, wanted in (
        (PIXELS, PIXELS),
        (grey, np.dstack([grey] * 3)),
        (np.dstack([PIXELS, grey]), PIXELS),
        (PIXELS.astype("uint16") * 257, PIXELS),
    ):
        path.write_bytes(png(stored))
        assert_array_equal(image.imread(path).asnumpy(), wanted, strict=True)
    encoded, out = nd.array(np.frombuffer(png(PIXELS), "uint8"), dtype="uint8"), nd.zeros(PIXELS.shape, dtype="uint8")
    assert image.imdecode(encoded, to_rgb=False, out=out) is out
    assert_array_equal(out.asnumpy(), PIXELS[..., ::-1])
    assert_allclose(image.imdecode(encoded, 0).asnumpy(), PIXELS @ [[0.299], [0.587], [0.114]], atol=1.5)
    assert image.imdecode(jpeg(PIXELS, orientation=6)).shape == (12, 16, 3)


@pytest.mark.parametrize("data", [b"", b"text", jpeg(PIXELS)[:-30], png(PIXELS)[:-30]], ids=len)
def test_a_damaged_image_names_its_file(tmp_path, data):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(FormatError, match=r"bad\.jpg: the image is"):
        image.imread(tmp_path / "bad.jpg")


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float32"])
def test_halving_averages(dtype):
    out = image.imresize(nd.array(PIXELS, dtype=dtype), 8, 6, 9)
    assert out.dtype == np.dtype(dtype)
    assert_allclose(out.asnumpy(), PIXELS.reshape(6, 2, 8, 2, 3).mean((1, 3)), atol=0.5)


def test_sizes_and_regions():
    assert image.resize_short(SOURCE, 5).shape == (5, 6, 3)
    assert image.resize_short(SOURCE[:, :7, :1], 5).shape == (8, 5, 1)
    assert [image.scale_down((33, 17), size) for size in ((50, 70), (66, 10), (3, 4))] == [(12, 17), (33, 5), (3, 4)]
    assert [image.image._get_interp_method(9, (4, 4, *new)) for new in ((5, 5), (3, 3), (3, 5))] == [2, 3, 1]
    assert_array_equal(image.fixed_crop(SOURCE, 13, 2, 9, 3).asnumpy(), PIXELS[2:5, 13:])
    out, region = image.center_crop(SOURCE, (5, 4))
    assert_array_equal(out.asnumpy(), PIXELS[4:8, 5:10])
    out, larger = image.center_crop(SOURCE, (20, 20))
    assert (region, larger, out.shape) == ((5, 4, 5, 4), (2, 0, 12, 12), (20, 20, 3))


def test_seeded_crops_are_mxnets():
    large = nd.zeros((60, 80, 3))
    assert seeded(image.random_crop, large, (30, 20))[1] == (8, 36, 30, 20)
    assert seeded(image.random_size_crop, large, (30, 20), 0.3, (0.5, 2))[1] == (24, 2, 55, 34)
    assert seeded(image.random_size_crop, large, (30, 20), (2, 3), (0.5, 2))[1] == (25, 20, 30, 20)
    label = np.array([[1, 0.2, 0.3, 0.6, 0.8], [2, 0.5, 0.1, 0.9, 0.4]])
    out, boxes = seeded(image.DetRandomCropAug(), large, label)
    assert out.shape == (21, 17, 3)
    assert_allclose(boxes, [[1, 0.05882, 0.09524, 1, 1]], atol=1e-5)
    assert seeded(image.DetRandomPadAug(), large, label)[0].shape == (101, 84, 3)


@pytest.mark.parametrize("kind", range(5))
def test_borders_are_opencvs(kind):
    import cv2

    out = image.copyMakeBorder(SOURCE, 1, 2, 3, 4, type=kind, values=(1, 300))
    assert_array_equal(out.asnumpy(), cv2.copyMakeBorder(PIXELS, 1, 2, 3, 4, kind, value=(1, 300)))


def test_rotation():
    batch = np.stack([PIXELS.transpose(2, 0, 1)] * 2).astype("float32")
    out = image.imrotate(nd.array(batch), nd.array([30, -100])).asnumpy()
    for got, angle in zip(out, (30, -100), strict=True):
        wanted = ndimage.rotate(batch[0], angle, (2, 1), reshape=False, order=1, mode="grid-constant")
        assert_allclose(got, wanted, atol=1e-3)
    ramp = nd.arange(12).reshape(1, 3, 4)
    assert_allclose(image.imrotate(ramp, 30, zoom_in=True).asnumpy()[0, 1, :2], [2.69511, 4.56504], 1e-5)
    assert_allclose(image.imrotate(ramp, 30, zoom_out=True).asnumpy()[0, 1, :2], [0, 3.30363], 1e-5)
    assert_allclose(
        seeded(image.random_rotate, ramp, (-3, 4)).asnumpy(), image.imrotate(ramp, -0.080846).asnumpy(), 1e-4
    )


@pytest.mark.parametrize(
    ("step", "mxnet"),
    [
        (image.ColorJitterAug(0.1, 0.2, 0.3), [190.44296, 101.39598, 56.87249]),
        (image.ContrastJitterAug(0.5), [172.2848, 108.84839, 77.13017]),
        (image.HueJitterAug(0.5), [117.09653, 157.67004, -29.6686]),
        (image.LightingAug(0.5, [1, 2, 3], np.arange(9).reshape(3, 3)), [197.80373, 96.02821, 44.25268]),
        (image.RandomGrayAug(0.5), [117.5] * 3),
        (image.ColorNormalizeAug([100, 0, 50], 2), [50, 50, 0]),
        (image.SequentialAug([image.CastAug("int32"), image.ColorNormalizeAug(None, 10)]), [20, 10, 5]),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_seeded_colours_are_mxnets_and_the_input_stays(step, mxnet, dtype):
    pixel = nd.array([[[200, 100, 50]]], dtype=dtype)
    for _ in range(2):
        assert_allclose(seeded(step, pixel).asnumpy().ravel(), mxnet, 1e-5)
    assert pixel.asnumpy().tolist() == [[[200, 100, 50]]]


def test_the_usual_augmenters():
    steps = image.CreateAugmenter((3, 4, 5), 8, True, True, True, True, True, 0.1, 0, 0, 0.1, 0.1, 0.1)
    names = "Resize RandomSizedCrop HorizontalFlip Cast ColorJitter HueJitter Lighting RandomGray ColorNormalize"
    assert [type(step).__name__ for step in steps] == [f"{name}Aug" for name in names.split()]
    assert image.SequentialAug(steps)(SOURCE).shape == (4, 5, 3)
    assert json.loads(steps[0].dumps()) == ["resizeaug", {"size": 8, "interp": 2}]
    assert steps[4].dumps() == ["colorjitteraug", ['["brightnessjitteraug", {"brightness": 0.1}]']]
    out = image.SequentialAug(image.CreateAugmenter((3, 12, 16), mean=True, std=np.array([2])))(SOURCE)
    assert_allclose(out.asnumpy(), (PIXELS - [123.68, 116.28, 103.53]) / 2, atol=1e-4)


def test_boxes_follow_their_pixels():
    steps = image.CreateDetAugmenter((3, 90, 90), 0, 0.7, 0.7, rand_mirror=True, min_object_covered=[0.5, 0.9])
    label, seen = np.array([[3, 0.2, 0.25, 0.6, 0.8, 7]], "float32"), set()
    for seed in range(40):
        random.seed(seed)
        out, boxes = nd.array(marked(label[0, 1:5]), dtype="uint8"), label
        for step in steps:
            out, boxes = step(out, boxes)
        assert_allclose(boxes, [[3, *white_box(out.asnumpy()), 7]], atol=0.03)
        seen.add(boxes.tobytes())
    assert len(seen) > 30
    assert label[0, 1] == np.float32(0.2)


@pytest.mark.parametrize("name", ["random_flip_left_right", "random_flip_top_bottom"])
def test_a_random_flip_has_the_gradient_of_what_was_drawn(name):
    mx.random.seed(0)
    x, flips = nd.array(PIXELS, dtype="float32"), 0
    x.attach_grad()
    for _ in range(40):
        with autograd.record():
            out = getattr(nd.image, name)(x)
        out.backward(out)
        assert_array_equal(x.grad.asnumpy(), PIXELS)
        flips += not np.array_equal(out.asnumpy(), PIXELS)
    assert 10 < flips < 30


def test_integer_pixels_saturate_and_grey_ones_have_no_hue():
    assert_array_equal(nd.image.random_brightness(SOURCE, 2, 2).asnumpy(), (PIXELS * 2.0).clip(0, 255))
    assert_array_equal(nd.image.random_hue(SOURCE, 1 / 3, 1 / 3).asnumpy(), np.roll(PIXELS, 1, 2))
    for grey in (SOURCE[:, :, :1], SOURCE[:, :, :1].tile((1, 1, 3))):
        assert_array_equal(nd.image.random_hue(grey, 0.2, 0.4).asnumpy(), grey.asnumpy())


def test_resizing_refuses_a_gradient():
    x = nd.ones((2, 2, 1))
    x.attach_grad()
    with autograd.record():
        out = nd.image.resize(x, 3)
    with pytest.raises(MXNetError, match="no gradient"):
        out.backward()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: image.imresize(PIXELS, 2, 2), "must be an NDArray"),
        (lambda: image.imresize(SOURCE, 0, 2), "size must be"),
        (lambda: image.imresize(SOURCE, 2, 2, 7), "interp must be"),
        (lambda: image.imdecode("a.jpg"), "needs bytes"),
        (lambda: image.fixed_crop(SOURCE, -3, 0, 2, 2), "leaves an image"),
        (lambda: image.random_crop(SOURCE, 3), "width, height"),
        (lambda: image.imrotate(SOURCE, 3), "only floats"),
        (lambda: image.imrotate(nd.ones((1, 2, 2)), 3, True, True), "cannot be combined"),
        (lambda: image.DetRandomCropAug(area_range=(0.5, 0.1)), "area_range"),
        (lambda: image.CreateMultiRandCropAugmenter([0.1, 0.2], max_attempts=[1, 2, 3]), "one length"),
        (lambda: nd.image.normalize(SOURCE, 1, 2), "floating-point"),
        (lambda: nd.image.normalize(nd.ones((4, 4, 3)), (1, 2, 3)), "before the height"),
        (lambda: nd.image.normalize(nd.ones((1, 4, 4)), 0, 0), "must not be zero"),
        (lambda: nd.image.random_contrast(nd.ones((3, 4, 4)), 0, 1), "1 or 3 channels"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(MXNetError, match=cause):
        call()
