"""Optimizer rules for one element, compiled for every device.

A rule maps the weight, the gradient, three states and the hyperparameters to the new weight and
states; it passes on the states that it does not use. `h` is `(lr, wd, rescale, clip, a, b, c, d)`,
where a negative `clip` means none and each rule names the rest.
"""

from typing import Any

from nbtensor_ops.formulas import sign
from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import fabs, like, sqrt, where

HYPERPARAMETERS = 8

Updated = tuple[Number, Number, Number, Number]


@inline
def clipped(x: Number, limit: Number) -> Number:
    if limit < 0:
        return x
    return where(x > limit, like(x, limit), where(x < -limit, like(x, -limit), x))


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
    """Takes one minus each beta, which float32 holds more exactly than the beta itself."""
    lr, wd, rescale, clip, mean_rate, variance_rate, epsilon = h[0], h[1], h[2], h[3], h[4], h[5], h[6]
    g = clipped(rescale * grad + wd * w, clip)
    mean = (like(lr, 1) - mean_rate) * mean + mean_rate * g
    variance = (like(lr, 1) - variance_rate) * variance + variance_rate * g * g
    return w - lr * mean / (sqrt(variance) + epsilon), mean, variance, s2


@inline
def adagrad(w: Number, grad: Number, history: Number, s1: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, epsilon = h[0], h[1], h[2], h[3], h[4]
    g = clipped(rescale * grad, clip)
    history = history + g * g
    return w - lr * (g / sqrt(history + epsilon) + wd * w), history, s1, s2


@inline
def ftrl(w: Number, grad: Number, z: Number, n: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, l1, beta = h[0], h[1], h[2], h[3], h[4], h[5]
    g = clipped(rescale * grad, clip)
    root = sqrt(n + g * g)
    z = z + g - (root - sqrt(n)) * w / lr
    return where(fabs(z) <= l1, like(w, 0), (sign(z) * l1 - z) / ((beta + root) / lr + wd)), z, n + g * g, s2


@inline
def rmsprop(w: Number, grad: Number, n: Number, s1: Number, s2: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, decay, epsilon, clip_weights = h[0], h[1], h[2], h[3], h[4], h[5], h[6]
    g = clipped(rescale * grad + wd * w, clip)
    n = decay * n + (like(lr, 1) - decay) * g * g
    return clipped(w - lr * g / sqrt(n + epsilon), clip_weights), n, s1, s2


@inline
def rmsprop_centered(w: Number, grad: Number, n: Number, mean: Number, delta: Number, h: Any) -> Updated:
    lr, wd, rescale, clip, decay, epsilon, clip_weights, momentum = h
    g = clipped(rescale * grad + wd * w, clip)
    n = decay * n + (like(lr, 1) - decay) * g * g
    mean = decay * mean + (like(lr, 1) - decay) * g
    delta = momentum * delta - lr * g / sqrt(n - mean * mean + epsilon)
    return clipped(w + delta, clip_weights), n, mean, delta


@inline
def adadelta(w: Number, grad: Number, squares: Number, deltas: Number, s2: Number, h: Any) -> Updated:
    wd, rescale, clip, rho, epsilon = h[1], h[2], h[3], h[4], h[5]
    g = clipped(rescale * grad, clip)
    squares = rho * squares + (like(rho, 1) - rho) * g * g
    delta = sqrt(deltas + epsilon) / sqrt(squares + epsilon) * g
    return w - (delta + wd * w), squares, rho * deltas + (like(rho, 1) - rho) * delta * delta, s2


@inline
def row_adagrad(w: Number, grad: Number, row_history: Number, h: Any) -> Number:
    """The new weight, once the mean square of the row's gradient has joined `row_history`."""
    lr, wd, rescale, clip, epsilon = h[0], h[1], h[2], h[3], h[4]
    return w - lr * (clipped(rescale * grad, clip) / sqrt(row_history + epsilon) + wd * w)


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
}
