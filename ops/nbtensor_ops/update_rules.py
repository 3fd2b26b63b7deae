"""Optimizer rules for one element, compiled for every device.

A rule maps the weight, the gradient, three states and the hyperparameters to the new weight and
states; it passes on the states that it does not use. `h` is `(lr, wd, rescale, clip, a, b, c, d)`,
where a `clip` of 0 or less means none and each rule names the rest. The states of a float16 or bfloat16
weight are float32, since neither can hold a long average of the squares of ordinary gradients.
"""

from collections.abc import Sequence
from typing import Any

from nbtensor_ops.formulas import maximum, sign
from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import fabs, like, sqrt, where

HYPERPARAMETERS = 8
# A backend takes one more number after those, if it is given: the key with which `rounding` stores a half weight.
STEP_NUMBERS = HYPERPARAMETERS + 1

Updated = tuple[Number, Number, Number, Number]


def rounding_key(hyper: Sequence[Any]) -> Any:
    """The key among the numbers of a step. Without one it is 0, which rounds float16 to the nearest."""
    return hyper[HYPERPARAMETERS] if len(hyper) > HYPERPARAMETERS else 0


@inline
def clipped(x: Number, limit: Number) -> Number:
    if limit <= 0:
        return x
    return where(x > limit, like(x, limit), where(x < -limit, like(x, -limit), x))


@inline
def over(x: Number, size: Number) -> Number:
    """`x / size`, where `size` measures past gradients. It is 0 only if they vanish, and then so does the step."""
    return where(size == 0, like(x, 0), x / size)


@inline
def over_padded(x: Number, size: Number, epsilon: Number) -> Number:
    """`over` for a `size` to which `epsilon` was added, and which therefore hardly ever needs the test."""
    return x / size if epsilon > 0 else over(x, size)


@inline
def averaged(average: Number, new: Number, rate: Number) -> Number:
    """Takes one minus the decay, which float32 holds more exactly than the decay itself."""
    return (like(rate, 1) - rate) * average + rate * new


@inline
def averaged_square(average: Number, new: Number, rate: Number) -> Number:
    return (like(rate, 1) - rate) * average + rate * new * new


@inline
def sgd(w: Number, grad: Number, s0: Number, s1: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip = h[0], h[1], h[2], h[3]
    return w - lr * (clipped(rescale * grad, clip) + wd * w), s0, s1, s2


@inline
def sgd_momentum(w: Number, grad: Number, velocity: Number, s1: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, momentum = h[0], h[1], h[2], h[3], h[4]
    velocity = momentum * velocity - lr * (clipped(rescale * grad, clip) + wd * w)
    return w + velocity, velocity, s1, s2


@inline
def nesterov(w: Number, grad: Number, velocity: Number, s1: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, momentum = h[0], h[1], h[2], h[3], h[4]
    g = clipped(rescale * grad, clip)
    step = lr * (g + wd * w)
    w = w + momentum * (momentum * velocity - step) - step
    # As in MXNet, the velocity that is kept decays the updated weight.
    return w, momentum * velocity - lr * (g + wd * w), s1, s2


@inline
def adam(w: Number, grad: Number, mean: Number, variance: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, mean_rate, variance_rate, epsilon = h[0], h[1], h[2], h[3], h[4], h[5], h[6]
    g = clipped(rescale * grad + wd * w, clip)
    mean, variance = averaged(mean, g, mean_rate), averaged_square(variance, g, variance_rate)
    return w - over_padded(lr * mean, sqrt(variance) + epsilon, epsilon), mean, variance, s2


@inline
def adagrad(w: Number, grad: Number, history: Number, s1: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, epsilon = h[0], h[1], h[2], h[3], h[4]
    g = clipped(rescale * grad, clip)
    history = history + g * g
    return w - lr * (over_padded(g, sqrt(history + epsilon), epsilon) + wd * w), history, s1, s2


@inline
def ftrl(w: Number, grad: Number, z: Number, n: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, l1, beta = h[0], h[1], h[2], h[3], h[4], h[5]
    if lr == 0:  # the rule divides by the rate, and a rate of 0 means that the weight is frozen
        return w, z, n, s2
    g = clipped(rescale * grad, clip)
    root = sqrt(n + g * g)
    z = z + g - (root - sqrt(n)) * w / lr
    return where(fabs(z) <= l1, like(w, 0), over(sign(z) * l1 - z, (beta + root) / lr + wd)), z, n + g * g, s2


@inline
def rmsprop(w: Number, grad: Number, n: Number, s1: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, decay, epsilon, clip_weights = h[0], h[1], h[2], h[3], h[4], h[5], h[6]
    g = clipped(rescale * grad + wd * w, clip)
    n = decay * n + (like(lr, 1) - decay) * g * g
    return clipped(w - over_padded(lr * g, sqrt(n + epsilon), epsilon), clip_weights), n, s1, s2


@inline
def rmsprop_centered(w: Number, grad: Number, n: Number, mean: Number, delta: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, decay, epsilon, clip_weights, momentum = h
    g = clipped(rescale * grad + wd * w, clip)
    n = decay * n + (like(lr, 1) - decay) * g * g
    mean = decay * mean + (like(lr, 1) - decay) * g
    variance = maximum(n - mean * mean, like(n, 0))  # rounding can take it below
    delta = momentum * delta - over(lr * g, sqrt(variance + epsilon))
    return clipped(w + delta, clip_weights), n, mean, delta


@inline
def adadelta(w: Number, grad: Number, squares: Number, deltas: Number, s2: Number, h: Any) -> Updated:
    wd, rescale, clip, rho, epsilon = h[1], h[2], h[3], h[4], h[5]
    g = clipped(rescale * grad, clip)
    squares = rho * squares + (like(rho, 1) - rho) * g * g
    delta = over(sqrt(deltas + epsilon), sqrt(squares + epsilon)) * g
    return w - (delta + wd * w), squares, rho * deltas + (like(rho, 1) - rho) * delta * delta, s2


@inline
def adamax(w: Number, grad: Number, mean: Number, peak: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, mean_rate, peak_decay = h[0], h[1], h[2], h[3], h[4], h[5]
    g = clipped(rescale * grad + wd * w, clip)
    mean, peak = averaged(mean, g, mean_rate), maximum(peak_decay * peak, fabs(g))
    return w - lr * over(mean, peak), mean, peak, s2


@inline
def nadam(w: Number, grad: Number, mean: Number, variance: Number, s2: Number, h: Any) -> Updated:
    """Adam along a blend of the mean and the gradient, of which the gradient has `share`."""
    lr, wd, rescale, clip, mean_rate, variance_rate, epsilon, share = h
    g = clipped(rescale * grad + wd * w, clip)
    mean, variance = averaged(mean, g, mean_rate), averaged_square(variance, g, variance_rate)
    return w - lr * over(averaged(mean, g, share), sqrt(variance) + epsilon), mean, variance, s2


@inline
def ftml(w: Number, grad: Number, old_scale: Number, variance: Number, leader: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, mean_rate, variance_rate, epsilon = h[0], h[1], h[2], h[3], h[4], h[5], h[6]
    if lr == 0:  # as in ftrl
        return w, old_scale, variance, leader
    g = clipped(rescale * grad + wd * w, clip)
    variance = averaged_square(variance, g, variance_rate)
    scale = (sqrt(variance) + epsilon) / lr
    leader = averaged(leader, g, mean_rate) - (scale - (like(lr, 1) - mean_rate) * old_scale) * w
    return where(scale == 0, w, -leader / scale), scale, variance, leader


@inline
def _adamw_parts(w: Number, grad: Number, mean: Number, variance: Number, h: Any) -> tuple[Number, Number, Number]:
    wd, rescale, clip, mean_rate, variance_rate, epsilon, correction = h[1], h[2], h[3], h[4], h[5], h[6], h[7]
    g = clipped(rescale * grad, clip)
    mean, variance = averaged(mean, g, mean_rate), averaged_square(variance, g, variance_rate)
    return correction * over(mean, sqrt(variance) + epsilon) + wd * w, mean, variance


@inline
def adamw(w: Number, grad: Number, mean: Number, variance: Number, s2: Number, h: Any) -> Updated:
    """Also LAMB's rule, once the rate has been scaled by the length of `lamb_direction`."""
    direction, mean, variance = _adamw_parts(w, grad, mean, variance, h)
    return w - h[0] * direction, mean, variance, s2


@inline
def lamb_direction(w: Number, grad: Number, mean: Number, variance: Number, h: Any) -> Number:
    return _adamw_parts(w, grad, mean, variance, h)[0]


@inline
def raw_gradient(w: Number, grad: Number, s0: Number, s1: Number, h: Any) -> Number:
    return grad


@inline
def langevin(w: Number, grad: Number, noise: Number, h: Any) -> Number:
    """The new weight, given a standard normal number and its factor."""
    return sgd(w, grad, w, w, w, h)[0] + h[4] * noise


@inline
def sign_sgd(w: Number, grad: Number, s0: Number, s1: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, outer_wd = h[0], h[1], h[2], h[5]
    return w - lr * (sign(rescale * grad) + (wd + outer_wd) * w), s0, s1, s2


@inline
def signum(w: Number, grad: Number, velocity: Number, s1: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, rate, outer_wd = h[0], h[1], h[2], h[3], h[4], h[5]
    velocity = averaged(velocity, -(clipped(rescale * grad, clip) + wd * w), rate)
    return w + lr * (sign(velocity) - outer_wd * w), velocity, s1, s2


@inline
def _compensated_step(w: Number, grad: Number, previous: Number, h: Any) -> Number:
    lr, wd, rescale, clip, lamda = h[0], h[1], h[2], h[3], h[5]
    g = clipped(rescale * grad, clip)
    return -lr * (g + wd * w + lamda * g * g * (w - previous))


@inline
def dcasgd(w: Number, grad: Number, previous: Number, s1: Number, s2: Number, h: Any) -> Updated:
    return w + _compensated_step(w, grad, previous, h), w, s1, s2


@inline
def dcasgd_momentum(w: Number, grad: Number, velocity: Number, previous: Number, s2: Number, h: Any) -> Updated:
    velocity = h[4] * velocity + _compensated_step(w, grad, previous, h)
    return w + velocity, velocity, w, s2


@inline
def refresh_master(w: Number, grad: Number, master: Number, s1: Number, s2: Number, h: Any) -> Updated:
    """Keeps a float32 `master` that still rounds to the half `w`, and otherwise replaces it with `w`.

    `finer` is the spacing of float32 over that of the half, which rounds `tiny` to 0 and `huge` to infinity.
    """
    gap, finer, tiny, huge = master - w, h[4], h[5], h[6]
    # The scaled gap vanishes in this sum exactly if the gap itself does in the half.
    is_normal_match = w + gap * finer == w
    is_subnormal_match = fabs(gap) <= tiny
    is_overflow = (fabs(w) >= huge) & (sign(w) * master >= huge)
    return w, where(is_normal_match | is_subnormal_match | is_overflow, master, w), s1, s2


@inline
def row_adagrad(w: Number, grad: Number, row_history: Number, h: Any) -> Number:
    """The new weight, once the mean square of the row's gradient has joined `row_history`."""
    lr, wd, rescale, clip, epsilon = h[0], h[1], h[2], h[3], h[4]
    return w - lr * (over(clipped(rescale * grad, clip), like(w, sqrt(row_history + epsilon))) + wd * w)


# What a step may measure before it is taken. Each has no states or two, and is 0 where all its elements are.
DIRECTIONS = (lamb_direction, raw_gradient)
STATE_COUNTS = {
    sgd: 0,
    sgd_momentum: 1,
    nesterov: 1,
    adam: 2,
    adagrad: 1,
    ftrl: 2,
    rmsprop: 1,
    rmsprop_centered: 3,
    adadelta: 2,
    adamax: 2,
    nadam: 2,
    ftml: 3,
    adamw: 2,
    sign_sgd: 0,
    signum: 1,
    dcasgd: 1,
    dcasgd_momentum: 2,
    refresh_master: 1,
}
