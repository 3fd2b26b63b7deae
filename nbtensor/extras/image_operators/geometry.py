"""Operators that move the pixels of (height, width, channels) images."""

from typing import Any, ClassVar, Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT32, DType, Shape, ShapeLike, as_bool, as_choice, as_int, as_ints
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.random_keys import next_key
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.extras import opencv
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.shape.reshaping import move_axis, view_as
from nbtensor.operators.shape.slicing import reverse
from nbtensor.operators.vision.sliding import as_count
from nbtensor_ops.backend import Buffer

_LONGEST_SIDE = 2**31 - 1  # OpenCV's limit


def check_image(shape: Shape, allows_batch: bool = False) -> None:
    """Refuse a shape that is not that of an image."""
    if len(shape) != 3 and not (allows_batch and len(shape) == 4):
        batch = ", or a batch of them" if allows_batch else ""
        raise InvalidArgument(f"needs an image of shape (height, width, channels){batch}, not the shape {shape}")


class _ToTensor(Op):
    name = "_image_to_tensor"

    def infer_dtype(self, *inputs: DType) -> DType:
        return FLOAT32

    def expand(self, x: Tensor) -> Tensor:
        check_image(x.shape, allows_batch=True)
        return move_axis(x, x.ndim - 1, x.ndim - 3).astype(FLOAT32, copy=False) / 255


@builds("_image_to_tensor")
def to_tensor(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """An image or a batch, with its channels moved before the height, and divided by 255 in float32."""
    return apply1(_ToTensor(), data, common)


class _Crop(Op):
    name = "_image_crop"
    x: int
    y: int
    width: int
    height: int

    def expand(self, image: Tensor) -> Tensor:
        check_image(image.shape, allows_batch=True)
        (height, width), right, bottom = image.shape[-3:-1], self.x + self.width, self.y + self.height
        if min(self.x, self.y) < 0 or right > width or bottom > height:
            region = f"x from {self.x} to {right} and y from {self.y} to {bottom}"
            raise InvalidArgument(f"the region with {region} leaves an image of width {width} and height {height}")
        return image[..., self.y : bottom, self.x : right, :]


@builds("_image_crop")
def crop(
    data: T = OMITTED,
    x: int = OMITTED,
    y: int = OMITTED,
    width: int = OMITTED,
    height: int = OMITTED,
    **common: Unpack[Common],
) -> T:
    """The region of an image or a batch whose top left corner is at column `x` and row `y`."""
    sizes = {"width": as_count(width, "crop: width"), "height": as_count(height, "crop: height")}
    return apply1(_Crop(x=as_int(x, "crop: x"), y=as_int(y, "crop: y"), **sizes), data, common)


class _Resize(Op):
    name = "_image_resize"
    size: Shape
    keep_ratio: bool
    interp: int

    def infer_shape(self, x: Spec) -> Shape:
        check_image(x.shape, allows_batch=True)
        *batch, height, width, channels = x.shape
        if not height * width * channels:
            raise InvalidArgument(f"the image of shape {x.shape} is empty")
        if self.keep_ratio and len(self.size) == 1:
            return (*batch, *opencv.with_short_side(height, width, self.size[0]), channels)
        return (*batch, self.size[-1], self.size[0], channels)

    @kernel()
    def on_host(self, plan: Plan, x: Buffer) -> Buffer:
        images, (height, width) = plan.backend.to_host(x), plan.shape[-3:-1]
        resized = [opencv.resize(image, height, width, self.interp) for image in images.reshape(-1, *x.shape[-3:])]
        joined = resized[0] if len(resized) == 1 else np.array(resized, plan.dtype)
        return plan.backend.from_host(joined.reshape(plan.shape), plan.dtype)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        raise MXNetError("image.resize has no gradient; contrib.BilinearResize2D has one")


def as_size(size: Any, what: str) -> Shape:
    """One length, or a width and a height."""
    lengths = as_ints(size, what)
    if len(lengths) not in (1, 2) or not 0 < min(lengths) <= max(lengths) <= _LONGEST_SIDE:
        raise InvalidArgument(f"{what} must be a length or (width, height), each from 1 to 2**31 - 1, not {size!r}")
    return lengths


@builds("_image_resize")
def resize(
    data: T = OMITTED, size: ShapeLike = (), keep_ratio: bool = False, interp: int = 1, **common: Unpack[Common]
) -> T:
    """An image or a batch in the size (width, height). One length gives a square, or with `keep_ratio` the short side.

    `interp` is 0 for the nearest pixel, 1 for bilinear, 2 for bicubic, 3 for averaging areas and 4 for Lanczos.
    It needs OpenCV, and has no gradient.
    """
    op = _Resize(
        size=as_size(size, "resize: size"),
        keep_ratio=as_bool(keep_ratio, "resize: keep_ratio"),
        interp=as_choice(as_int(interp, "resize: interp"), "resize: interp", opencv.METHODS),
    )
    return apply1(op, data, common)


class _FlipLeftRight(Op):
    name = "_image_flip_left_right"
    axis: ClassVar[int] = -2

    def expand(self, x: Tensor) -> Tensor:
        check_image(x.shape, allows_batch=True)
        return reverse(x, self.axis)


class _FlipTopBottom(_FlipLeftRight):
    name = "_image_flip_top_bottom"
    axis = -3


class _RandomFlipLeftRight(Op):
    """A second output tells the gradient what was drawn. A composite would need a kernel compiled for uint8."""

    name = "_image_random_flip_left_right"
    axis: ClassVar[int] = 1

    def infer_shape(self, x: Spec) -> list[Shape]:
        check_image(x.shape)
        return [x.shape, (1,)]

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[0] = outputs[0] = unify(inputs[0], outputs[0])

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> tuple[Buffer, Buffer]:
        flips, backend = next_key(plan.spec.ctx) % 2, plan.backend
        region = tuple(range(size)[:: -1 if axis == self.axis else 1] for axis, size in enumerate(x.shape))
        return backend.take_region(x, region) if flips else backend.copy(x), backend.full((1,), plan.dtype, flips)

    def gradient(self, step: Step, grads: list[Tensor], x: Tensor) -> list[Tensor | None]:
        choices = [view_as(grad, (1, x.size)) for grad in (reverse(grads[0], self.axis), grads[0])]
        return [view_as(where(step.result(1), *choices), x.shape)]


class _RandomFlipTopBottom(_RandomFlipLeftRight):
    name = "_image_random_flip_top_bottom"
    axis = 0


@builds("_image_flip_left_right")
def flip_left_right(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """An image or a batch, mirrored."""
    return apply1(_FlipLeftRight(), data, common)


@builds("_image_flip_top_bottom")
def flip_top_bottom(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """An image or a batch, upside down."""
    return apply1(_FlipTopBottom(), data, common)


@builds("_image_random_flip_left_right")
def random_flip_left_right(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """An image that is mirrored half of the time."""
    return apply1(_RandomFlipLeftRight(), data, common)


@builds("_image_random_flip_top_bottom")
def random_flip_top_bottom(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """An image that is upside down half of the time."""
    return apply1(_RandomFlipTopBottom(), data, common)
