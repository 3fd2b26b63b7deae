"""The operators on images with their channels last. They exist on the CPU alone, and compute in float32."""

from collections.abc import Callable

from nbtensor.core.arguments import FLOAT32, DType, Shape
from nbtensor.core.op import Op, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor_ops.backend import Buffer
from nbtensor_ops.cpu.vision.channels_last.dense import prepare_dense
from nbtensor_ops.cpu.vision.channels_last.depthwise import prepare_depthwise, prepare_max_pool
from nbtensor_ops.cpu.vision.channels_last.packing import pack_filters, packed_shape
from nbtensor_ops.cpu.vision.channels_last.separable import prepare_separable
from nbtensor_ops.cpu.vision.channels_last.tiles import Finish
from nbtensor_ops.windows import Window


class PackFilters(Op):
    """A weight as `ConvolveLast` reads it. `axes` puts its channels last."""

    name = "_pack_filters"
    remembers = True
    axes: Shape
    groups: int

    def infer_shape(self, weight: Spec) -> Shape:
        return packed_shape(tuple([weight.shape[axis] for axis in self.axes]), self.groups)

    def infer_dtype(self, *inputs: DType) -> DType:
        return FLOAT32

    @kernel(when=on_cpu)
    def panels(self, plan: Plan, weight: Buffer) -> Buffer:
        filters = plan.backend.transpose(weight, self.axes)
        filters = filters if filters.dtype == FLOAT32 else plan.backend.cast(filters, FLOAT32)
        return pack_filters(plan.backend.to_host(filters), self.groups)


class ConvolveLast(Op):
    """Takes the data, packed filters, and the inputs that `finish` names. `shape` is the output's."""

    name = "_convolve_channels_last"
    window: Window
    groups: int
    shape: Shape
    finish: Finish

    def infer_shape(self, *inputs: Spec) -> Shape:
        return self.shape

    @kernel(when=lambda op, x, *_: on_cpu(op, x) and op.groups == x.shape[-1] == op.shape[-1], prepares=True)
    def depthwise(self, plan: Plan, x: Spec, *others: Spec) -> Callable[..., Buffer]:
        return prepare_depthwise(x.shape, self.window, self.shape, self.finish)

    @kernel(when=on_cpu, prepares=True)
    def dense(self, plan: Plan, x: Spec, *others: Spec) -> Callable[..., Buffer]:
        return prepare_dense(x.shape, self.window, self.shape, self.groups, self.finish)


class SeparableLast(Op):
    """A depthwise `ConvolveLast` of `channels`, the 1x1 one after it, and with three `finishes` the 1x1 one before it.

    It takes the data, and then the other inputs of each.
    """

    name = "_separable_channels_last"
    window: Window
    channels: int
    shape: Shape
    finishes: tuple[Finish, ...]

    def infer_shape(self, *inputs: Spec) -> Shape:
        return self.shape

    @kernel(when=on_cpu, prepares=True)
    def row_by_row(self, plan: Plan, x: Spec, *others: Spec) -> Callable[..., Buffer]:
        return prepare_separable(x.shape, self.window, self.channels, self.shape, self.finishes)


class MaxPoolLast(Op):
    """Max pooling that does not note its choices. `shape` is the output's."""

    name = "_max_pool_channels_last"
    window: Window
    shape: Shape
    lowest: float

    def infer_shape(self, x: Spec) -> Shape:
        return self.shape

    @kernel(when=on_cpu, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Callable[..., Buffer]:
        return prepare_max_pool(x.shape, self.window, self.shape, self.lowest)
