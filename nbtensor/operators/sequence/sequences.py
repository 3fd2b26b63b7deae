"""Operators on padded batches of sequences. Time is axis 0 or 1, and the batch is the other of the two."""

from typing import Any, Unpack

from nbtensor.core.arguments import FLOAT64, DType, Shape, as_bool, as_choice, as_int, as_number
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import Keywords, apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, expect_shape
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.lookup.ids import refuse_rounded
from nbtensor.operators.lookup.rows import GatherRows
from nbtensor.operators.shape.creation import arange, full
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.shape.slicing import along, take_region
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


class _Lengths(Op):
    name = "_checked_lengths"
    steps: int
    shortest: int | None
    caller: str

    def infer_shape(self, lengths: Spec) -> Shape:
        return lengths.shape

    def infer_dtype(self, *inputs: DType) -> DType:
        return FLOAT64

    @kernel()
    def dense(self, plan: Plan, lengths: Buffer) -> Buffer:
        backend, shortest = plan.backend, self.shortest or 0
        refuse_rounded(backend, lengths, self.steps, self.caller)
        whole = backend.unary(formulas.trunc, backend.cast(lengths, FLOAT64))
        spare = backend.binary(formulas.subtract, whole, backend.scalar(shortest, FLOAT64))
        mode = "clip" if self.shortest is None else "raise"
        positions, bad = backend.resolve_ids(spare, self.steps + 1 - shortest, mode)
        if bad is not None:
            raise OutOfRange(
                f"{self.caller}: sequence_length is {backend.to_host(lengths).flat[bad]} at position {bad}, "
                f"which is out of range: it must be from {shortest} to {self.steps}"
            )
        return whole if self.shortest is not None else backend.cast(positions, FLOAT64)


def checked_lengths(lengths: Tensor, batch: int, steps: int, shortest: int | None, caller: str) -> Tensor:
    """Whole lengths in float64, which must lie from `shortest` to `steps`. With None they are clipped instead."""
    expect_shape(lengths._spec, (batch,), "sequence_length")
    return apply1(_Lengths(steps=steps, shortest=shortest, caller=caller), lengths)


class _OnSequences(Op):
    input_names = ("data", "sequence_length")
    free_inputs = (1,)
    use_sequence_length: bool
    axis: int

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[0] = outputs[0] = unify(inputs[0], outputs[0])
        self._complete_lengths(inputs)

    def _complete_lengths(self, inputs: list[PartialShape]) -> None:
        if self.use_sequence_length and inputs[0] and len(inputs[0]) > 1:
            inputs[1] = unify(inputs[1], (inputs[0][1 - self.axis],))

    def _sizes(self, x: Tensor) -> tuple[int, int]:
        if x.ndim < 2:
            raise InvalidArgument(f"the data needs a time axis and a batch axis, but has shape {x.shape}")
        return x.shape[self.axis], x.shape[1 - self.axis]

    def _grid(self, x: Tensor, lengths: Tensor, shortest: int | None) -> tuple[Tensor, Tensor]:
        """The number of each step and the length of each sequence, each along its own of the first two axes."""
        steps, batch = self._sizes(x)
        lengths = checked_lengths(lengths, batch, steps, shortest, self.name)
        times = arange(steps, ctx=x.ctx, dtype=FLOAT64)
        if self.axis == 0:
            return view_as(times, (steps, 1)), view_as(lengths, (1, batch))
        return view_as(times, (1, steps)), view_as(lengths, (batch, 1))

    def _at(self, x: Tensor, times: Tensor) -> Tensor:
        """The elements of each sequence at the `times`, which have a time axis and a batch axis."""
        steps, batch = self._sizes(x)
        samples = arange(batch, ctx=x.ctx, dtype=FLOAT64)
        rows = times * batch + samples if self.axis == 0 else view_as(samples * steps, (batch, 1)) + times
        return apply2(GatherRows(mode="raise", caller=self.name), view_as(x, (steps * batch, *x.shape[2:])), rows)


def _apply(
    kind: type[_OnSequences], data: T, lengths: T | None, uses_lengths: bool, axis: int, common: Keywords, **more: Any
) -> T:
    op = kind(
        use_sequence_length=as_bool(uses_lengths, "use_sequence_length"),
        axis=as_choice(as_int(axis, "axis"), "axis", (0, 1)),
        **more,
    )
    if lengths is not None and not op.use_sequence_length:
        raise InvalidArgument(f"{op.name}: got a sequence_length although use_sequence_length is not set")
    return apply(op, (data, lengths) if op.use_sequence_length else (data,), common)


class _SequenceMask(_OnSequences):
    name = "SequenceMask"
    value: float

    def expand(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        self._sizes(x)
        if lengths is None:
            return x
        times, lengths = self._grid(x, lengths, None)
        is_kept = view_as((times < lengths).astype(x.dtype), x.shape[:2] + (1,) * (x.ndim - 2))
        kept = masked(x, is_kept)
        return kept + masked(full((1,), self.value, x.ctx, x.dtype), is_kept == 0) if self.value else kept


@builds("SequenceMask")
def sequence_mask(
    data: T = OMITTED,
    sequence_length: T | None = None,
    use_sequence_length: bool = False,
    value: float = 0.0,
    axis: int = 0,
    **common: Unpack[Common],
) -> T:
    """The data with `value` at every step beyond the length of its sequence."""
    value = as_number(value, "value")
    return _apply(_SequenceMask, data, sequence_length, use_sequence_length, axis, common, value=value)


class _SequenceLast(_OnSequences):
    name = "SequenceLast"

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        self._complete_lengths(inputs)
        if inputs[0] and len(inputs[0]) > 1:
            outputs[0] = unify(outputs[0], (inputs[0][1 - self.axis], *inputs[0][2:]))

    def expand(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        steps, batch = self._sizes(x)
        if not steps:
            raise InvalidArgument(f"data of shape {x.shape} has no last step")
        if lengths is None:
            last = take_region(x, along(x.shape, self.axis, range(steps - 1, steps)))
        else:
            last = self._at(x, self._grid(x, lengths, 1)[1] - 1)
        return view_as(last, (batch, *x.shape[2:]))


@builds("SequenceLast")
def sequence_last(
    data: T = OMITTED,
    sequence_length: T | None = None,
    use_sequence_length: bool = False,
    axis: int = 0,
    **common: Unpack[Common],
) -> T:
    """The last step of each sequence."""
    return _apply(_SequenceLast, data, sequence_length, use_sequence_length, axis, common)


class _SequenceReverse(_OnSequences):
    name = "SequenceReverse"

    def expand(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        self._sizes(x)
        if lengths is None:
            return x.flip(self.axis)
        times, lengths = self._grid(x, lengths, 0)
        return self._at(x, times + (times < lengths) * (lengths - 1 - times * 2))


@builds("SequenceReverse")
def sequence_reverse(
    data: T = OMITTED,
    sequence_length: T | None = None,
    use_sequence_length: bool = False,
    axis: int = 0,
    **common: Unpack[Common],
) -> T:
    """Each sequence backwards, with its padding left in place."""
    return _apply(_SequenceReverse, data, sequence_length, use_sequence_length, axis, common)
