"""Moving the entries of CSR matrices, and multiplying two of them, by gathers on lists of entries."""

from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.cuda.elementwise import binary, scalar
from nbtensor_ops.cuda.kernel import index_kernel
from nbtensor_ops.cuda.language import Ids, IdsOut, own_tasks
from nbtensor_ops.cuda.library import last_of, sums_before
from nbtensor_ops.cuda.lookup.grouping import group
from nbtensor_ops.cuda.lookup.indexing import gather_rows, put_rows, search
from nbtensor_ops.cuda.memory import arange, cast, empty, zeros
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.sparse.patterns import entry_rows, row_of
from nbtensor_ops.cuda.sparse.products import sum_by_position
from nbtensor_ops.formulas import add, divide, multiply, subtract
from nbtensor_ops.kernel import FLOAT32, INT64


@index_kernel
def _find_spans(
    tasks: int, indptr: Ids, indices: Ids, rows: Ids, left: int, right: int, starts: IdsOut, lengths: IdsOut
) -> None:
    for i in own_tasks(tasks):
        start, stop = indptr[rows[i]], indptr[rows[i] + 1]
        if right >= 0:
            start, stop = lower_bound(indices, start, stop, left), lower_bound(indices, start, stop, right)
        starts[i] = start
        lengths[i] = stop - start


@index_kernel
def _list_entries(tasks: int, starts: Ids, count: int, new_indptr: Ids, entries: IdsOut) -> None:
    for at in own_tasks(tasks):
        i = row_of(new_indptr, count, at)
        entries[at] = starts[i] + at - new_indptr[i]


def csr_rows(
    indptr: Buffer, indices: Buffer, values: Buffer, rows: Buffer, columns: tuple[int, int] | None = None
) -> tuple[Buffer, Buffer, Buffer]:
    """The indptr, indices and values of the matrix made of `rows`, cut to a (start, stop) of `columns` if given."""
    left, right = columns or (0, -1)
    starts, lengths = empty(rows.shape, INT64), empty(rows.shape, INT64)
    _find_spans(len(rows), indptr, indices, rows, left, right, starts, lengths)
    new_indptr = sums_before(lengths)
    entries = empty((last_of(new_indptr),), INT64)
    _list_entries(len(entries), starts, len(rows), new_indptr, entries)
    indices = gather_rows(indices, entries)
    return new_indptr, binary(subtract, indices, scalar(left, INT64)) if left else indices, gather_rows(values, entries)


def repeat_by_row(indptr: Buffer, numbers: Buffer, entries: int) -> Buffer:
    """For each entry, the one of `numbers` that belongs to its row."""
    return gather_rows(numbers, entry_rows(indptr, entries))


def csr_to_dense(indptr: Buffer, indices: Buffer, values: Buffer, columns: int) -> Buffer:
    """The dense form of a CSR matrix."""
    out = zeros((len(indptr) - 1, columns), values.dtype)
    starts = binary(multiply, entry_rows(indptr, len(indices)), scalar(columns, INT64))
    put_rows(out.reshape(out.size), binary(add, starts, indices), values)
    return out


def csr_times_csr(
    a_indptr: Buffer, a: Buffer, a_values: Buffer, b_indptr: Buffer, b: Buffer, b_values: Buffer, columns: int
) -> tuple[Buffer, Buffer, Buffer]:
    """The indptr, indices and values of a product. It lists every term, and sums those that share a position."""
    dtype, rows = a_values.dtype, len(a_indptr) - 1
    if dtype.kind == "f" and dtype.itemsize == 2:
        a_values, b_values = cast(a_values, FLOAT32), cast(b_values, FLOAT32)
    used, slots = group(b, columns)  # so that the flat positions fit int64
    spans, slots, factors = csr_rows(b_indptr, slots, b_values, a)
    terms = binary(multiply, repeat_by_row(spans, a_values, len(slots)), factors)
    width = scalar(len(used), INT64)
    starts = binary(multiply, arange(rows + 1), width)
    flat = binary(add, repeat_by_row(gather_rows(spans, a_indptr), starts[:rows], len(slots)), slots)
    flat, sums = sum_by_position(flat, rows * len(used), terms)
    slots = binary(subtract, flat, binary(multiply, binary(divide, flat, width), width))
    return search(flat, starts, False), gather_rows(used, slots), sums if sums.dtype == dtype else cast(sums, dtype)
