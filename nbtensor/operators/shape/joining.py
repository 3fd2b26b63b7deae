"""Operators that join arrays along an axis, or split one."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Unpack

from nbtensor.core.arguments import Shape, as_bool, as_int, as_ints, resolve_axis
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec, common_shape
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, RowSparse
from nbtensor.operators.elementwise.binary import count_inputs
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.shape.creation import filled_gradients
from nbtensor.operators.shape.reshaping import view_as, without_axis
from nbtensor.operators.shape.slicing import Region, along, csr_region, shifted, take_region
from nbtensor_ops.backend import Buffer

# Slicing out a view takes about as long as copying this many elements.
_WORTH_A_VIEW = 65536


def _spans(sizes: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _complete_parts(parts: Sequence[PartialShape], whole: PartialShape, axis: int) -> tuple[list[Any], PartialShape]:
    """All that follows for the shapes of some arrays and of their concatenation."""
    known = [shape for shape in (*parts, whole) if shape]
    if not known:
        return list(parts), whole
    axis = resolve_axis(axis, len(known[0]))
    if len({len(shape) for shape in known}) > 1:
        raise InvalidArgument(f"the shapes {list(dict.fromkeys(known))} differ in their number of axes")
    across = unify(*[_with_size(shape, axis, 0) for shape in known]) or ()
    sizes, total = [part[axis] if part else 0 for part in parts], whole[axis] if whole else 0
    if sizes.count(0) == 1 and total > sum(sizes):
        sizes[sizes.index(0)] = total - sum(sizes)
    return [_with_size(across, axis, size) for size in sizes], _with_size(across, axis, sum(sizes) if all(sizes) else 0)


def _joins_rows(op: "Concat", first: Spec, *others: Spec) -> bool:
    return resolve_axis(op.dim, first.ndim) == 0


def _has_csr_matrices(op: "Concat", *parts: Spec) -> bool:
    return {part.stype for part in parts} in ({CSR}, {CSR, DENSE})


def _every_element(backend: Backend, x: Buffer) -> Csr:
    """A dense matrix as CSR with its zeros stored, since a gradient may reach only stored entries."""
    return Csr.from_flat_positions(backend, x.reshape(x.size), backend.arange(x.size), x.shape)


def _prepare_join(plan: Plan, axis: int) -> Any:
    shapes = [part.shape for part in plan.inputs]
    return plan.backend.prepare_join(plan.shape, axis % len(plan.shape), shapes, plan.dtype)


def _is_worth_splitting(step: Step, grad: Tensor, axis: int, sizes: Sequence[int]) -> bool:
    """Whether to copy all parts of a gradient in one pass, rather than slice out those that are needed."""
    if grad.stype != DENSE or len(sizes) < 2 or 2 * sum(itertools.compress(sizes, step.needs)) < sum(sizes):
        return False
    return math.prod(grad.shape[:axis]) > 1 or grad.size < _WORTH_A_VIEW * len(sizes)


class Concat(Op):
    """See `concat`."""

    name = "Concat"
    input_names = ()
    num_args: int
    dim: int

    def infer_shape(self, *parts: Spec) -> Shape:
        shape, axis = parts[0].shape, resolve_axis(self.dim, parts[0].ndim)
        before, after = shape[:axis], shape[axis + 1 :]
        if any((part.ndim, part.shape[:axis], part.shape[axis + 1 :]) != (len(shape), before, after) for part in parts):
            raise InvalidArgument(f"the shapes {[part.shape for part in parts]} differ outside axis {axis}")
        return (*before, sum(part.shape[axis] for part in parts), *after)

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[:], outputs[0] = _complete_parts(inputs, outputs[0], self.dim)

    def gives_mask(self, *parts: Spec) -> bool:
        return all(part.is_mask for part in parts)

    @kernel(prepares=True)
    def dense(self, plan: Plan, *parts: Spec) -> Any:
        return _prepare_join(plan, self.dim)

    @kernel(CSR, ..., gives=CSR, when=_joins_rows)
    def stacked_entries(self, plan: Plan, *parts: Csr) -> Csr:
        backend, join = plan.backend, plan.backend.concatenate
        spans = _spans([len(part.indices) for part in parts])
        ends = [shifted(backend, part.indptr[1:], span.start) for part, span in zip(parts, spans, strict=True)]
        values, indices = join([part.values for part in parts], 0), join([part.indices for part in parts], 0)
        return Csr(values, indices, join([parts[0].indptr[:1], *ends], 0), plan.shape)

    @kernel(ANY, ..., gives=CSR, when=_has_csr_matrices)
    def with_scipy_on_host(self, plan: Plan, *parts: Buffer | Csr) -> Csr:
        from scipy import sparse  # slow to import

        backend, join = plan.backend, sparse.hstack if self.dim % 2 else sparse.vstack
        blocks = [
            (part if isinstance(part, Csr) else _every_element(backend, part)).as_scipy(backend) for part in parts
        ]
        return Csr.from_scipy(backend, join(blocks, "csr"), plan.dtype)

    @kernel(ROW_SPARSE, ..., gives=ROW_SPARSE, when=_joins_rows)
    def stacked_rows(self, plan: Plan, *parts: RowSparse) -> RowSparse:
        backend, spans = plan.backend, _spans([part.shape[0] for part in parts])
        rows = [shifted(backend, part.indices, span.start) for part, span in zip(parts, spans, strict=True)]
        return RowSparse(
            backend.concatenate([part.values for part in parts], 0), backend.concatenate(rows, 0), plan.shape
        )

    def gradient(self, step: Step, grad: Tensor, *parts: Tensor) -> list[Tensor | None]:
        axis = self.dim % grad.ndim
        sizes = [part.shape[axis] for part in parts]
        if _is_worth_splitting(step, grad, axis, sizes):
            starts = (0, *itertools.accumulate(sizes[:-1]))
            return list(apply1(_SplitAt(indices=starts, sections=0, axis=axis, squeeze_axis=False), grad))
        spans = zip(_spans(sizes), step.needs, strict=True)
        grads = [take_region(grad, along(grad.shape, axis, span)) if needed else None for span, needed in spans]
        if grad.stype != CSR:
            return grads
        return [
            each if each is None or part.stype == CSR else densely(each)
            for each, part in zip(grads, parts, strict=True)
        ]


@builds("Concat", "concat")
def concat(*data: T, dim: int = 1, num_args: int | None = None, **common: Unpack[Common]) -> T:
    """Join arrays along an existing axis. The result is CSR if any is, and row-sparse if all are and `dim` is 0."""
    return apply(Concat(num_args=count_inputs("concat", data, num_args), dim=as_int(dim, "dim")), data, common)


class _Stack(Op):
    name = "stack"
    input_names = ()
    num_args: int
    axis: int

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        out = outputs[0]
        part = without_axis(out, resolve_axis(self.axis, len(out))) if out else ()
        inputs[:] = [unify(*inputs, part or None)] * len(inputs)

    def infer_shape(self, *parts: Spec) -> Shape:
        shape = common_shape(parts)
        axis = resolve_axis(self.axis, len(shape) + 1)
        return (*shape[:axis], len(parts), *shape[axis:])

    def gives_mask(self, *parts: Spec) -> bool:
        return all(part.is_mask for part in parts)

    @kernel(prepares=True)
    def dense(self, plan: Plan, *parts: Spec) -> Any:
        return _prepare_join(plan, self.axis)

    def gradient(self, step: Step, grad: Tensor, *parts: Tensor) -> list[Tensor | None]:
        axis, shape = self.axis % grad.ndim, parts[0].shape
        if shape and _is_worth_splitting(step, grad, axis, [1] * len(parts)):
            return list(apply1(Split(num_outputs=len(parts), axis=axis, squeeze_axis=True), grad))
        return [
            view_as(take_region(grad, along(grad.shape, axis, range(at, at + 1))), shape) if needed else None
            for at, needed in enumerate(step.needs)
        ]


@builds()
def stack(*data: T, axis: int = 0, num_args: int | None = None, **common: Unpack[Common]) -> T:
    """Join arrays of one shape along a new axis."""
    return apply(_Stack(num_args=count_inputs("stack", data, num_args), axis=as_int(axis, "axis")), data, common)


class Splitting(Op):
    """The parts of an array at the `spans` of one axis."""

    rearranges = True
    axis: int
    squeeze_axis: bool

    def spans(self, size: int) -> list[range]:
        raise NotImplementedError

    def has_equal_parts(self) -> bool:
        return True

    def _equal_spans(self, size: int, count: int) -> list[range]:
        if size % count:
            raise InvalidArgument(f"an axis of size {size} in the shape cannot be split into {count} equal parts")
        return _spans([size // count] * count)

    def infer_shape(self, x: Spec) -> list[Shape]:
        axis = resolve_axis(self.axis, x.ndim)
        sizes = [len(span) for span in self.spans(x.shape[axis])]
        if self.squeeze_axis and set(sizes) != {1}:
            raise InvalidArgument(f"squeeze_axis needs parts of size 1, but the shape {x.shape} gives {sizes}")
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        return [(before + after or (1,)) if self.squeeze_axis else (*before, size, *after) for size in sizes]

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data, parts = inputs[0], outputs
        if self.squeeze_axis:
            part = unify(*outputs)
            if not data and part in (None, (0,), (1,)):
                return  # one element may come from either of two ranks
            rank = len(data) if data else len(part or ()) + 1
            axis, rest = resolve_axis(self.axis, rank), (part if rank > 1 else ()) or (0,) * (rank - 1)
            parts = [(*rest[:axis], 1, *rest[axis:])] * len(outputs)
        elif self.has_equal_parts():
            parts = [unify(*outputs)] * len(outputs)
        inputs[0] = unify(data, _complete_parts(parts, data, self.axis)[1])

    @kernel(prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Any:
        return plan.backend.prepare_split(x.shape, self.axis % x.ndim, [out.shape for out in plan.outputs], x.dtype)

    def regions(self, shape: Shape) -> list[Region]:
        """Where each part lies in an array of this shape."""
        axis = self.axis % len(shape)
        return [along(shape, axis, span) for span in self.spans(shape[axis])]

    @kernel(CSR, gives=CSR, when=lambda op, x: not op.squeeze_axis)
    def entries(self, plan: Plan, x: Csr) -> list[Csr]:
        return [csr_region(plan.backend, x, region) for region in self.regions(x.shape)]

    def gradient(self, step: Step, grads: list[Tensor | None], x: Tensor) -> list[Tensor]:
        parts = [densely(grad) for grad in filled_gradients(step, grads)]
        return [stack(*parts, axis=self.axis) if parts[0].ndim < x.ndim else concat(*parts, dim=self.axis)]


def _numbered_outputs(count: int) -> tuple[str, ...]:
    return tuple(f"output{index}" for index in range(count))


class Split(Splitting):
    """See `split`."""

    name = "SliceChannel"
    num_outputs: int

    def output_names(self) -> tuple[str, ...]:
        return _numbered_outputs(self.num_outputs)

    def spans(self, size: int) -> list[range]:
        return self._equal_spans(size, self.num_outputs)


MAX_PARTS = 1_000_000


def _part_count(count: Any, what: str) -> int:
    if not 1 <= as_int(count, what) <= MAX_PARTS:
        raise InvalidArgument(f"{what} must be from 1 to {MAX_PARTS}, not {count}")
    return int(count)


@builds("SliceChannel", "split")
def split(
    data: T = OMITTED, num_outputs: int = OMITTED, axis: int = 1, squeeze_axis: bool = False, **common: Unpack[Common]
) -> Any:
    """A list of equal parts of `data`, or one array if `num_outputs` is 1."""
    count, squeezes = _part_count(num_outputs, "num_outputs"), as_bool(squeeze_axis, "squeeze_axis")
    return apply1(Split(num_outputs=count, axis=as_int(axis, "axis"), squeeze_axis=squeezes), data, common)


class _SplitAt(Splitting):
    name = "_split_v2"
    indices: Shape  # where each part starts
    sections: int

    def output_names(self) -> tuple[str, ...]:
        count = self.sections or len(self.indices)
        return ("output",) if count == 1 else _numbered_outputs(count)

    def has_equal_parts(self) -> bool:
        return self.sections > 0

    def spans(self, size: int) -> list[range]:
        if self.sections:
            return self._equal_spans(size, self.sections)
        bounds = [at + size if at < 0 else at for at in (*self.indices, size)]
        if bounds != sorted(bounds) or bounds[0] != 0:
            raise InvalidArgument(f"the indices {self.indices[1:]} must ascend within an axis of size {size}")
        return list(itertools.starmap(range, itertools.pairwise(bounds)))


@builds("_split_v2")
def _split_at(
    data: T = OMITTED,
    indices: Sequence[int] = (),
    axis: int = 1,
    squeeze_axis: bool = False,
    sections: int = 0,
    **common: Unpack[Common],
) -> Any:
    op = _SplitAt(
        indices=as_ints(indices, "indices"),
        sections=sections and _part_count(sections, "sections"),
        axis=as_int(axis, "axis"),
        squeeze_axis=as_bool(squeeze_axis, "squeeze_axis"),
    )
    return apply1(op, data, common)


def split_v2(
    ary: T,
    indices_or_sections: int | Sequence[int],
    axis: int = 0,
    squeeze_axis: bool = False,
    **common: Unpack[Common],
) -> Any:
    """Split into a number of equal parts, or before each of the given indices."""
    if isinstance(indices_or_sections, Sequence):
        return _split_at(ary, (0, *indices_or_sections), axis, squeeze_axis, 0, **common)
    return _split_at(ary, (), axis, squeeze_axis, _part_count(indices_or_sections, "the number of sections"), **common)
