"""The optimizer of one table, with its state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from nbtensor.core.arguments import FLOAT16, FLOAT32, DType
from nbtensor.core.array import Tensor, adopt, hollow
from nbtensor.core.context import cpu
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.modes import Scope
from nbtensor.core.spec import ROW_SPARSE, spec_of
from nbtensor.core.storage import RowSparse
from nbtensor.optimizer import Optimizer, Updater, archive, create
from nbtensor.optimizer.base import LazyOptimizer, copied_state
from nbtensor.optimizer.fused import Fused
from nbtensor.optimizer.updater import layout_of
from nbtensor.torch.sharing import table_of
from nbtensor.torch.terms import Term, fused_update, joined, summed
from nbtensor.training.compiled import has_python_in_update
from nbtensor_ops.codegen.buckets import MOST_ROWS
from nbtensor_ops.dtypes import computing_dtype, dtype_named, is_half, working_dtype

_INDEX = 0  # of the table in its Updater


def _optimizer_from(optimizer: str | Optimizer, parameters: Mapping[str, Any] | None) -> Optimizer:
    if not isinstance(optimizer, str | Optimizer):
        raise WrongType(
            f"optimizer must be an nbtensor Optimizer or the name of one, not {optimizer!r}; "
            "PyTorch's own arguments, such as padding_idx, go by keyword"
        )
    if not isinstance(parameters, Mapping | None):
        raise WrongType(f"optimizer_params must be a dict, not {parameters!r}")
    if isinstance(optimizer, Optimizer):
        if parameters:
            raise InvalidArgument("optimizer_params must be None if optimizer is already an Optimizer")
        return optimizer
    made = create(optimizer, **(parameters or {}))
    if isinstance(made, LazyOptimizer) and (parameters or {}).get("lazy_update") is None:
        made.lazy_update = True
    return made


def _cast(state: Any, dtype: DType) -> Any:
    if type(state) in (tuple, list):
        return type(state)(_cast(part, dtype) for part in state)
    return state.astype(dtype, copy=False) if isinstance(state, Tensor) else state


class Stepper:
    """Steps a `weight`, whose memory may be replaced or cast between steps."""

    def __init__(self, optimizer: str | Optimizer, parameters: Mapping[str, Any] | None) -> None:
        self.updater = Updater(_optimizer_from(optimizer, parameters))
        self.request = optimizer.lower() if isinstance(optimizer, str) else optimizer, dict(parameters or {})
        self.weight: torch.Tensor = None
        # A PyTorch optimizer, and the number of the parameter group whose rate is taken.
        self.followed: tuple[torch.optim.Optimizer, int] | None = None
        # The place of the last step among its thread's autograd nodes: the thread, and the next node's number.
        self.last_step = 0, 0

    def __getstate__(self) -> dict[str, Any]:
        self.optimizer()  # a copy keeps the rate that has been reached
        return vars(self) | {"followed": None, "last_step": (0, 0)}

    def optimizer(self) -> Optimizer:
        """The optimizer, with this table's step counts and its current rate."""
        optimizer = self.updater._own_optimizer()
        if self.followed:
            leader, group = self.followed
            optimizer.set_learning_rate(float(leader.param_groups[group]["lr"]))
        return optimizer

    def load(self, saved: bytes) -> None:
        """Take what `Updater.get_states` gave for a table of this shape. It may have had another dtype."""
        name = "the optimizer's state"
        snapshot = archive.from_bytes(saved, name)
        self.updater._check_snapshot(snapshot, name, {_INDEX: None})
        shape = tuple(self.weight.shape)
        if (made_for := snapshot["layouts"].get(_INDEX, [shape])[0]) != shape:
            raise InvalidArgument(f"{name} is for a table of shape {made_for}, but this one's is {shape}")
        self.updater._restore(snapshot, name)

    def _follow_cast(self, table: Tensor) -> None:
        """Convert the state, if it was made for the table in another dtype."""
        updater, layout = self.updater, layout_of(table)
        shape, dtype = updater._layouts.get(_INDEX, layout)
        if dtype != layout[1] and shape == layout[0]:
            state = updater.states[_INDEX]
            had_master = updater.optimizer.multi_precision and is_half(dtype_named(dtype))
            state = _cast(state[1] if had_master else state, computing_dtype(table._spec.dtype))
            updater.states[_INDEX] = (copied_state(table, FLOAT32), state) if updater._has_master(table) else state
            updater._layouts[_INDEX] = layout

    def _round_at_random(self, optimizer: Optimizer) -> None:
        """Ask for a float16 table what its Gluon parameter would, so that small steps are not lost."""
        lr_mult, wd_mult = (optimizer._multiplier(_INDEX, table) for table in (optimizer.lr_mult, optimizer.wd_mult))
        parameter = SimpleNamespace(lr_mult=lr_mult, wd_mult=wd_mult, _rounds_at_random=True)
        self.updater._impose(param_dict={_INDEX: parameter})

    def _prepare_state(self, table: Tensor) -> None:
        updater, spec = self.updater, table._spec
        if spec.dtype == FLOAT16 or updater._books._imposed:
            self._round_at_random(updater._own_optimizer())
        if updater._checked.get(_INDEX, [None])[0] != spec:
            self._follow_cast(table)
            grad = hollow(spec_of(spec.shape, working_dtype(spec.dtype), ROW_SPARSE, spec.ctx), "only a spec", None)
            updater._allocating.clear()
            updater._prepare(_INDEX, grad, table)

    def prepare(self, terms: Sequence[Term], weight: torch.Tensor) -> Callable[[], None]:
        """Check, allocate and compile for a step of `weight` by the sum of `terms`, and return that step."""
        updater, table, term = self.updater, adopt(table_of(weight), cpu()), joined(terms, weight)
        with Scope(False, None):
            self._prepare_state(table)
        optimizer, state = self.optimizer(), updater.states[_INDEX]
        is_numbered = max(len(term.positions), len(term.rows)) <= MOST_ROWS
        if is_numbered and not has_python_in_update(optimizer) and not updater._allocating:
            assert isinstance(optimizer, Fused)
            buffers = [array._data for array in (table, *optimizer._state_arrays(state))]
            layouts = [(buffer.shape, buffer.dtype) for buffer in buffers]
            if update := fused_update(optimizer._rule(state), term.indptr is not None, *layouts):
                return functools.partial(self._step_fused, update, term, table, buffers)
        ids, rows = summed(term, len(weight))
        grad = RowSparse(rows.astype(working_dtype(table._spec.dtype), copy=False), ids, table.shape)
        return functools.partial(self._step_stored, adopt(grad, cpu()), table)

    def _step_fused(self, update: Callable[..., Any], term: Term, table: Tensor, buffers: list[Any]) -> None:
        optimizer: Any = self.optimizer()
        update(*term, np.array(optimizer._count_step(_INDEX, table, optimizer.rescale_grad), float), *buffers)

    def _step_stored(self, grad: Tensor, table: Tensor) -> None:
        self.optimizer()
        self.updater(_INDEX, grad, table)
