"""Convolution and Deconvolution.

Both rest on three primitives, the partial derivatives of one form that is linear in the data, the
weight and the output. The gradient of each is made of the other two.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

from nbtensor.core.arguments import Shape, ShapeLike, as_bool, as_ints
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import Keywords, apply, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, expect_shape
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.reductions.shortcuts import Shortened, apply_shortened
from nbtensor.operators.vision.sliding import (
    Sliding,
    as_count,
    as_layout,
    per_axis,
    widened,
    window_counts,
    window_fields,
    within_reach,
)
from nbtensor_ops.backend import Buffer
from nbtensor_ops.windows import Window


class Convolve(Op):
    """`backend.convolve`. `size` is the output's spatial shape."""

    name = "_convolve"
    float_only = True
    window: Window
    groups: int
    size: Shape

    def infer_shape(self, x: Spec, weight: Spec, *bias: Spec) -> Shape:
        return (x.shape[0], weight.shape[0], *self.size)

    @kernel()
    def dense(self, plan: Plan, x: Buffer, weight: Buffer, bias: Buffer | None = None) -> Buffer:
        return plan.backend.convolve(x, weight, bias, self.window, self.groups, self.size)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> list[Tensor | None]:
        grad, window, groups = densely(grad), self.window, self.groups
        is_transposed = isinstance(self, _ConvolveTransposed)
        adjoint, ends = (Convolve, (grad, x)) if is_transposed else (_ConvolveTransposed, (x, grad))
        return [
            apply2(adjoint(window=window, groups=groups, size=x.shape[2:]), grad, weight) if step.needs[0] else None,
            apply(_WeightGradient(window=window, groups=groups), ends) if step.needs[1] else None,
            *[grad.sum(1, exclude=True) if step.needs[2] else None for _ in bias],
        ]


class _ConvolveTransposed(Convolve):
    name = "_convolve_transposed"

    def infer_shape(self, x: Spec, weight: Spec, *bias: Spec) -> Shape:
        return (x.shape[0], weight.shape[1] * self.groups, *self.size)

    @kernel()
    def dense(self, plan: Plan, x: Buffer, weight: Buffer, bias: Buffer | None = None) -> Buffer:
        return plan.backend.convolve_transposed(x, weight, bias, self.window, self.groups, self.size)


class _WeightGradient(Op):
    name = "_convolve_weight_gradient"
    float_only = True
    window: Window
    groups: int

    def infer_shape(self, x: Spec, y: Spec) -> Shape:
        return (y.shape[1], x.shape[1] // self.groups, *self.window.kernel)

    @kernel()
    def dense(self, plan: Plan, x: Buffer, y: Buffer) -> Buffer:
        return plan.backend.convolve_weight_gradient(x, y, self.window, self.groups)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, y: Tensor) -> list[Tensor | None]:
        grad, window, groups = densely(grad), self.window, self.groups
        return [
            apply2(_ConvolveTransposed(window=window, groups=groups, size=x.shape[2:]), y, grad)
            if step.needs[0]
            else None,
            apply2(Convolve(window=window, groups=groups, size=y.shape[2:]), x, grad) if step.needs[1] else None,
        ]


class Convolution(Sliding, Shortened):
    """See `convolution`."""

    name = "Convolution"
    input_names = ("data", "weight", "bias")
    float_only = True
    kind: ClassVar[type[Op]] = Convolve
    kernel: Shape
    stride: Shape
    dilate: Shape
    pad: Shape
    num_filter: int
    num_group: int
    no_bias: bool

    def weight_shape(self, channels: int) -> Shape:
        """The weight's standard shape, for data with this many channels."""
        return (self.num_filter, channels // self.num_group, *self.kernel)

    def geometry(self, size: Shape) -> tuple[Window, Shape]:
        """The window, and the output's spatial shape, for data whose spatial shape is `size`."""
        window = Window(self.kernel, self.stride, self.dilate, self.pad)
        return window, window_counts(window, size)

    def data_size(self, size: Shape, out_size: Shape) -> Shape:
        """The data's partly known spatial shape, filled in from the output's along each axis with a stride of 1."""
        spans, found = Window(self.kernel, self.stride, self.dilate, self.pad).spans(), list(size)
        for axis, (count, span, step, pad) in enumerate(zip(out_size, spans, self.stride, self.pad, strict=True)):
            if count and step == 1 and not found[axis]:
                found[axis] = count + span - 1 - 2 * pad
                if found[axis] < 1:
                    raise InvalidArgument(f"with pad {self.pad}, no data gives an output as small as {out_size}")
        return tuple(found)

    def _checked(self, shape: Shape) -> Shape:
        self.check_rank(shape, len(self.kernel))
        shape = self.standard_shape(shape)
        if shape[1] % self.num_group:
            raise InvalidArgument(f"num_group {self.num_group} must divide the data's {shape[1]} channels")
        return shape

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data = self._checked(inputs[0] or (0,) * (len(self.kernel) + 2))
        inputs[1] = unify(inputs[1], self.stored_shape(self.weight_shape(data[1])))
        if not self.no_bias:
            inputs[2] = unify(inputs[2], (self.num_filter,))
        if inputs[0]:
            data = self.complete_output(data, outputs, self.num_filter, lambda size: self.geometry(size)[1])
            size = self.data_size(data[2:], self.standard_shape(outputs[0] or ())[2:])
            inputs[0] = self.stored_shape((*data[:2], *size))

    def _on_standard_layout(self, x: Spec, weight: Spec, *bias: Spec) -> Op:
        shape = self._checked(x.shape)
        expected = self.stored_shape(self.weight_shape(shape[1]))
        expect_shape(weight, expected, f"for data of shape {x.shape}, the weight")
        if bias:
            expect_shape(bias[0], (self.num_filter,), "the bias")
        if not all(shape[2:]):
            raise InvalidArgument(f"the data of shape {x.shape} has an empty spatial axis")
        window, size = self.geometry(shape[2:])
        return self.kind(window=window, groups=self.num_group, size=size)

    def primitive(self, *inputs: Spec) -> Op | None:
        return None if self.channels_last else self._on_standard_layout(*inputs)

    def expand(self, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        op = self._on_standard_layout(*[array._spec for array in (x, weight, *bias)])
        return self.stored(apply(op, (self.standard(x), self.standard(weight), *map(widened, bias))), x)


class Deconvolution(Convolution):
    """See `deconvolution`."""

    name = "Deconvolution"
    kind = _ConvolveTransposed
    adj: Shape
    target_shape: Shape

    def weight_shape(self, channels: int) -> Shape:
        return (channels, self.num_filter // self.num_group, *self.kernel)

    def data_size(self, size: Shape, out_size: Shape) -> Shape:
        return size  # as in MXNet

    def geometry(self, size: Shape) -> tuple[Window, Shape]:
        window = Window(self.kernel, self.stride, self.dilate, self.pad)
        whole = [(count - 1) * step + span for count, step, span in zip(size, self.stride, window.spans(), strict=True)]
        within_reach(tuple(whole), "the whole output")
        if self.target_shape:
            surplus = [length - target for length, target in zip(whole, self.target_shape, strict=True)]
            if min(surplus) < 0:
                raise InvalidArgument(f"target_shape {self.target_shape} exceeds the whole output, {tuple(whole)}")
            return window._replace(pad=tuple([(extra + 1) // 2 for extra in surplus])), self.target_shape
        out = tuple([length - 2 * pad + adj for length, pad, adj in zip(whole, self.pad, self.adj, strict=True)])
        if min(out) < 1:
            raise InvalidArgument(f"pad {self.pad} leaves nothing of the whole output, {tuple(whole)}")
        return window, out


def _settings(
    name: str, kernel: Any, stride: Any, dilate: Any, pad: Any, filters: Any, groups: Any, no_bias: Any, layout: Any
) -> dict[str, Any]:
    """The checked fields of a `Convolution`."""
    window = window_fields(name, kernel, stride, dilate, pad)
    filters, groups = as_count(filters, f"{name}: num_filter"), as_count(groups, f"{name}: num_group")
    if filters % groups:
        raise InvalidArgument(f"{name}: num_group {groups} must divide num_filter {filters}")
    return {
        **window,
        "num_filter": filters,
        "num_group": groups,
        "no_bias": as_bool(no_bias, f"{name}: no_bias"),
        "layout": as_layout(layout, f"{name}: layout", len(window["kernel"])),
    }


def _apply(op: Any, inputs: Sequence[Any], common: Keywords) -> Any:
    if op.no_bias and inputs[2] is not None:
        raise InvalidArgument(f"{op.name}: got a bias although no_bias is set")
    return apply_shortened(op, inputs[:2] if op.no_bias else inputs, common)


@builds("Convolution", "Convolution_v1")
def convolution(
    data: T = OMITTED,
    weight: T = OMITTED,
    bias: T | None = None,
    kernel: ShapeLike = OMITTED,
    stride: ShapeLike = (),
    dilate: ShapeLike = (),
    pad: ShapeLike = (),
    num_filter: int = OMITTED,
    num_group: int = 1,
    workspace: int = 1024,
    no_bias: bool = False,
    cudnn_tune: str | None = None,
    cudnn_off: bool = False,
    layout: str | None = None,
    **common: Unpack[Common],
) -> T:
    """Cross-correlate (batch, channels, *spatial) data with a (num_filter, channels / num_group, *kernel) weight.

    There are one to three spatial axes, padded with zeros at both ends. A `layout` that ends in `C`
    moves axis 1 of the data, weight and output to the end. `workspace` and `cudnn_*` are tuning hints, and unused.
    """
    settings = _settings("Convolution", kernel, stride, dilate, pad, num_filter, num_group, no_bias, layout)
    return _apply(cached_op(Convolution, **settings), (data, weight, bias), common)


@builds("Deconvolution")
def deconvolution(
    data: T = OMITTED,
    weight: T = OMITTED,
    bias: T | None = None,
    kernel: ShapeLike = OMITTED,
    stride: ShapeLike = (),
    dilate: ShapeLike = (),
    pad: ShapeLike = (),
    adj: ShapeLike = (),
    target_shape: ShapeLike = (),
    num_filter: int = OMITTED,
    num_group: int = 1,
    workspace: int = 512,
    no_bias: bool = True,
    cudnn_tune: str | None = None,
    cudnn_off: bool = False,
    layout: str | None = None,
    **common: Unpack[Common],
) -> T:
    """The transpose of `Convolution`, with a (channels, num_filter / num_group, *kernel) weight.

    `pad` is cut from both ends of the output, and `adj` added to its far end. A `target_shape` sets
    the output's spatial shape, and both of those with it. `workspace` and `cudnn_*` are tuning hints, and unused.
    """
    settings = _settings("Deconvolution", kernel, stride, dilate, pad, num_filter, num_group, no_bias, layout)
    rank, target = len(settings["kernel"]), as_ints(target_shape, "Deconvolution: target_shape")
    op: Any = cached_op(
        Deconvolution,
        adj=per_axis(adj, "Deconvolution: adj", rank, 0),
        target_shape=per_axis(target, "Deconvolution: target_shape", rank, 1) if any(target) else (),
        **settings,
    )
    if not op.target_shape and any(extra >= step for extra, step in zip(op.adj, op.stride, strict=True)):
        raise InvalidArgument(f"Deconvolution: adj {op.adj} must be less than stride {op.stride}")
    return _apply(op, (data, weight, bias), common)
