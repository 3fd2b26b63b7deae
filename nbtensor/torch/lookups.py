"""The lookups as autograd functions. Their backward halves give the table terms in place of a gradient."""

from typing import Any

import numpy as np
import torch

from nbtensor.core.arguments import INT64
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.torch.passes import current_pass, refuse_create_graph
from nbtensor.torch.sharing import buffer_of, computing_buffer, pytorchs_threads, table_of, tensor_of
from nbtensor.torch.stepper import Stepper
from nbtensor.torch.terms import Term, joined, pooled, summed
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.lookup.indexing import gather_rows, gather_wide_rows, resolve_ids
from nbtensor_ops.cpu.sparse.products import sampled_dot
from nbtensor_ops.dtypes import computing_dtype


def _positions(ids: HostArray, rows: int) -> HostArray:
    """A checked copy of the ids."""
    positions, bad = resolve_ids(ids, rows, "raise")
    if bad is not None:
        raise OutOfRange(f"the id {ids.flat[bad]} is out of range for a table of {rows} rows")
    return positions


def _without_padding(positions: HostArray, padding: int | None, rows: int) -> HostArray:
    if padding is not None:
        positions[positions == padding % rows] = -1
    return positions


def _indptr(ids: torch.Tensor, offsets: torch.Tensor | None, has_last: bool) -> HostArray:
    """Where each bag starts, and where the last ends."""
    if offsets is None:
        return np.arange(len(ids) + 1) * ids.shape[1]
    starts = buffer_of(offsets)
    if has_last and not len(starts):
        raise InvalidArgument("with include_last_offset, offsets must have at least one element")
    bounds = np.concatenate([starts, [len(ids) if len(starts) else 0]], dtype=INT64)
    if bounds[0] or (bounds[1:] < bounds[:-1]).any():
        raise InvalidArgument(f"offsets must start at 0, never decrease, and not exceed the number of ids, {len(ids)}")
    return bounds[:-1] if has_last else bounds


def _gradient(term: Term, weight: torch.Tensor, is_sparse: bool) -> torch.Tensor:
    with pytorchs_threads():
        ids, rows = summed(joined([term], weight), len(weight))
    indices, values = torch.from_numpy(ids[None]), tensor_of(rows, weight.dtype)
    stored = torch.sparse_coo_tensor(indices, values, weight.shape, is_coalesced=True, check_invariants=False)
    return stored if is_sparse else stored.to_dense()


def _deliver(context: Any, term: Term) -> torch.Tensor | None:
    """Give the term to the pass if that trains the table, or return it as a gradient if someone wants to see that."""
    weight = context.weight
    if not (context.needs_input_grad[0] and weight.requires_grad):
        return None
    try:
        if not torch._C._will_engine_execute_node(context.next_functions[0][0]):
            return None
    except RuntimeError:  # its answer for a leaf among the inputs of `autograd.grad`
        return _gradient(term, weight, context.is_sparse)
    if weight._backward_hooks:  # what they make of it comes back as a term
        return _gradient(term, weight, context.is_sparse)
    current_pass().add(context.stepper, weight, term)
    return None


class LookUp(torch.autograd.Function):
    """The rows of a weight at some ids."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, ids: torch.Tensor, stepper: Stepper, layer: Any) -> torch.Tensor:
        table = table_of(weight)
        with pytorchs_threads():
            positions = _positions(buffer_of(ids).reshape(-1), len(table))
            rows = gather_rows(table, positions).reshape(*ids.shape, table.shape[1])
        context.weight, context.stepper, context.is_sparse = weight, stepper, layer.sparse
        context.save_for_backward(torch.from_numpy(_without_padding(positions, layer.padding_idx, len(table))))
        context.set_materialize_grads(False)
        return tensor_of(rows, weight.dtype)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * 4
        refuse_create_graph()
        (positions,) = context.saved_tensors
        term = Term(grad.to_dense().reshape(-1, grad.shape[-1]), buffer_of(positions))
        return _deliver(context, term), None, None, None


class Pool(torch.autograd.Function):
    """The sum or the mean of each bag's rows."""

    @staticmethod
    def forward(
        context: Any,
        weight: torch.Tensor,
        factors: torch.Tensor | None,
        ids: torch.Tensor,
        offsets: torch.Tensor | None,
        stepper: Stepper,
        layer: Any,
        is_recorded: bool,
    ) -> torch.Tensor:
        table, indptr = table_of(weight), _indptr(ids, offsets, layer.include_last_offset)
        count, sizes, rows = indptr[-1], None, None
        if factors is None:
            scales = np.ones(count, computing_dtype(table.dtype))
        else:
            scales = computing_buffer(factors, weight).reshape(-1)[:count].copy()  # the step reads them later
        with pytorchs_threads():
            positions = _positions(buffer_of(ids).reshape(-1)[:count], len(table))
            positions = _without_padding(positions, layer.padding_idx, len(table))
            out = torch.from_numpy(pooled(table, positions, indptr, scales))
            if is_recorded and context.needs_input_grad[1]:  # another pass may step them before this one's
                rows = torch.from_numpy(gather_wide_rows(table, positions))
        if layer.mode == "mean":
            kept = indptr if layer.padding_idx is None else np.searchsorted(np.flatnonzero(positions >= 0), indptr)
            sizes = torch.from_numpy(np.maximum(kept[1:] - kept[:-1], 1).astype(scales.dtype)[:, None])
            out /= sizes
        context.weight, context.stepper, context.is_sparse, context.shape = weight, stepper, layer.sparse, ids.shape
        context.save_for_backward(*map(torch.from_numpy, (positions, indptr, scales)), sizes, rows)
        context.set_materialize_grads(False)
        return out.to(weight.dtype)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * 7
        refuse_create_graph()
        (*bags, sizes, rows), grad, of_factors = context.saved_tensors, grad.to_dense(), None
        positions, indptr, scales = map(buffer_of, bags)
        if rows is not None:
            with pytorchs_threads():
                dots = sampled_dot(indptr, np.arange(len(rows)), computing_buffer(grad, rows), buffer_of(rows))
            unread = context.shape.numel() - len(dots)  # after the last offset
            of_factors = torch.nn.functional.pad(torch.from_numpy(dots), (0, unread)).view(context.shape)
        term = Term(grad if sizes is None else grad / sizes, positions, indptr, scales)
        return _deliver(context, term), of_factors, *(None,) * 5
