"""A Trainer's checkpoints across the ranks of an MPI job. Rank 0 writes the files that one process would."""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor.core import random_keys
from nbtensor.core.arguments import INT64
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.gluon.checkpoints import Checkpointer, Loaded, Note
from nbtensor.gluon.initial_values import real_arrays
from nbtensor.gluon.parameter import Parameter
from nbtensor.kvstore.sharding import Table, owners_of
from nbtensor.kvstore.world import READ
from nbtensor.optimizer import archive
from nbtensor.optimizer.base import Index
from nbtensor.optimizer.updater import layout_of
from nbtensor.training.checkpoints.arrays import Form, refill
from nbtensor.training.checkpoints.rows import BLOCK_BYTES, Blocks, Extent, Rows, as_bytes
from nbtensor.training.checkpoints.tracking import Changes
from nbtensor_ops.backend import HostArray

if TYPE_CHECKING:
    from nbtensor.gluon.distributed import ParameterStore


def _marks_of_all(bits: HostArray, start: int, stop: int) -> HostArray:
    """The marks of a table's rows, from a row of `bits` for each rank's shard."""
    rows = np.arange(start, stop)
    positions = rows // len(bits)
    return bits[owners_of(rows, len(bits)), positions >> 3] >> (positions & 7) & 1 != 0


def _own_blocks(blocks: Blocks, rank: int, ranks: int) -> Blocks:
    """One rank's rows of a table. It has one of each run of `ranks` rows, so their positions are consecutive."""
    for start, block in blocks:
        places = np.flatnonzero(owners_of(np.arange(start, start + len(block)), ranks) == rank)
        if len(places):
            yield (start + int(places[0])) // ranks, block[places]


def _seeds(streams: random_keys.Streams) -> list[int]:
    return [seed for _, seed, _ in streams]


class RankCheckpointer(Checkpointer):
    """Any rank may ask for a save, and the others join in at their next exchange. All ranks call `load`."""

    def __init__(self, params: Mapping[Index, Parameter], store: "ParameterStore") -> None:
        super().__init__(params, store._optimizer_updater())
        self._store, self._world = store, store._world
        self._saving = self._world.register(READ, self._serve_save)
        self._reading = self._world.register(READ, self._serve_rows)
        self._shards: dict[str, tuple[Table, Tensor]] = {}  # during a save

    def _weights_of(self, index: Index) -> list[Tensor]:
        table = self._params[index]._table
        return super()._weights_of(index) if table is None else [table.shard]

    def _find_shards(self) -> dict[str, tuple[Table, Tensor]]:
        """The arrays that have something for each row of a shard."""
        return {
            name: (table, array)
            for index, param in self._params.items()
            if (table := param._table) is not None
            for name, array in self._arrays_of(index).items()
            if array.shape[:1] == table.shard.shape[:1]
        }

    def _restart_tracking(self) -> Changes:
        """Rank 0 follows all its arrays, and the others their shards. A table's marks are all shards', as bits."""
        world, shards = self._world, self._find_shards()
        groups = [self._arrays_of(at) for at, param in self._params.items() if param._table or not world.rank]
        changes = self._tracker.restart(groups, costly=shards)
        for name in shards:
            marks = changes.marks.pop(name, None)
            if world.gather(np.array([marks is not None])).all() and marks is not None:
                bits = world.gather(np.packbits(marks, bitorder="little"))
                if not world.rank:
                    changes.marks[name] = bits
        return changes

    # ---- saving

    def _save(self, folder: str, extra: object) -> None:
        self._store.adopt_new()
        self._world.ask(self._saving, (os.path.abspath(folder), extra))

    def _serve_save(self, request: tuple[str, object] | None, *_: int) -> None:
        """Save to each folder that a rank asks for. A failure is raised only by the ranks that asked for that one."""
        own_folder, extra = request or (None, None)
        with real_arrays():
            gathered = self._world.gather_bytes(archive.to_bytes([own_folder, self._note(extra)]))
            requests = [archive.from_bytes(data, "a rank's request") for data in gathered]
            failure = None
            for folder in dict.fromkeys(folder for folder, _ in requests if folder is not None):
                common = next(note["extra"] for asked, note in requests if asked == folder)
                notes = [note if asked == folder else note | {"extra": common} for asked, note in requests]
                try:
                    self._save_together(folder, notes)
                except Exception as error:
                    failure = error if folder == own_folder else failure
        if failure is not None:
            raise failure

    def _save_together(self, folder: str, notes: list[Note]) -> None:
        changes, self._shards = self._restart_tracking(), self._find_shards()
        try:
            self._world.write_once(folder, lambda: self._write(folder, changes, notes))
        finally:
            self._shards = {}

    def _snapshot(self) -> dict[str, Any]:
        snapshot = super()._snapshot()
        layouts = snapshot["layouts"]
        whole = {index: layout_of(table) for index in layouts if (table := self._params[index]._table) is not None}
        return snapshot | {"layouts": layouts | whole}

    def _serve_rows(self, rows: HostArray | None, number: int, _: int) -> HostArray:
        table, shard = [*self._shards.values()][number]
        return table.serve_rows(shard, rows)

    def _to_save(self, index: Index, name: str, array: Tensor, marks: HostArray | None) -> tuple[Form, dict[str, Rows]]:
        if name not in self._shards:
            return super()._to_save(index, name, array, marks)
        table, number = self._shards[name][0], [*self._shards].index(name)
        form = Form(array.stype, array._spec.dtype, (table.shape[0], *array.shape[1:]))
        extent = self._whole_rows(index, form)

        def read(start: int, stop: int, places: HostArray | None) -> HostArray:
            rows = np.arange(start, stop, dtype=INT64) if places is None else start + places
            return as_bytes(self._world.ask(self._reading, rows, (number, 0)), extent.row_bytes)

        return form, {name: Rows(extent, read, None if marks is None else functools.partial(_marks_of_all, marks))}

    def _whole_rows(self, index: Index, form: Form) -> Extent:
        """The extent of a sharded array, which the files must not cut into smaller rows."""
        if form.extent.rows != form.shape[0]:
            name, limit = self._params[index].name, BLOCK_BYTES >> 20
            raise InvalidArgument(f"a checkpoint cannot hold the sharded table {name!r}, whose rows exceed {limit} MiB")
        return form.extent

    # ---- loading

    def _checked(self, folder: str) -> Loaded:
        loaded = super()._checked(folder)
        for index, saved in loaded.parameters.items():
            for form in (saved.form, *saved.state.values()):
                if self._is_sharded(index, form):
                    self._whole_rows(index, form)
        return loaded

    def _load(self, folder: str) -> Any:
        world = self._world
        loaded = world.together("loading a checkpoint", lambda: self._checked(folder))
        ids, seeds = zip(*world.gather_json([loaded.checkpoint.id, _seeds(random_keys.get_streams())]), strict=True)
        if len(set(ids)) > 1:
            raise MXNetError(f"the ranks have found different checkpoints in {folder}; all must read the same folder")
        notes = loaded.notes
        note = notes[world.rank % len(notes)]
        # Ranks that were seeded alike, then and now, are meant to draw the same numbers. Others must not.
        were_alike = all(_seeds(other["random"]) == _seeds(note["random"]) for other in notes)
        if world.rank >= len(notes) and not (were_alike and seeds.count(seeds[0]) == world.size):
            note = note | {"random": random_keys.branched(note["random"], world.rank)}
        self._apply(loaded, note)
        return (note if len(notes) == world.size else notes[0])["extra"]

    def _provide_arrays(self, loaded: Loaded) -> None:
        super()._provide_arrays(loaded)
        self._store._serve_adoption(None)  # shards the tables that had no values

    def _is_sharded(self, index: Index, form: Form) -> bool:
        table = self._params[index]._table
        return table is not None and form.shape[:1] == table.shape[:1]

    def _own_form(self, index: Index, form: Form) -> Form:
        if not self._is_sharded(index, form):
            return form
        return Form(form.stype, form.dtype, (len(self._weights_of(index)[0]), *form.shape[1:]))

    def _restore(self, loaded: Loaded, index: Index, name: str, form: Form, array: Tensor) -> None:
        if self._is_sharded(index, form):
            refill(array, _own_blocks(loaded.checkpoint.blocks(name), self._world.rank, self._world.size))
        else:
            super()._restore(loaded, index, name, form, array)

    def _restore_optimizer(self, loaded: Loaded, rescale_grad: float) -> None:
        super()._restore_optimizer(loaded, rescale_grad)
        layouts = self._updater._layouts
        layouts |= {at: layout_of(table.shard) for at in layouts if (table := self._params[at]._table) is not None}
