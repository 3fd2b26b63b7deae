"""The terms of a table's gradient, and the kernels that pool rows and apply terms.

The kernels are those of the compiled step. A recording leaves the numbers of ids and of bags open, so one serves every
batch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nbtensor.core.arguments import FLOAT64, INT64, DType, Shape
from nbtensor.operators.elementwise.pointwise import Rule
from nbtensor.torch.sharing import computing_buffer
from nbtensor_ops import launcher
from nbtensor_ops.backend import HostArray
from nbtensor_ops.codegen import row_steps
from nbtensor_ops.codegen.entries import Entries, Scales
from nbtensor_ops.codegen.pooling import Pooling, record_poolings
from nbtensor_ops.codegen.row_updates import can_fuse, record_row_updates
from nbtensor_ops.cpu.sparse.transposed_products import csr_transposed_dot
from nbtensor_ops.dtypes import computing_dtype
from nbtensor_ops.recording import Recording
from nbtensor_ops.update_rules import STEP_NUMBERS

_MOST_RECORDINGS = 1024


class Term(NamedTuple):
    """Each of `rows` is added to the table at its one of `positions`, unless that is -1.

    With an `indptr`, a row goes to all the positions of its bag, times the scale of each.
    """

    rows: Any  # a tensor, until `joined` makes it a buffer
    positions: HostArray
    indptr: HostArray | None = None
    scales: HostArray | None = None


def _as_bags(term: Term) -> tuple[HostArray, HostArray]:
    if term.indptr is None or term.scales is None:
        return np.arange(len(term.positions) + 1), np.ones(len(term.positions), term.rows.dtype)
    return term.indptr, term.scales


def joined(terms: Sequence[Term], weight: torch.Tensor) -> Term:
    """The sum of terms as one, so that a single kernel serves any number of calls."""
    terms = [term._replace(rows=computing_buffer(term.rows, weight)) for term in terms]
    if len(terms) == 1:
        whole = terms[0]
    else:
        rows, positions = (np.concatenate([term[field] for term in terms]) for field in (0, 1))
        whole = Term(rows, positions)
        if any(term.indptr is not None for term in terms):
            indptrs, scales = zip(*map(_as_bags, terms), strict=True)
            indptr = np.concatenate([[0], *map(np.diff, indptrs)]).cumsum()
            whole = Term(rows, positions, indptr, np.concatenate(scales))
    # The table may have been cast since the lookup.
    return whole if whole.scales is None else whole._replace(scales=whole.scales.astype(whole.rows.dtype, copy=False))


def summed(term: Term, height: int) -> tuple[HostArray, HostArray]:
    """The distinct positions of a `joined` term in a table of some `height`, and the sum at each."""
    (indptr, scales), is_kept = _as_bags(term), term.positions >= 0
    indptr = np.concatenate([[0], is_kept.cumsum()])[indptr]
    return csr_transposed_dot(indptr, term.positions[is_kept], scales[is_kept], height, term.rows, {}, repeats=True)


def _inputs(recording: Recording, dtype: DType, has_bags: bool) -> row_steps.Term:
    """The places of a `Term`, whose fields are a replay's first arguments."""
    rows, positions = recording.input(0, None, None, dtype), recording.input(1, None, None, INT64)
    if not has_bags:
        return row_steps.Term(Entries(positions, None, True), rows)
    indptr, scales = recording.input(2, None, None, INT64), recording.input(3, None, None, dtype)
    return row_steps.Term(Entries(positions, indptr, True), rows, Scales(scales))


@functools.lru_cache(_MOST_RECORDINGS)
def _pooling(shape: Shape, dtype: DType) -> Callable[..., Any]:
    recording = Recording()
    entries, out, scales, _ = _inputs(recording, computing_dtype(dtype), True)
    assert scales
    record_poolings(recording, entries, [Pooling(out, recording.input(4, None, shape, dtype), scales)])
    return recording.finish()


def pooled(table: HostArray, positions: HostArray, indptr: HostArray, scales: HostArray) -> HostArray:
    """The sum of each bag's rows, times their scales."""
    out = launcher.empty((len(indptr) - 1, table.shape[1]), scales.dtype)
    _pooling(table.shape, table.dtype)(out, positions, indptr, scales, table)
    return out


@functools.lru_cache(_MOST_RECORDINGS)
def fused_update(rule: Rule, has_bags: bool, *layouts: tuple[Shape, DType]) -> Callable[..., Any] | None:
    """A step that stores no gradient, or None if the table is too wide or too tall for one.

    It takes the fields of a `joined` term, the step's numbers, and a table and its states with these `layouts`.
    """
    recording, (shape, dtype) = Recording(), layouts[0]
    gradient = row_steps.Sum((_inputs(recording, computing_dtype(dtype), has_bags),))
    if not can_fuse(gradient, shape, dtype):
        return None
    numbers = recording.input(4, None, (STEP_NUMBERS,), FLOAT64)
    table, *states = (recording.input(at, None, *layout) for at, layout in enumerate(layouts, 5))
    record_row_updates(recording, [row_steps.RowUpdate(rule, table, states, numbers, gradient)])
    return recording.finish()
