"""What `Trainer.save_checkpoint` and `load_checkpoint` do with parameters, an optimizer and the random streams."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core import random_keys
from nbtensor.core.arguments import as_dtype
from nbtensor.core.array import Tensor
from nbtensor.core.completion import run_to_end
from nbtensor.core.context import current_context
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.held_signals import uninterrupted
from nbtensor.core.modes import READS_VALUES, refuse_in_step
from nbtensor.core.spec import DENSE, spec_of
from nbtensor.gluon.initial_values import real_arrays
from nbtensor.gluon.loading import ParameterMismatch, _HalfLoaded, _versions
from nbtensor.gluon.parameter import Parameter
from nbtensor.initializer.filling import Recipe
from nbtensor.ndarray.streamed import source_of, stream_into, streamed
from nbtensor.optimizer.base import Index
from nbtensor.optimizer.updater import Updater
from nbtensor.training.checkpoints import saving
from nbtensor.training.checkpoints.arrays import Form, buffer_rows, read_whole, refill, restore, rows_to_save
from nbtensor.training.checkpoints.folder import Checkpoint, naming_damage, open_checkpoint
from nbtensor.training.checkpoints.rows import Rows, as_bytes
from nbtensor.training.checkpoints.states import arrays_to_fill, join_state, split_state
from nbtensor.training.checkpoints.tracking import Changes, Tracker
from nbtensor_ops.backend import HostArray

# A frozen vector of at most this size may be running statistics, which differ between contexts and ranks.
_LARGEST_STATISTICS = 1 << 16

# What is one rank's own: its `random` streams, its `extra`, and each context's `statistics` by the parameter's index.
Note = dict[str, Any]


class SavedParameter(NamedTuple):
    """What a checkpoint has for a parameter with values. `state` has the forms of its optimizer state's arrays."""

    form: Form
    companions: dict[str, HostArray]
    state: dict[str, Form]


class Loaded(NamedTuple):
    """A checkpoint that has passed every check."""

    checkpoint: Checkpoint
    parameters: dict[Index, SavedParameter]
    optimizer: dict[str, Any]
    notes: list[Note]


class _Barred(_HalfLoaded):
    """Keeps the memory of a half-loaded array, which may be a file's, for the next load."""

    def __init__(self, array: Tensor) -> None:
        self.kept = array._data


def _folder_name(folder: FilePath) -> str:
    if not isinstance(folder, str | bytes | os.PathLike):
        raise WrongType(f"folder must be a path, not {type(folder).__name__}")
    return os.fsdecode(folder)


def _python_number(value: object) -> object:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


def _check_extra(extra: object) -> None:
    try:
        json.dumps(extra, default=_python_number)
    except (TypeError, ValueError, RecursionError) as error:
        raise WrongType(f"extra must be a JSON value, such as a dict of numbers and strings: {error}") from None


def _may_be_statistics(param: Parameter) -> bool:
    return param._grad_req == "null" and param.stype == DENSE and len(param.shape or ()) == 1


class Checkpointer:
    """Saves and loads the parameters and the optimizer of a Trainer in one process."""

    def __init__(self, params: Mapping[Index, Parameter], updater: Updater) -> None:
        self._params, self._updater, self._tracker = params, updater, Tracker()

    def _weights_of(self, index: Index) -> list[Tensor]:
        """The array that the optimizer steps, and then its replicas. There are none while its shape is deferred."""
        return [*self._params[index]._arrays.values()]

    def _arrays_of(self, index: Index) -> dict[str, Tensor]:
        """A parameter's values and the arrays of its optimizer state, by their names in a checkpoint."""
        weights = self._weights_of(index)
        state = split_state(index, self._updater.states.get(index))[1]
        return {f"weight/{index}": weights[0]} | state if weights else {}

    def _restart_tracking(self) -> Changes:
        return self._tracker.restart([*map(self._arrays_of, self._params)])

    # ---- saving

    def save(self, folder: FilePath, extra: object) -> None:
        """See `Trainer.save_checkpoint`."""
        name = _folder_name(folder)
        _check_extra(extra)
        refuse_in_step(READS_VALUES)
        for param in self._params.values():
            if not param._arrays and param._deferred is None:
                raise param._no_values()
        with real_arrays():
            self._save(name, extra)

    def _save(self, folder: str, extra: object) -> None:
        # A handler of SIGTERM that saves must not run in the middle of another save.
        uninterrupted(lambda: self._write(folder, self._restart_tracking(), [self._note(extra)]))

    def _note(self, extra: object) -> Note:
        statistics = {
            index: [as_bytes(array.asnumpy(), 1)[:, 0] for array in param._arrays.values()]
            for index, param in self._params.items()
            if param._arrays and _may_be_statistics(param) and param.shape[0] <= _LARGEST_STATISTICS
        }
        return {"random": random_keys.get_streams(), "extra": extra, "statistics": statistics}

    def _snapshot(self) -> dict[str, Any]:
        return self._updater._snapshot(dump_optimizer=True)

    def _to_save(self, index: Index, name: str, array: Tensor, marks: HostArray | None) -> tuple[Form, dict[str, Rows]]:
        return Form.of(array), rows_to_save(name, array, marks)

    def _write(self, folder: str, changes: Changes, notes: Sequence[Note]) -> None:
        """Save, with the `notes` of all ranks."""
        rows: dict[str, Rows] = {}
        parameters = {}
        for index, param in self._params.items():
            forms, companions = {}, {}
            for name, array in self._arrays_of(index).items():
                form, parts = self._to_save(index, name, array, changes.marks.get(name))
                forms[name] = form.encoded()
                rows |= parts
            for key, values in param._companions().items() if forms else ():
                companions[key] = Form(DENSE, as_dtype(values.dtype), values.shape).encoded()
                rows[f"companion/{index}/{key}"] = buffer_rows(values)
            parameters[index] = {"arrays": forms, "companions": companions}
        snapshot = self._snapshot()
        outlines = {index: split_state(index, state)[0] for index, state in snapshot["states"].items()}
        contents = {"parameters": parameters, "optimizer": snapshot | {"states": outlines}}
        contents["ranks"] = [note | {"statistics": self._own_statistics(note, notes[0])} for note in notes]
        self._tracker.fingerprint = saving.save(folder, rows, contents, changes.fingerprint)

    @staticmethod
    def _own_statistics(note: Note, first: Note) -> dict[Index, list[HostArray]]:
        """The statistics in `note`, less those that equal the copy which is saved with the weights."""
        return {
            index: copies
            for index, copies in note["statistics"].items()
            if not all(np.array_equal(copy, first["statistics"].get(index, copies)[0]) for copy in copies)
        }

    # ---- checking

    def _checked(self, folder: str) -> Loaded:
        checkpoint = open_checkpoint(folder)
        with naming_damage(folder):
            entries, optimizer, notes = (checkpoint.contents[key] for key in ("parameters", "optimizer", "ranks"))
            saved = {at: self._read_entry(checkpoint, at, **entry) for at, entry in entries.items() if entry["arrays"]}
        self._updater._check_snapshot(optimizer, f"the checkpoint in {folder}", None)
        try:
            if len(entries) != len(self._params):
                raise InvalidArgument(f"it has {len(entries)} parameters, but this trainer has {len(self._params)}")
            if entries.keys() != self._params.keys():
                raise InvalidArgument("its parameters are tied to each other in another way than this trainer's")
            for index, (form, companions, _) in saved.items():
                param = self._params[index]
                if (form.dtype, form.stype) != (param.dtype, param.stype):
                    raise InvalidArgument(
                        f"parameter {param.name!r} has dtype {param.dtype} and storage type {param.stype}, but was "
                        f"saved with {form.dtype} and {form.stype}"
                    )
                param._check_resume(form.shape, companions)
        except InvalidArgument as error:
            raise ParameterMismatch(f"the checkpoint in {folder} does not fit this model: {error}") from None
        for index in saved:
            self._params[index]._check_assignable()
        return Loaded(checkpoint, saved, optimizer, notes)

    @staticmethod
    def _read_entry(
        checkpoint: Checkpoint, index: Index, arrays: dict[str, Any], companions: dict[str, Any]
    ) -> SavedParameter:
        names = {key: f"companion/{index}/{key}" for key in companions}
        encoded = arrays | {names[key]: form for key, form in companions.items()}
        forms = {name: Form.decoded(form) for name, form in encoded.items()}
        for name, form in forms.items():
            for part_name, part in form.parts(name).items():
                checkpoint.check_extent(part_name, part.extent)
        values = {key: read_whole(checkpoint, name, forms.pop(name)) for key, name in names.items()}
        return SavedParameter(forms.pop(f"weight/{index}"), values, forms)

    # ---- loading

    def load(self, folder: FilePath) -> Any:
        """See `Trainer.load_checkpoint`."""
        name = _folder_name(folder)
        refuse_in_step(READS_VALUES)
        with real_arrays():
            return self._load(name)

    def _load(self, folder: str) -> Any:
        loaded = self._checked(folder)
        self._apply(loaded, loaded.notes[0])
        return loaded.notes[0]["extra"]

    def _apply(self, loaded: Loaded, note: Note) -> None:
        """Write in place, where there is no way back: an interrupted load is finished, or else the model is barred."""

        def for_each(step: Callable[[Loaded, Index], None]) -> list[Callable[[], None]]:
            return [functools.partial(step, loaded, index) for index in loaded.parameters]

        def bar() -> None:
            if _versions(self._params.values()) != before or self._updater.states is not states:
                for array in [x for index in self._params for x in self._weights_of(index) if not source_of(x)]:
                    stream_into(array, _Barred(array))

        before, states = _versions(self._params.values()), self._updater.states
        steps: list[Callable[[], object]] = [
            self._unbar,
            functools.partial(self._provide_arrays, loaded),
            *for_each(self._restore_weight),
            functools.partial(self._restore_optimizer, loaded, self._updater.optimizer.rescale_grad),
            *for_each(self._restore_state),
            functools.partial(self._track_from, loaded.checkpoint),
            functools.partial(self._restore_note, note),  # last, since making arrays may draw random numbers
        ]
        uninterrupted(lambda: run_to_end(steps, bar))  # a handler of SIGTERM must not save half of it

    def _unbar(self) -> None:
        for array in [array for index in self._params for array in self._weights_of(index)]:
            if isinstance(source := source_of(array), _Barred):
                array._data = source.kept

    def _provide_arrays(self, loaded: Loaded) -> None:
        for index, (form, companions, _) in loaded.parameters.items():
            param = self._params[index]
            param._resume(form.shape, companions)
            if param._table is None and (not param._arrays or any(map(source_of, param._arrays.values()))):
                spec = spec_of(form.shape, form.dtype, DENSE, current_context())
                param._assign(streamed(spec, Recipe(spec.shape, spec.dtype, spec.ctx)), None, True)

    def _own_form(self, index: Index, form: Form) -> Form:
        """The form in which this process holds a saved array."""
        return form

    def _restore(self, loaded: Loaded, index: Index, name: str, form: Form, array: Tensor) -> None:
        restore(array, loaded.checkpoint, name, form)

    def _restore_weight(self, loaded: Loaded, index: Index) -> None:
        for array in self._weights_of(index):
            self._restore(loaded, index, f"weight/{index}", loaded.parameters[index].form, array)

    def _restore_optimizer(self, loaded: Loaded, rescale_grad: float) -> None:
        """Everything but the states, whose present arrays stay to be written over."""
        present = {index: state for index, state in self._updater.states.items() if index in loaded.optimizer["states"]}
        self._updater._take_snapshot(loaded.optimizer | {"states": present})
        self._updater.optimizer.rescale_grad = rescale_grad  # the Trainer sets it at each step

    def _restore_state(self, loaded: Loaded, index: Index) -> None:
        if index not in loaded.optimizer["states"]:
            return
        forms = loaded.parameters[index].state
        own = {name: self._own_form(index, form) for name, form in forms.items()}
        arrays = arrays_to_fill(self._updater, index, self._weights_of(index)[0], own)
        self._updater.states[index] = join_state(index, loaded.optimizer["states"][index], arrays)
        for name, array in arrays.items():
            self._restore(loaded, index, name, forms[name], array)

    def _track_from(self, checkpoint: Checkpoint) -> None:
        self._restart_tracking()
        self._tracker.fingerprint = checkpoint.fingerprint

    def _restore_note(self, note: Note) -> None:
        for index, copies in note["statistics"].items():
            for position, array in enumerate(
                self._weights_of(index) if _may_be_statistics(self._params[index]) else ()
            ):
                refill(array, iter([(0, copies[position % len(copies)].reshape(1, -1))]))
        random_keys.set_streams(note["random"])
