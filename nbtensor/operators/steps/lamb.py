"""LAMB steps: in two phases, between which the caller takes norms, or whole."""

from collections.abc import Sequence
from typing import Any, Unpack

from nbtensor.core import storage
from nbtensor.core.arguments import DType, Shape, as_bool
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, OPERATORS, Common, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, Spec
from nbtensor.operators.steps.grouped import (
    MASTER,
    Group,
    GroupedStep,
    Hyper,
    Layout,
    apply_grouped,
    for_each_weight,
    interleaved,
    limit,
)
from nbtensor.operators.steps.single import bias_corrections
from nbtensor.operators.update_pieces import dense_pieces, lamb_lengths, trust_ratio
from nbtensor_ops import update_rules
from nbtensor_ops.backend import Buffer
from nbtensor_ops.update_rules import HYPERPARAMETERS

_WITH_MOMENTS, _WITH_NORMS = ("weight", "grad", "mean", "var"), ("weight", "g", "r1", "r2")


class _Direction(GroupedStep):
    """Updates the moments, and gives the direction of the step rather than a weight."""

    gives_weights = False

    def _written(self) -> list[int]:
        return self._states

    def infer_shape(self, *inputs: Spec) -> list[Shape]:
        if inputs[0].stype == CSR:
            raise InvalidArgument("the direction is dense, so the weight cannot be csr")
        return super().infer_shape(*inputs)

    def infer_dtype(self, *inputs: DType) -> list[DType]:
        super().infer_dtype(*inputs)
        return [self._groups(inputs)[0].tables[0]]

    @kernel(ANY, ...)
    def direction(self, plan: Plan, *arguments: Any) -> list[Buffer]:
        backend, ((_, wd, *rest),) = plan.backend, arguments[-1]
        group = self._in_float32(backend, self._groups(arguments[:-1])[0])
        # A step from zero at the rate -1 ends at the direction, and a step of SGD along the weight adds the decay.
        direction = backend.zeros(plan.shape, plan.dtype)
        self._apply_rule(backend, group.grad, [direction, *group.states], (-1.0, 0.0, *rest))
        if wd:
            weight = storage.as_dense(backend, group.tables[0])
            backend.update(update_rules.sgd, None, weight, direction, (), (-wd, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0))
        return [direction]


class _Trusting(GroupedStep):
    """Scales the rate by the trust ratio. The bounds on the weight's norm follow the hyperparameters."""

    def _completed(self, backend: Backend, group: Group, hyper: Hyper) -> Hyper:
        own, bounds = hyper[:HYPERPARAMETERS], hyper[HYPERPARAMETERS:]
        if group.numbers:
            size, length = (backend.to_host(group.numbers[role]).item() for role in ("r1", "r2"))
        else:
            size, length = lamb_lengths(backend, dense_pieces(backend, group.grad, group.tables, False), own)
        return own[0] * trust_ratio(size, length, *bounds), *own[1:]


OPERATORS.update(dict.fromkeys(("lamb_update_phase1", "mp_lamb_update_phase1"), _Direction))
OPERATORS.update(dict.fromkeys(("lamb_update_phase2", "mp_lamb_update_phase2"), _Trusting))
OPERATORS.update(dict.fromkeys(("_multi_lamb_update", "_multi_mp_lamb_update"), _Trusting))


def _layout(name: str, roles: tuple[str, ...]) -> Layout:
    return Layout((*roles, MASTER) if "mp_lamb" in name else roles)


def _own_numbers(name: str, t: Any, options: dict[str, Any]) -> tuple[float, ...]:
    """The hyperparameters of the rule `adamw` after the rate and the decay."""
    beta1, beta2 = options["beta1"], options["beta2"]
    is_corrected = as_bool(options["bias_correction"], "bias_correction")
    first, second = bias_corrections(name, beta1, beta2, t) if is_corrected else (1.0, 1.0)
    shared = options["rescale_grad"], limit(options["clip_gradient"])
    return *shared, 1 - beta1, 1 - beta2, options["epsilon"] * second, second / first


def _phase1(name: str, inputs: list[Any], common: Any, **options: Any) -> Any:
    hyper, layout = (0.0, options["wd"], *_own_numbers(name, options["t"], options)), _layout(name, _WITH_MOMENTS)
    return apply_grouped(_Direction, name, update_rules.adamw, layout, inputs, [hyper], options, common)


def _phase2(name: str, inputs: list[Any], common: Any, **options: Any) -> Any:
    hyper = options["lr"], 0, 1, 0, 0, 0, 0, 0, limit(options["lower_bound"]), limit(options["upper_bound"])
    return apply_grouped(
        _Trusting, name, update_rules.sgd, _layout(name, _WITH_NORMS), inputs, [hyper], options, common
    )


def _whole(name: str, inputs: list[Any], out: Sequence[Tensor] | None, **options: Any) -> Any:
    layout, bounds = _layout(name, _WITH_MOMENTS), (limit(options["lower_bound"]), limit(options["upper_bound"]))
    count = len(inputs) // len(layout.each)
    lists = [for_each_weight(name, what, options[what], count) for what in ("lrs", "wds", "step_count")]
    hypers = [(lr, wd, *_own_numbers(name, t, options), *bounds) for lr, wd, t in zip(*lists, strict=True)]
    return apply_grouped(_Trusting, name, update_rules.adamw, layout, inputs, hypers, options, {"out": out})


@builds("lamb_update_phase1")
def lamb_update_phase1(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mean: T = OMITTED,
    var: T = OMITTED,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-06,
    t: int = OMITTED,
    bias_correction: bool = True,
    wd: float = OMITTED,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    **common: Unpack[Common],
) -> T:
    """The direction `mean / (sqrt(var) + epsilon) + wd * w` of step `t`, after `mean` and `var` have been updated."""
    return _phase1(
        "lamb_update_phase1", [weight, grad, mean, var], common,
        beta1=beta1, beta2=beta2, epsilon=epsilon, t=t, bias_correction=bias_correction,
        wd=wd, rescale_grad=rescale_grad, clip_gradient=clip_gradient,
    )  # fmt: skip


@builds("mp_lamb_update_phase1")
def mp_lamb_update_phase1(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mean: T = OMITTED,
    var: T = OMITTED,
    weight32: T = OMITTED,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-06,
    t: int = OMITTED,
    bias_correction: bool = True,
    wd: float = OMITTED,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    **common: Unpack[Common],
) -> T:
    """`lamb_update_phase1` in float32, for the master copy `weight32`."""
    return _phase1(
        "mp_lamb_update_phase1", [weight, grad, mean, var, weight32], common,
        beta1=beta1, beta2=beta2, epsilon=epsilon, t=t, bias_correction=bias_correction,
        wd=wd, rescale_grad=rescale_grad, clip_gradient=clip_gradient,
    )  # fmt: skip


@builds("lamb_update_phase2")
def lamb_update_phase2(
    weight: T = OMITTED,
    g: T = OMITTED,
    r1: T = OMITTED,
    r2: T = OMITTED,
    lr: float = OMITTED,
    lower_bound: float = -1.0,
    upper_bound: float = -1.0,
    **common: Unpack[Common],
) -> T:
    """`w -= lr * r1 / r2 * g`, where the norm `r1` is held between the bounds. The ratio is 1 if either norm is 0."""
    inputs = [weight, g, r1, r2]
    return _phase2("lamb_update_phase2", inputs, common, lr=lr, lower_bound=lower_bound, upper_bound=upper_bound)


@builds("mp_lamb_update_phase2")
def mp_lamb_update_phase2(
    weight: T = OMITTED,
    g: T = OMITTED,
    r1: T = OMITTED,
    r2: T = OMITTED,
    weight32: T = OMITTED,
    lr: float = OMITTED,
    lower_bound: float = -1.0,
    upper_bound: float = -1.0,
    **common: Unpack[Common],
) -> T:
    """`lamb_update_phase2` of the float32 `weight32`, in place. The result is that in the dtype of `weight`."""
    inputs = [weight, g, r1, r2, weight32]
    return _phase2("mp_lamb_update_phase2", inputs, common, lr=lr, lower_bound=lower_bound, upper_bound=upper_bound)


def multi_lamb_update(
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    mean: Sequence[Tensor],
    var: Sequence[Tensor],
    step_count: Sequence[int],
    lrs: Sequence[float],
    wds: Sequence[float],
    out: Sequence[Tensor] | None = None,
    num_tensors: int = 0,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-06,
    bias_correction: bool = True,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lower_bound: float = -1.0,
    upper_bound: float = -1.0,
) -> Any:
    """Both phases of `lamb_update` for each of the `weights`, with its own step number, rate and decay."""
    inputs = interleaved("multi_lamb_update", num_tensors, weights=weights, grads=grads, mean=mean, var=var)
    return _whole(
        "_multi_lamb_update", inputs, out,
        step_count=step_count, lrs=lrs, wds=wds, beta1=beta1, beta2=beta2, epsilon=epsilon,
        bias_correction=bias_correction, rescale_grad=rescale_grad, clip_gradient=clip_gradient,
        lower_bound=lower_bound, upper_bound=upper_bound,
    )  # fmt: skip


def multi_mp_lamb_update(
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    mean: Sequence[Tensor],
    var: Sequence[Tensor],
    weights32: Sequence[Tensor],
    step_count: Sequence[int],
    lrs: Sequence[float],
    wds: Sequence[float],
    out: Sequence[Tensor] | None = None,
    num_tensors: int = 0,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-06,
    bias_correction: bool = True,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lower_bound: float = -1.0,
    upper_bound: float = -1.0,
) -> Any:
    """Both phases of `mp_lamb_update` for each of the `weights`, with its own step number, rate and decay."""
    inputs = interleaved(
        "multi_mp_lamb_update", num_tensors, weights=weights, grads=grads, mean=mean, var=var, weights32=weights32
    )
    return _whole(
        "_multi_mp_lamb_update", inputs, out,
        step_count=step_count, lrs=lrs, wds=wds, beta1=beta1, beta2=beta2, epsilon=epsilon,
        bias_correction=bias_correction, rescale_grad=rescale_grad, clip_gradient=clip_gradient,
        lower_bound=lower_bound, upper_bound=upper_bound,
    )  # fmt: skip
