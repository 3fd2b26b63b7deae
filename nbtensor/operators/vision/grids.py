"""Sampling images at arbitrary points, and the grids of points that transform an image."""

from typing import Any, Unpack

from nbtensor.core.arguments import INT64, Shape, ShapeLike, as_choice, as_ints
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, cached_op
from nbtensor.core.spec import Spec, expect_shape
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.shape.creation import arange, zeros
from nbtensor.operators.shape.joining import concat
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.vision.borders import check_images
from nbtensor.operators.vision.hosted import Hosted, HostedGradient
from nbtensor.operators.vision.sliding import per_axis, widened
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision import points as kernels


class _Sample(Hosted):
    name = "_values_at_points"
    free_inputs = (2,)
    is_normalised: bool

    def infer_shape(self, x: Spec, points: Spec, layers: Spec) -> Shape:
        return (*x.shape[:2], points.shape[2])

    def compute(self, x: Buffer, points: Buffer, layers: Buffer) -> Buffer:
        return kernels.sample(x, points, layers, self.is_normalised)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, points: Tensor, layers: Tensor) -> list[Tensor | None]:
        inputs, is_normalised = (densely(grad), points, layers), self.is_normalised
        return [
            apply(_ImageGradient(is_normalised=is_normalised, size=x.shape[2:]), inputs) if step.needs[0] else None,
            apply(_PointGradient(is_normalised=is_normalised), (x, *inputs)) if step.needs[1] else None,
            None,
        ]


class _ImageGradient(HostedGradient):
    name = "_spread_points"
    free_inputs = (2,)
    is_normalised: bool
    size: Shape

    def infer_shape(self, grad: Spec, points: Spec, layers: Spec) -> Shape:
        return (*grad.shape[:2], *self.size)

    def compute(self, grad: Buffer, points: Buffer, layers: Buffer) -> Buffer:
        return kernels.image_gradient(grad, points, layers, self.is_normalised, self.size)


class _PointGradient(HostedGradient):
    name = "_slopes_at_points"
    free_inputs = (3,)
    is_normalised: bool

    def infer_shape(self, x: Spec, grad: Spec, points: Spec, layers: Spec) -> Shape:
        return points.shape

    def compute(self, x: Buffer, grad: Buffer, points: Buffer, layers: Buffer) -> Buffer:
        return kernels.point_gradient(x, grad, points, layers, self.is_normalised)


def sample_at(x: Tensor, points: Tensor, layers: Tensor | None = None, is_normalised: bool = False) -> Tensor:
    """Bilinear samples, with the inputs that `nbtensor_ops.cpu.vision.points` describes."""
    layers = zeros(0, x.ctx, INT64) if layers is None else layers
    return apply(cached_op(_Sample, is_normalised=is_normalised), (x, points, layers))


def counting(count: int, like: Tensor) -> Tensor:
    """The whole numbers below `count`, in the dtype and on the device of `like`."""
    return arange(count, ctx=like.ctx, dtype=like.dtype)


def _on_grid(x: Tensor, grid: Tensor) -> Tensor:
    check_images(x)
    batch, channels, height, width = x.shape
    if grid.ndim != 4 or grid.shape[:2] != (batch, 2):
        raise InvalidArgument(f"the grid must have shape ({batch}, 2, height, width), not {grid.shape}")
    points = view_as(widened(grid), (batch, 2, grid.shape[2] * grid.shape[3]))
    out = sample_at(view_as(widened(x), (batch, channels, 1, height, width)), points, is_normalised=True)
    return view_as(out, (batch, channels, *grid.shape[2:])).astype(x.dtype, copy=False)


def _affine_grid(theta: Tensor, size: Shape) -> Tensor:
    if theta.ndim != 2 or theta.shape[1] != 6:
        raise InvalidArgument(f"affine transforms must have shape (batch, 6), not {theta.shape}")
    of_x, of_y, shift = view_as(widened(theta), (theta.shape[0], 2, 1, 3)).split(3, axis=3)
    y, x = [(2 * counting(length, shift) - (length - 1)) / max(length - 1, 1) for length in size]
    return (of_x * x + shift) + of_y * view_as(y, (size[0], 1))


def _warped_grid(flow: Tensor) -> Tensor:
    if flow.ndim != 4 or flow.shape[1] != 2 or min(flow.shape[2:]) < 2:
        raise InvalidArgument(f"a flow must have shape (batch, 2, height, width), of at least 2 by 2, not {flow.shape}")
    (height, width), (along_x, along_y) = flow.shape[2:], widened(flow).split(2, axis=1)
    x, y = along_x + counting(width, along_x), along_y + view_as(counting(height, along_y), (height, 1))
    return concat(x / ((width - 1) / 2), y / ((height - 1) / 2), dim=1) - 1


class _BilinearSampler(Op):
    name = "BilinearSampler"
    input_names = ("data", "grid")
    float_only = True

    def expand(self, x: Tensor, grid: Tensor) -> Tensor:
        return _on_grid(x, grid)


class _GridGenerator(Op):
    name = "GridGenerator"
    float_only = True
    transform_type: str
    target_shape: Shape

    def expand(self, x: Tensor) -> Tensor:
        grid = _affine_grid(x, self.target_shape) if self.transform_type == "affine" else _warped_grid(x)
        if any(self.target_shape) and self.target_shape != grid.shape[2:]:
            raise InvalidArgument(
                f"a warp keeps the flow's size {grid.shape[2:]}, but target_shape is {self.target_shape}"
            )
        return grid.astype(x.dtype, copy=False)


class _SpatialTransformer(Op):
    name = "SpatialTransformer"
    input_names = ("data", "loc")
    float_only = True
    target_shape: Shape
    transform_type: str
    sampler_type: str

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[1] = unify(inputs[1], (inputs[0][0] if inputs[0] else 0, 6))

    def expand(self, x: Tensor, loc: Tensor) -> Tensor:
        check_images(x)
        expect_shape(loc._spec, (x.shape[0], 6), "loc")
        return _on_grid(x, _affine_grid(loc, self.target_shape))


def _target_size(shape: Any, name: str, least: int) -> Shape:
    return per_axis(as_ints(shape, f"{name}: target_shape") or (0, 0), f"{name}: target_shape", 2, least)


@builds("BilinearSampler")
def bilinear_sampler(
    data: T = OMITTED, grid: T = OMITTED, cudnn_off: bool | None = None, **common: Unpack[Common]
) -> T:
    """Interpolate (batch, channels, height, width) images at the points of a (batch, 2, rows, columns) grid.

    The grid has x and then y, which are -1 and 1 at the centres of the first and last pixel.
    The images are zero beyond their edges. `cudnn_off` is a tuning hint, and unused.
    """
    return apply2(cached_op(_BilinearSampler), data, grid, common)


@builds("GridGenerator")
def grid_generator(
    data: T = OMITTED, transform_type: str = OMITTED, target_shape: ShapeLike = (0, 0), **common: Unpack[Common]
) -> T:
    """A grid for `BilinearSampler`, from `affine` transforms or from a `warp`.

    An affine transform is a row of 6 numbers: a 2 by 3 matrix that maps each `(x, y, 1)` of a regular grid of
    `target_shape`. A warp is (batch, 2, height, width), and moves each pixel by so many pixels along x and y.
    """
    kind = as_choice(transform_type, "GridGenerator: transform_type", ("affine", "warp"))
    size = _target_size(target_shape, "GridGenerator", int(kind == "affine"))
    return apply1(_GridGenerator(transform_type=kind, target_shape=size), data, common)


@builds("SpatialTransformer")
def spatial_transformer(
    data: T = OMITTED,
    loc: T = OMITTED,
    target_shape: ShapeLike = (0, 0),
    transform_type: str = OMITTED,
    sampler_type: str = OMITTED,
    cudnn_off: bool | None = None,
    **common: Unpack[Common],
) -> T:
    """`BilinearSampler` on the grid that `GridGenerator` makes of the affine transforms `loc`.

    `transform_type` must be `affine` and `sampler_type` `bilinear`. `cudnn_off` is a tuning hint, and unused.
    """
    op = _SpatialTransformer(
        target_shape=_target_size(target_shape, "SpatialTransformer", 1),
        transform_type=as_choice(transform_type, "SpatialTransformer: transform_type", ("affine",)),
        sampler_type=as_choice(sampler_type, "SpatialTransformer: sampler_type", ("bilinear",)),
    )
    return apply2(op, data, loc, common)
