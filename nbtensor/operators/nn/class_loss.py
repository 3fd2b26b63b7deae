"""Softmax cross-entropy on class numbers as one step on the tape, in place of the five that it is defined by."""

from typing import Any

from nbtensor.core.arguments import Shape
from nbtensor.core.array import Array, Tensor
from nbtensor.core.dispatch import apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import local
from nbtensor.core.op import Op, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec, expect_shape
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.lookup.indexing import ScatterAlong
from nbtensor.operators.nn.softmaxes import Normalise
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer

_SOFTMAX = Normalise(axis=1, logarithm=False)


class _ClassLoss(Op):
    name = "_class_loss"
    float_only = True
    free_inputs = (1,)

    def infer_shape(self, scores: Spec, label: Spec) -> Shape:
        if scores.ndim != 2:
            raise InvalidArgument(f"the scores must have the shape (samples, classes), not {scores.shape}")
        expect_shape(label, scores.shape[:1], "the label")
        return label.shape

    @kernel()
    def dense(self, plan: Plan, scores: Buffer, label: Buffer) -> Buffer:
        backend, (samples, classes) = plan.backend, scores.shape
        positions = positions_of(plan.backend, label, classes, "padded", "the labels of SoftmaxCELoss").reshape(
            (samples, 1)
        )
        likelihood = backend.gather_along(backend.softmax(scores, 1, True), positions, 1)
        return backend.unary(formulas.negative, likelihood).reshape(samples)

    def gradient(self, step: Step, grad: Tensor, scores: Tensor, label: Tensor) -> list[Tensor | None]:
        samples, classes = scores.shape
        column = view_as(densely(grad), (samples, 1))
        scatter = cached_op(ScatterAlong, axis=1, mode="clip", caller="pick", size=classes)
        return [apply1(_SOFTMAX, scores) * column - apply2(scatter, column, view_as(label, (samples, 1))), None]


_CLASS_LOSS = _ClassLoss()


def class_loss(scores: Any, label: Any) -> Tensor | None:
    """`-log_softmax(scores)[i, label[i]]` for a dense float matrix. None for other inputs, and in a trace."""
    if local.mode.builder is None and isinstance(scores, Array) and isinstance(label, Array):
        a, b = scores._spec, label._spec
        if a.stype == b.stype == DENSE and a.ndim == 2 and a.size and a.dtype.kind == "f" and b.shape == a.shape[:1]:
            loss: Tensor = apply2(_CLASS_LOSS, scores, label)
            return loss
    return None
