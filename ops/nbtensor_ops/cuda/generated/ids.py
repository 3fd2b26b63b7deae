"""Checking ids in replays. A bad id sets the status and gives position 0, so that later parts are safe."""

from collections.abc import Sequence

import numpy as np

from nbtensor_ops.cpu.lookup.indexing import ID_MODES
from nbtensor_ops.cuda.generated.parts import part_of
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.cuda.language import Flat, Ids, IdsOut, element, split, strided
from nbtensor_ops.cuda.lookup.indexing import resolved
from nbtensor_ops.kernel import INT64
from nbtensor_ops.language import inline
from nbtensor_ops.recording import Place

_RAISE = ID_MODES.index("raise")


@inline
def _checked(ids: Flat, i: int, limit: int, mode: int, is_float: int, status: IdsOut) -> int:
    position, is_bad = resolved(ids, i, limit, mode, is_float)
    if is_bad:
        status[0] = 1
        return 0
    return position


@inline
def _check_ids(i: int, ids: Flat, limit: int, mode: int, is_float: int, status: IdsOut, out: IdsOut) -> None:
    out[i] = _checked(ids, i, limit, mode, is_float, status)


@inline
def _check_padded_ids(i: int, ids: Flat, limit: int, padding: int, is_float: int, status: IdsOut, out: IdsOut) -> None:
    out[i] = -1 if ids[i] == element(ids, padding) else _checked(ids, i, limit, _RAISE, is_float, status)


@inline
def _check_fields(
    i: int, ids: Flat, fields: int, limits: Ids, starts: Ids, is_float: int, status: IdsOut, out: IdsOut
) -> None:
    field = split(i, fields)[1]
    out[i] = starts[field] + _checked(ids, i, limits[field], _RAISE, is_float, status)


@inline
def _check_offsets(
    i: int, offsets: Flat, bags: int, limit: int, count: int, is_float: int, status: IdsOut, indptr: IdsOut
) -> None:
    start = count if i == bags else _checked(offsets, i, limit if i else 1, _RAISE, is_float, status)
    if i and start < _checked(offsets, i - 1, limit, _RAISE, is_float, status):
        status[0] = 1
    indptr[i] = start


def _is_float(ids: Place) -> str:
    return str(int(ids.dtype.kind == "f"))


def check_ids(recording: DeviceRecording, ids: Place, limit: int, mode: str, out: Place) -> None:
    """Record the positions of `ids` in one of the `ID_MODES`. `limit` must not be 0."""
    mode_number = str(ID_MODES.index(mode))
    recording.add(part_of(_check_ids, ids.size, ids, limit, mode_number, _is_float(ids), recording.status, out))


def check_padded_ids(recording: DeviceRecording, ids: Place, limit: int, padding: int, out: Place) -> None:
    """`check_ids` that gives -1 for the `padding`."""
    recording.add(part_of(_check_padded_ids, ids.size, ids, limit, padding, _is_float(ids), recording.status, out))


def check_fields(
    recording: DeviceRecording, ids: Place, limits: Sequence[int], starts: Sequence[int], out: Place
) -> None:
    """`check_ids` with a limit for each field along the last axis, and a first row that is added to its positions."""
    tables = [recording.constant(np.array(numbers, INT64)) for numbers in (limits, starts)]
    recording.add(part_of(_check_fields, ids.size, ids, len(limits), *tables, _is_float(ids), recording.status, out))


def check_offsets(recording: DeviceRecording, offsets: Place, limit: int, count: int, indptr: Place) -> None:
    """Record the `indptr` of bags of `count` ids. The offsets must be below `limit`, start at 0 and never decrease."""
    arguments = offsets, offsets.size, limit, count, _is_float(offsets), recording.status, indptr
    recording.add(part_of(_check_offsets, offsets.size + 1, *arguments))


@inline
def _count_ids(bag: int, indptr: Ids, positions: Ids, has_padding: int, out: IdsOut) -> None:
    size = indptr[bag + 1] - indptr[bag]
    if has_padding:
        for entry in strided(indptr[bag], indptr[bag + 1], 1):
            size -= positions[entry] < 0
    out[bag] = size


def record_sizes(recording: DeviceRecording, indptr: Place, padded: Place | None, out: Place) -> None:
    """Record the size of each bag, less its -1s if there are `padded` positions."""
    recording.add(part_of(_count_ids, out.size, indptr, padded or indptr, str(int(padded is not None)), out))
