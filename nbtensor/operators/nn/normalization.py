"""BatchNorm, and the normalisations that keep no statistics."""

import math
from typing import Any, ClassVar, Unpack

from nbtensor.core.arguments import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
    Shape,
    as_bool,
    as_choice,
    as_float,
    as_int,
    resolve_axis,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import Scope, local
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, computing_dtype, expect_shape, one_dtype, require_float
from nbtensor.operators.elementwise.pointwise import SameShape, unify
from nbtensor.operators.nn.channels import Rescale, Standardise
from nbtensor.operators.nn.row_norms import StandardiseRows
from nbtensor.operators.reductions.lengths import lengths_of
from nbtensor.operators.reductions.shortcuts import Shortened, apply_shortened
from nbtensor.operators.shape.reshaping import move_axis, view_as
from nbtensor.operators.vision.pooling import window_sums
from nbtensor.operators.vision.sliding import as_count, widened
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.layout import around
from nbtensor_ops.windows import Window


def _as_eps(value: Any, name: str) -> float:
    if not as_float(value, f"{name}: eps") >= 0:
        raise InvalidArgument(f"{name}: eps must not be negative, but is {value}")
    return float(value)


class _Normalisation(Shortened):
    """The data, followed by parameters that all have one length."""

    input_names: ClassVar[tuple[str, ...]] = ("data", "gamma", "beta")
    statistics: ClassVar[tuple[str, ...]] = ("mean", "std")
    eps: float
    output_mean_var: bool = False

    def output_names(self) -> tuple[str, ...]:
        return ("output", *self.statistics) if self.output_mean_var else ("output",)

    def parameter_length(self, shape: Shape) -> int:
        """The length of each parameter. Raises if data cannot have this shape."""
        raise NotImplementedError

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data = inputs[0] = outputs[0] = unify(inputs[0], outputs[0])
        inputs[1:] = [unify(*inputs[1:], (self.parameter_length(data) if data else 0,))] * len(inputs[1:])

    def infer_dtype(self, x: DType, *parameters: DType) -> DType | list[DType]:
        dtypes = require_float(x), *parameters
        one_dtype([*map(computing_dtype, dtypes)] if x == FLOAT16 else dtypes)  # float16 data takes float32 ones too
        return x

    def on_data(self, shape: Shape) -> Op | None:
        """The primitive that gives the output for data of this shape, if one does so by itself."""
        raise NotImplementedError

    def primitive(self, x: Spec, *parameters: Spec) -> Op | None:
        fits = {parameter.shape for parameter in parameters} == {(self.parameter_length(x.shape),)}
        return self.on_data(x.shape) if fits and not self.output_mean_var else None

    def parameters(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        """The checked parameters in the dtype to compute in."""
        shape = (self.parameter_length(x.shape),)
        for name, parameter in zip(self.input_names[1:], parameters, strict=False):
            expect_shape(parameter._spec, shape, f"for data of shape {x.shape}, {name}")
        return [*map(widened, parameters)]

    def results(self, x: Tensor, out: Tensor, mean: Tensor, spread: Tensor, shape: Shape) -> list[Tensor]:
        """`out`, and if asked for the mean and standard deviation in `shape`, all in the dtype of `x`."""
        statistics = (mean, spread) if self.output_mean_var else ()
        return [part.astype(x.dtype, copy=False) for part in (out, *[view_as(each, shape) for each in statistics])]


class Overwrite(Op):
    """Writes the second input to the first."""

    name = "_overwrite"
    writes = (0,)
    float_only = True

    def infer_shape(self, target: Spec, values: Spec) -> Shape:
        return (0,)

    @kernel()
    def dense(self, plan: Plan, target: Buffer, values: Buffer) -> Buffer:
        plan.backend.assign(target, values)
        return plan.backend.empty(plan.shape, plan.dtype)


class _Blend(Overwrite):
    """Moves the first input towards the second, which may be wider. It keeps the share `kept` of its value."""

    name = "_blend"
    free_inputs = (1,)
    kept: float

    @kernel(prepares=True)
    def blend(self, plan: Plan, old: Spec, new: Spec) -> Any:
        backend, dtype = plan.backend, new.dtype
        scale = backend.prepare_binary(formulas.multiply, new.shape, (), dtype)
        add = backend.prepare_binary(formulas.add, new.shape, new.shape, dtype)
        kept, taken = backend.scalar(self.kept, dtype), backend.scalar(1 - self.kept, dtype)

        def run(target: Buffer, values: Buffer) -> Buffer:
            blend = add(
                scale(target if old.dtype == dtype else backend.cast(target, dtype), kept), scale(values, taken)
            )
            backend.assign(target, blend if old.dtype == dtype else backend.cast(blend, old.dtype))
            return backend.empty(plan.shape, plan.dtype)

        return run


class BatchNorm(_Normalisation):
    """See `batch_norm`."""

    name = "BatchNorm"
    input_names = ("data", "gamma", "beta", "moving_mean", "moving_var")
    statistics = ("mean", "var")
    writes = (3, 4)
    free_inputs: ClassVar[tuple[int, ...]] = (1, 2, 3, 4)
    momentum: float
    fix_gamma: bool
    use_global_stats: bool
    axis: int = 1
    training: bool = False

    def parameter_length(self, shape: Shape) -> int:
        return shape[resolve_axis(self.axis, len(shape))]

    def infer_dtype(self, x: DType, *parameters: DType) -> list[DType]:
        super().infer_dtype(x, *parameters)
        return [x, computing_dtype(x), computing_dtype(x)]

    def complete_dtypes(self, inputs: list[DType | None]) -> None:
        if inputs[0] is not None:
            inputs[1:] = [dtype or computing_dtype(inputs[0]) for dtype in inputs[1:]]

    def on_data(self, shape: Shape) -> Op | None:
        """For a call that is neither in training nor recorded."""
        return (
            None if self.fix_gamma else Rescale(cube=around(shape, resolve_axis(self.axis, len(shape))), eps=self.eps)
        )

    def expand(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        data, (gamma, beta, moving_mean, moving_var) = widened(x), self.parameters(x, *parameters)
        cube = around(x.shape, resolve_axis(self.axis, x.ndim))
        if self.fix_gamma:
            gamma = gamma.ones_like()
            with Scope(False, None):
                apply2(Overwrite(), parameters[0], gamma.astype(parameters[0].dtype, copy=False))
        if self.training and not self.use_global_stats:
            if not cube[0] * cube[2]:
                raise InvalidArgument(f"cannot take statistics of empty data, of shape {x.shape}")
            out, mean, variance, inverse, _ = apply(
                cached_op(Standardise, cube=cube, eps=self.eps), (data, gamma, beta)
            )
            with Scope(False, None):
                for target, new in zip(parameters[2:], (mean, variance), strict=True):
                    apply2(cached_op(_Blend, kept=self.momentum), target, new)
        else:
            mean, variance = moving_mean, moving_var
            if local.mode.recording:  # so that a later training pass leaves this one's gradient intact
                gamma, mean, variance = gamma if self.fix_gamma else gamma.copy(), mean.copy(), variance.copy()
            out = apply(cached_op(Rescale, cube=cube, eps=self.eps), (data, gamma, beta, mean, variance))
            inverse = (variance + self.eps).rsqrt() if self.output_mean_var else variance
        out = out.astype(x.dtype, copy=False)
        return [out, mean, self._spread(variance, inverse)] if self.output_mean_var else [out]

    def _spread(self, variance: Tensor, inverse: Tensor) -> Tensor:
        return inverse


class _BatchNormV1(BatchNorm):
    name = "BatchNorm_v1"
    unsaved = ("axis",)
    free_inputs = ()

    def _spread(self, variance: Tensor, inverse: Tensor) -> Tensor:
        return variance

    complete_dtypes = Op.complete_dtypes  # as in MXNet, its parameters are float16 beside float16 data


def refuse_calibration(name: str, min_calib_range: float | None, max_calib_range: float | None) -> None:
    """Raise if either range is given to the operator `name`."""
    if min_calib_range is not None or max_calib_range is not None:
        raise InvalidArgument(f"{name}: min_calib_range and max_calib_range belong to quantization, which is absent")


def batch_settings(name: str, eps: float, momentum: float, **flags: bool) -> dict[str, Any]:
    """The checked fields of a `BatchNorm`, for the operator `name`."""
    if not 0 <= as_float(momentum, f"{name}: momentum") <= 1:
        raise InvalidArgument(f"{name}: momentum must be from 0 to 1, not {momentum}")
    checked = {key: as_bool(flag, f"{name}: {key}") for key, flag in flags.items()}
    return {"eps": _as_eps(eps, name), "momentum": float(momentum), **checked}


@builds("BatchNorm", "CuDNNBatchNorm")
def batch_norm(
    data: T = OMITTED,
    gamma: T = OMITTED,
    beta: T = OMITTED,
    moving_mean: T = OMITTED,
    moving_var: T = OMITTED,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    cudnn_off: bool = False,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    **common: Unpack[Common],
) -> Any:
    """`(data - mean) / sqrt(variance + eps) * gamma + beta` for each channel along `axis`.

    In training, unless `use_global_stats` is set, the statistics are the batch's, and the moving ones
    keep `momentum` of their value and take the rest from those. Otherwise they are the moving ones.
    `fix_gamma` overwrites `gamma` with ones. `output_mean_var` adds the mean and `1 / sqrt(variance + eps)`
    as outputs. float16 data may have float32 parameters. `cudnn_off` is a tuning hint, and unused.
    """
    refuse_calibration("BatchNorm", min_calib_range, max_calib_range)
    flags = {"fix_gamma": fix_gamma, "use_global_stats": use_global_stats, "output_mean_var": output_mean_var}
    settings = batch_settings("BatchNorm", eps, momentum, **flags)
    op = cached_op(BatchNorm, axis=as_int(axis, "BatchNorm: axis"), **settings)
    run = apply if local.mode.training or local.mode.recording else apply_shortened
    return run(op, (data, gamma, beta, moving_mean, moving_var), common)


@builds("BatchNorm_v1")
def batch_norm_v1(
    data: T = OMITTED,
    gamma: T = OMITTED,
    beta: T = OMITTED,
    moving_mean: T = OMITTED,
    moving_var: T = OMITTED,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    **common: Unpack[Common],
) -> Any:
    """The `BatchNorm` of old graphs: the channels are axis 1, and the third output is the variance itself."""
    flags = {"fix_gamma": fix_gamma, "use_global_stats": use_global_stats, "output_mean_var": output_mean_var}
    op = _BatchNormV1(**batch_settings("BatchNorm_v1", eps, momentum, **flags))
    return apply(op, (data, gamma, beta, moving_mean, moving_var), common)


class _LayerNorm(_Normalisation):
    name = "LayerNorm"
    axis: int

    def parameter_length(self, shape: Shape) -> int:
        return shape[resolve_axis(self.axis, len(shape))]

    def _on_rows(self, shape: Shape) -> Op:
        return cached_op(StandardiseRows, matrix=(math.prod(shape[:-1]), shape[-1]), by_row=False, eps=self.eps)

    def on_data(self, shape: Shape) -> Op | None:
        return self._on_rows(shape) if resolve_axis(self.axis, len(shape)) == len(shape) - 1 else None

    def expand(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        gamma, beta = self.parameters(x, *parameters)
        axis, last = resolve_axis(self.axis, x.ndim), x.ndim - 1
        rows = x if axis == last else move_axis(x, axis, last)
        out, mean, spread = apply(self._on_rows(rows.shape), (rows, gamma, beta))
        out = out if axis == last else move_axis(out, last, axis)
        return self.results(x, out, mean, spread, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))


@builds("LayerNorm")
def layer_norm(
    data: T = OMITTED,
    gamma: T = OMITTED,
    beta: T = OMITTED,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
    **common: Unpack[Common],
) -> Any:
    """Standardise along `axis`, then scale by `gamma` and shift by `beta` along it.

    `output_mean_var` adds the mean and `sqrt(variance + eps)` as outputs.
    """
    op = cached_op(
        _LayerNorm,
        axis=as_int(axis, "LayerNorm: axis"),
        eps=_as_eps(eps, "LayerNorm"),
        output_mean_var=as_bool(output_mean_var, "LayerNorm: output_mean_var"),
    )
    return apply_shortened(op, (data, gamma, beta), common)


def _check_spatial(shape: Shape) -> None:
    if len(shape) < 3:
        raise InvalidArgument(f"needs data with a batch axis, a channel axis and at least one more, not shape {shape}")


class _InstanceNorm(_Normalisation):
    name = "InstanceNorm"
    unsaved: ClassVar[tuple[str, ...]] = ("output_mean_var",)

    def parameter_length(self, shape: Shape) -> int:
        _check_spatial(shape)
        return shape[1]

    def on_data(self, shape: Shape) -> Op:
        groups = self.parameter_length(shape)
        matrix = shape[0] * groups, math.prod(shape[1:]) // (groups or 1)
        return cached_op(StandardiseRows, matrix=matrix, by_row=True, eps=self.eps)

    def expand(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        gamma, beta = self.parameters(x, *parameters)
        out, mean, spread = apply(self.on_data(x.shape), (x, gamma, beta))
        return self.results(x, out, mean, spread, (x.shape[0], gamma.shape[0]))


@builds("InstanceNorm")
def instance_norm(
    data: T = OMITTED, gamma: T = OMITTED, beta: T = OMITTED, eps: float = 1e-3, **common: Unpack[Common]
) -> T:
    """Standardise each channel of each sample, then scale by the channel's `gamma` and shift by its `beta`."""
    return apply_shortened(cached_op(_InstanceNorm, eps=_as_eps(eps, "InstanceNorm")), (data, gamma, beta), common)


class _GroupNorm(_InstanceNorm):
    name = "GroupNorm"
    unsaved = ()
    num_groups: int

    def parameter_length(self, shape: Shape) -> int:
        if super().parameter_length(shape) % self.num_groups:
            raise InvalidArgument(f"num_groups {self.num_groups} must divide the data's {shape[1]} channels")
        return self.num_groups


@builds("GroupNorm")
def group_norm(
    data: T = OMITTED,
    gamma: T = OMITTED,
    beta: T = OMITTED,
    num_groups: int = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
    **common: Unpack[Common],
) -> Any:
    """Standardise each group of channels of each sample. `gamma` and `beta` have one number for each group.

    `output_mean_var` adds the mean and `sqrt(variance + eps)` as outputs.
    """
    op = cached_op(
        _GroupNorm,
        num_groups=as_count(num_groups, "GroupNorm: num_groups"),
        eps=_as_eps(eps, "GroupNorm"),
        output_mean_var=as_bool(output_mean_var, "GroupNorm: output_mean_var"),
    )
    return apply_shortened(op, (data, gamma, beta), common)


class _LocalResponse(SameShape):
    name = "LRN"
    float_only = True
    alpha: float
    beta: float
    knorm: float
    nsize: int

    def expand(self, x: Tensor) -> Tensor:
        _check_spatial(x.shape)
        dtype, data = x._spec.dtype, x.astype(FLOAT32 if x.dtype == FLOAT16 else FLOAT64, copy=False)  # for the squares
        if not x.size:
            return x
        batch, *size = around(x.shape, 1)
        across_channels = Window((self.nsize, 1), (1, 1), (1, 1), (self.nsize // 2, 0))
        squares = view_as(data.square(), (batch, 1, *size))
        base = (
            view_as(window_sums(squares, across_channels, tuple(size), self.alpha / self.nsize), x.shape) + self.knorm
        )
        # Square roots are far cheaper than a power, and nearly every network keeps the default.
        factor = (base * base.sqrt()).rsqrt() if self.beta == 0.75 else base**-self.beta
        return (data * factor).astype(dtype, copy=False)


@builds("LRN")
def lrn(
    data: T = OMITTED,
    alpha: float = 1e-4,
    beta: float = 0.75,
    knorm: float = 2.0,
    nsize: int = OMITTED,
    **common: Unpack[Common],
) -> T:
    """`data / (knorm + alpha / nsize * s) ** beta`, where `s` sums the squares of the `nsize` nearest channels."""
    if as_count(nsize, "LRN: nsize") % 2 == 0:
        raise InvalidArgument(f"LRN: nsize must be odd, so that the window has a centre, not {nsize}")
    numbers = {"alpha": alpha, "beta": beta, "knorm": knorm}
    op = _LocalResponse(nsize=int(nsize), **{key: as_float(value, f"LRN: {key}") for key, value in numbers.items()})
    return apply1(op, data, common)


class _L2Normalization(SameShape):
    name = "L2Normalization"
    float_only = True
    eps: float
    mode: str

    def expand(self, x: Tensor) -> Tensor:
        first = 2 if self.mode == "spatial" else 1
        if x.ndim <= first:
            raise InvalidArgument(f"mode {self.mode!r} needs data with more than {first} axes, not shape {x.shape}")
        dtype, data = x._spec.dtype, widened(x)
        axes = (1,) if self.mode == "channel" else tuple(range(first, x.ndim))
        return (data / lengths_of(data, axes, True, data._spec.dtype, self.eps)).astype(dtype, copy=False)


@builds("L2Normalization")
def l2_normalization(data: T = OMITTED, eps: float = 1e-10, mode: str = "instance", **common: Unpack[Common]) -> T:
    """`data / sqrt(sum(data ** 2) + eps)`, summed over each `instance`, along the `channel` axis, or `spatial`ly."""
    mode = as_choice(mode, "L2Normalization: mode", ("instance", "channel", "spatial"))
    return apply1(_L2Normalization(eps=_as_eps(eps, "L2Normalization"), mode=mode), data, common)
