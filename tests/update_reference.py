"""The optimizer rules in NumPy. Each maps `(weight, gradient, *states)` to the new weight and states."""

import numpy as np

from nbtensor.operators.updates import adadelta_update

LR, WD = 0.1, 0.05
SHARED = {"wd": WD, "rescale_grad": 0.5, "clip_gradient": 0.6}


def clipped(grad, decay=0):
    return np.clip(0.5 * grad + decay, -0.6, 0.6)


def sgd(w, grad):
    return [w - LR * (clipped(grad) + WD * w)]


def momentum(w, grad, m):
    m = 0.8 * m - LR * (clipped(grad) + WD * w)
    return [w + m, m]


def nesterov(w, grad, m):
    w = w - 0.8 * m + 1.8 * momentum(w, grad, m)[1]
    return [w, momentum(w, grad, m)[1]]


def adam(w, grad, m, v):
    g = clipped(grad, WD * w)
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return [w - LR * m / (np.sqrt(v) + 1e-8), m, v]


def adagrad(w, grad, s):
    s = s + clipped(grad) ** 2
    return [w - LR * (clipped(grad) / np.sqrt(s + 1e-7) + WD * w), s]


def row_adagrad(w, grad, s):
    s = s + np.mean(clipped(grad) ** 2, 1, keepdims=True)
    return [w - LR * (clipped(grad) / np.sqrt(s + 1e-5) + WD * w), s]


def ftrl(w, grad, z, n):
    g = clipped(grad)
    z, n = z + g - (np.sqrt(n + g * g) - np.sqrt(n)) * w / LR, n + g * g
    return [(np.sign(z) * 0.3 - z) / ((1 + np.sqrt(n)) / LR + WD) * (abs(z) > 0.3), z, n]


def rmsprop(w, grad, n):
    g = clipped(grad, WD * w)
    n = 0.95 * n + 0.05 * g * g
    return [np.clip(w - LR * g / np.sqrt(n + 1e-8), -1.5, 1.5), n]


def rmsprop_centered(w, grad, n, mean, delta):
    g = clipped(grad, WD * w)
    n, mean = 0.95 * n + 0.05 * g * g, 0.95 * mean + 0.05 * g
    delta = 0.9 * delta - LR * g / np.sqrt(n - mean * mean + 1e-8)
    return [w + delta, n, mean, delta]


def adadelta(w, grad, squares, deltas):
    squares = 0.9 * squares + 0.1 * clipped(grad) ** 2
    delta = np.sqrt((deltas + 1e-5) / (squares + 1e-5)) * clipped(grad)
    return [w - delta - WD * w, squares, 0.9 * deltas + 0.1 * delta**2]


# rule: (the operator in a namespace, its own options, the number of states)
STEPS = {
    sgd: (lambda F: F.sgd_update, {"lr": LR}, 0),
    momentum: (lambda F: F.sgd_mom_update, {"lr": LR, "momentum": 0.8}, 1),
    nesterov: (lambda F: F.nag_mom_update, {"lr": LR, "momentum": 0.8}, 1),
    adam: (lambda F: F.adam_update, {"lr": LR}, 2),
    adagrad: (lambda F: F.sparse.adagrad_update, {"lr": LR}, 1),
    row_adagrad: (lambda F: F.contrib.group_adagrad_update, {"lr": LR}, 1),
    ftrl: (lambda F: F.ftrl_update, {"lr": LR, "lamda1": 0.3}, 2),
    rmsprop: (lambda F: F.rmsprop_update, {"lr": LR, "clip_weights": 1.5}, 1),
    rmsprop_centered: (lambda F: F.rmspropalex_update, {"lr": LR}, 3),
    adadelta: (lambda F: adadelta_update, {}, 2),
}


def step(rule, F, *inputs, **more):
    operator, options, _ = STEPS[rule]
    return operator(F)(*inputs, **options, **SHARED, **more)


def initial_states(rule, shape):
    return [np.full((shape[0], 1) if rule is row_adagrad else shape, 0.25) for _ in range(STEPS[rule][2])]
