"""Output layers: each gives a prediction, and passes back the gradient of its loss instead of the head gradient."""

import math
from typing import ClassVar, Unpack

from nbtensor.core.arguments import FLOAT16, FLOAT32, FLOAT64, Shape, as_bool, as_choice, as_float
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec, expect_shape
from nbtensor.core.step import Step
from nbtensor.core.storage import Storage
from nbtensor.operators.elementwise.casting import Identity
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.lookup.indexing import GatherAlong, ScatterAlong, where
from nbtensor.operators.nn.activations import softmax_by_channel, softmax_by_sample
from nbtensor.operators.nn.weighting import weighted
from nbtensor.operators.shape.broadcasting import stretch
from nbtensor.operators.shape.creation import full, ones_of, zeros_of
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.vision.sliding import widened
from nbtensor_ops.backend import Buffer

_NORMALIZATIONS = ("null", "batch", "valid")


class _OutputLayer(Op):
    input_names = ("data", "label")
    expands_sparse = True
    free_inputs = follows_data = (1,)
    float_only = True

    def label_shape(self, data: Shape) -> Shape:
        """The usual shape of the label."""
        raise NotImplementedError

    def accepts(self, data: Shape, label: Shape) -> bool:
        """Whether the label may have a shape other than the usual one."""
        return _squeezed(label) == _squeezed(self.label_shape(data))

    def predict(self, x: Tensor) -> Tensor:
        return x

    def loss_gradient(self, prediction: Tensor, label: Tensor, head: Tensor) -> Tensor:
        """The gradient for the data, given a dense label."""
        raise NotImplementedError

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data, label = unify(inputs[0], outputs[0]), inputs[1]
        inputs[0] = outputs[0] = data
        if data and (label is None or (0 in label and len(label) == len(self.label_shape(data)))):
            inputs[1] = unify(label, self.label_shape(data))

    def expand(self, x: Tensor, label: Tensor) -> Tensor:
        if not x.ndim:
            raise InvalidArgument("the data needs at least one axis")
        if not self.accepts(x.shape, label.shape):
            expect_shape(label._spec, self.label_shape(x.shape), f"for data of shape {x.shape}, the label")
        return apply(_LossGradient(layer=self), (self.predict(x), x, label))


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _count(flags: Tensor) -> Tensor:
    """How many flags are set, but at least 1. float16 could not count that far."""
    return flags.astype(FLOAT64 if flags.dtype == FLOAT64 else FLOAT32, copy=False).sum().clip(1, math.inf)


class _LossGradient(Op):
    """The prediction, with the layer's gradient going straight to the data.

    The prediction keeps its own history, so that this gradient can be differentiated in turn.
    """

    name = "_loss_gradient"
    free_inputs = (1, 2)
    layer: _OutputLayer

    def __post_init__(self) -> None:
        self.key = _LossGradient, self.layer.name
        self.fallback = f"{self.layer.name} has no kernel for sparse data and falls back on dense copies"

    def infer_shape(self, prediction: Spec, x: Spec, label: Spec) -> Shape:
        return prediction.shape

    def aliases(self, *inputs: Spec) -> bool:
        return True

    @kernel(DENSE, ANY, ANY)
    def unchanged(self, plan: Plan, prediction: Buffer, x: Storage, label: Storage) -> Buffer:
        return prediction

    def gradient(self, step: Step, grad: Tensor, prediction: Tensor, x: Tensor, label: Tensor) -> list[Tensor | None]:
        if prediction.dtype != FLOAT16:
            return [None, self.layer.loss_gradient(prediction, densely(label), grad), None]
        # A probability near 1 has lost its distance from 1 in float16, so predict again.
        wide = self.layer.loss_gradient(self.layer.predict(widened(densely(x))), densely(label), grad)
        return [None, wide.astype(FLOAT16), None]


def _one_hot(values: Tensor, classes: Tensor, count: int, caller: str) -> Tensor:
    """Zeros with `values` at `classes` along axis 1. The padding -1 gets nothing."""
    return apply2(ScatterAlong(axis=1, mode="optional", caller=f"the labels of {caller}", size=count), values, classes)


class _SoftmaxOutput(_OutputLayer):
    name = "SoftmaxOutput"
    grad_scale: float
    ignore_label: float
    multi_output: bool
    use_ignore: bool
    preserve_shape: bool
    normalization: str
    out_grad: bool
    smooth_alpha: float

    def _cube(self, data: Shape) -> tuple[int, int, int]:
        """The numbers of samples, of classes, and of positions within a sample."""
        if self.multi_output:
            return data[0], math.prod(data[1:2]), math.prod(data[2:])
        split = -1 if self.preserve_shape else 1
        return math.prod(data[:split]), math.prod(data[split:]), 1

    def label_shape(self, data: Shape) -> Shape:
        if self.multi_output:
            return data[0], math.prod(data[2:])
        return (data[:-1] or (1,)) if self.preserve_shape else data[:1]

    def accepts(self, data: Shape, label: Shape) -> bool:
        samples, _, positions = self._cube(data)
        by_position = self.multi_output and label[:1] == data[:1] and math.prod(label) == samples * positions
        return label == data or by_position or super().accepts(data, label)

    def predict(self, x: Tensor) -> Tensor:
        if self.multi_output:
            return softmax_by_channel(x)
        return x.softmax() if self.preserve_shape or x.ndim == 2 else softmax_by_sample(x)

    def loss_gradient(self, prediction: Tensor, label: Tensor, head: Tensor) -> Tensor:
        if label.shape == prediction.shape:
            grad = _scaled(prediction - label.astype(prediction.dtype, copy=False), self.grad_scale)
        else:
            grad = view_as(self._by_class(view_as(prediction, self._cube(prediction.shape)), label), prediction.shape)
        return grad * widened(densely(head)) if self.out_grad else grad

    def _by_class(self, prediction: Tensor, label: Tensor) -> Tensor:
        samples, classes, positions = prediction.shape
        label, alpha = view_as(label, (samples, 1, positions)), self.smooth_alpha
        share = alpha / (classes - 1) if classes > 1 else 0
        peaks = full(label.shape, 1 - alpha - share, label.ctx, prediction.dtype)
        is_counted = self.use_ignore or self.normalization == "valid"
        if is_counted:
            is_valid = label.astype(FLOAT64).trunc() != math.trunc(self.ignore_label)
            label = where(is_valid, label, zeros_of(label)) if self.use_ignore else label
        grad = prediction - _one_hot(peaks, label, classes, self.name)
        grad = grad - share if share else grad
        divisor = {"null": positions, "batch": samples * positions, "valid": 1}[self.normalization]
        scale = self.grad_scale / (divisor or 1)
        if not is_counted:
            return _scaled(grad, scale)
        weights = is_valid * scale if self.use_ignore else full((1,), scale, label.ctx, FLOAT64)
        weights = weights / _count(is_valid) if self.normalization == "valid" else weights
        return weighted(grad, weights.astype(grad.dtype, copy=False))


@builds("SoftmaxOutput", "Softmax")
def softmax_output(
    data: T = OMITTED,
    label: T = OMITTED,
    grad_scale: float = 1.0,
    ignore_label: float = -1.0,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: str = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0.0,
    **common: Unpack[Common],
) -> T:
    """Softmax, with the gradient of the cross-entropy: `grad_scale * (prediction - one_hot(label))`.

    The classes lie along all axes but the first, along axis 1 with `multi_output`, or along the last with
    `preserve_shape`. `use_ignore` zeroes the gradient where the label is `ignore_label`. `normalization` divides it
    by the `batch` size or by the number of other (`valid`) labels. `smooth_alpha` of the target is spread over the
    wrong classes, and `out_grad` multiplies by the head gradient. A label of the data's shape holds probabilities,
    and as in MXNet only `grad_scale` and `out_grad` apply to it. The backward pass refuses a label out of range,
    unless it is ignored or is the padding -1, whose target is all zeros.
    """
    op = _SoftmaxOutput(
        grad_scale=as_float(grad_scale, "grad_scale"),
        ignore_label=as_float(ignore_label, "ignore_label"),
        multi_output=as_bool(multi_output, "multi_output"),
        use_ignore=as_bool(use_ignore, "use_ignore"),
        preserve_shape=as_bool(preserve_shape, "preserve_shape"),
        normalization=as_choice(normalization, "normalization", _NORMALIZATIONS),
        out_grad=as_bool(out_grad, "out_grad"),
        smooth_alpha=as_float(smooth_alpha, "smooth_alpha"),
    )
    if not 0 <= op.smooth_alpha <= 1:
        raise InvalidArgument(f"SoftmaxOutput: smooth_alpha must be from 0 to 1, not {smooth_alpha}")
    if not math.isfinite(op.ignore_label):
        raise InvalidArgument(f"SoftmaxOutput: ignore_label must be finite, not {ignore_label}")
    return apply2(op, data, label, common)


class _LinearRegression(_OutputLayer):
    name = "LinearRegressionOutput"
    by_sign: ClassVar[bool] = False
    grad_scale: float

    def label_shape(self, data: Shape) -> Shape:
        return data[:1] if data[1:] == (1,) else data

    def loss_gradient(self, prediction: Tensor, label: Tensor, head: Tensor) -> Tensor:
        error = prediction - view_as(label.astype(prediction.dtype, copy=False), prediction.shape)
        slope = (error > 0) * 2 - 1 if self.by_sign else error
        return _scaled(slope, self.grad_scale / (math.prod(error.shape[1:]) or 1))


class _LogisticRegression(_LinearRegression):
    name = "LogisticRegressionOutput"

    def predict(self, x: Tensor) -> Tensor:
        return x.sigmoid()


class _AbsoluteRegression(_LinearRegression):
    name = "MAERegressionOutput"
    by_sign = True


@builds("LinearRegressionOutput")
def linear_regression_output(
    data: T = OMITTED, label: T = OMITTED, grad_scale: float = 1.0, **common: Unpack[Common]
) -> T:
    """The data, with the gradient `grad_scale * (data - label)` over the number of outputs in a sample."""
    return apply2(_LinearRegression(grad_scale=as_float(grad_scale, "grad_scale")), data, label, common)


@builds("LogisticRegressionOutput")
def logistic_regression_output(
    data: T = OMITTED, label: T = OMITTED, grad_scale: float = 1.0, **common: Unpack[Common]
) -> T:
    """The sigmoid, with the gradient `grad_scale * (sigmoid - label)` over the number of outputs in a sample."""
    return apply2(_LogisticRegression(grad_scale=as_float(grad_scale, "grad_scale")), data, label, common)


@builds("MAERegressionOutput")
def mae_regression_output(
    data: T = OMITTED, label: T = OMITTED, grad_scale: float = 1.0, **common: Unpack[Common]
) -> T:
    """The data, with the gradient `grad_scale` over the outputs in a sample, negative unless `data > label`."""
    return apply2(_AbsoluteRegression(grad_scale=as_float(grad_scale, "grad_scale")), data, label, common)


class _SVMOutput(_OutputLayer):
    name = "SVMOutput"
    margin: float
    regularization_coefficient: float
    use_linear: bool

    def label_shape(self, data: Shape) -> Shape:
        return data[:1]

    def loss_gradient(self, prediction: Tensor, label: Tensor, head: Tensor) -> Tensor:
        samples = prediction.shape[0]
        scores = view_as(prediction, (samples, math.prod(prediction.shape[1:])))
        twos = full((samples, 1), 2, scores.ctx, scores.dtype)
        signs = 1 - _one_hot(twos, view_as(label, (samples, 1)), scores.shape[1], self.name)
        shortfall = (signs * scores + self.margin).relu()
        grad = signs * (shortfall > 0 if self.use_linear else shortfall * 2)
        return view_as(_scaled(grad, self.regularization_coefficient), prediction.shape)


@builds("SVMOutput")
def svm_output(
    data: T = OMITTED,
    label: T = OMITTED,
    margin: float = 1.0,
    regularization_coefficient: float = 1.0,
    use_linear: bool = False,
    **common: Unpack[Common],
) -> T:
    """The data, with the gradient of a one-against-all hinge loss, which is squared unless `use_linear` is set."""
    op = _SVMOutput(
        margin=as_float(margin, "margin"),
        regularization_coefficient=as_float(regularization_coefficient, "regularization_coefficient"),
        use_linear=as_bool(use_linear, "use_linear"),
    )
    return apply2(op, data, label, common)


class _Loss(Identity):
    name = "make_loss"

    def output_names(self) -> tuple[str, ...]:
        return ("loss",)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        return [ones_of(x)]


@builds()
def make_loss(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The data, in its storage type, with a gradient of ones."""
    return apply1(_Loss(), data, common)


class _ScaledLoss(Identity):
    name = "MakeLoss"
    grad_scale: float
    valid_thresh: float
    normalization: str

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        if self.normalization == "valid":
            scale = self.grad_scale / _count(densely(x) > self.valid_thresh)
            return [stretch(view_as(scale.astype(x.dtype, copy=False), ()), x.shape)]
        samples = math.prod(x.shape[:1]) if self.normalization == "batch" else 1
        return [full(x.shape, self.grad_scale / (samples or 1), x.ctx, x.dtype)]


@builds("MakeLoss")
def scaled_loss(
    data: T = OMITTED,
    grad_scale: float = 1.0,
    valid_thresh: float = 0.0,
    normalization: str = "null",
    **common: Unpack[Common],
) -> T:
    """The data, with `grad_scale` as its gradient.

    `normalization` divides that by the `batch` size, or by the number of elements above `valid_thresh` (`valid`).
    """
    op = _ScaledLoss(
        grad_scale=as_float(grad_scale, "grad_scale"),
        valid_thresh=as_float(valid_thresh, "valid_thresh"),
        normalization=as_choice(normalization, "normalization", _NORMALIZATIONS),
    )
    return apply1(op, data, common)


class _SoftmaxCrossEntropy(Op):
    name = "softmax_cross_entropy"
    float_only = True
    input_names = ("data", "label")
    free_inputs = follows_data = (1,)

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if inputs[0]:
            inputs[1] = unify(inputs[1], inputs[0][:1])

    def expand(self, x: Tensor, label: Tensor) -> Tensor:
        if x.ndim != 2:
            raise InvalidArgument(f"the data must have the shape (samples, classes), not {x.shape}")
        expect_shape(label._spec, x.shape[:1], "the label")
        pick = GatherAlong(axis=1, mode="raise", caller=self.name)
        likelihoods = apply2(pick, widened(x).log_softmax(), view_as(label, (x.shape[0], 1)))
        return -likelihoods.sum().astype(x.dtype, copy=False)


@builds()
def softmax_cross_entropy(data: T = OMITTED, label: T = OMITTED, **common: Unpack[Common]) -> T:
    """The sum over the rows of `-log(softmax(row)[label])`. Unlike an output layer, it has its ordinary gradient."""
    return apply2(_SoftmaxCrossEntropy(), data, label, common)
