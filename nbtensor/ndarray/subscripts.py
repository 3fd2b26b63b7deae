"""`x[key]` and `x[key] = value`, by NumPy's rules. A single element has shape (1,), as in MXNet.

A comparison gives zeros and ones in the dtype of its operands, but its spec remembers that they are a mask.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.core import storage, writes
from nbtensor.core.arguments import INT64, Shape, fit_number
from nbtensor.core.array import Array, Tensor, view_of
from nbtensor.core.context import backend_of
from nbtensor.core.dispatch import apart, apply, apply1, apply2, assign, view
from nbtensor.core.errors import InvalidArgument, OutOfRange, WrongType
from nbtensor.core.modes import local, refuse_tracing
from nbtensor.core.plan import plan_for
from nbtensor.core.spec import CSR, DENSE, spec_of
from nbtensor.ndarray.canonical import from_scipy, is_scipy
from nbtensor.ndarray.conversion import as_host, from_numpy, like, numbers_for
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.elementwise.scalar import NUMBER_TYPES
from nbtensor.operators.lookup.csr import GatherColumns
from nbtensor.operators.lookup.ids import refuse_rounded, refuse_rounded_on_host
from nbtensor.operators.lookup.indexing import FlatPositions, ReplaceRows, gather_nd, where
from nbtensor.operators.lookup.rows import GatherRows
from nbtensor.operators.shape.broadcasting import broadcast_shape, stretch
from nbtensor.operators.shape.creation import arange, full
from nbtensor.operators.shape.joining import stack
from nbtensor.operators.shape.reshaping import ExpandDims, Squeeze, view_as
from nbtensor.operators.shape.slicing import ReplaceRegion, Slice, Subscript

_ALL = slice(None)
_BOUND_TYPES = {int, type(None)}
_ROWS = GatherRows(mode="python", caller="indexing")
_COLUMNS = GatherColumns(mode="python", caller="indexing")
_REPLACE_ROWS = ReplaceRows(caller="indexing")


def _is_basic(item: Any) -> bool:
    return item is None or isinstance(item, slice | int)


def _is_mask(item: Any) -> bool:
    return item._spec.is_mask or item.dtype is np.bool_ if isinstance(item, Array) else _is_host_mask(item)


def _is_host_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _normalised(item: Any) -> Any:
    """An int, a slice, None, `...`, an NDArray of ids, or a NumPy array of integers or bools."""
    if isinstance(item, bool | np.bool_ | float | np.floating | str):
        raise WrongType(f"cannot index an array with {item!r}")
    if _is_basic(item) or item is ... or (isinstance(item, Array) and not _is_mask(item)):
        return item
    if isinstance(item, Tensor):
        refuse_tracing("indexing with a mask")
        return np.atleast_1d(item.asnumpy() != 0)
    values = as_host(item, "the index")
    if values.dtype.kind == "f":
        if not (np.abs(values) < 2**62).all():
            raise OutOfRange("an index is NaN or out of range")
        refuse_rounded_on_host(values, 2**63, "indexing")
        values = values.astype(INT64)
    return values if values.ndim else int(values)


def _is_pick_by_truth(parts: tuple[Any, ...], shape: Shape) -> bool:
    """Whether a comparison chooses one of two columns for each row id, as in `scores[rows, labels > 0]`."""
    if len(parts) != 2 or shape[1:2] != (2,) or not (isinstance(parts[1], Array) and parts[1]._spec.is_mask):
        return False
    rows = _normalised(parts[0])
    return isinstance(rows, Array | np.ndarray) and not _is_mask(rows) and rows.shape == parts[1].shape


def _items(key: Any, shape: Shape) -> list[Any]:
    """The parts of `key`, with `...` spelled out."""
    parts = key if isinstance(key, tuple) else (key,)
    if _is_pick_by_truth(parts, shape):
        parts = parts[0], parts[1].astype(INT64)
    items = [_normalised(item) for item in parts]
    masks = [item.ndim for item in items if _is_host_mask(item)]
    used = sum(item is not None and item is not ... for item in items) + sum(masks) - len(masks)
    gaps = [position for position, item in enumerate(items) if item is ...]
    if used > len(shape) or len(gaps) > 1:
        raise OutOfRange(f"too many indices for an array of shape {shape}")
    if gaps:
        items[gaps[0] : gaps[0] + 1] = [_ALL] * (len(shape) - used)
    return items


def _is_lookup_by_truth(x: Tensor, key: Any) -> bool:
    """Whether a comparison that cannot be a mask for `x` chooses between its two rows, as in MXNet."""
    return isinstance(key, Array) and key._spec.is_mask and x.shape[:1] == (2,) and key.shape != x.shape[: key.ndim]


def _checked(index: int, size: int) -> int:
    if not -size <= index < size:
        raise OutOfRange(f"index {index} is out of range for an axis of size {size}")
    return index


def _slice_operator(items: list[Any], shape: Shape) -> Slice:
    """The slice that basic `items` select, with size 1 where they have an int."""
    bounds = []
    for item, size in zip([item for item in items if item is not None], shape, strict=False):
        parts = (
            (item.start, item.stop, item.step)
            if isinstance(item, slice)
            else (_checked(item, size), item + 1 or None, None)
        )
        bounds.append([None if part is None else operator.index(part) for part in parts])
    begin, end, step = zip(*bounds, strict=True) if bounds else ((), (), ())
    return Slice(begin=begin, end=end, step=step)


@functools.lru_cache(1024)
def _subscript(shape: Shape, *parts: Any) -> Subscript:
    """The operator for ints, and for slices given as tuples."""
    items = _items(tuple([slice(*part) if type(part) is tuple else part for part in parts]), shape)
    whole, dropped = _slice_operator(items, shape), [axis for axis, item in enumerate(items) if type(item) is int]
    return Subscript(begin=whole.begin, end=whole.end, step=whole.step, dropped=tuple(dropped))


def _plain_parts(key: Any) -> list[Any] | None:
    """The parts of a key that has only Python's ints and slices of them, in a form that can be hashed."""
    parts: list[Any] = []
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice and {type(item.start), type(item.stop), type(item.step)} <= _BOUND_TYPES:
            parts.append((item.start, item.stop, item.step))
        elif type(item) is int or item is ...:
            parts.append(item)
        else:
            return None
    return parts


def _read_basic(x: Tensor, items: list[Any]) -> Tensor:
    out = view(_slice_operator(items, x.shape), x)
    for axis, item in enumerate(items):
        if item is None:
            out = view(ExpandDims(axis=axis), out)
    dropped = tuple(axis for axis, item in enumerate(items) if isinstance(item, int))
    if not dropped or (x.stype == CSR and len(dropped) < 2):
        return out
    return view(Squeeze(axis=dropped), densely(out) if 0 in dropped else out)


def _row_ids(x: Tensor, items: list[Any]) -> Tensor | None:
    """The rows that `items` choose, if an array chooses them and the other items are slices."""
    first = items[0]
    if _is_basic(first) or not all(isinstance(item, slice) for item in items[1:]):
        return None
    return _ids_along(x, 0, first)


def _ids_along(x: Tensor, axis: int, item: Any) -> Tensor | None:
    """An array of ids or a mask as ids on the context of `x`. None for a mask that does not fit the axis."""
    if isinstance(item, Array):
        return item.as_in_context(x.ctx)  # type: ignore[attr-defined]
    if item.dtype.kind == "b":
        return from_numpy(np.flatnonzero(item), x.ctx) if item.shape == x.shape[axis : axis + 1] else None
    return from_numpy(item, x.ctx, INT64)


def _read_csr(x: Tensor, items: list[Any]) -> Tensor | None:
    """Chosen columns, submatrices and elements of a CSR matrix. None for what SciPy cannot index either."""
    if len(items) == 1 and items[0].dtype == np.bool_ and items[0].shape == x.shape:
        items = list(np.nonzero(items[0]))
    if len(items) != 2 or any(item is None for item in items) or isinstance(items[1], slice):
        return None
    rows, columns = (np.array(item) if isinstance(item, int) else item for item in items)
    column_ids = _ids_along(x, 1, columns)
    if column_ids is None:
        return None
    if isinstance(rows, slice):
        return apply2(_COLUMNS, read(x, rows), column_ids) if column_ids.ndim == 1 else None
    row_ids = _ids_along(x, 0, rows)
    if row_ids is None:
        return None
    if row_ids.shape[1:] == (1,) and column_ids.shape[:-1] in ((), (1,)) and column_ids.ndim:  # as from `numpy.ix_`
        return apply2(_COLUMNS, apply2(_ROWS, x, row_ids.reshape(-1)), column_ids.reshape(-1))
    try:
        shape = broadcast_shape(row_ids.shape, column_ids.shape)
    except InvalidArgument as error:
        raise OutOfRange(str(error)) from None
    for ids, size in zip((row_ids, column_ids), x.shape, strict=True):
        if ids._spec.dtype.kind == "f" and local.mode.builder is None:  # widening would hide that they were rounded
            refuse_rounded(backend_of(x.ctx), densely(ids)._data, size, "indexing")
    dtype = np.result_type(row_ids.dtype, column_ids.dtype, INT64)  # a float stays one, so that a NaN is refused
    return gather_nd(x, stack(*[stretch(ids.astype(dtype, copy=False), shape) for ids in (row_ids, column_ids)]))


def _per_axis(x: Tensor, items: list[Any]) -> list[Any]:
    """`items` with a slice or an array of ids for every axis of `x`, and None where they have that."""
    parts: list[Any] = []
    for item in items:
        axis = sum(part is not None for part in parts)
        if _is_host_mask(item):
            if item.shape != x.shape[axis : axis + item.ndim]:
                raise OutOfRange(
                    f"a mask of shape {item.shape} does not fit an array of shape {x.shape} at axis {axis}; "
                    "to use its zeros and ones as positions, cast it with astype('int64')"
                )
            parts += [from_numpy(ids, x.ctx) for ids in np.nonzero(item)]
        else:
            is_ids = item is not None and not isinstance(item, slice)
            parts.append(_ids_along(x, axis, np.array(item) if isinstance(item, int) else item) if is_ids else item)
    return parts + [_ALL] * (x.ndim - sum(part is not None for part in parts))


def _flat_ids(x: Tensor, items: list[Any]) -> Tensor:
    """The position in the flattened array of each chosen element. Its cost does not depend on the size of `x`."""
    parts, axes = _per_axis(x, items), iter(range(x.ndim))
    places = [place for place, part in enumerate(parts) if isinstance(part, Array)]
    chosen: Any = 0
    offsets: list[Any] = []  # for each of the result's axes that no array of ids makes
    for part in parts:
        if part is None:
            offsets.append(arange(1, ctx=x.ctx, dtype=INT64))
            continue
        axis = next(axes)
        size, stride = x.shape[axis], math.prod(x.shape[axis + 1 :]) or 1
        if isinstance(part, slice):
            start, stop, step = (bound * stride for bound in part.indices(size))
            offsets.append(arange(start, stop, step, ctx=x.ctx, dtype=INT64))
            continue
        ids = apply1(FlatPositions(shape=(size,), caller="indexing"), view_as(densely(part), (1, part.size)))
        try:
            chosen = view_as(ids * stride, part.shape) + chosen
        except InvalidArgument as error:
            raise OutOfRange(f"the arrays of indices do not broadcast together: {error}") from None
    # As in NumPy, the axes of the ids take their place if they stand together, and else come first.
    offsets.insert(places[0] if places[-1] - places[0] < len(places) else 0, chosen)
    total = offsets[0]
    for term in offsets[1:]:
        total = view_as(total, total.shape + (1,) * term.ndim) + term
    return total if total.ndim else view_as(total, (1,))


def read(x: Tensor, key: Any) -> Tensor:
    """`x[key]`. One row or column of a CSR matrix is a CSR matrix; one row of a row-sparse array is dense."""
    spec, mode = x._spec, local.mode
    if type(key) is int and spec.stype == DENSE and spec.ndim and not mode.recording and mode.builder is None:
        row, shape = _checked(key, spec.shape[0]) % spec.shape[0], spec.shape[1:] or (1,)
        return view_of(
            x,
            x._data[row : row + 1].reshape(shape),
            spec_of(shape, spec.dtype, DENSE, spec.ctx, spec.is_mask),
            row * math.prod(shape),
        )
    if spec.stype == DENSE and spec.ndim and mode.builder is None and (parts := _plain_parts(key)):
        return view(_subscript(spec.shape, *parts), x)
    if _is_lookup_by_truth(x, key):
        return apply2(_ROWS, x, key.as_in_context(x.ctx))
    items = _items(key, spec.shape)
    if all(map(_is_basic, items)):
        return x if spec.stype != DENSE and all(item == _ALL for item in items) else _read_basic(x, items)
    ids = _row_ids(x, items)
    if ids is not None:
        rows = apply2(_ROWS, x, ids)
        return _read_basic(rows, [_ALL] * ids.ndim + items[1:]) if items[1:] else rows
    if all(isinstance(item, Array) and item._spec is items[0]._spec for item in items):
        return gather_nd(x, stack(*items))
    if spec.stype == CSR and (chosen := _read_csr(x, items)) is not None:
        return chosen
    return apply2(_ROWS, view_as(x, (spec.size,)), _flat_ids(x, items))


def _is_followed(x: Tensor, value: Any) -> bool:
    """Whether a tape or a trace must see a write of `value` to `x`."""
    mode = local.mode
    if mode.builder is not None or not mode.recording:
        return mode.builder is not None
    return bool(x._entry or getattr(value, "_entry", None)) or any(v._entry for v, _ in writes.overlapping_views(x))


def _fitted(x: Tensor, value: Any, shape: Shape) -> Tensor:
    """`value` as an array like `x` that broadcasts to `shape`."""
    value = like(x, from_scipy(value, x.ctx) if is_scipy(value) else value)
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = view_as(densely(value), value.shape[1:])
    if broadcast_shape(value.shape, shape) != shape:
        raise InvalidArgument(f"cannot broadcast a value of shape {value.shape} to the shape {shape}")
    return value


def write_all(x: Tensor, value: Any) -> None:
    """`x[:] = value`, for every storage type."""
    writes.check_writable(x)
    spec, backend, is_followed = x._spec, backend_of(x.ctx), _is_followed(x, value)
    if isinstance(value, NUMBER_TYPES) and not is_followed and (spec.stype == DENSE or value == 0):
        if spec.stype == DENSE:
            writes.fill(x, fit_number(value, spec.dtype))
        else:
            writes.clear(x)
        return
    value = _fitted(x, value, spec.shape)
    value = value if value.shape == spec.shape else stretch(densely(value), spec.shape)
    if is_followed:
        assign(x, apart(value).copy())
        return
    if not value._spec.is_mask:
        x._spec = spec.unmasked()
    if value.stype == spec.stype:
        writes.overwrite(x, value._data, False)
    else:
        writes.overwrite(x, storage.convert(backend, storage.snapshot(value._data), spec.stype), True)


def _flat_span(region: Sequence[range], shape: Shape) -> range:
    """The positions in a flattened array from the first element of a region to its last."""
    if not all(region):
        return range(0)
    first = last = 0
    for span, size in zip(region, shape, strict=True):
        first, last = first * size + min(span[0], span[-1]), last * size + max(span[0], span[-1])
    return range(first, last + 1)


def _write_region(x: Tensor, items: list[Any], value: Any) -> None:
    region = _slice_operator(items, x.shape).region(x.shape)
    spans = iter(region)
    sizes = [1 if item is None else len(next(spans)) for item in items]
    shape = (*[size for size, item in zip(sizes, items, strict=True) if not isinstance(item, int)], *map(len, spans))
    value = densely(_fitted(x, value, shape))
    # A trace has the same steps for a batch of one as for any other, so that an export can leave its size free.
    is_number = value.size == 1 and (not value.ndim or local.mode.builder is None)
    value = view_as(value, ()) if is_number else view_as(stretch(value, shape), tuple(map(len, region)))
    if _is_followed(x, value):
        assign(x, apply2(ReplaceRegion(spans=region), apart(x), apart(value)), _flat_span(region, x.shape))
    else:
        writes.put_region(x, region, value._data)


def _write_rows(x: Tensor, items: list[Any], value: Any) -> None:
    ids, shape = (
        _row_ids(x, items) if all(isinstance(item, slice) and item == _ALL for item in items[1:]) else None,
        x.shape,
    )
    if ids is None:
        ids, shape = _flat_ids(x, items), (x.size,)
    rows = stretch(densely(_fitted(x, value, ids.shape + shape[1:])), ids.shape + shape[1:])
    if _is_followed(x, rows):
        assign(x, view_as(apply(_REPLACE_ROWS, (view_as(apart(x), shape), ids, apart(rows))), x.shape))
    else:
        plan = plan_for(_REPLACE_ROWS, (spec_of(shape, x._spec.dtype, DENSE, x.ctx), ids._spec, rows._spec))
        written = _REPLACE_ROWS.write(plan, x._data.reshape(shape), ids._data, rows._data)
        writes.note_write(x, written if shape == x.shape else None)


def _fill_where(x: Tensor, mask: Tensor, number: float) -> None:
    """`x[mask] = number`. No shape here depends on the mask's values, so a trace can follow it."""
    writes.check_writable(x)
    filled = where(mask.as_in_context(x.ctx), full(x.shape, number, x.ctx, x.dtype), apart(x))
    assign(x, filled != 0 if x._spec.is_mask and number in (0, 1) else filled)


def _holds_only_truths(value: Any) -> bool:
    """Whether a mask is still one after `value` has been written to a part of it."""
    if isinstance(value, Array):
        if _is_mask(value):
            return True
        refuse_tracing("writing numbers to a mask")
    return bool(np.isin(value.data if is_scipy(value) else numbers_for(value, None, "the value"), (0, 1)).all())


def write(x: Tensor, key: Any, value: Any) -> None:
    """`x[key] = value`. The value is cast to the dtype of `x` and broadcast."""
    is_mask = isinstance(key, Array) and _is_mask(key) and x.stype == DENSE
    if is_mask and key.shape == x.shape and isinstance(value, NUMBER_TYPES):
        _fill_where(x, key, value)
        return
    items = [] if isinstance(key, slice) and key == _ALL else _items(key, x.shape)
    ends_mask = x._spec.is_mask and not _holds_only_truths(value)
    if all(isinstance(item, slice) and item == _ALL for item in items):
        write_all(x, value)
    elif x.stype != DENSE:
        raise InvalidArgument(f"a {x.stype} array can only be assigned as a whole, with x[:] = value")
    else:
        writes.check_writable(x)
        (_write_region if all(map(_is_basic, items)) else _write_rows)(x, items, value)
    if ends_mask:
        x._spec = x._spec.unmasked()
