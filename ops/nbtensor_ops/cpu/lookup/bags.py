"""The ids and offsets of bags, in replays. A status of 1 leaves it to the operator to say what is wrong."""

from nbtensor_ops.kernel import kernel
from nbtensor_ops.language import Flat, Ids, IdsOut


@kernel(())
def resolve_padded_ids(lo: int, hi: int, ids: Flat, padding: int, limit: int, out: IdsOut) -> int:
    """Gives -1 for the `padding`."""
    for i in range(lo, hi):
        if ids[i] == padding:
            out[i] = -1
        elif 0 <= ids[i] < limit:
            out[i] = int(ids[i])
        else:
            return 1
    return 0


@kernel(())
def resolve_offsets(lo: int, hi: int, offsets: Flat, limit: int, count: int, indptr: IdsOut) -> int:
    """Runs in one call. The offsets must be below `limit`, start at 0 and never decrease."""
    indptr[hi], least = count, 0
    for i in range(hi):
        if not least <= offsets[i] < (limit if i else 1):
            return 1
        least = indptr[i] = int(offsets[i])
    return 0


@kernel(())
def count_ids(lo: int, hi: int, indptr: Ids, padded: Ids, out: IdsOut) -> None:
    """The size of each bag, less its -1s if there are `padded` positions."""
    for bag in range(lo, hi):
        out[bag] = indptr[bag + 1] - indptr[bag]
        if len(padded):
            for i in range(indptr[bag], indptr[bag + 1]):
                out[bag] -= padded[i] < 0
