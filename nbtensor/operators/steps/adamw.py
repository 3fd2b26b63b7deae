"""AdamW steps. A `rescale_grad` that is 0, infinite or NaN skips the step, which is how programs handle an overflow."""

from collections.abc import Sequence
from typing import Any, Unpack

from nbtensor.core.arguments import FLOAT32, FLOAT64
from nbtensor.core.array import Array, T, Tensor, Value
from nbtensor.core.op import OMITTED, OPERATORS, Common, builds
from nbtensor.operators.shape.creation import full
from nbtensor.operators.steps.grouped import (
    MASTER,
    GroupedStep,
    Layout,
    apply_grouped,
    for_each_weight,
    interleaved,
    limit,
)
from nbtensor_ops import update_rules

_PLAIN = Layout(("weight", "grad", "mean", "var"), ("rescale_grad",))
_WITH_MASTER = Layout((*_PLAIN.each, MASTER), _PLAIN.shared)
_LAYOUTS = {
    **dict.fromkeys(("_adamw_update", "_multi_adamw_update"), _PLAIN),
    **dict.fromkeys(("_mp_adamw_update", "_multi_mp_adamw_update"), _WITH_MASTER),
}
OPERATORS.update(dict.fromkeys(_LAYOUTS, GroupedStep))


def _adamw(name: str, arrays: list[Any], rescale_grad: Any, common: Any, **options: Any) -> Any:
    if rescale_grad is not None and not isinstance(rescale_grad, Value):
        place = (arrays[0].ctx, FLOAT64) if isinstance(arrays[0], Array) else (None, FLOAT32)
        rescale_grad = full((1,), rescale_grad, *place)
    layout = _LAYOUTS[name]
    if "lr" in options:
        settings = [(options["lr"], options["wd"], options["eta"])]
    else:
        count = len(arrays) // len(layout.each)
        lists = [for_each_weight(name, what, options[what], count) for what in ("lrs", "wds", "etas")]
        settings = list(zip(*lists, strict=True))
    own = limit(options["clip_gradient"]), 1 - options["beta1"], 1 - options["beta2"], options["epsilon"]
    hypers = [(eta, wd, 1.0, *own, lr) for lr, wd, eta in settings]
    return apply_grouped(
        GroupedStep, name, update_rules.adamw, layout, [*arrays, rescale_grad], hypers, options, common
    )


@builds("_adamw_update")
def adamw_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mean: T = OMITTED,
    var: T = OMITTED,
    rescale_grad: T | float = OMITTED,
    lr: float = OMITTED,
    eta: float = OMITTED,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    wd: float = 0.0,
    clip_gradient: float = -1.0,
    **common: Unpack[Common],
) -> T:
    """`w -= eta * (lr * mean / (sqrt(var) + epsilon) + wd * w)`, after `mean` and `var` have taken in the gradient."""
    return _adamw(
        "_adamw_update", [weight, grad, mean, var], rescale_grad, common,
        lr=lr, eta=eta, beta1=beta1, beta2=beta2, epsilon=epsilon, wd=wd, clip_gradient=clip_gradient,
    )  # fmt: skip


@builds("_mp_adamw_update")
def mp_adamw_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mean: T = OMITTED,
    var: T = OMITTED,
    weight32: T = OMITTED,
    rescale_grad: T | float = OMITTED,
    lr: float = OMITTED,
    eta: float = OMITTED,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    wd: float = 0.0,
    clip_gradient: float = -1.0,
    **common: Unpack[Common],
) -> T:
    """`adamw_update` of the float32 `weight32`, in place. The result is that in the dtype of `weight`."""
    return _adamw(
        "_mp_adamw_update", [weight, grad, mean, var, weight32], rescale_grad, common,
        lr=lr, eta=eta, beta1=beta1, beta2=beta2, epsilon=epsilon, wd=wd, clip_gradient=clip_gradient,
    )  # fmt: skip


def multi_adamw_update(
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    mean: Sequence[Tensor],
    var: Sequence[Tensor],
    rescale_grad: Tensor | float,
    lrs: Sequence[float],
    wds: Sequence[float],
    etas: Sequence[float],
    out: Sequence[Tensor] | None = None,
    name: str | None = None,
    size: int = 0,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    clip_gradient: float = -1.0,
) -> Any:
    """`adamw_update` of each of the `weights`, with its own `lr`, `wd` and `eta`."""
    arrays = interleaved("multi_adamw_update", size, weights=weights, grads=grads, mean=mean, var=var)
    return _adamw(
        "_multi_adamw_update", arrays, rescale_grad, {"out": out},
        lrs=lrs, wds=wds, etas=etas, beta1=beta1, beta2=beta2, epsilon=epsilon, clip_gradient=clip_gradient,
    )  # fmt: skip


def multi_mp_adamw_update(
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    mean: Sequence[Tensor],
    var: Sequence[Tensor],
    weights32: Sequence[Tensor],
    rescale_grad: Tensor | float,
    lrs: Sequence[float],
    wds: Sequence[float],
    etas: Sequence[float],
    out: Sequence[Tensor] | None = None,
    name: str | None = None,
    size: int = 0,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    clip_gradient: float = -1.0,
) -> Any:
    """`mp_adamw_update` of each of the `weights`, with its own `lr`, `wd` and `eta`."""
    arrays = interleaved(
        "multi_mp_adamw_update", size, weights=weights, grads=grads, mean=mean, var=var, weights32=weights32
    )
    return _adamw(
        "_multi_mp_adamw_update", arrays, rescale_grad, {"out": out},
        lrs=lrs, wds=wds, etas=etas, beta1=beta1, beta2=beta2, epsilon=epsilon, clip_gradient=clip_gradient,
    )  # fmt: skip
