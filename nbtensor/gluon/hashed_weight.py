"""The parameter of a HashEmbedding: an array that grows, with the map from ids to its rows."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from nbtensor.core import writes
from nbtensor.core.arguments import FLOAT32, FLOAT64, INT64, DTypeLike, Shape
from nbtensor.core.array import Tensor, adopt, leaf_of
from nbtensor.core.context import Context, backend_of, cpu, current_context
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument, MXNetError, NeedsValues
from nbtensor.core.held_signals import uninterrupted
from nbtensor.core.modes import local
from nbtensor.core.spec import DENSE, ROW_SPARSE, require_float, spec_of
from nbtensor.core.writes import UndoLog
from nbtensor.gluon.initial_values import InitLike, as_initializer, initial_value, real_arrays
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.stored_values import write_values
from nbtensor.ndarray.streamed import assemble_all
from nbtensor.operators.lookup.rows import look_up
from nbtensor.operators.shape.creation import zeros
from nbtensor.tables.hashed_lookup import HashedLookup, stand_in_for
from nbtensor.tables.id_map import IdMap
from nbtensor.tables.row_changes import arrays_in, drop_rows, restart_rows, rows_put_back, set_height
from nbtensor_ops.backend import Buffer, HostArray
from nbtensor_ops.dtypes import working_dtype

if TYPE_CHECKING:
    from nbtensor.initializer.base import Filler
    from nbtensor.optimizer.base import Index
    from nbtensor.optimizer.updater import Updater

# New rows are drawn in blocks of one height, since an initializer's scale may follow the shape.
_ROWS_PER_DRAW = 1024
_IDS, _LAST_USED = ".ids", ".last_used"

# A lookup reads the map and then the rows, which another thread's lookup may change.
_lookups = threading.RLock()
os.register_at_fork(after_in_child=_lookups._at_fork_reinit)  # type: ignore[attr-defined]


class HashedWeight(Parameter):
    """A dense array with a row for each slot of `_map`, and then spare rows. It grows in place, by doubling."""

    _rounds_at_random = True
    _saved_beside = (_IDS, _LAST_USED)
    # A distributed Trainer's way to have every rank `_admit` the ids of all.
    _share_ids: weakref.WeakMethod[Callable[[Parameter, HostArray], None]] | None = None

    def __init__(self, width: int, id_map: IdMap, dtype: DTypeLike, init: InitLike) -> None:
        self._map = id_map
        self._initializer: InitLike = None
        # A block of initial values, of which `_drawn_used` rows have gone to ids.
        self._drawn, self._drawn_used = np.empty((0, width), FLOAT32), 0
        self._forget_links()
        shape = len(id_map.held.records), width
        super().__init__("weight", shape=shape, dtype=dtype, init=init, grad_stype=ROW_SPARSE)
        require_float(working_dtype(self._dtype))

    def _forget_links(self) -> None:
        self._stand_ins: dict[Context, Tensor] = {}
        self._updaters: weakref.WeakKeyDictionary[Updater, Index] = weakref.WeakKeyDictionary()
        evicts = self._map.max_rows is not None
        fields: Any = {
            "table": weakref.ref(self),
            "evicts": evicts,
            "admits_all": not evicts and self._map.min_count == 1,
        }
        self._operators = [HashedLookup(name="HashEmbedding", is_training=x, **fields) for x in (False, True)]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("_stand_ins", "_updaters", "_operators", "_share_ids"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._map = state["_map"]
        self._forget_links()
        super().__setstate__(state | vars(self))
        for array in self._arrays.values():
            self._link(array)

    # ---- lookups

    def _attach(self, array: Tensor, grad: Tensor | None) -> None:
        super()._attach(array, grad)
        self._link(array)

    def _link(self, array: Tensor) -> None:
        known = self._stand_ins.get(array.ctx)
        if known is None or known.dtype != array.dtype:
            self._stand_ins[array.ctx] = stand_in_for(array._spec)
        self._stand_ins[array.ctx]._entry = array._entry

    def _traced_arrays(self) -> Iterable[Tensor]:
        return self._stand_ins.values()

    def rows_of(self, ids: Tensor) -> Tensor:
        """The row of each id, as `HashEmbedding` gives it."""
        stand_in = self._stand_ins[self._on(ids.ctx).ctx]
        return apply(self._operators[local.mode.training], (ids, stand_in))

    def data(self, ctx: Context | None = None) -> Tensor:
        """The rows in the order of the table's `ids()`, and then spare ones. Not a copy."""
        if local.mode.builder is not None:
            raise NeedsValues("it reads the weight of a HashEmbedding, whose shape changes")
        return super().data(ctx)

    def var(self) -> NoReturn:
        """Refuse: a symbol has no way to name the map."""
        raise MXNetError("a HashEmbedding cannot run on symbols or be exported; save it with save_parameters")

    def _look_up(self, ids: HostArray, ctx: Context, is_training: bool, reads: bool) -> tuple[Buffer, Buffer]:
        with _lookups:
            slots, any_absent = self._map.held.find(ids)
            if is_training and self._note(ids.reshape(-1), slots.reshape(-1), any_absent):
                slots = self._map.held.find(ids)[0]
            backend = backend_of(ctx)
            placed = backend.from_host(slots, INT64) if ctx.device_type == "gpu" else slots
            rows = self._arrays[ctx]._data
            return look_up(backend, rows, placed) if reads else rows, placed

    def _note(self, ids: HostArray, slots: HostArray, any_absent: bool) -> bool:
        """Count a training call, and return whether that may have changed a slot."""
        evicts = self._map.max_rows is not None
        if self._share_ids is not None and (share := self._share_ids()) is not None:
            share(self, ids if evicts else ids[slots < 0])
            return True
        if any_absent:
            self._admit(ids, slots, None, local.mode.undo)
        elif evicts:
            self._map.note_use(slots, local.mode.undo)
        return any_absent

    # ---- new rows

    def _admit(
        self, ids: HostArray, slots: HostArray, agree: Callable[[HostArray], None] | None, undo: UndoLog | None = None
    ) -> None:
        """`IdMap.note`, with all that follows from it. `agree` makes a drawn block the same on every rank."""
        blocks = [self._drawn]

        def prepare(capacity: int, count: int) -> None:
            while sum(map(len, blocks)) - self._drawn_used < count:
                blocks.append(self._new_block())
                if agree is not None:
                    agree(blocks[-1])
            if capacity != self.shape[0]:
                if undo is not None:
                    undo.append(functools.partial(self._set_capacity, self.shape[0]))
                self._set_capacity(capacity)

        def admit() -> None:
            new, evicted = self._map.note(ids, slots, prepare, undo)
            if len(new):
                new.sort()
                if undo is not None:
                    undo.extend(rows_put_back([*self._arrays.values(), *self._state_arrays()], new))
                    undo.append(functools.partial(vars(self).update, _drawn=self._drawn, _drawn_used=self._drawn_used))
                self._start_rows(new, self._take_drawn(blocks, len(new)))
            for leaf in map(leaf_of, self._arrays.values()) if len(evicted) else ():
                if leaf is not None and (leaf.is_fresh or leaf.grad_req == "add"):
                    drop_rows(leaf.grad, evicted, undo)

        with _lookups, real_arrays():
            uninterrupted(admit)

    def _new_block(self) -> HostArray:
        init = as_initializer(next(x for x in (self._initializer, self.init, "uniform") if x is not None))
        dtype = FLOAT64 if self._dtype == FLOAT64 else FLOAT32
        return initial_value(init, self.name, spec_of((_ROWS_PER_DRAW, self.shape[1]), dtype, DENSE, cpu())).asnumpy()

    def _take_drawn(self, blocks: list[HostArray], count: int) -> HostArray:
        drawn, stop = blocks[0] if len(blocks) == 1 else np.concatenate(blocks), self._drawn_used + count
        rows = drawn[self._drawn_used : stop]
        self._drawn = blocks[-1]
        self._drawn_used = max(stop - len(drawn) + len(self._drawn), 0)
        return rows

    def _states(self) -> list[tuple[Updater, Index]]:
        return [(updater, index) for updater, index in self._updaters.items() if index in updater.states]

    def _state_arrays(self) -> list[Tensor]:
        """Those that have something for each slot."""
        arrays = arrays_in([updater.states[index] for updater, index in self._states()])
        return [array for array in arrays if array.shape[:1] == self.shape[:1]]

    def _follow(self, updater: Updater, index: Index) -> None:
        self._updaters[updater] = index

    def _set_capacity(self, capacity: int, is_for_new_arrays: bool = False) -> None:
        states, arrays = self._states(), self._state_arrays()
        assemble_all(arrays)
        if not is_for_new_arrays:
            arrays += [x for array in self._arrays.values() for x in (array, array.grad) if x is not None]
        set_height(arrays, capacity)
        self._shape = capacity, self.shape[1]
        for updater, index in states:
            updater._layouts[index] = self.shape, updater._layouts[index][1]

    def _start_rows(self, slots: HostArray, values: HostArray) -> None:
        for ctx, array in self._arrays.items():
            rows = adopt(backend_of(ctx).from_host(values, values.dtype), ctx).astype(self._dtype, copy=False)
            writes.put_rows(array, backend_of(ctx).from_host(slots, INT64), rows._data)
        self._restart_states(slots, rows)

    def _restart_states(self, slots: HostArray, rows: Tensor) -> None:
        for updater, index in self._states():
            fresh = updater.optimizer.create_state_multi_precision(index, rows)
            restart_rows(updater.states[index], fresh, self.shape[0], slots)

    # ---- replacing the whole table

    def _draw(self, init: Filler, contexts: list[Context]) -> None:
        self._initializer = init
        self._replace(IdMap(self._map.min_count, self._map.max_rows), None, contexts)
        self._drawn, self._drawn_used = self._drawn[:0], 0

    def _replace(self, id_map: IdMap, rows: Tensor | None, contexts: list[Context] | None) -> None:
        """Take another map, and values for its first slots. A slot whose id changes starts with new state."""
        contexts = contexts or list(self._arrays) or [current_context()]
        old, new = self._map.held, id_map.held
        with _lookups, real_arrays():
            array = zeros((len(new.records), self.shape[1]), contexts[0], self._dtype)
            if rows is not None and len(rows):
                write_values(array[: len(rows)], rows)
            slots = np.flatnonzero(old.ids[: len(array)] != new.records[: old.count, 0])
            slots = np.union1d(slots, np.arange(new.count, min(old.count, len(array))))

            def commit() -> None:
                self._set_capacity(len(array), is_for_new_arrays=True)
                self._install(array, contexts, True)
                self._map = id_map
                if len(slots) and self._states():
                    self._restart_states(slots, array.take(adopt(slots, cpu()).as_in_context(array.ctx)).detach())

            uninterrupted(commit)

    def _saved(self) -> dict[str, Tensor]:
        held, rows = self._map.held, self._average()
        columns = {_IDS: held.ids} | ({} if self._map.max_rows is None else {_LAST_USED: held.numbers})
        with real_arrays():
            return {"": rows[: held.count]} | {name: adopt(column.copy(), cpu()) for name, column in columns.items()}

    def _loader(self, label: str, value: Tensor, beside: Mapping[str, Tensor]) -> Callable[..., None]:
        if _IDS not in beside:
            raise InvalidArgument(f"parameter {label!r} is a HashEmbedding's, and needs {label + _IDS!r} too")
        if value.shape[1:] != self.shape[1:] or any(
            (x.shape, x.dtype) != (value.shape[:1], INT64) for x in beside.values()
        ):
            raise InvalidArgument(
                f"parameter {label!r} has rows of {self.shape[1]} values and an int64 id for each, but got the shape "
                f"{value.shape}, and {beside[_IDS]._spec.dtype} ids of shape {beside[_IDS].shape}"
            )
        records = np.zeros((max(self._map.capacity_for(len(value)), len(value)), 2), INT64)
        records[: len(value), 0] = beside[_IDS].asnumpy()
        records[: len(value), 1] = beside[_LAST_USED].asnumpy().clip(1) if _LAST_USED in beside else 1
        id_map = self._restored(label, records)
        return lambda rows, contexts, _: self._replace(id_map, rows, contexts)

    def _restored(self, label: str, held: HostArray, waiting: HostArray | None = None) -> IdMap:
        try:
            return self._map.restored(held, waiting)
        except InvalidArgument as error:
            raise InvalidArgument(f"the saved table does not suit parameter {label!r}: {error}") from None

    def _companions(self) -> dict[str, HostArray]:
        self._map.held.reserve(self.shape[0], 0)  # the array grows first, and memory may have run out after that
        records = {"held": self._map.held.records, "waiting": self._map.waiting.records}
        return records | {"drawn": self._drawn, "drawn_used": np.array([self._drawn_used], INT64)}

    def _check_resume(self, shape: Shape, companions: Mapping[str, HostArray]) -> None:
        if companions.keys() != self._companions().keys():
            raise InvalidArgument(f"parameter {self.name!r} is a HashEmbedding's, but the saved one is not")
        if shape != (len(companions["held"]), self.shape[1]):
            raise InvalidArgument(f"parameter {self.name!r} has rows of {self.shape[1]} values, but got shape {shape}")
        self._restored(self.name, companions["held"])

    def _resume(self, shape: Shape, companions: Mapping[str, HostArray]) -> None:
        self._replace(self._restored(self.name, companions["held"], companions["waiting"]), None, None)
        self._drawn, self._drawn_used = np.array(companions["drawn"]), int(companions["drawn_used"][0])
