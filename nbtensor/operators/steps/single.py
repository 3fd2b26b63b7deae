"""The steps of FTML and Signum. Like those of `updates`, they take weights and gradients in any storage."""

import math
from typing import Any, Unpack

from nbtensor.core.arguments import as_float, as_int
from nbtensor.core.array import T
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import BUILDERS, OMITTED, OPERATORS, Common, builds
from nbtensor.operators.updates import Update, apply_step
from nbtensor_ops import update_rules


def bias_corrections(name: str, beta1: float, beta2: float, t: Any) -> tuple[float, float]:
    """How much of its true size a moving mean has after `t` steps from zero, and how much a root mean square."""
    steps = as_int(t, f"the step number of {name}")
    if steps < 1 or not all(0 <= as_float(beta, f"each beta of {name}") < 1 for beta in (beta1, beta2)):
        raise InvalidArgument(f"{name}: steps count from 1 and betas are in [0, 1), but got step {t}, {beta1}, {beta2}")
    return 1 - beta1**steps, math.sqrt(1 - beta2**steps)


@builds("ftml_update")
def ftml_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    d: T = OMITTED,
    v: T = OMITTED,
    z: T = OMITTED,
    lr: float = OMITTED,
    beta1: float = 0.6,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    t: int = OMITTED,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_grad: float = -1.0,
    **common: Unpack[Common],
) -> T:
    """Step number `t`, counted from 1, of Follow the Moving Leader."""
    first, second = bias_corrections("ftml_update", beta1, beta2, t)
    inputs = {"weight": weight, "grad": grad, "d": d, "v": v, "z": z}
    options = {"lr": lr, "beta1": beta1, "beta2": beta2, "epsilon": epsilon, "t": t}
    shared, own = (wd, rescale_grad, clip_grad, False), [1 - beta1, 1 - beta2, epsilon * second]
    return apply_step("ftml_update", update_rules.ftml, inputs, options, shared, own, common, second / first)


@builds("signsgd_update")
def signsgd_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    lr: float = OMITTED,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    **common: Unpack[Common],
) -> T:
    """`w -= lr * (sign(g) + wd * w)`."""
    inputs, shared = {"weight": weight, "grad": grad}, (wd, rescale_grad, clip_gradient, False)
    return apply_step("signsgd_update", update_rules.sign_sgd, inputs, {"lr": lr}, shared, [], common)


@builds("signum_update")
def signum_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mom: T = OMITTED,
    lr: float = OMITTED,
    momentum: float = 0.0,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    wd_lh: float = 0.0,
    **common: Unpack[Common],
) -> T:
    """`mom = momentum * mom - (1 - momentum) * (g + wd * w)`; `w += lr * (sign(mom) - wd_lh * w)`."""
    inputs = {"weight": weight, "grad": grad, "mom": mom}
    options = {"lr": lr, "momentum": momentum, "wd_lh": wd_lh}
    shared = wd, rescale_grad, clip_gradient, False
    return apply_step("signum_update", update_rules.signum, inputs, options, shared, [1 - momentum, wd_lh], common)


OPERATORS.update({name: Update for name, builder in BUILDERS.items() if builder.__module__ == __name__})
