"""A symbol bound to one set of input shapes, with an executor on each context."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor.core.array import Tensor
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.spec import DENSE, Spec
from nbtensor.core.writes import last_write
from nbtensor.executor import Executor
from nbtensor.executor.graphs import BoundGraph
from nbtensor.executor.interpreter import new_executor
from nbtensor.executor.placement import placed_nodes
from nbtensor.io import DataDesc
from nbtensor.module.inputs import as_array, batch_axis, batch_size, converted, divide, join, part_of
from nbtensor.module.labels import labels_read
from nbtensor.module.padding import first_examples, growing_axes, likely_axis
from nbtensor.module.parameters import Buffers, Parameters, Slot, Workspace, placed
from nbtensor.operators.shape.creation import zeros_of
from nbtensor.symbol import Symbol
from nbtensor.symbol.inference import input_specs

# Given a group and its inputs, makes a whole step in place of the forward pass, or returns False.
WholeStep = Callable[["ExecutorGroup", Mapping[str, Tensor]], bool] | None


class Binding(NamedTuple):
    """What `bind` decided, which holds for every shape."""

    symbol: Symbol
    param_names: list[str]
    state_names: list[str]
    grad_req: dict[str, str]
    work_loads: list[float]
    group2ctxs: list[dict[str, Context]]
    parameters: Parameters
    buffers: Buffers
    workspace: Workspace


class ExecutorGroup:
    """Each context with a share of the batch has an executor in `execs`, on the binding's own arrays.

    Making a group changes nothing. The arrays that it had to add are in `new_arrays` until they are entered.
    """

    def __init__(self, binding: Binding, data: list[DataDesc], labels: list[DataDesc]) -> None:
        self.binding, self.data_shapes, self.label_shapes = binding, data, labels
        symbol, contexts = binding.symbol, binding.parameters.contexts
        self.param_names, self.aux_names = binding.param_names, symbol.list_auxiliary_states()
        self._arguments, self.batch_size = symbol.list_arguments(), batch_size(data)
        self._inputs = [item for item in (*data, *labels) if item.name in self._arguments]
        self._axes = {item.name: batch_axis(item) for item in (*data, *labels)}
        shares = list(enumerate(divide(self.batch_size, binding.work_loads)))
        shares = [share for share in shares if share[1]] or shares[:1]
        self._is_divided = len(shares) > 1
        self._places, self.slices = [place for place, _ in shares], [span for _, span in shares]
        specs = [self._specs(contexts[place], span) for place, span in shares]
        attributes = symbol.attr_dict()
        self.slots = {
            name: Slot(specs[0][name], name in self.aux_names, attributes.get(name, {}))
            for name in (*self.param_names, *self.aux_names)
        }
        self.new_arrays = binding.parameters.new_arrays(self.slots)
        self._new_gradients: dict[str, list[Tensor]] = {}
        self.execs = [self._executor(place, found) for place, found in zip(self._places, specs, strict=True)]
        self.trained = [name for name in self.param_names if binding.grad_req[name] != "null"]
        not_labels = {*self.param_names, *binding.state_names, *(item.name for item in data)}
        self._label_names = [name for name in self._arguments if name not in not_labels]
        # When a batch last wrote each label; and the labels that the latest batch did not have.
        self._labels_fed_at = dict.fromkeys(self._label_names, 0)
        self._labels_not_fed: list[str] = []
        self._has_run = False
        self.step: Any = None  # the ExecutorStep, once `fit` has compiled one
        self._data_axis = next((axis for item in data if (axis := batch_axis(item)) >= 0), 0)

    def __getstate__(self) -> tuple[Any, ...]:
        is_current = self.binding.workspace.running is self.execs
        outputs = [executor.outputs for executor in self.execs] if is_current else None
        return self.binding, self.data_shapes, self.label_shapes, outputs

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        ExecutorGroup.__init__(self, *state[:3])
        if state[3] is not None:
            self.binding.workspace.hand_to(self.execs)
            for executor, outputs in zip(self.execs, state[3], strict=True):
                for saved, output in zip(outputs, executor.outputs, strict=True):
                    saved.copyto(output)

    def _specs(self, ctx: Context, span: range) -> dict[str, Spec]:
        shapes = {}
        for item in self._inputs:
            shape, axis = list(item.shape), self._axes[item.name]
            if self._is_divided and axis >= 0:
                if shape[axis] != self.batch_size:
                    raise InvalidArgument(
                        f"{item.name!r} has shape {item.shape}, so a batch of {self.batch_size} cannot be divided "
                        "among contexts; give its DataDesc a layout that has N at the batch axis, or no N"
                    )
                shape[axis] = len(span)
            shapes[item.name] = tuple(shape)
        dtypes = {item.name: item.dtype for item in self._inputs if item.dtype is not None}
        return input_specs(self.binding.symbol, ctx, shapes, dtypes, {})

    def _executor(self, place: int, specs: dict[str, Spec]) -> Executor:
        binding, contexts = self.binding, self.binding.parameters.contexts
        arrays = binding.parameters.arrays | self.new_arrays
        places = placed_nodes(binding.symbol, binding.group2ctxs[place])
        # Parameters stay with the module's contexts, since its buckets and the modules bound to it share them.
        moved = {node.name: ctx for node, ctx in places.items() if node.op is None and node.name not in self.slots}
        specs = specs | {name: placed(specs[name], ctx) for name, ctx in moved.items()}
        graph = BoundGraph(binding.symbol, specs, contexts[place], places)
        bound = {}
        for name, spec in specs.items():
            if name in self.slots:
                if spec.shape != self.slots[name].spec.shape:
                    raise InvalidArgument(f"the shape of the parameter {name!r} depends on the size of the batch")
                bound[name] = arrays[name][place]
            elif name in binding.state_names:
                bound[name] = binding.buffers.states.setdefault((name, place, spec.shape), zeros_of(spec))
            elif any(item.name == name for item in self.data_shapes):
                bound[name] = binding.workspace.array(("data", name, place), spec)
            else:
                bound[name] = zeros_of(spec)
        grads = {}
        wanted = frozenset(name for name, request in binding.grad_req.items() if request != "null")
        for name, stype in graph.gradient_stypes(wanted).items():
            spec = specs[name].stored_as(stype)
            if name not in self.slots:
                is_kept = binding.grad_req[name] == "add"
                grads[name] = zeros_of(spec) if is_kept else binding.workspace.array(("grad", name, place), spec)
                continue
            if name not in binding.buffers.gradients and name not in self._new_gradients:
                self._new_gradients[name] = [zeros_of(placed(spec, ctx)) for ctx in contexts]
            grads[name] = (binding.buffers.gradients.get(name) or self._new_gradients[name])[place]
        arguments, states = ({name: bound[name] for name in names} for names in (self._arguments, self.aux_names))
        return new_executor(graph, arguments, grads, binding.grad_req, states)

    def enter(self, values: Mapping[str, Tensor]) -> None:
        """Add the new parameters, with their first `values`, and the new gradients to the binding."""
        self.binding.parameters.add(self.slots, self.new_arrays, values)
        self.binding.buffers.gradients.update(self._new_gradients)

    # ---- the arrays, as MXNet programs reach for them: by name, then by context

    @property
    def param_arrays(self) -> list[list[Tensor]]:
        """The arrays of `param_names`."""
        return [self.binding.parameters.arrays[name] for name in self.param_names]

    @property
    def grad_arrays(self) -> list[list[Tensor | None]]:
        """The gradients of `param_names`."""
        return [[executor.grad_dict[name] for executor in self.execs] for name in self.param_names]

    @property
    def aux_arrays(self) -> list[list[Tensor]]:
        """The arrays of `aux_names`."""
        return [self.binding.parameters.arrays[name] for name in self.aux_names]

    # ---- running

    def share(self, array: Tensor, axis: int, index: int) -> Tensor:
        """The part of `array` that the executor `index` works on."""
        if not self._is_divided or axis < 0:
            return array
        # An output may have several rows for each example.
        rows, spare = divmod(array.shape[axis], self.batch_size)
        if spare:
            raise InvalidArgument(
                f"an array of shape {array.shape} cannot be divided like a batch of {self.batch_size}"
            )
        span = self.slices[index]
        return part_of(array, axis, range(span.start * rows, span.stop * rows))

    def forward(self, feed: Mapping[str, Tensor], is_train: bool, step: WholeStep = None) -> None:
        """Run every executor on its share of the inputs in `feed`, which have the group's shapes."""
        first = self.execs[0].arg_dict
        feed = {name: converted(array, first[name]._spec, name) for name, array in feed.items() if name in first}
        not_fed = [name for name in self._label_names if name not in feed]
        unknown = self._unknown_outputs(not_fed) if not_fed and self.reads_labels else ()
        self.binding.workspace.hand_to(self.execs)
        self._labels_not_fed, self._has_run = not_fed, True
        for index, executor in enumerate(self.execs):
            if step is None or not_fed or not step(self, feed):
                executor.forward(is_train, **{name: self.share(x, self._axes[name], index) for name, x in feed.items()})
            for at in unknown:
                executor.outputs[at][:] = math.nan
        for name in self._label_names:
            if name in feed:
                self._labels_fed_at[name] = last_write(first[name])

    @functools.cached_property
    def _labels_read(self) -> list[set[str]]:
        return labels_read(self.binding.symbol, self._label_names)

    @functools.cached_property
    def reads_labels(self) -> bool:
        """Whether an output, and not only a gradient, is computed from the values of a label."""
        return any(self._labels_read)

    def _is_stale(self, label: str) -> bool:
        """Whether a label that the batch lacks has not been filled in by the program either."""
        return last_write(self.execs[0].arg_dict[label]) == self._labels_fed_at[label]

    def _unknown_outputs(self, not_fed: list[str]) -> list[int]:
        """The outputs that need an absent label. They become NaN, so that a prediction beside a loss can be had."""
        absent, specs = set(filter(self._is_stale, not_fed)), self.execs[0]._output_specs
        unknown = [at for at, read in enumerate(self._labels_read) if read & absent]
        for at in unknown:
            if len(unknown) == len(specs) or specs[at].dtype.kind != "f" or specs[at].stype != DENSE:
                raise InvalidArgument(
                    f"the output {self.binding.symbol.list_outputs()[at]!r} is computed from the label "
                    f"{min(self._labels_read[at] & absent)!r}, which the batch lacks; give the batch its labels, "
                    "or predict with the part of the symbol that does without them"
                )
        return unknown

    def check_results(self, action: str) -> None:
        """Refuse to use a forward pass whose memory has gone to another shape or bucket."""
        if self._has_run and self.binding.workspace.running is not self.execs:
            raise MXNetError(f"another bucket or shape has run since this one; call forward again before {action}")

    def backward(self, out_grads: Any) -> None:
        """Run every executor's backward pass."""
        for name in self._labels_not_fed:
            if self._is_stale(name):
                raise InvalidArgument(f"backward needs the label {name!r}, but the last batch had no labels")
        if self._is_divided and out_grads is not None:
            heads = list(out_grads) if isinstance(out_grads, list | tuple) else [out_grads]
            axes = self.output_axes()
            if len(heads) > len(axes):
                raise InvalidArgument(f"got {len(heads)} head gradients for {len(axes)} outputs")
            for index, executor in enumerate(self.execs):
                executor.backward([x if x is None else self.share(x, axes[at], index) for at, x in enumerate(heads)])
        else:
            for executor in self.execs:
                executor.backward(out_grads)
        buffers, contexts = self.binding.buffers, self.binding.parameters.contexts
        buffers.fresh.update(self.trained)
        for place in set(range(len(contexts))).difference(self._places):  # a small batch leaves contexts idle
            for name in self.trained:
                if self.binding.grad_req[name] == "write":
                    buffers.gradients[name][place][:] = 0

    def output_axes(self) -> list[int]:
        """The batch axis of each output."""
        return [DataDesc.get_batch_axis(output.attr("__layout__")) for output in self.binding.symbol]

    # ---- padding

    @functools.cached_property
    def _growing_axes(self) -> list[list[int]] | None:
        return growing_axes(self.binding.symbol, self._inputs, self.batch_size) if self.batch_size else None

    @property
    def takes_any_size(self) -> bool:
        """Whether the graph leaves the size of the batch open."""
        return self._growing_axes is not None

    @functools.cached_property
    def example_axes(self) -> list[int]:
        """The axis of each output that holds the examples, or -1. Unless the graph tells, its size decides."""
        growing, size, axes = self._growing_axes, len(self.slices[0]), []
        for at, (output, declared) in enumerate(zip(self.execs[0].outputs, self.output_axes(), strict=True)):
            likely = [self._data_axis, declared] if declared == 0 else [declared]
            axes.append(likely_axis(output.shape, size, likely) if growing is None else min(growing[at], default=-1))
        return axes

    @functools.cached_property
    def has_a_row_for_each_example(self) -> bool:
        """Whether padding can be cut from every output with certainty."""
        pairs = zip(self.execs[0].outputs, self.example_axes, strict=True)
        return all(axis >= 0 and output.shape[axis] == len(self.slices[0]) for output, axis in pairs)

    def real_outputs(self, outputs: Sequence[Tensor], size: int, count: int) -> list[Tensor]:
        """`count` of the `size` examples in `outputs`."""
        if count == size:
            return list(outputs)
        known = self.example_axes if len(outputs) == len(self.example_axes) else [0] * len(outputs)
        return [self._real(output, [axis], size, count) for output, axis in zip(outputs, known, strict=True)]

    def real_input(self, array: Tensor, name: str | None, size: int, count: int) -> Tensor:
        """`count` of the `size` examples in the data or label `name`."""
        axis = self._axes.get(name or "", self._data_axis)
        return array if count == size or axis < 0 else self._real(array, [axis, self._data_axis, 0], size, count)

    def _real(self, array: Tensor, axes: list[int], size: int, count: int) -> Tensor:
        return first_examples(array, likely_axis(array.shape, size, axes), size, count, self._data_axis > 0)

    # ---- results

    def gathered(
        self, by_executor: Sequence[Sequence[Tensor]], axes: Callable[[], Sequence[int]], merge: bool
    ) -> list[Any]:
        """Each executor's arrays, regrouped by array: as lists, or joined along the `axes()`."""
        if merge and not self._is_divided:
            return list(by_executor[0])
        groups = [list(parts) for parts in zip(*by_executor, strict=True)]
        return [join(parts, axis) for parts, axis in zip(groups, axes(), strict=True)] if merge else groups

    def input_grads(self, merge: bool) -> list[Any]:
        """The gradient of each data input."""
        names = [item.name for item in self.data_shapes]
        grads = [[executor.grad_dict[name] for name in names] for executor in self.execs]
        return self.gathered(grads, lambda: [self._axes[name] for name in names], merge)

    def states(self, merge: bool) -> list[Any]:
        """The array of each state."""
        states = [[executor.arg_dict[name] for name in self.binding.state_names] for executor in self.execs]
        return self.gathered(states, self.state_axes, merge)

    def set_states(self, states: Any) -> None:
        """Copy in an array, or a list of them by context, for each state: all of them, or on an error none."""
        names = self.binding.state_names
        copies: list[tuple[Tensor, Tensor]] = []
        if not isinstance(states, list | tuple) or len(states) != len(names):
            raise InvalidArgument(f"states must be a list with an item for each of {names}")
        for name, given, targets, axis in zip(names, states, self.states(False), self.state_axes(), strict=True):
            if not isinstance(given, list | tuple):
                whole = as_array(given, f"the state {name!r}")
                given = [self.share(whole, axis, index) for index in range(len(targets))]
            parts = [as_array(part, f"the state {name!r}").copy() for part in given]  # it may be another state
            found, wanted = ([array.shape for array in arrays] for arrays in (parts, targets))
            if found != wanted:
                raise InvalidArgument(f"the state {name!r} has the shapes {wanted} by context, but got {found}")
            copies += zip(parts, targets, strict=True)
        for part, target in copies:
            part.copyto(target)

    def state_axes(self) -> list[int]:
        """The batch axis of each state."""
        attributes = self.binding.symbol.attr_dict()
        return [
            DataDesc.get_batch_axis(attributes.get(name, {}).get("__layout__")) for name in self.binding.state_names
        ]
