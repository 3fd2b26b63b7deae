"""Connectionist temporal classification: the likelihood of a label, summed over its alignments."""

import math
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import INT64, DType, Shape, as_bool, as_choice
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, computing_dtype, expect_shape
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.casting import stop_gradient
from nbtensor.operators.lookup.ids import refuse_rounded_on_host
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.lookup.take import take
from nbtensor.operators.nn.softmaxes import log_softmax
from nbtensor.operators.shape.creation import full
from nbtensor.operators.shape.joining import split
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer

# The logarithm of zero. It is finite so that differences of it are numbers, and gradients zero.
_NEVER = -1e30


def _whole_numbers(values: Any, low: int, high: int, what: str) -> Any:
    refuse_rounded_on_host(values, high + 1, f"CTCLoss: {what}")
    values = values.astype(np.float64)  # which holds both bounds
    is_wrong = ~((values >= low) & (values <= high) & (values == np.round(values)))
    if is_wrong.any():
        wrong = values[is_wrong][0]
        raise OutOfRange(f"{what} must be whole numbers from {low} to {high}, so {wrong:.15g} is out of range")
    return values.astype(np.int64)


class _Lattice(Op):
    """The states of each label: its tokens, with a blank before, between and after them.

    The outputs are each state's position among all (sample, class) pairs; the three states that lead to
    it, and the log-weights of those moves; the log-weights of starting and of ending in each state; and
    whether each sample is still running at each step.
    """

    name = "_ctc_lattice"
    steps: int
    classes: int
    blank_is_first: bool
    use_label_lengths: bool
    dtype: DType

    def output_names(self) -> tuple[str, ...]:
        return "emitted", "sources", "moves", "start", "end", "is_running"

    def infer_shape(self, labels: Spec, data_lengths: Spec, label_lengths: Spec) -> list[Shape]:
        states = labels.shape[0], 2 * labels.shape[1] + 1
        return [states, (3, *states), (3, *states), states, states, (self.steps, states[0])]

    def infer_dtype(self, *inputs: DType) -> list[DType]:
        return [INT64, INT64, *[self.dtype] * 4]

    def _tokens(self, labels: Any, given_lengths: Any) -> tuple[Any, Any]:
        """The checked labels, with blanks past their ends, and their lengths."""
        if self.use_label_lengths:
            lengths = _whole_numbers(given_lengths, 0, labels.shape[1], "label_lengths")
        else:
            is_padding = (labels == -1) | ((labels == 0) & self.blank_is_first)
            lengths = np.cumprod(~is_padding, axis=1).sum(axis=1)
        is_token = np.arange(labels.shape[1]) < lengths[:, None]
        first, blank = (1, 0) if self.blank_is_first else (0, self.classes - 1)
        tokens = np.full(labels.shape, blank, np.int64)
        what = f"the labels (class {blank} is the blank)"
        tokens[is_token] = _whole_numbers(labels[is_token], first, first + self.classes - 2, what)
        return tokens, lengths

    @kernel()
    def on_host(self, plan: Plan, *inputs: Buffer) -> list[Buffer]:
        labels, data_lengths, label_lengths = map(plan.backend.to_host, inputs)
        tokens, lengths = self._tokens(labels, label_lengths)
        batch, count = plan.shape
        classes = np.full(plan.shape, 0 if self.blank_is_first else self.classes - 1, np.int64)
        classes[:, 1::2] = tokens
        samples, states = np.arange(batch)[:, None], np.arange(count)
        earlier = states - np.arange(3)[:, None, None]
        is_allowed = np.broadcast_to(earlier >= 0, (3, batch, count)).copy()
        is_allowed[2, :, 2:] = classes[:, 2:] != classes[:, :-2]  # a blank may be skipped between different tokens
        last = 2 * lengths[:, None]
        results = [
            samples * self.classes + classes,
            samples * count + earlier.clip(0),
            np.where(is_allowed, 0, _NEVER),
            np.where(np.broadcast_to(states == 0, plan.shape), 0, _NEVER),
            np.where((states == last) | (states == last - 1), 0, _NEVER),
            np.arange(self.steps)[:, None] < _whole_numbers(data_lengths, 0, self.steps, "data_lengths"),
        ]
        return [plan.backend.from_host(part, spec.dtype) for part, spec in zip(results, plan.outputs, strict=True)]


def _log_sum_exp(x: Tensor, axis: int) -> Tensor:
    peak = stop_gradient(x).max(axis, keepdims=True)
    total = (x - peak).exp().sum(axis).log()
    return total + view_as(peak, total.shape)


class _CTCLoss(Op):
    name = "CTCLoss"
    free_inputs = (1, 2, 3)
    follows_data = (1,)
    float_only = True
    use_data_lengths: bool
    use_label_lengths: bool
    blank_label: str

    @property
    def input_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("data", "label", *["data_lengths"] * self.use_data_lengths, *["label_lengths"] * self.use_label_lengths)

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if inputs[0] and len(inputs[0]) == 3:
            batch = inputs[0][1:2]
            inputs[2:], outputs[0] = [shape or batch for shape in inputs[2:]], outputs[0] or batch

    def expand(self, data: Tensor, labels: Tensor, *lengths: Tensor) -> Tensor:
        if data.ndim != 3 or labels.ndim != 2 or data.shape[1] != len(labels) or not data.shape[0] * data.shape[2]:
            raise InvalidArgument(
                f"needs data of shape (steps, batch, classes) and labels of shape (batch, length), "
                f"not {data.shape} and {labels.shape}"
            )
        steps, batch, classes = data.shape
        for name, given in zip(self.input_names[2:], lengths, strict=True):
            expect_shape(given._spec, (batch,), name)
        dtype = computing_dtype(data._spec.dtype)
        data_lengths = lengths[0] if self.use_data_lengths else full(batch, steps, data.ctx, INT64)
        lattice = _Lattice(
            steps=steps,
            classes=classes,
            blank_is_first=self.blank_label == "first",
            use_label_lengths=self.use_label_lengths,
            dtype=dtype,
        )
        label_lengths = lengths[-1] if self.use_label_lengths else data_lengths
        emitted, sources, moves, paths, end, is_running = apply(lattice, (labels, data_lengths, label_lengths))
        scores = data.astype(dtype, copy=False)
        if self.use_data_lengths:  # padding may hold NaN or infinities, which would reach the gradient
            scores = masked(scores, view_as(is_running, (steps, batch, 1)))
        scores = log_softmax(scores).clip(_NEVER, math.inf)
        # The positions are in range, and with `clip` a GPU does not wait to learn that.
        scores = take(view_as(scores, (steps, batch * classes)), emitted, axis=1, mode="clip")
        for score, running in zip(_steps(scores), _steps(is_running), strict=True):
            longer = _log_sum_exp(take(view_as(paths, (paths.size,)), sources, mode="clip") + moves, 0) + score
            paths = where(running, longer, paths) if self.use_data_lengths else longer
        loss = 0 - _log_sum_exp(paths + end, 1)
        return where(loss >= -_NEVER / 2, full(batch, math.inf, data.ctx, dtype), loss).astype(data.dtype, copy=False)


def _steps(x: Tensor) -> list[Tensor]:
    return split(x, len(x), axis=0, squeeze_axis=True) if len(x) > 1 else [view_as(x, x.shape[1:])]


@builds("CTCLoss", "ctc_loss", "_contrib_CTCLoss", "_contrib_ctc_loss")
def ctc_loss(
    data: T = OMITTED,
    label: T = OMITTED,
    data_lengths: T | None = None,
    label_lengths: T | None = None,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: str = "first",
    **common: Unpack[Common],
) -> T:
    """The negative log-likelihood of each `label`, given scores `data` of shape (steps, batch, classes).

    The blank is the `first` or the `last` class. Without lengths, a label ends at the first -1, or at the
    first 0 if that is the blank. A label too long for its steps has an infinite loss and no gradient.
    """
    op = _CTCLoss(
        use_data_lengths=as_bool(use_data_lengths, "use_data_lengths"),
        use_label_lengths=as_bool(use_label_lengths, "use_label_lengths"),
        blank_label=as_choice(blank_label, "blank_label", ("first", "last")),
    )
    if op.use_label_lengths and not op.use_data_lengths and label_lengths is None:
        data_lengths, label_lengths = None, data_lengths  # given by position, as saved graphs do
    inputs = {"data": data, "label": label, "data_lengths": data_lengths, "label_lengths": label_lengths}
    for name, given in inputs.items():
        if given is not None and name not in op.input_names:
            raise InvalidArgument(f"CTCLoss: got {name} although use_{name} is not set")
    return apply(op, [inputs[name] for name in op.input_names], common)
