"""Many tables as one: the rows of each *field* follow those of the field before it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import INT64, DType, Shape, as_ints
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.core.op import OMITTED, Common, Op, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.shape.joining import concat
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer

_CALLER = "EmbeddingCollection"


def starts_of(sizes: Sequence[int]) -> list[int]:
    """The first row of each field, and then the number of all rows."""
    return [0, *itertools.accumulate(sizes)]


class FieldRows(Op):
    """See `field_rows`."""

    name = "_field_rows"
    sizes: tuple[int, ...]

    def infer_shape(self, ids: Spec) -> Shape:
        if ids.shape[-1:] != (len(self.sizes),):
            raise InvalidArgument(f"needs an id for each of {len(self.sizes)} fields, but got the shape {ids.shape}")
        return ids.shape

    def infer_dtype(self, ids: DType) -> DType:
        return INT64

    def _out_of_range(self, plan: Plan, ids: Buffer) -> OutOfRange:
        values = plan.backend.to_host(ids).reshape(-1, len(self.sizes))
        sample, field = np.argwhere(~((values > -1) & (values < np.array(self.sizes))))[0]
        return OutOfRange(
            f"{_CALLER}: the id {values[sample, field]} of sample {sample} is out of range for field {field}, "
            f"which has {self.sizes[field]} rows"
        )

    @kernel(prepares=True)
    def checked(self, plan: Plan, spec: Spec) -> Callable[[Buffer], Buffer]:
        backend, limit, row = plan.backend, max(self.sizes), (1,) * (spec.ndim - 1) + (len(self.sizes),)
        last_ids = backend.from_host(np.reshape(self.sizes, row) - 1, INT64)
        starts = backend.from_host(np.reshape(starts_of(self.sizes)[:-1], row), INT64)
        room_above = backend.prepare_binary(formulas.subtract, row, spec.shape, INT64)
        shift = backend.prepare_binary(formulas.add, spec.shape, row, INT64)

        def run(ids: Buffer) -> Buffer:
            try:
                positions = positions_of(backend, ids, limit, "raise", _CALLER)
            except OutOfRange:
                raise self._out_of_range(plan, ids) from None
            if backend.resolve_ids(room_above(last_ids, positions), limit, "raise")[1] is not None:
                raise self._out_of_range(plan, ids)
            return shift(positions, starts)

        return run


@builds("_field_rows")
def field_rows(data: T = OMITTED, sizes: Sequence[int] = (), **common: Unpack[Common]) -> T:
    """The rows of the joined table for ids whose last axis runs over fields of these `sizes`."""
    return apply1(cached_op(FieldRows, sizes=as_ints(sizes, "sizes")), data, common)


def _dense_bags(plan: Plan, bags: Sequence[Buffer]) -> Buffer:
    out = plan.backend.zeros(plan.shape, plan.dtype)
    for field, span in enumerate(itertools.pairwise(starts_of([bag.shape[1] for bag in bags]))):
        plan.backend.put_region(out, (range(field, len(out), len(bags)), range(*span)), bags[field])
    return out


def _parts_of(bags: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [bags[at :: len(sizes), start:stop] for at, (start, stop) in enumerate(itertools.pairwise(starts_of(sizes)))]


class _FieldBags(Op):
    name = "_field_bags"
    sizes: tuple[int, ...]

    @property
    def input_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple([f"field{at}" for at in range(len(self.sizes))])

    def infer_shape(self, *bags: Spec) -> Shape:
        if len(bags) != len(self.sizes):
            raise InvalidArgument(f"needs a matrix for each of {len(self.sizes)} fields, but got {len(bags)}")
        for field, (bag, size) in enumerate(zip(bags, self.sizes, strict=True)):
            if bag.ndim != 2 or bag.shape != (bags[0].shape[0], size):
                problem = f"must have {size} columns and as many rows as the others, but has shape {bag.shape}"
                raise InvalidArgument(f"the matrix of field {field} {problem}")
        return bags[0].shape[0] * len(bags), sum(self.sizes)

    @kernel(CSR, ..., gives=CSR)
    def joined(self, plan: Plan, *bags: Csr) -> Csr:
        backend = plan.backend

        def shifted(parts: Sequence[Buffer], amounts: Sequence[int]) -> list[Buffer]:
            return [*map(functools.partial(backend.binary, formulas.add), parts, map(scalar, amounts))]

        scalar = functools.partial(backend.scalar, dtype=INT64)
        ends = shifted([bag.indptr[1:] for bag in bags], starts_of([len(bag.indices) for bag in bags]))
        by_field = Csr(
            backend.concatenate([bag.values for bag in bags], 0),
            backend.concatenate(shifted([bag.indices for bag in bags], starts_of(self.sizes)), 0),
            backend.concatenate([backend.zeros((1,), INT64), *ends], 0),
            plan.shape,
        )
        by_sample = backend.transpose(backend.arange(plan.shape[0]).reshape((len(bags), bags[0].shape[0])), (1, 0))
        return by_field.take_rows(backend, by_sample.reshape(plan.shape[0]))

    @kernel()
    def dense(self, plan: Plan, *bags: Buffer) -> Buffer:
        return _dense_bags(plan, bags)

    def gradient(self, step: Step, grad: Tensor, *bags: Tensor) -> list[Tensor | None]:
        return [part if needs else None for part, needs in zip(_parts_of(grad, self.sizes), step.needs, strict=True)]


@builds("_field_bags")
def field_bags(*bags: Any, sizes: Sequence[int] = (), **common: Unpack[Common]) -> Any:
    """One matrix of bags for the joined table. Each sample has a row for each field, from that field's matrix."""
    return apply(cached_op(_FieldBags, sizes=as_ints(sizes, "sizes")), bags, common)


class _SplitFields(Op):
    name = "_split_fields"
    sizes: tuple[int, ...]

    def infer_shape(self, rows: Spec) -> Shape:
        if rows.ndim != 2 or rows.shape[1] != sum(self.sizes):
            raise InvalidArgument(f"needs a matrix with the {sum(self.sizes)} columns of all fields, not {rows.shape}")
        return rows.shape[0] * len(self.sizes), rows.shape[1]

    @kernel(CSR, gives=CSR)
    def cut(self, plan: Plan, rows: Csr) -> Csr:
        backend, (count, width) = plan.backend, rows.shape
        firsts = np.append(np.arange(count)[:, None] * width + starts_of(self.sizes)[:-1], count * width)
        indptr = backend.search(rows.flat_positions(backend), backend.from_host(firsts, INT64), False)
        return Csr(backend.copy(rows.values), rows.indices, indptr, plan.shape)

    @kernel()
    def dense(self, plan: Plan, rows: Buffer) -> Buffer:
        spans = itertools.starmap(range, itertools.pairwise(starts_of(self.sizes)))
        return _dense_bags(plan, [plan.backend.take_region(rows, (range(len(rows)), span)) for span in spans])

    def gradient(self, step: Step, grad: Tensor, rows: Tensor) -> list[Tensor | None]:
        return [concat(*_parts_of(grad, self.sizes), dim=1)]


@builds("_split_fields")
def split_fields(data: T = OMITTED, sizes: Sequence[int] = (), **common: Unpack[Common]) -> T:
    """What `field_bags` gives, for one matrix that has the columns of all the fields side by side."""
    return apply1(cached_op(_SplitFields, sizes=as_ints(sizes, "sizes")), data, common)
