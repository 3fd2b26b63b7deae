"""Finding single entries of a CSR matrix."""

from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.kernel import INT64, grain_for, kernel
from nbtensor_ops.language import Ids, IdsOut
from nbtensor_ops.launcher import empty


@kernel(prebuilt=())
def _find_entries(lo: int, hi: int, indptr: Ids, indices: Ids, rows: Ids, columns: Ids, out: IdsOut) -> None:
    for i in range(lo, hi):
        stop = indptr[rows[i] + 1]
        slot = lower_bound(indices, indptr[rows[i]], stop, columns[i])
        out[i] = slot if slot < stop and indices[slot] == columns[i] else -1


def find_entries(indptr: HostArray, indices: HostArray, rows: HostArray, columns: HostArray) -> HostArray:
    """The place among the stored entries of each pair of checked coordinates, or -1."""
    out = empty(rows.shape, INT64)
    _find_entries[INT64](rows.size, grain_for(32), indptr, indices, rows, columns, out)
    return out
