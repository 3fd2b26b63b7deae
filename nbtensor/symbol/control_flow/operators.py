"""The operators that run subgraphs, with the attributes under which MXNet saves them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT32, DType, Shape, resolve_axis
from nbtensor.core.array import Tensor
from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.core.modes import refuse_tracing
from nbtensor.core.op import PartialShape
from nbtensor.core.spec import Spec
from nbtensor.ndarray import control_flow
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.nn.multicast import numbered_outputs
from nbtensor.operators.shape.creation import zeros
from nbtensor.symbol.control_flow.subgraphs import Subgraph
from nbtensor.symbol.nodes import ControlFlow, needs_values
from nbtensor.symbol.symbol import Symbol


class _WithSubgraphs(ControlFlow):
    """`complete` and `_dtypes` hold a subclass's rules, and serve both partial and whole inference."""

    input_names = ()
    parts: tuple[Subgraph, ...]
    input_count: int

    def __post_init__(self) -> None:
        super().__post_init__()
        inner = [node for part in self.parts for node in part.symbol._nodes() if node.op is not None]
        vars(self).update(
            writes=tuple(sorted({at for part in self.parts for at in part.writes})),
            follows_training=any(node.op.follows_training for node in inner),
            needs_values=self.needs_values or needs_values(inner),
        )

    def subgraphs(self) -> list[Symbol]:
        return [part.symbol for part in self.parts]

    def output_names(self) -> tuple[str, ...]:
        return numbered_outputs(len(self.parts[-1]))

    def attributes(self) -> dict[str, Any]:
        counts = {"num_args": self.input_count + len(self.parts), "num_outputs": len(self.parts[-1])}
        return counts | {key: json.dumps(value) for key, value in self._places().items()}

    def _places(self) -> dict[str, Any]:
        raise NotImplementedError

    def infer_shape(self, *inputs: Spec) -> list[Shape]:
        outputs: list[Any] = [None] * len(self.parts[-1])
        self.complete([spec.shape for spec in inputs], outputs)
        return outputs

    def _dtypes(self, inputs: list[DType | None], is_strict: bool) -> list[DType | None]:
        return [part.dtypes(inputs, is_strict) for part in self.parts][-1]

    def complete_dtypes(self, inputs: list[DType | None]) -> None:
        self._dtypes(inputs, False)

    def infer_dtype(self, *inputs: DType) -> list[DType]:
        return [dtype or FLOAT32 for dtype in self._dtypes(list(inputs), True)]


class _Loop(_WithSubgraphs):
    """Its last subgraph is the body, which gives a step's outputs and then new values for the inputs `states`."""

    states: tuple[int, ...]

    @property
    def _stacked_count(self) -> int:
        return len(self.parts[-1]) - len(self.states)

    def _complete_step(self, inputs: list[PartialShape], outputs: list[PartialShape], length: int) -> None:
        """`complete`, given the shapes that the body sees."""
        count = self._stacked_count
        for index, at in enumerate(self.states, count):
            inputs[at] = unify(inputs[at], outputs[index])
        found = [part.shapes(inputs) for part in self.parts][-1]
        outputs[:count] = [None if shape is None else (length, *shape) for shape in found[:count]]
        for index, at in enumerate(self.states, count):
            try:
                inputs[at] = outputs[index] = unify(inputs[at], found[index])
            except InvalidArgument:
                problem = f"a state has the shape {inputs[at]} before a step, but {found[index]} after it"
                raise InvalidArgument(problem) from None

    def _step(self, inputs: Sequence[Tensor], changes: Mapping[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = self.parts[-1]([changes.get(at, x) for at, x in enumerate(inputs)])
        return results[: self._stacked_count], results[self._stacked_count :]


class ForEach(_Loop):
    """Its inputs are the arrays to loop over, the first states, and whatever else the body reads."""

    name = "_foreach"
    needs_values = False
    data_count: int

    def _places(self) -> dict[str, Any]:
        places = [self.parts[0].sources.index(at) for at in range(self.input_count)]
        first, last = self.data_count, self.data_count + len(self.states)
        parts = {"in_data_locs": places[:first], "in_state_locs": places[first:last], "remain_locs": places[last:]}
        return parts | {"num_out_data": self._stacked_count}

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        count = self.data_count
        lengths = {shape[0] for shape in (*inputs[:count], *outputs[: self._stacked_count]) if shape} - {0}
        if len(lengths) > 1:
            raise InvalidArgument(f"the data need one length, but have {sorted(lengths)}")
        length = max(lengths, default=0)
        seen = [shape and (shape[1:] or (1,)) for shape in inputs[:count]] + inputs[count:]
        self._complete_step(seen, outputs, length)
        for at, (whole, row) in enumerate(zip(inputs[:count], seen, strict=False)):
            seen[at] = (length,) if whole and len(whole) == 1 else row and (length, *row)
        inputs[:] = seen

    def run(self, *inputs: Tensor) -> list[Tensor]:
        def body(rows: list[Tensor], states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            return self._step(inputs, dict(enumerate([*rows, *states])))

        first = [inputs[at] for at in self.states]
        stacked, last = control_flow.foreach(body, list(inputs[: self.data_count]), first)
        return [*stacked, *last]


class WhileLoop(_Loop):
    """Its subgraphs are the condition and the body."""

    name = "_while_loop"
    max_iterations: int

    def _places(self) -> dict[str, Any]:
        condition, body = (part.sources for part in self.parts)
        return {
            "cond_input_locs": condition,
            "func_input_locs": body,
            "func_var_locs": [body.index(at) for at in self.states],
            "max_iterations": self.max_iterations,
            "num_out_data": self._stacked_count,
        }

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        self._complete_step(inputs, outputs, self.max_iterations)

    def run(self, *inputs: Tensor) -> list[Tensor]:
        def goes_on(*states: Tensor) -> Tensor:
            changes = dict(zip(self.states, states, strict=True))
            return self.parts[0]([changes.get(at, x) for at, x in enumerate(inputs)])[0]

        def body(*states: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            return self._step(inputs, dict(zip(self.states, states, strict=True)))

        first = [inputs[at] for at in self.states]
        stacked, last = control_flow.while_loop(goes_on, body, first, self.max_iterations)
        if len(stacked) < self._stacked_count:  # no step was taken
            shapes, dtypes = (
                self.infer_shape(*[x._spec for x in inputs]),
                self.infer_dtype(*[x._spec.dtype for x in inputs]),
            )
            stacked = [zeros(shapes[index], inputs[0].ctx, dtypes[index]) for index in range(self._stacked_count)]
        return [*stacked, *[x.copy() if x is old else x for x, old in zip(last, first, strict=True)]]


class Branch(_WithSubgraphs):
    """Its subgraphs are the condition and the two branches."""

    name = "_cond"

    def _places(self) -> dict[str, Any]:
        return {f"{role}_input_locs": part.sources for role, part in zip(_BRANCH_ROLES, self.parts, strict=True)}

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        _, taken, other = (part.shapes(inputs) for part in self.parts)
        try:
            outputs[:] = map(unify, taken, other)
        except InvalidArgument:
            raise InvalidArgument(f"one branch gives the shapes {taken}, and the other {other}") from None

    def run(self, *inputs: Tensor) -> list[Tensor]:
        refuse_tracing("cond")
        condition, taken, other = self.parts
        return (taken if condition(inputs)[0] else other)(inputs)


class BooleanMask(ControlFlow):
    """Only the values tell the size of its output along `axis`."""

    name = "_contrib_boolean_mask"
    input_names = ("data", "index")
    free_inputs = (1,)
    axis: int

    def infer_shape(self, data: Spec, index: Spec) -> Shape:
        axis = resolve_axis(self.axis, data.ndim)
        if index.shape != (data.shape[axis],):
            raise InvalidArgument(f"the index must have shape {(data.shape[axis],)}, not {index.shape}")
        return (*data.shape[:axis], 0, *data.shape[axis + 1 :])

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if inputs[0]:
            inputs[1] = unify(inputs[1], (inputs[0][resolve_axis(self.axis, len(inputs[0]))],))

    def run(self, *inputs: Tensor) -> list[Tensor]:
        return [control_flow.boolean_mask(inputs[0], inputs[1], self.axis)]


_BRANCH_ROLES = ("cond", "then", "else")
# The number of subgraphs that each has.
SUBGRAPH_OPERATORS = {ForEach.name: 1, WhileLoop.name: 2, Branch.name: 3}


def _numbers(attrs: Mapping[str, str], key: str, limit: int) -> list[int]:
    """The whole numbers below `limit` that an attribute lists, or its one number."""
    items = attrs.get(key, "?").strip("[]() ").split(",")
    if items == [""]:
        return []
    if not all(item.strip().isdecimal() and len(item) < 20 and int(item) < limit for item in items):
        raise FormatError(f"{key} must hold whole numbers below {limit}, but is {attrs.get(key, 'missing')[:80]}")
    return list(map(int, items))


def _saved_foreach(attrs: Mapping[str, str], body: Symbol, count: int) -> ForEach:
    data, states, rest = (_numbers(attrs, key, count) for key in ("in_data_locs", "in_state_locs", "remain_locs"))
    places = [*data, *states, *rest]
    if not data or sorted(places) != list(range(count)):
        raise FormatError(f"its places do not name each of its {count} inputs once")
    part = Subgraph(body, sorted(range(count), key=places.__getitem__))
    positions = tuple(range(len(data), len(data) + len(states)))
    return ForEach(parts=(part,), input_count=count, states=positions, data_count=len(data))


def saved_operator(kind: str, attrs: Mapping[str, str], subgraphs: Sequence[Symbol], count: int) -> ControlFlow:
    """The operator of a saved node with `count` inputs."""
    if len(subgraphs) != SUBGRAPH_OPERATORS[kind]:
        raise FormatError(f"{kind} needs {SUBGRAPH_OPERATORS[kind]} subgraphs, but has {len(subgraphs)}")
    if kind != ForEach.name and (len(subgraphs[0]) != 1 or len(subgraphs[1]) != len(subgraphs[-1])):
        raise FormatError(f"the subgraphs of {kind} cannot have {[len(part) for part in subgraphs]} outputs")
    roles = {Branch.name: _BRANCH_ROLES, WhileLoop.name: ("cond", "func")}.get(kind, ())
    pairs = zip(roles, subgraphs, strict=False)
    parts = tuple(Subgraph(symbol, _numbers(attrs, f"{role}_input_locs", count)) for role, symbol in pairs)
    if kind == Branch.name:
        return Branch(parts=parts, input_count=count)
    loop: _Loop
    if kind == ForEach.name:
        loop = _saved_foreach(attrs, subgraphs[0], count)
    else:
        states = tuple(parts[1].sources[at] for at in _numbers(attrs, "func_var_locs", len(parts[1].sources)))
        limit = max(_numbers(attrs, "max_iterations", 2**63), default=0)
        loop = WhileLoop(parts=parts, input_count=count, states=states, max_iterations=limit)
    if _numbers(attrs, "num_out_data", 2**63) != [loop._stacked_count]:
        raise FormatError(f"the body of {kind} does not give num_out_data outputs and then its states")
    return loop
