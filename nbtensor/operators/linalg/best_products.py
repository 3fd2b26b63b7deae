"""The items whose products with each query are largest, found block by block."""

import functools
import math
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT32, INT64, DType, Shape, as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, PartialShape, builds, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, computing_dtype, expect_shape
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, RowSparse, Storage, as_dense, read_rows, to_csr
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.linalg.column_lists import negative_positions, spread_columns
from nbtensor.operators.linalg.dot import dot
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.cpu.linalg.ranking import Ranking, can_rank, most_rows, rank_into
from nbtensor_ops.dtypes import working_dtype
from nbtensor_ops.products import NO_EPILOGUE, Product
from nbtensor_ops.routines import AT_ONCE

# The most scores that are stored at once, and the most elements of either factor that are copied at once.
_BLOCK_ELEMENTS = 1 << 20
# Merging repays itself if a block of stored scores has this many columns, and so many for each that is kept.
_FEWEST_COLUMNS, _COLUMNS_PER_KEPT = 4096, 16

# The scores and the columns of each row's best, best first. Places left over have -inf and -1.
_Best = tuple[Buffer, Buffer]


def _spans(size: int, most: int) -> list[range]:
    """As few equal parts as will do. A sliver would have its products summed in another order, which breaks ties."""
    count = -(-size // max(most, 1))
    return [range(size * part // count, size * (part + 1) // count) for part in range(count)]


def _plus(backend: Backend, ids: Buffer, number: int) -> Buffer:
    return backend.binary(formulas.add, ids, backend.scalar(number, INT64))


def _overwrite(backend: Backend, x: Buffer, flat_positions: Buffer, value: float) -> None:
    backend.put_rows(x.reshape(x.size), flat_positions, backend.full(flat_positions.shape, x.dtype, value))


def _has_all_rows(x: Storage) -> bool:
    return x.is_full if type(x) is RowSparse else type(x) is not Csr


def _block(backend: Backend, x: Storage, span: range, dtype: DType) -> Buffer:
    """Some rows of a matrix, dense and in `dtype`, as a view if possible."""
    if _has_all_rows(x):
        rows = as_dense(backend, x)[span.start : span.stop]
    else:
        ids = _plus(backend, backend.arange(len(span)), span.start)
        rows = as_dense(backend, x.take_rows(backend, ids)) if type(x) is Csr else read_rows(backend, x, ids)
    return rows if rows.dtype == dtype else backend.cast(rows, dtype)


def _best_of(backend: Backend, scores: Buffer, columns: Buffer, skipped: Buffer, count: int) -> _Best:
    """The best of stored `scores`, other than those at the flat positions `skipped`. It overwrites both arrays."""
    keys = scores
    if len(skipped):  # a score that really is -inf must come before these
        keys = backend.binary(formulas.maximum, scores, backend.scalar(np.finfo(scores.dtype).min, scores.dtype))
        for x, blank in ((keys, -math.inf), (scores, -math.inf), (columns, -1)):
            _overwrite(backend, x, skipped, blank)
    order = backend.argsort(keys, 1, False, min(count, scores.shape[1]))
    return backend.gather_along(scores, order, 1), backend.gather_along(columns, order, 1)


class _Search:
    """One call. On the CPU, float32 scores are ranked as they are computed; otherwise a block of them is stored."""

    def __init__(self, plan: Plan, count: int, is_on_cpu: bool, exclude: Csr | None) -> None:
        self.backend, self.dtype, self.count, self.exclude = plan.backend, computing_dtype(plan.dtype), count, exclude
        (self.rows, self.depth), self.columns = plan.inputs[0].shape, plan.inputs[1].shape[0]
        self.may_fuse = is_on_cpu and self.dtype == FLOAT32

    def _fuses(self, rows: int, columns: int) -> bool:
        is_wide = columns >= _COLUMNS_PER_KEPT * (self.count + 16)
        return self.may_fuse and is_wide and can_rank(self._product(rows, columns), NO_EPILOGUE, self.count)

    def _product(self, rows: int, columns: int) -> Product:
        return Product(1, rows, self.depth, columns, False, True)

    def blocks(self, is_in_place: bool) -> tuple[list[range], list[range]]:
        """How to cut the queries and the items. Unless they can be read in place, a block of each is copied."""
        copied = max(self.rows, self.columns) if is_in_place else _BLOCK_ELEMENTS // max(self.depth, 1)
        bands, pieces = _spans(self.rows, min(most_rows(self.count), copied)), _spans(self.columns, copied)
        if all(self._fuses(len(bands[at]), len(pieces[at])) for at in (0, -1)):
            return bands, pieces
        width = max(_FEWEST_COLUMNS, _COLUMNS_PER_KEPT * self.count, _BLOCK_ELEMENTS // self.rows)
        pieces = _spans(self.columns, min(width, _BLOCK_ELEMENTS, copied))
        return _spans(self.rows, min(_BLOCK_ELEMENTS // max(len(pieces[-1]), self.count), copied)), pieces

    def best_in(self, queries: Buffer, items: Buffer, band: range, piece: range) -> _Best:
        """The best of one block, with the columns that they have in the whole."""
        backend, exclude = self.backend, self.exclude
        if self._fuses(len(band), len(piece)):
            scores, columns = (backend.empty((len(band), self.count), dtype) for dtype in (FLOAT32, INT64))
            product, ranking = self._product(len(band), len(piece)), Ranking(self.count, False, True)
            pattern = exclude and (exclude.indptr[band.start : band.stop + 1], exclude.indices, piece.start)
            rank_into(AT_ONCE, scores, columns, (queries, items), product, NO_EPILOGUE, False, ranking, pattern)
            if piece.start:
                left_over, columns = negative_positions(backend, columns), _plus(backend, columns, piece.start)
                _overwrite(backend, columns, left_over, -1)
            return scores, columns
        scores, skipped = backend.matmul(queries, items, False, True), backend.empty((0,), INT64)
        if exclude:
            rows = _plus(backend, backend.arange(len(band)), band.start)
            skipped = exclude.take_rows(backend, rows, piece).flat_positions(backend)
        columns = backend.broadcast(_plus(backend, backend.arange(len(piece)), piece.start), scores.shape)
        return _best_of(backend, scores, columns, skipped, self.count)

    def merged(self, earlier: _Best, later: _Best) -> _Best:
        """The best of both. Ties go to the `earlier` columns."""
        scores, columns = (self.backend.concatenate(pair, 1) for pair in zip(earlier, later, strict=True))
        return _best_of(self.backend, scores, columns, negative_positions(self.backend, columns), self.count)


class _TopKDot(Op):
    name = "_topk_dot"
    input_names = ("queries", "items", "exclude")
    free_inputs = (2,)
    bfloat16_inputs = (1,)
    float_only = True
    k: int

    def output_names(self) -> tuple[str, ...]:
        return "scores", "indices"

    def infer_shape(self, queries: Spec, items: Spec, *exclude: Spec) -> list[Shape]:
        if queries.ndim != 2 or items.ndim != 2 or queries.shape[1] != items.shape[1]:
            shapes = f"{queries.shape} and {items.shape}"
            raise InvalidArgument(f"the queries and the items must be matrices of one width, but have shapes {shapes}")
        for spec in exclude:
            expect_shape(spec, (queries.shape[0], items.shape[0]), "exclude, with a row for each query,")
        return [(queries.shape[0], self.k)] * 2

    def infer_dtype(self, *inputs: DType) -> list[Any]:
        return [super().infer_dtype(inputs[0], working_dtype(inputs[1])), INT64]

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        queries, items = inputs[:2]
        if len(inputs) > 2 and queries and items:
            inputs[2] = unify(inputs[2], (queries[0], items[0]))

    @kernel(ANY, ...)  # a fallback would make `exclude` dense too, and lose its stored zeros
    def by_blocks(self, plan: Plan, queries: Storage, items: Storage, exclude: Storage | None = None) -> list[Buffer]:
        backend, count = plan.backend, min(self.k, items.shape[0])
        outputs = [backend.full(plan.shape, plan.dtype, -math.inf), backend.full(plan.shape, INT64, -1)]
        if not (count and queries.shape[0]):
            return outputs
        search = _Search(plan, count, on_cpu(self, plan.spec), None if exclude is None else to_csr(backend, exclude))
        is_ready = plan.inputs[1].dtype == search.dtype and _has_all_rows(queries) and _has_all_rows(items)
        bands, pieces = search.blocks(is_ready)
        for band in bands:
            own = _block(backend, queries, band, search.dtype)
            found = (search.best_in(own, _block(backend, items, piece, search.dtype), band, piece) for piece in pieces)
            for out, best in zip(outputs, functools.reduce(search.merged, found), strict=True):
                backend.put_region(out, (band, range(count)), _block(backend, best, range(len(band)), out.dtype))
        return outputs

    def gradient(self, step: Step, grads: list[Tensor | None], *inputs: Tensor) -> list[Tensor | None]:
        (queries, items, *_), found = inputs, list[Tensor | None]([None] * len(inputs))
        if grads[0] is not None:
            weights = spread_columns(grads[0], step.result(1), items.shape[0])
            for at, other in enumerate((items, queries)):
                if step.needs[at]:
                    product = dot(weights, other, transpose_a=at == 1)
                    found[at] = product if product.stype == step.wants(at) else densely(product)
        return found


def topk_dot(
    queries: T = OMITTED, items: T = OMITTED, k: int = OMITTED, exclude: T | None = None, **common: Unpack[Common]
) -> Any:
    """For each row of `queries`, the `k` largest products with rows of `items`, and the int64 indices of those rows.

    Both have shape `(len(queries), k)`, best first, and the whole matrix of scores is never stored. As in `topk`, ties
    go to the lower index and NaN counts as largest. Each query skips the entries that its row of the CSR matrix
    `exclude` stores, even zeros; of a dense `exclude`, the elements that are not zero. Places left over have the score
    -inf and the index -1. The scores pass gradients to the queries and to the chosen items.
    """
    if as_int(k, "k") < 0:
        raise InvalidArgument(f"topk_dot: k must not be negative, but is {k}")
    return apply(_TopKDot(k=int(k)), (queries, items) if exclude is None else (queries, items, exclude), common)


@builds("_topk_dot")
def _saved_topk_dot(queries: T, items: T, exclude: T | None = None, *, k: int) -> Any:
    return topk_dot(queries, items, k, exclude)
