"""The parameter arrays that a module shares with its other shapes, its buckets and modules bound to it."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor import ndarray as nd
from nbtensor.core import storage, writes
from nbtensor.core.array import Tensor, view_of
from nbtensor.core.completion import run_to_end
from nbtensor.core.context import Context, backend_of, cpu
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.modes import Scope
from nbtensor.core.spec import DENSE, ROW_SPARSE, Spec, spec_of
from nbtensor.executor import Executor
from nbtensor.initializer import InitDesc
from nbtensor.initializer.base import Filler
from nbtensor.initializer.deferred import drawn
from nbtensor.module.inputs import as_array
from nbtensor.module.repeats import Origins
from nbtensor.ndarray.file_rows import file_source_of, source_to_read_now
from nbtensor.ndarray.streamed import BLOCK_ELEMENTS, RowSource, source_of, stream_into, streamed
from nbtensor.operators.shape.creation import zeros_of


class Slot(NamedTuple):
    """What a graph needs of one parameter."""

    spec: Spec
    is_aux: bool
    attributes: Mapping[str, str]


def placed(spec: Spec, ctx: Context) -> Spec:
    """`spec` on another context."""
    return spec_of(spec.shape, spec.dtype, spec.stype, ctx)


def _refill(target: Tensor, source: RowSource) -> None:
    """Give a dense or row_sparse array the rows of `source`, without holding the old and the new together."""
    spec, held = target._spec, target._data
    if spec.stype == DENSE or (held.is_full and source.has_every_row):
        with writes.refilling(target) as values:
            source.write_to(values, spec.ctx)
    else:
        writes.clear(target)
        writes.overwrite(target, source.storage(spec), is_disposable=True)


class Parameters:
    """An array on each context for each name. Weights on contexts that share memory are the same storage."""

    def __init__(self, contexts: list[Context]) -> None:
        self.contexts = contexts
        self.slots: dict[str, Slot] = {}
        self.arrays: dict[str, list[Tensor]] = {}
        # For parameters that only a later bucket has: values that were given early, or else the initializer.
        self.waiting: dict[str, tuple[Tensor, bool]] = {}
        self.initializer: Filler | None = None
        self.drawn: set[str] = set()  # the parameters that started from that initializer
        self.origins = Origins()
        self.half_set: set[str] = set()  # those of a load that has begun and not ended

    def __getstate__(self) -> dict[str, Any]:
        # Pickled replicas would no longer share their memory.
        arrays = {
            name: [first, *[None if writes.shares_memory(first, other) else other for other in others]]
            for name, (first, *others) in self.arrays.items()
        }
        slots = {name: slot[1:] for name, slot in self.slots.items()}
        return vars(self) | {"arrays": arrays, "slots": slots}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, slots={}, arrays={})
        for name, arrays in state["arrays"].items():
            self.slots[name] = Slot(arrays[0]._spec, *state["slots"][name])
            pairs = zip(arrays, self.contexts, strict=True)
            self.arrays[name] = [self._replica(arrays[0], ctx, False) if x is None else x for x, ctx in pairs]

    def new_arrays(self, slots: Mapping[str, Slot]) -> dict[str, list[Tensor]]:
        """Zeros for those of `slots` that have no arrays yet. Raises if one that has does not fit."""
        new = {}
        for name, slot in slots.items():
            spec, known = slot.spec, self.slots.get(name, slot).spec
            if (spec.shape, spec.dtype, spec.stype) != (known.shape, known.dtype, known.stype):
                raise InvalidArgument(f"the parameter {name!r} is {known!r}, but these inputs need it to be {spec!r}")
            if name not in self.slots:
                first = zeros_of(placed(spec, self.contexts[0]))
                new[name] = [first] + [self._replica(first, ctx, slot.is_aux) for ctx in self.contexts[1:]]
        return new

    @staticmethod
    def _replica(first: Tensor, ctx: Context, is_aux: bool) -> Tensor:
        spec = placed(first._spec, ctx)
        is_shared = not is_aux and backend_of(ctx) is backend_of(first.ctx)
        return view_of(first, first._data, spec) if is_shared else zeros_of(spec)

    def add(self, slots: Mapping[str, Slot], arrays: Mapping[str, list[Tensor]], values: Mapping[str, Tensor]) -> None:
        """Enter what `new_arrays` made, with any first values, whose memory is kept."""

        def enter(name: str) -> None:
            self.arrays[name] = arrays[name]
            if name in values:
                self.write({name: values[name]}, [name])
            self.slots[name] = slots[name]  # last, since from here on it counts as having its value
            self.waiting.pop(name, None)

        run_to_end([functools.partial(enter, name) for name in arrays])

    def late_values(self, slots: Mapping[str, Slot]) -> dict[str, Tensor]:
        """Values for parameters that are first met after the module was initialized."""
        given = {name: value for name, (value, _) in self.waiting.items()}
        for name in slots:
            if name not in given and self.initializer is None:
                raise MXNetError(
                    f"this graph has a parameter of its own, {name!r}, with no value: "
                    "pass one to set_params, or call init_params with an initializer"
                )
        return values_for(slots, given, self.initializer)

    def write(self, values: Mapping[str, Tensor], adopted: Collection[str] = ()) -> None:
        """Set parameters to the arrays from `values_for`. The memory of the `adopted` ones is kept, to spare a copy."""
        for name, value in values.items():
            first, source = self.arrays[name][0], source_of(value)
            may_be_sharded = source is not None and source.is_fixed and source_to_read_now(value) is None
            if source is not None and may_be_sharded and not writes.last_write(first):
                for array in self.arrays[name]:
                    stream_into(array, source)
                continue
            if source is not None and file_source_of(value) is not None:
                _refill(first, source)
                self.mirror(name)
                continue
            if value._spec.ctx is not first.ctx:
                value = value.as_in_context(first.ctx)
            if name in adopted and not writes.last_write(first):
                writes.replace_storage(first, value._data)
            else:
                writes.overwrite(first, value._data, True)
            self.mirror(name)

    def mirror(self, name: str) -> None:
        """Give the other contexts what the first one has."""
        first, *others = self.arrays[name]
        for replica in others:
            if writes.shares_memory(replica, first):
                replica._data = first._data
            else:
                writes.replace_storage(
                    replica, storage.move(backend_of(first.ctx), backend_of(replica.ctx), first._data)
                )

    def average(self, name: str) -> Tensor:
        """One value for all contexts. Only auxiliary states, such as BatchNorm's, differ between them."""
        first, *others = self.arrays[name]
        if not others or not self.slots[name].is_aux or first._spec.dtype.kind != "f":
            return first
        return nd.add_n(first, *[other.as_in_context(first.ctx) for other in others]) / (1 + len(others))


def snapshot(value: Tensor) -> Tensor:
    """A copy on the CPU. A large table that no rank has in full is fetched only when, and as, it is read."""
    source = source_of(value)
    return value.copyto(cpu()) if source is None or value.size <= BLOCK_ELEMENTS else streamed(value._spec, source)


def seen_from_cpu(value: Tensor) -> Tensor:
    """Like `snapshot`, but on the same memory if the CPU can read that."""
    if source_of(value) is not None or backend_of(value.ctx) is not backend_of(cpu()):
        return snapshot(value)
    return view_of(value, value._data, placed(value._spec, cpu()))


def values_for(
    slots: Mapping[str, Slot], given: Mapping[str, Any], initializer: Filler | None, is_disposable: bool = False
) -> dict[str, Tensor]:
    """A checked array for each slot: from `given`, or else from `initializer` if there is one. Nothing is written.

    Sparse arrays are copied, unless those `given` are disposable.
    """
    if initializer is not None and not callable(initializer):
        raise WrongType(f"initializer must be an Initializer such as init.Xavier(), not {initializer!r}")
    values = {}
    with Scope(False, None):
        # Arguments, then auxiliary states, each by name: the order in which MXNet draws them.
        for name in sorted(slots, key=lambda name: (slots[name].is_aux, name)):
            spec = slots[name].spec
            if name in given:
                value = as_array(given[name], f"the parameter {name!r}")
                if value.shape != spec.shape:
                    raise InvalidArgument(f"the parameter {name!r} has shape {spec.shape}, but got {value.shape}")
                source = source_of(value) if spec.stype == ROW_SPARSE and value.dtype == spec.dtype else None
                if spec.stype in (DENSE, ROW_SPARSE):
                    source = source_to_read_now(value) or source
                if source is not None:
                    values[name] = streamed(spec, source)
                    continue
                value = value.astype(spec.dtype, copy=False)
                # Dense values are copied when they are written; sparse ones would be taken over.
                is_usable = value.stype == spec.stype and (is_disposable or spec.stype == DENSE)
                values[name] = value if is_usable else value.tostype(spec.stype)
            elif initializer is not None:
                values[name] = drawn(initializer, InitDesc(name, slots[name].attributes), spec)
    return values


class Buffers:
    """The gradients and states of one `bind`, which all its shapes and buckets share."""

    def __init__(self) -> None:
        self.gradients: dict[str, list[Tensor]] = {}
        # The parameters that a backward pass has reached since the last update.
        self.fresh: set[str] = set()
        # By name, the position of the context, and shape.
        self.states: dict[tuple[str, int, tuple[int, ...]], Tensor] = {}


class Workspace:
    """The memory for one batch, which the shapes and buckets of one module use in turn."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, Tensor] = {}
        self.running: Sequence[Executor] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Workspace, ()

    def array(self, key: Hashable, spec: Spec) -> Tensor:
        """An array for contents that last one batch, on the same memory as others with this key."""
        if spec.stype != DENSE:
            return zeros_of(spec)
        key = key, spec.dtype
        largest = self._arrays.get(key)
        if largest is None or largest.size < spec.size:
            largest = self._arrays[key] = zeros_of(spec)
        return view_of(largest, largest._data.reshape(largest.size)[: spec.size].reshape(spec.shape), spec)

    def hand_to(self, executors: Sequence[Executor]) -> None:
        """Free the activations and outputs of whichever other executors ran last."""
        if executors is not self.running:
            for executor in self.running:
                executor._release()
            self.running = executors
