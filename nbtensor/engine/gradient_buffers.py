"""Putting gradients into the buffers that users read them from."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from nbtensor.core import storage, writes
from nbtensor.core.array import Array, Tensor, adopt
from nbtensor.core.context import backend_of
from nbtensor.core.graph import Leaf
from nbtensor.core.spec import DENSE, ROW_SPARSE
from nbtensor.core.step import Patch
from nbtensor.core.writes import memory_id
from nbtensor.operators.elementwise.binary import sum_of
from nbtensor.operators.patches import add_in_place

GRAD_REQS = ("write", "add", "null")
# So few elements are copied in less time than it takes to choose a better way.
_QUICK_TO_COPY = 4096


def at_height_of(buffer: Tensor, grad: Tensor) -> Tensor:
    """`grad` with the shape of `buffer`. They differ for a hashed table, which grows and has a taller stand-in."""
    if grad._spec.shape == buffer._spec.shape:
        return grad
    rows = (grad if grad.stype == ROW_SPARSE else grad.tostype(ROW_SPARSE))._data
    return adopt(storage.RowSparse(rows.values, rows.indices, buffer.shape), grad.ctx)


def store_gradient(buffer: Tensor, grad: Tensor | None, grad_req: str, is_disposable: bool) -> None:
    """Apply `grad_req`, for every storage type. None is a gradient of zero.

    The storage of a disposable gradient may be taken over instead of copied.
    """
    spec = buffer._spec
    if grad is not None and grad._spec is spec and grad_req == "write":  # the usual cases, in the fewest calls
        if spec.size <= _QUICK_TO_COPY and type(buffer._data) is np.ndarray:
            try:
                buffer._data[...] = grad._data
            finally:
                writes.note_write(buffer)
            return
        if is_disposable and spec.stype != DENSE:
            writes.write_with(buffer, None, storage.take_over, buffer._data, grad._data)
            return
    if grad_req == "null" or (grad is None and grad_req == "add"):
        return
    if grad is None:
        writes.clear(buffer)
        return
    if grad._spec.ctx is not spec.ctx:
        grad, is_disposable = grad.as_in_context(spec.ctx), True
    if spec.stype == DENSE and (grad_req == "add" or grad._spec.stype != DENSE):
        if grad_req == "write":
            writes.clear(buffer)
        writes.add_to(buffer, grad._data)
    elif spec.stype == DENSE and is_disposable:
        writes.move_into(buffer, grad)
    else:
        if grad._spec.stype != spec.stype:
            grad, is_disposable = grad.tostype(spec.stype), True
        if grad_req == "add":
            grad, is_disposable = sum_of([buffer, at_height_of(buffer, grad)]), True
        writes.overwrite(buffer, grad._data, is_disposable)


def store_gradients(
    destinations: Sequence[tuple[Tensor, Tensor | None, str]],
    borrowed: Sequence[Array],
    patches: Mapping[Leaf, Sequence[Patch]] | None = None,
) -> None:
    """`store_gradient` for each (buffer, gradient, grad_req), and then add any `patches` to their leaves' buffers.

    The `borrowed` arrays belong to the caller.
    """
    buffers, taken, safe = set(), set(), []
    for buffer, _, _ in destinations:
        buffers.add(memory_id(buffer))
    for array in borrowed:
        taken.add(memory_id(array))
    for buffer, grad, grad_req in destinations:
        is_disposable = False
        if grad is not None:
            # A head gradient may itself be one of the buffers, and be passed on unchanged to another.
            if (memory := memory_id(grad)) in buffers:
                grad = grad.copy()
                memory = memory_id(grad)
            is_disposable = grad._entry is None and memory not in taken
            taken.add(memory)
        safe.append((buffer, grad, grad_req, is_disposable))
    additions = [(leaf.grad, _apart_from(buffers, own)) for leaf, own in patches.items()] if patches else ()
    for arguments in safe:
        store_gradient(*arguments)
    for buffer, own in additions:
        writes.write_with(buffer, None, add_in_place, backend_of(buffer.ctx), buffer._data, own)


def _apart_from(buffers: Collection[int], patches: Sequence[Patch]) -> list[Patch]:
    return [Patch(op, [x.copy() if memory_id(x) in buffers else x for x in inputs]) for op, inputs in patches]
