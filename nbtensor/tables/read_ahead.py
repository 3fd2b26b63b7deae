"""Asking for all the pages of a batch at once, so that the disk reads them together and not one fault at a time."""

import mmap
import resource
import weakref

import numpy as np

from nbtensor.core.arguments import Shape
from nbtensor.core.array import Array, T, Tensor
from nbtensor.core.dispatch import apply2
from nbtensor.core.modes import local
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, Storage, copy
from nbtensor.tables.mapped import Mapping, mapping_of, mapping_under, state_mappings
from nbtensor_ops.backend import Buffer, HostArray

# A smaller table is soon in memory as a whole.
SMALLEST_TABLE = 16 << 20
# Waiting for one page takes about as long as asking for this many that are in memory already.
_REQUESTS_PER_WAIT = 64
_BLOCKS_PER_PAGE = mmap.PAGESIZE // 512
# For each table: this process's count of waits for a page at its last lookup, less the pages that this then read.
_waits_before: weakref.WeakKeyDictionary[Mapping, int] = weakref.WeakKeyDictionary()


def _request_rows(mapping: Mapping, rows: HostArray) -> None:
    """Ask for the pages of sorted rows, with one request for each run of pages."""
    starts = mapping.start + rows * mapping.row_bytes
    first, last = starts // mmap.PAGESIZE, (starts + mapping.row_bytes - 1) // mmap.PAGESIZE
    gaps = first[1:] > last[:-1] + 1
    begins, ends = first[np.r_[True, gaps]] * mmap.PAGESIZE, (last[np.r_[gaps, True]] + 1) * mmap.PAGESIZE
    for begin, end in zip(begins.tolist(), ends.tolist(), strict=True):
        mapping.request_bytes(begin, end)


def _request(ids: Storage, table: Buffer, is_trained: bool) -> None:
    """Ask for the rows `ids`, and for their optimizer state, unless the last lookup found nearly all in memory."""
    mapping, numbers = mapping_under(table), np.asarray(ids.indices if isinstance(ids, Csr) else ids)
    if mapping is None:
        return
    before = resource.getrusage(resource.RUSAGE_SELF)
    missed, read = before.ru_majflt - _waits_before.get(mapping, -numbers.size), 0
    if missed * _REQUESTS_PER_WAIT >= numbers.size:
        rows = np.unique(numbers[(numbers >= 0) & (numbers < len(table))].astype(np.int64))  # the lookup checks them
        for each in [mapping, *(state_mappings(mapping.path) if is_trained else ())] if len(rows) else ():
            _request_rows(each, rows)
        read = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before.ru_inblock) // _BLOCKS_PER_PAGE
    _waits_before[mapping] = before.ru_majflt - read


class _ReadAhead(Op):
    """The ids again. Their lookup reads this copy, which keeps the request in the graph and ahead of it."""

    free_inputs = bfloat16_inputs = (1,)
    name: str
    is_trained: bool

    def infer_shape(self, ids: Spec, table: Spec) -> Shape:
        return ids.shape

    @kernel(DENSE, DENSE)
    @kernel(CSR, DENSE, gives=CSR)
    def requesting(self, plan: Plan, ids: Storage, table: Buffer) -> Storage:
        _request(ids, table, self.is_trained)
        return copy(plan.backend, ids)

    def gradient(self, step: Step, grad: Tensor, ids: Tensor, table: Tensor) -> list[Tensor | None]:
        return [grad, None]


def reading_ahead(ids: T, table: T) -> T:
    """What to look up in `table`: the `ids` or CSR batch, whose rows are on their way if it is a large file."""
    if not (isinstance(ids, Array) and isinstance(table, Array)):
        return ids
    numbers: Tensor = ids  # type: ignore[assignment]
    weight: Tensor = table  # type: ignore[assignment]
    mapping, mode = mapping_of(weight), local.mode
    if mapping is None or len(mapping) < SMALLEST_TABLE or ids.stype not in (DENSE, CSR) or ids.ctx != table.ctx:
        return ids
    is_trained = mode.recording and weight._entry is not None
    if mode.builder is None:
        _request(numbers._data, weight._data, is_trained)
    elif not (mode.builder.makes_symbols or getattr(mode.builder, "keeps_composites", False)):
        return apply2(_ReadAhead(name="_read_ahead", is_trained=is_trained), ids, weight.detach())
    return ids
