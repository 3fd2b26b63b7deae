"""Operators that change the colours of an image. Integer pixels are clipped to their dtype's range."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT32, FLOAT64, DType, as_float, as_items
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.extras.colors import COMPONENTS, LUMINANCE
from nbtensor.extras.image_operators.geometry import check_image
from nbtensor.operators.elementwise.pointwise import SameShape
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.random.sampling import normal, uniform
from nbtensor.operators.shape.creation import full
from nbtensor.operators.shape.joining import concat
from nbtensor.operators.shape.reshaping import move_axis, view_as
from nbtensor.operators.shape.slicing import slice_axis

Numbers = float | Sequence[float]
Change = Callable[[Tensor, Tensor], Tensor]

# What MXNet's signature, and so a saved graph, has for a mean and a deviation that were left out.
_NO_MEAN, _NO_DEVIATION = (0.0,) * 4, (1.0,) * 4


def as_numbers(values: Any, what: str) -> tuple[float, ...]:
    """One or more finite numbers, which may come as an array."""
    values = values.asnumpy() if isinstance(values, Tensor) else values
    numbers = tuple([as_float(x, what) for x in as_items(values.ravel() if isinstance(values, np.ndarray) else values)])
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InvalidArgument(f"{what} must be one or more finite numbers, not {values!r}")
    return numbers


def as_spread(value: Any, what: str) -> float:
    """A finite number that is not negative."""
    if not 0 <= as_float(value, what) < math.inf:
        raise InvalidArgument(f"{what} must be finite and not negative, not {value}")
    return float(value)


def _constant(numbers: Iterable[float], like: Tensor) -> Tensor:
    """A vector that is made by operators, so that a trace captures no array."""
    return concat(*[full(1, number, like.ctx, like.dtype) for number in numbers], dim=0)


def _in_floats(x: Tensor) -> Tensor:
    return x.astype(FLOAT32 if np.can_cast(x.dtype, FLOAT32) else FLOAT64, copy=False)


def _in_dtype(x: Tensor, dtype: DType) -> Tensor:
    if np.dtype(dtype).kind in "iu":
        x = x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype, copy=False)


class _Normalize(SameShape):
    name = "_image_normalize"
    float_only = True
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def expand(self, x: Tensor) -> Tensor:
        if x.ndim not in (3, 4):
            raise InvalidArgument(f"needs the shape (channels, height, width) or a batch of them, not {x.shape}")
        for what, numbers in (("mean", self.mean), ("std", self.std)):
            if len(numbers) not in (1, x.shape[-3]):
                found = f"the shape {x.shape} has {x.shape[-3]} channels, which must come before the height"
                raise InvalidArgument(f"{what} has {len(numbers)} numbers, but {found}")
        wide = _in_floats(x)
        mean, std = (
            n[0] if len(n) == 1 else view_as(_constant(n, wide), (len(n), 1, 1)) for n in (self.mean, self.std)
        )
        return ((wide - mean) / std).astype(x.dtype, copy=False)


@builds("_image_normalize")
def normalize(data: T = OMITTED, mean: Numbers = 0.0, std: Numbers = 1.0, **common: Unpack[Common]) -> T:
    """`(data - mean) / std` for floats of shape (channels, height, width), or a batch of them.

    `mean` and `std` are numbers, or have one number for each channel.
    """
    means, deviations = as_numbers(mean, "normalize: mean"), as_numbers(std, "normalize: std")
    if 0 in deviations:
        raise InvalidArgument(f"normalize: std must not be zero, but is {std}")
    op = _Normalize(
        mean=(0.0,) if means == _NO_MEAN else means, std=(1.0,) if deviations == _NO_DEVIATION else deviations
    )
    return apply1(op, data, common)


def _luminance(x: Tensor) -> Tensor:
    return x if x.shape[2] == 1 else (x * _constant(LUMINANCE, x)).sum(2, keepdims=True)


def _brightness(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor


def _contrast(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor + _luminance(x).mean() * (1 - factor)


def _saturation(x: Tensor, factor: Tensor) -> Tensor:
    return x if x.shape[2] == 1 else x * factor + _luminance(x) * (1 - factor)


def _hue(x: Tensor, turns: Tensor) -> Tensor:
    """Turning the hue keeps each pixel's largest and smallest value, and moves the channels between the two."""
    if x.shape[2] == 1:
        return x
    planes = move_axis(x, 2, 0)
    red, green, blue = (slice_axis(planes, 0, channel, channel + 1) for channel in range(3))
    high, low = planes.max(0, keepdims=True), planes.min(0, keepdims=True)
    chroma = high - low
    unless_red = where(green == high, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = where(red == high, green - blue, unless_red) / (chroma + (chroma == 0)) + 6 * turns
    away = (sixths - view_as(_constant((0, 2, 4), x), (3, 1, 1))) / 6  # from each channel's own hue, in turns
    return move_axis(low + chroma * (2 - 6 * (away - away.round()).abs()).clip(0, 1), 0, 2)


def _lighting(x: Tensor, amounts: Tensor) -> Tensor:
    return x if x.shape[2] == 1 else x + (view_as(_constant(COMPONENTS.flat, x), (3, 3)) * amounts).sum(1)


class _Recoloring(SameShape):
    def recolored(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def turns_hue(self) -> bool:
        return False

    def expand(self, x: Tensor) -> Tensor:
        check_image(x.shape)
        if x.shape[2] not in (1, 3):
            raise InvalidArgument(f"needs 1 or 3 channels on the last axis, but the shape is {x.shape}")
        out = self.recolored(_in_floats(x))
        if self.turns_hue() and np.dtype(x.dtype).kind != "f":  # cutting off would darken what ought to stay
            out = out.round()
        return _in_dtype(out, x.dtype)


def _draw(low: float, high: float, like: Tensor) -> Tensor:
    return uniform(low, high, dtype=like.dtype, ctx=like.ctx)


class _RandomChange(_Recoloring):
    changes: ClassVar[dict[str, Change]] = {
        "_image_random_brightness": _brightness,
        "_image_random_contrast": _contrast,
        "_image_random_saturation": _saturation,
        "_image_random_hue": _hue,
    }
    name: str
    min_factor: float
    max_factor: float

    def turns_hue(self) -> bool:
        return self.changes[self.name] is _hue

    def recolored(self, x: Tensor) -> Tensor:
        return self.changes[self.name](x, _draw(self.min_factor, self.max_factor, x))


def _random_change(kind: str, data: T, low: float, high: float, common: Common) -> T:
    low, high = as_spread(low, f"{kind}: min_factor"), as_spread(high, f"{kind}: max_factor")
    if low > high:
        raise InvalidArgument(f"{kind}: min_factor {low} exceeds max_factor {high}")
    return apply1(_RandomChange(name=f"_image_{kind}", min_factor=low, max_factor=high), data, common)


@builds("_image_random_brightness")
def random_brightness(
    data: T = OMITTED, min_factor: float = OMITTED, max_factor: float = OMITTED, **common: Unpack[Common]
) -> T:
    """An image times a factor that is drawn from the range."""
    return _random_change("random_brightness", data, min_factor, max_factor, common)


@builds("_image_random_contrast")
def random_contrast(
    data: T = OMITTED, min_factor: float = OMITTED, max_factor: float = OMITTED, **common: Unpack[Common]
) -> T:
    """An image whose distances from its mean grey are scaled by a factor that is drawn from the range."""
    return _random_change("random_contrast", data, min_factor, max_factor, common)


@builds("_image_random_saturation")
def random_saturation(
    data: T = OMITTED, min_factor: float = OMITTED, max_factor: float = OMITTED, **common: Unpack[Common]
) -> T:
    """An image in which each pixel's distance from its own grey is scaled by a factor that is drawn from the range."""
    return _random_change("random_saturation", data, min_factor, max_factor, common)


@builds("_image_random_hue")
def random_hue(
    data: T = OMITTED, min_factor: float = OMITTED, max_factor: float = OMITTED, **common: Unpack[Common]
) -> T:
    """An image whose hues go round the colour wheel by a number of turns that is drawn from the range."""
    return _random_change("random_hue", data, min_factor, max_factor, common)


class _ColorJitter(_Recoloring):
    name = "_image_random_color_jitter"
    brightness: float
    contrast: float
    saturation: float
    hue: float

    def turns_hue(self) -> bool:
        return self.hue > 0

    def recolored(self, x: Tensor) -> Tensor:
        # Nothing is clipped between these three, so their order does not matter.
        for change, spread in (
            (_brightness, self.brightness),
            (_contrast, self.contrast),
            (_saturation, self.saturation),
        ):
            if spread:
                x = change(x, _draw(max(1 - spread, 0), 1 + spread, x))
        return _hue(x, _draw(-self.hue, self.hue, x)) if self.hue else x


@builds("_image_random_color_jitter")
def random_color_jitter(
    data: T = OMITTED,
    brightness: float = OMITTED,
    contrast: float = OMITTED,
    saturation: float = OMITTED,
    hue: float = OMITTED,
    **common: Unpack[Common],
) -> T:
    """All four random changes of colour. Each argument says how far its factor may be from no change."""
    spreads = {"brightness": brightness, "contrast": contrast, "saturation": saturation, "hue": hue}
    op = _ColorJitter(**{name: as_spread(value, f"random_color_jitter: {name}") for name, value in spreads.items()})
    return apply1(op, data, common)


class _AdjustLighting(_Recoloring):
    name = "_image_adjust_lighting"
    alpha: tuple[float, ...]

    def recolored(self, x: Tensor) -> Tensor:
        return _lighting(x, _constant(self.alpha, x))


@builds("_image_adjust_lighting")
def adjust_lighting(data: T = OMITTED, alpha: Sequence[float] = OMITTED, **common: Unpack[Common]) -> T:
    """An image plus the three principal components of ImageNet's colours, in the amounts `alpha`."""
    amounts = as_numbers(alpha, "adjust_lighting: alpha")
    if len(amounts) != 3:
        raise InvalidArgument(f"adjust_lighting: alpha must have 3 numbers, not {len(amounts)}")
    return apply1(_AdjustLighting(alpha=amounts), data, common)


class _RandomLighting(_Recoloring):
    name = "_image_random_lighting"
    alpha_std: float

    def recolored(self, x: Tensor) -> Tensor:
        return _lighting(x, normal(0, self.alpha_std, 3, x.dtype, x.ctx))


@builds("_image_random_lighting")
def random_lighting(data: T = OMITTED, alpha_std: float = 0.05, **common: Unpack[Common]) -> T:
    """`adjust_lighting` by normally distributed amounts."""
    return apply1(_RandomLighting(alpha_std=as_spread(alpha_std, "random_lighting: alpha_std")), data, common)
