"""The log-likelihood of sequences of events under Hawkes processes."""

from typing import Any, ClassVar, Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT64, INT32, DType, Shape
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import backend_of, cpu
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, expect_shape
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.shape.creation import filled_gradients
from nbtensor_ops.backend import Buffer
from nbtensor_ops.cpu import hawkes

_NAME = "_contrib_hawkesll"
_MARKS, _LENGTHS = _IDS = 5, 6


def _shapes(batch: int, marks: int, steps: int) -> list[Shape]:
    return [(batch, marks), (marks,), (marks,), (batch, marks), (batch, steps), (batch, steps), (batch,), (batch,)]


def _for_kernel(plan: Plan, buffers: tuple[Buffer, ...]) -> list[Any]:
    """The inputs on the host, as float64 or as checked ids. Marks beyond a row's length may be anything."""
    host, inputs = backend_of(cpu()), list(map(plan.backend.to_host, buffers))
    marks, steps = inputs[_MARKS], inputs[_MARKS].shape[1]
    lengths: Any = positions_of(host, inputs[_LENGTHS], steps + 1, "raise", f"{_NAME}: valid_length")
    if lengths.min(initial=steps) < steps:
        marks = np.where(np.arange(steps) < lengths[:, None], marks, marks.dtype.type(0))
    ids = {_MARKS: positions_of(host, marks, inputs[1].size, "raise", f"{_NAME}: marks"), _LENGTHS: lengths}
    return [ids[at] if at in ids else host.cast(x, FLOAT64) for at, x in enumerate(inputs)]


class _Likelihood(Op):
    name = _NAME
    input_names = ("lda", "alpha", "beta", "state", "lags", "marks", "valid_length", "max_time")
    free_inputs = _IDS
    follows_data = (_LENGTHS,)
    default_dtypes: ClassVar[dict[int, DType]] = {_MARKS: INT32}
    float_only = True

    def output_names(self) -> tuple[str, ...]:
        return "output", "out_state"

    def infer_shape(self, *inputs: Spec) -> list[Shape]:
        rates, lags = inputs[0], inputs[4]
        if rates.ndim != 2 or lags.ndim != 2:
            raise InvalidArgument(f"lda and lags must be matrices, but their shapes are {rates.shape} and {lags.shape}")
        shapes = _shapes(rates.shape[0], rates.shape[1], lags.shape[1])
        for spec, shape, name in zip(inputs, shapes, self.input_names, strict=True):
            expect_shape(spec, shape, name)
        return [rates.shape[:1], rates.shape]

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        rates, lags = unify(inputs[0], inputs[3], (0, 0)), unify(inputs[4], inputs[5], (0, 0))
        assert rates and lags
        inputs[:] = map(unify, inputs, _shapes(rates[0] or lags[0], rates[1], lags[1]))

    @kernel()
    def on_host(self, plan: Plan, *inputs: Buffer) -> list[Buffer]:
        return [plan.backend.from_host(x, plan.dtype) for x in hawkes.likelihood(*_for_kernel(plan, inputs))[:2]]

    def gradient(self, step: Step, grad: list[Tensor | None], *inputs: Tensor) -> list[Tensor | None]:
        *grads, for_ends = apply(_Gradient(), (*inputs, *map(densely, filled_gradients(step, grad))))
        return [*grads, None, None, for_ends]


class _Gradient(Op):
    name = "_hawkesll_gradient"
    free_inputs = _IDS

    def output_names(self) -> tuple[str, ...]:
        return "lda", "alpha", "beta", "state", "lags", "max_time"

    def infer_shape(self, *inputs: Spec) -> list[Shape]:
        return [spec.shape for at, spec in enumerate(inputs[:-2]) if at not in _IDS]

    @kernel()
    def on_host(self, plan: Plan, *buffers: Buffer) -> list[Buffer]:
        *inputs, head, memory_head = _for_kernel(plan, buffers)
        return [plan.backend.from_host(x, plan.dtype) for x in hawkes.likelihood_gradient(head, memory_head, *inputs)]

    def gradient(self, step: Step, grad: Any, *inputs: Tensor) -> list[Tensor]:
        raise MXNetError(f"{_NAME} has no second derivative")


@builds(_NAME)
def hawkesll(
    lda: T = OMITTED,
    alpha: T = OMITTED,
    beta: T = OMITTED,
    state: T = OMITTED,
    lags: T = OMITTED,
    marks: T = OMITTED,
    valid_length: T = OMITTED,
    max_time: T = OMITTED,
    **common: Unpack[Common],
) -> Any:
    """The log-likelihood of each row's events between the times 0 and `max_time`, and the `state` at that end.

    A row has `valid_length` events, each with its mark and the lag since the one before. Mark `k` has the intensity
    `lda[row, k] + alpha[k] * beta[k] * memory`. That memory starts as `state[row, k]`, decays at the rate `beta[k]`,
    and gains 1 at each event of the mark.
    """
    return apply(_Likelihood(), (lda, alpha, beta, state, lags, marks, valid_length, max_time), common)
