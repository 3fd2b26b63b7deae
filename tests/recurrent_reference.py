"""Recurrent layers in NumPy, one sample and one step at a time."""

import numpy as np
from scipy.special import expit

GATES = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}


def step(mode, weights, x, h, c, clip=None):
    """The next state and cell. `weights` has `i2h_weight` and so on, and perhaps `h2r_weight`."""
    given = weights["i2h_weight"] @ x + weights["i2h_bias"]
    recalled = weights["h2h_weight"] @ h + weights["h2h_bias"]
    if mode == "gru":
        (xr, xz, xn), (hr, hz, hn) = np.split(given, 3), np.split(recalled, 3)
        z = expit(xz + hz)
        return (1 - z) * np.tanh(xn + expit(xr + hr) * hn) + z * h, c
    if mode != "lstm":
        return np.tanh(given + recalled) if mode == "rnn_tanh" else np.maximum(given + recalled, 0), c
    i, f, g, o = np.split(given + recalled, 4)
    c = expit(f) * c + expit(i) * np.tanh(g)
    c = c if clip is None else c.clip(*clip)
    h = expit(o) * np.tanh(c)
    return weights["h2r_weight"] @ h if "h2r_weight" in weights else h, c


def sweep(mode, weights, x, h, c, reverse=False, lengths=None, clip=None):
    """The outputs, final states and final cells for `x` of shape (steps, batch, size)."""
    out, h, c = np.zeros((len(x), *h.shape)), h.copy(), c.copy()
    for n in range(x.shape[1]):
        for t in range(len(x) if lengths is None else int(lengths[n]))[:: -1 if reverse else 1]:
            h[n], c[n] = step(mode, weights, x[t, n], h[n], c[n], clip)
            out[t, n] = h[n]
    return out, h, c


def layout(mode, size, units, layers=1, sides=1, projection=None):
    """The sweep, name and shape of each part of the parameter vector."""
    rows, width, parts = GATES[mode] * units, projection or units, []
    for k in range(layers * sides):
        parts += [(k, "i2h_weight", (rows, size if k < sides else sides * width)), (k, "h2h_weight", (rows, width))]
        parts += [(k, "h2r_weight", (projection, units))] if projection else []
    return parts + [(k, name, (rows,)) for k in range(layers * sides) for name in ("i2h_bias", "h2h_bias")]


def count(*args, **kwargs):
    return sum(int(np.prod(shape)) for _, _, shape in layout(*args, **kwargs))


def stack(mode, weights, x, h, c=None, sides=1, lengths=None, clip=None):
    """What the RNN operator gives with `state_outputs`, from a dict of weights for each sweep."""
    results = []
    for k, own in enumerate(weights):
        results.append(sweep(mode, own, x, h[k], (h if c is None else c)[k], k % sides == 1, lengths, clip))
        if k % sides == sides - 1:
            x = np.concatenate([result[0] for result in results[-sides:]], 2)
    return [x, *[np.stack([result[part] for result in results]) for part in ((1,) if c is None else (1, 2))]]


def rnn(mode, x, vector, h, c=None, sides=1, lengths=None, clip=None):
    """`stack` from the parameter vector."""
    units = (h if c is None else c).shape[2]
    projection = None if units == h.shape[2] else h.shape[2]
    weights, start = [{} for _ in h], 0
    for k, name, shape in layout(mode, x.shape[2], units, len(h) // sides, sides, projection):
        weights[k][name] = vector[start : start + np.prod(shape)].reshape(shape)
        start += np.prod(shape)
    assert start == len(vector)
    return stack(mode, weights, x, h, c, sides, lengths, clip)
