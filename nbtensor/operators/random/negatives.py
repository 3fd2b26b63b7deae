"""Drawing columns that the rows of a CSR matrix do not store, such as items that a user has not seen."""

import math
from typing import Unpack

import numpy as np

from nbtensor.core.arguments import INT64, DType, Shape, as_int
from nbtensor.core.array import T
from nbtensor.core.context import Backend, Context
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, PartialShape, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.random_keys import next_key
from nbtensor.core.spec import Spec, expect_shape
from nbtensor.core.storage import Csr, Storage, as_dense, to_csr
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.linalg.column_lists import negative_positions
from nbtensor.operators.lookup.ids import positions_of
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


def _checked_tree(backend: Backend, weights: Buffer) -> Buffer:
    tree = backend.weight_tree(weights)
    leaves = tree[len(weights) :]
    least, total = (backend.to_host(x)[0] for x in (backend.reduce(formulas.minimum, leaves, (0,)), tree[1:2]))
    if least >= 0 and total < math.inf:
        return tree
    given = backend.to_host(leaves)
    bad = np.flatnonzero(~((given >= 0) & (given < math.inf)))
    problem = f"that of column {bad[0]} is {given[bad[0]]}" if len(bad) else "their sum overflows"
    raise InvalidArgument(f"sample_negatives: the weights must be finite and not negative, but {problem}")


def _weighted_draws(backend: Backend, ctx: Context, seen: Csr, rows: Buffer, count: int, weights: Buffer) -> Buffer:
    """Trials cost nothing for each seen column, so only the rows in which they fail have their gaps weighed."""
    tree, first_key, second_key = _checked_tree(backend, weights), next_key(ctx), next_key(ctx)
    drawn = backend.draw_unseen_by_trials(first_key, seen.indptr, seen.indices, tree, rows, count)
    if len(missed := negative_positions(backend, drawn)):
        owners = backend.gather_rows(rows, backend.binary(formulas.divide, missed, backend.scalar(count, INT64)))
        distinct, slots = backend.group(owners, seen.shape[0])
        crowded = seen.with_values(seen.indices).take_rows(backend, distinct)  # no values are needed
        backend.put_rows(
            drawn, missed, backend.draw_unseen_by_gaps(second_key, crowded.indptr, crowded.indices, tree, slots)
        )
    return drawn


class _SampleNegatives(Op):
    name = "_sample_negatives"
    input_names = ("seen_csr", "rows", "weights")
    free_inputs = (0, 1, 2)
    count: int

    def infer_shape(self, seen: Spec, rows: Spec, *weights: Spec) -> Shape:
        if seen.ndim != 2:
            raise InvalidArgument(f"seen_csr must be a matrix, but has shape {seen.shape}")
        for spec in weights:
            expect_shape(spec, seen.shape[1:], "the weights, one for each column,")
        return (*rows.shape, self.count)

    def infer_dtype(self, *inputs: DType) -> DType:
        return INT64

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if len(inputs) > 2 and inputs[0] and len(inputs[0]) == 2:
            inputs[2] = unify(inputs[2], inputs[0][1:])

    @kernel(ANY, ...)  # a fallback would make the matrix dense too, and lose its stored zeros
    def unseen_columns(self, plan: Plan, matrix: Storage, *others: Storage) -> Buffer:
        backend, ctx = plan.backend, plan.spec.ctx
        seen, (ids, *weights) = to_csr(backend, matrix), [as_dense(backend, x) for x in others]
        rows = positions_of(backend, ids, seen.shape[0], "raise", "sample_negatives").reshape(ids.size)
        if not (weights and seen.shape[1]):
            drawn = backend.draw_unseen(next_key(ctx), seen.indptr, seen.indices, seen.shape[1], rows, self.count)
        else:
            drawn = _weighted_draws(backend, ctx, seen, rows, self.count, weights[0])
        if len(missed := negative_positions(backend, drawn)):
            row = backend.to_host(rows)[backend.to_host(missed)[0] // self.count]
            columns = "every column whose weight is above 0" if weights else "every column"
            raise InvalidArgument(f"sample_negatives: row {row} has nothing to draw, since it stores {columns}")
        return drawn.reshape(plan.shape)


def sample_negatives(
    seen_csr: T = OMITTED, rows: T = OMITTED, count: int = OMITTED, weights: T | None = None, **common: Unpack[Common]
) -> T:
    """For each of `rows`, `count` independent int64 draws from the columns that this row of `seen_csr` does not store.

    They are uniform, or in proportion to `weights`, a vector with a number for each column. A stored zero counts as
    seen; of a dense matrix, the elements that are not zero do. A row with nothing to draw is an error. Uniform draws
    cost nothing for each column, while `weights` are read at every call.
    """
    if as_int(count, "count") < 0:
        raise InvalidArgument(f"sample_negatives: count must not be negative, but is {count}")
    inputs = (seen_csr, rows) if weights is None else (seen_csr, rows, weights)
    return apply(cached_op(_SampleNegatives, count=int(count)), inputs, common)


@builds("_sample_negatives")
def _saved_sample_negatives(seen_csr: T, rows: T, weights: T | None = None, *, count: int) -> T:
    return sample_negatives(seen_csr, rows, count, weights)
