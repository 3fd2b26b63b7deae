import colorsys

import numpy as np

from operator_table import Case, Fixed, Floats

IMAGE, BATCH, COLORS = (4, 5, 3), (2, 4, 5, 3), Floats((3, 2, 3), 0.1, 4)
MEAN, STD = np.array([0.5, -1, 2]), np.array([2, 0.5, 4])
FIRST_COMPONENT = 55.46 * np.array([-0.5675, -0.5808, -0.5836])
RAMP = Fixed(np.arange(1, 19).reshape(3, 2, 3))


def grey(x):
    return x @ np.array([[0.299], [0.587], [0.114]])


def turned(x, turns):
    def turn(pixel):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((hue + turns) % 1, saturation, value)

    return np.apply_along_axis(turn, 2, x)


def random_flip(name, axis):
    def is_plausible(out, x):
        return np.array_equal(out, x) or np.array_equal(out, np.flip(x, axis))

    return Case(f"image_{name}", lambda F, x: getattr(F.image, name)(x), (RAMP,), is_plausible, random=True)


CASES = [
    Case(
        "image_to_tensor",
        lambda F, x: F.image.to_tensor(x),
        (Fixed(np.arange(120).reshape(BATCH), "uint8"),),
        lambda x: x.transpose(0, 3, 1, 2) / np.float32(255),
    ),
    Case(
        "image_normalize",
        lambda F, x: F.image.normalize(x, tuple(MEAN), tuple(STD)),
        ((2, 3, 2, 4),),
        lambda x: (x - MEAN[:, None, None]) / STD[:, None, None],
    ),
    Case("image_crop", lambda F, x: F.image.crop(x, 2, 1, 3, 2), (BATCH,), lambda x: x[:, 1:3, 2:5]),
    Case(
        "image_resize",
        lambda F, x: F.image.resize(x, 8, keep_ratio=True, interp=0),
        (BATCH,),
        lambda x: x.repeat(2, 1).repeat(2, 2),
        gradient=False,
    ),
    Case("image_flip_left_right", lambda F, x: F.image.flip_left_right(x), (IMAGE,), lambda x: x[:, ::-1]),
    Case("image_flip_top_bottom", lambda F, x: F.image.flip_top_bottom(x), (IMAGE,), lambda x: x[::-1]),
    random_flip("random_flip_left_right", 1),
    random_flip("random_flip_top_bottom", 0),
    Case("image_brightness", lambda F, x: F.image.random_brightness(x, 0.5, 0.5), (IMAGE,), lambda x: x / 2),
    Case(
        "image_contrast",
        lambda F, x: F.image.random_contrast(x, 0.25, 0.25),
        (COLORS,),
        lambda x: 0.25 * x + 0.75 * grey(x).mean(),
    ),
    Case(
        "image_saturation",
        lambda F, x: F.image.random_saturation(x, 0.25, 0.25),
        (COLORS,),
        lambda x: 0.25 * x + 0.75 * grey(x),
    ),
    Case("image_hue", lambda F, x: F.image.random_hue(x, 0.375, 0.375), (COLORS,), lambda x: turned(x, 0.375)),
    Case(
        "image_color_jitter",
        lambda F, x: F.image.random_color_jitter(x, 0.5, 0, 0, 0),
        (RAMP,),
        lambda out, x: 0.5 <= out.flat[0] <= 1.5 and np.allclose(out, x * out.flat[0], 1e-2),
        random=True,
    ),
    Case(
        "image_adjust_lighting",
        lambda F, x: F.image.adjust_lighting(x, (-0.5, 0, 0)),
        (IMAGE,),
        lambda x: x - 0.5 * FIRST_COMPONENT,
    ),
    Case(
        "image_random_lighting",
        lambda F, x: F.image.random_lighting(x, 1),
        (RAMP,),
        lambda out, x: np.allclose(out - x, (out - x)[0, 0], atol=0.2) and not np.array_equal(out, x),
        random=True,
    ),
]
