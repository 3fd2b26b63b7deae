"""The fused `RNN` operator, and the layout of its parameter vector."""

import itertools
import math
from typing import Any, NamedTuple, Unpack

from nbtensor.core.arguments import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Shape,
    as_bool,
    as_choice,
    as_float,
    as_int,
    as_optional_int,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds
from nbtensor.core.spec import expect_shape, one_dtype
from nbtensor.operators.elementwise.binary import count_inputs
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.nn.layers import dropout
from nbtensor.operators.sequence.sequences import checked_lengths, sequence_mask
from nbtensor.operators.sequence.sweeps import Operands, Sweep, unrolled
from nbtensor.operators.shape.creation import full, zeros_of
from nbtensor.operators.shape.joining import Concat, concat, split_v2, stack
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.shape.slicing import along, take_region
from nbtensor_ops.cell_formulas import GATE_COUNTS, MODES

_MAX_LAYERS = 10_000


GATE_NAMES = {"rnn_relu": ("",), "rnn_tanh": ("",), "lstm": ("_i", "_f", "_c", "_o"), "gru": ("_r", "_z", "_o")}


class Architecture(NamedTuple):
    """What decides the layout of a stack of recurrent layers. Make one with `architecture_of`."""

    mode: str
    units: int
    layers: int
    directions: int
    projection: int | None

    @property
    def state_width(self) -> int:
        """The size of the state that a sweep gives out."""
        return self.projection or self.units

    def parameter_shapes(self, input_size: int) -> dict[str, Shape]:
        """The parts of the parameter vector in order, under names such as `l0_i2h_weight` and `r1_h2h_bias`."""
        rows, weights, biases = GATE_COUNTS[self.mode] * self.units, dict[str, Shape](), dict[str, Shape]()
        for layer, side in itertools.product(range(self.layers), "lr"[: self.directions]):
            weights[f"{side}{layer}_i2h_weight"] = rows, self.directions * self.state_width if layer else input_size
            weights[f"{side}{layer}_h2h_weight"] = rows, self.state_width
            if self.projection:
                weights[f"{side}{layer}_h2r_weight"] = self.projection, self.units
            biases[f"{side}{layer}_i2h_bias"] = biases[f"{side}{layer}_h2h_bias"] = (rows,)
        return weights | biases

    def gate_shapes(self, input_size: int) -> dict[str, Shape]:
        """`parameter_shapes` with each part split by gate, under names such as `l0_i2h_f_bias`."""
        return {
            f"{gate}_".join(name.rsplit("_", 1)): (self.units, *shape[1:])
            for name, shape in self.parameter_shapes(input_size).items()
            for gate in GATE_NAMES[self.mode]
        }

    def parameter_count(self, input_size: int) -> int:
        """The length of the parameter vector."""
        return sum(map(math.prod, self.parameter_shapes(input_size).values()))

    def input_size(self, parameter_count: int) -> int:
        """The size of the input that a parameter vector of this length is for."""
        fixed = self.parameter_count(0)
        size, rest = divmod(parameter_count - fixed, self.parameter_count(1) - fixed)
        if rest or size < 1:
            raise InvalidArgument(f"{parameter_count} parameters fit no input size of this {self.mode}")
        return size

    def state_shapes(self, batch: int) -> list[Shape]:
        """The shape of the state, and for an LSTM that of the cell."""
        widths = (self.state_width, self.units) if self.mode == "lstm" else (self.units,)
        return [(self.layers * self.directions, batch, width) for width in widths]


def architecture_of(
    mode: str, units: int, layers: int, bidirectional: bool, projection: int | None = None
) -> Architecture:
    """The architecture that a user's arguments describe."""
    made = Architecture(
        as_choice(mode, "mode", MODES),
        as_int(units, "the state size"),
        as_int(layers, "num_layers"),
        1 + as_bool(bidirectional, "bidirectional"),
        as_optional_int(projection, "projection_size"),
    )
    if made.units < 1:
        raise InvalidArgument(f"the state size must be positive, not {units}")
    if not 1 <= made.layers <= _MAX_LAYERS:
        raise InvalidArgument(f"num_layers must be from 1 to {_MAX_LAYERS}, not {layers}")
    if made.projection is not None and (made.projection < 1 or mode != "lstm"):
        raise InvalidArgument(
            f"projection_size must be positive and needs the mode lstm, but is {projection} for {mode}"
        )
    return made


class RNN(Op):
    """See `rnn`."""

    name = "RNN"
    float_only = True
    state_size: int
    num_layers: int
    bidirectional: bool
    mode: str
    p: float
    state_outputs: bool
    projection_size: int | None
    lstm_state_clip_min: float | None = None
    lstm_state_clip_max: float | None = None
    lstm_state_clip_nan: bool = False
    use_sequence_length: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.architecture = architecture_of(
            self.mode, self.state_size, self.num_layers, self.bidirectional, self.projection_size
        )
        low, high = self.lstm_state_clip_min, self.lstm_state_clip_max
        clips = low is not None or high is not None or self.lstm_state_clip_nan
        if clips and (self.mode != "lstm" or low is None or high is None or not low <= high):
            raise InvalidArgument("RNN: clipping needs the mode lstm, and lstm_state_clip_min <= lstm_state_clip_max")
        if not 0 <= self.p <= 1:
            raise InvalidArgument(f"RNN: p must be from 0 to 1, not {self.p}")
        cell = ("state_cell",) if self.mode == "lstm" else ()
        vars(self)["input_names"] = ("data", "parameters", "state", *cell, "sequence_length")
        vars(self)["free_inputs"] = (3 + len(cell),)

    def output_names(self) -> tuple[str, ...]:
        count = 1 if not self.state_outputs else 3 if self.mode == "lstm" else 2
        return ("output", "state_output", "statecell_output")[:count]

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        net, cubes = self.architecture, [inputs[0], *inputs[2:4], *outputs]
        batch = max((shape[1] for shape in cubes if shape and len(shape) == 3), default=0)
        steps, batch, width = inputs[0] = unify(inputs[0], (0, batch, 0)) or ()
        if width:
            inputs[1] = unify(inputs[1], (net.parameter_count(width),))
        outputs[0] = unify(outputs[0], (steps, batch, net.directions * net.state_width))
        for index, shape in enumerate(net.state_shapes(batch)):
            inputs[2 + index] = unify(inputs[2 + index], shape)
            if self.state_outputs:
                outputs[1 + index] = unify(outputs[1 + index], shape)
        if self.use_sequence_length:
            inputs[-1] = unify(inputs[-1], (batch,))

    def _limit(self, cell: Tensor) -> Tensor:
        low, high = self.lstm_state_clip_min, self.lstm_state_clip_max
        assert low is not None and high is not None
        if self.lstm_state_clip_nan:
            cell = where(cell == cell, cell, zeros_of(cell) + low)
        return cell.clip(low, high)

    def _sweep(self, x: Tensor, weights: dict[str, Tensor], index: int, states: list[Tensor], lengths: Tensor) -> Any:
        layer, side = divmod(index, self.architecture.directions)
        prefix = f"{'lr'[side]}{layer}_"
        initial = [view_as(take_region(s, along(s.shape, 0, range(index, index + 1))), s.shape[1:]) for s in states]
        i2h_weight, h2h_weight, i2h_bias, h2h_bias = (weights[prefix + name] for name in Operands._fields[1:5])
        given = Operands(x, i2h_weight, h2h_weight, i2h_bias, h2h_bias, initial[0], initial[-1], lengths)
        if self.projection_size is None and self.lstm_state_clip_min is None:
            return apply(Sweep(mode=self.mode, reverse=bool(side)), given)
        limit = None if self.lstm_state_clip_min is None else self._limit
        return unrolled(self.mode, bool(side), given, weights.get(prefix + "h2r_weight"), limit)[0]

    def expand(self, x: Tensor, parameters: Tensor, *rest: Tensor) -> list[Tensor]:
        if x.ndim != 3:
            raise InvalidArgument(f"the data must have the shape (steps, batch, size), not {x.shape}")
        shapes = self.architecture.parameter_shapes(x.shape[2])
        *starts, count = itertools.accumulate(map(math.prod, shapes.values()))
        expect_shape(parameters._spec, (count,), f"for data of shape {x.shape}, the input 'parameters'")
        parts = zip(shapes.items(), split_v2(parameters, starts), strict=True)
        return self.on_parts(x, {name: view_as(part, shape) for (name, shape), part in parts}, *rest)

    def on_parts(self, x: Tensor, weights: dict[str, Tensor], *rest: Tensor) -> list[Tensor]:
        """The outputs for dense arrays, given the parts of the parameter vector in their own shapes."""
        net, states = self.architecture, list(rest[:-1] if self.use_sequence_length else rest)
        steps, batch, _ = x.shape
        if not steps:
            raise InvalidArgument(f"data of shape {x.shape} has no steps")
        for name, state, shape in zip(self.input_names[2:], states, net.state_shapes(batch), strict=False):
            expect_shape(state._spec, shape, f"for {batch} sequences, the input {name!r}")
        parameter_dtype = one_dtype([weight._spec.dtype for weight in weights.values()])
        if self.infer_dtype(x._spec.dtype, parameter_dtype, *[array._spec.dtype for array in rest]) == FLOAT16:
            x, *states = (array.astype(FLOAT32) for array in (x, *states))
            weights = {name: weight.astype(FLOAT32) for name, weight in weights.items()}
            return [out.astype(FLOAT16) for out in self.on_parts(x, weights, *states, *rest[len(states) :])]
        if self.use_sequence_length:
            lengths = checked_lengths(rest[-1], batch, steps, 0, self.name)
            x = sequence_mask(x, lengths, True)  # padding may hold NaN, which would reach the weights' gradient
        else:
            lengths = full((batch,), steps, x.ctx, FLOAT64)
        sweeps: list[Any] = []
        for layer in range(net.layers):
            x = dropout(x, self.p) if layer and self.p else x
            first = layer * net.directions
            sweeps += [self._sweep(x, weights, first + side, states, lengths) for side in range(net.directions)]
            x = concat(sweeps[-2][0], sweeps[-1][0], dim=2) if self.bidirectional else sweeps[-1][0]
        x = sequence_mask(x, lengths, True) if self.use_sequence_length else x
        return [x, *[stack(*[sweep[index] for sweep in sweeps]) for index in range(1, len(self.output_names()))]]


@builds("RNN")
def rnn(
    data: T = OMITTED,
    parameters: T = OMITTED,
    state: T = OMITTED,
    state_cell: T | None = None,
    sequence_length: T | None = None,
    state_size: int = OMITTED,
    num_layers: int = OMITTED,
    bidirectional: bool = False,
    mode: str = OMITTED,
    p: float = 0.0,
    state_outputs: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
    **common: Unpack[Common],
) -> Any:
    """Layers of `rnn_relu`, `rnn_tanh`, `lstm` or `gru` cells over data of the shape (steps, batch, size).

    `parameters` holds all weights and then all biases, by layer and direction, with i2h before h2h. The states have
    the shape (layers * directions, batch, state_size), and `state_outputs` adds the final ones to the output. `p` is
    the dropout between layers. Past its `sequence_length` a sample gives zeros and keeps its state. An LSTM may project
    its state to `projection_size` and clip its cell; with `lstm_state_clip_nan`, NaN becomes the lower bound.
    """
    low, high = (
        None if bound is None else as_float(bound, "a bound") for bound in (lstm_state_clip_min, lstm_state_clip_max)
    )
    op = RNN(
        state_size=as_int(state_size, "state_size"),
        num_layers=as_int(num_layers, "num_layers"),
        bidirectional=as_bool(bidirectional, "bidirectional"),
        mode=mode,
        p=as_float(p, "p"),
        state_outputs=as_bool(state_outputs, "state_outputs"),
        projection_size=as_optional_int(projection_size, "projection_size"),
        lstm_state_clip_min=low,
        lstm_state_clip_max=high,
        lstm_state_clip_nan=as_bool(lstm_state_clip_nan, "lstm_state_clip_nan"),
        use_sequence_length=as_bool(use_sequence_length, "use_sequence_length"),
    )
    if mode != "lstm" and op.use_sequence_length and sequence_length is None:
        state_cell, sequence_length = None, state_cell  # by position, the lengths follow the last state
    if mode != "lstm" and state_cell is not None:
        raise InvalidArgument(f"RNN: only lstm takes a state_cell, not {mode}")
    if sequence_length is not None and not op.use_sequence_length:
        raise InvalidArgument("RNN: got a sequence_length although use_sequence_length is not set")
    optional = [state_cell] * (mode == "lstm") + [sequence_length] * op.use_sequence_length
    return apply(op, (data, parameters, state, *optional), common)


class _ParameterConcat(Concat):
    name = "_rnn_param_concat"

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        """The parts whose size is unknown are the first layer's input weights, one for each direction."""
        sizes = [shape[0] if shape else 0 for shape in inputs]
        if outputs[0] and outputs[0][0] > sum(sizes) and 1 <= sizes.count(0) <= 2:
            missing = ((outputs[0][0] - sum(sizes)) // sizes.count(0),)
            inputs[:] = [shape if size else missing for shape, size in zip(inputs, sizes, strict=True)]


@builds("_rnn_param_concat")
def rnn_param_concat(*data: T, dim: int = 1, num_args: int | None = None, **common: Unpack[Common]) -> T:
    """`concat` for the parameter vector of `RNN`. In a symbol, it infers the size of the input weights backwards."""
    op = _ParameterConcat(num_args=count_inputs("_rnn_param_concat", data, num_args), dim=as_int(dim, "dim"))
    return apply(op, data, common)
