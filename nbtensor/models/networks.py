"""The block for a model's name and a coding, and batches for it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import Context, cpu
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.storage import Csr, Storage
from nbtensor.io.table.examples import Examples, joined, starts_from
from nbtensor.io.table.labels import MULTICLASS, RANKING, Labels
from nbtensor.io.table.surveys import Coding
from nbtensor.io.table.table_coding import TableCoding
from nbtensor.models import blocks
from nbtensor_ops.backend import HostArray

_BLOCKS = {"fm": blocks.FM, "ffm": blocks.FFM, "deepfm": blocks.DeepFM, "dcn": blocks.DCN, "dlrm": blocks.DLRM}
# These models have weights for each field, or for each pair of fields.
MOST_FIELDS = {"ffm": 128, "dlrm": 512, "deepfm": 10_000, "dcn": 10_000}
_NUMBERS_IN_A_LAYER = 2**22


def default_rank(model: str, task: str) -> int | None:
    """The number of factors for an id."""
    return {"linear": None, "ffm": 4, "mf": 64 if task == RANKING else 32}.get(model, 8)


def _outputs(labels: Labels) -> int:
    return len(labels.classes) if labels.task == MULTICLASS else 1


def network(model: str, rank: int | None, coding: Coding, labels: Labels) -> Any:
    """A block that has no values yet."""
    sizes, numbers = coding.sizes, len(coding.columns.numeric) if isinstance(coding, TableCoding) else 0
    if len(sizes) > MOST_FIELDS.get(model, len(sizes)):
        raise InvalidArgument(
            f"the data has {len(sizes):,} fields, and the limit for {model} is {MOST_FIELDS[model]:,}"
        )
    if model == "linear" or rank is None:
        return blocks.Linear(sizes, numbers, _outputs(labels))
    if model != "mf":
        return _BLOCKS[model](sizes, numbers, _outputs(labels), rank)
    if labels.task == MULTICLASS:
        raise InvalidArgument(f"mf cannot tell {len(labels.classes)} classes apart; is the right column the label?")
    return (blocks.CosineFactorization if labels.task == RANKING else blocks.MatrixFactorization)(sizes, rank)


def most_rows(model: str, rank: int | None, coding: Coding, labels: Labels) -> int:
    """The largest batch whose widest layer stays small."""
    fields = len(coding.sizes)
    width = fields * max(_outputs(labels), (rank or 1) * (fields if model == "ffm" else 1), fields * (model == "dlrm"))
    return min(8192, max(16, _NUMBERS_IN_A_LAYER // width))


def batches_of(blocks: Iterable[Examples], size: int) -> Iterator[Examples]:
    """The same rows, `size` at a time. Only the last batch may be shorter."""
    waiting: list[Examples] = []
    for block in blocks:
        start = min(size - sum(map(len, waiting)), len(block)) if waiting else 0
        waiting += [block.span(0, start)] * bool(start)
        if sum(map(len, waiting)) == size:
            yield joined(waiting)
            waiting = []
        stop = len(block) - (len(block) - start) % size
        yield from (block.span(at, at + size) for at in range(start, stop, size))
        waiting += [block.span(stop, len(block))] * (stop < len(block))
    if waiting:
        yield joined(waiting)


class Feeder:
    """Makes the arrays that a block takes."""

    def __init__(self, model: str | None, coding: Coding, ctx: Context) -> None:
        self._width, self._ctx, self._ones = sum(coding.sizes), ctx, np.ones(0, np.float32)
        # These models only sum over the fields, which for a matrix needs no vector for each of them.
        self._field_starts = starts_from(coding.sizes)[:-1] if model in ("linear", "fm") else None

    def array(self, data: Storage | None) -> Tensor | None:
        """An array on the context, which on the CPU shares the memory of `data`."""
        return None if data is None else adopt(data, cpu()).as_in_context(self._ctx)

    def _matrix(self, ids: HostArray, starts: HostArray, values: HostArray | None = None) -> Tensor | None:
        if values is None and len(self._ones) < len(ids):
            self._ones = np.ones(2 * len(ids), np.float32)
        values = self._ones[: len(ids)] if values is None else values
        return self.array(Csr(values, ids, starts, (len(starts) - 1, self._width)))

    def inputs(self, rows: Examples) -> tuple[Tensor | None, Tensor | None]:
        """`x` and `numbers`."""
        ids = rows.ids.astype(np.int64)
        if rows.starts is not None:
            return self._matrix(ids, rows.starts, rows.values), None
        numbers = self.array(rows.values if rows.values.shape[1] else None)
        if self._field_starts is None:
            return self.array(ids), numbers
        ids += self._field_starts
        return self._matrix(ids.reshape(-1), np.arange(0, ids.size + 1, ids.shape[1])), numbers
