"""Convolution, pooling and normalisation in plain NumPy, one tap or one window at a time."""

import numpy as np


def _settings(rank, stride, dilate, pad):
    return stride or (1,) * rank, dilate or (1,) * rank, pad or (0,) * rank


def _under_tap(tap, size, stride, dilate):
    axes = zip(tap, size, stride, dilate, strict=True)
    return (..., *[slice(k * d, k * d + (count - 1) * s + 1, s) for k, count, s, d in axes])


def _grouped(x, groups):
    return x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])


def along(vector, axis, rank):
    return np.reshape(vector, [-1 if i == axis % rank else 1 for i in range(rank)])


def convolution(x, weight, bias=0.0, stride=(), dilate=(), pad=(), num_group=1):
    kernel = weight.shape[2:]
    stride, dilate, pad = _settings(len(kernel), stride, dilate, pad)
    x = _grouped(np.pad(x, [(0, 0), (0, 0), *[(p, p) for p in pad]]), num_group)
    size = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(x.shape[3:], kernel, stride, dilate, strict=True)]
    weights = weight.reshape(num_group, -1, *weight.shape[1:])
    out = sum(
        np.einsum("ngc...,gfc->ngf...", x[_under_tap(tap, size, stride, dilate)], weights[..., *tap])
        for tap in np.ndindex(kernel)
    )
    return out.reshape(len(x), len(weight), *size) + along(bias, 1, weight.ndim)


def deconvolution(x, weight, bias=0.0, stride=(), dilate=(), pad=(), num_group=1, adj=()):
    kernel, size = weight.shape[2:], x.shape[2:]
    stride, dilate, pad = _settings(len(kernel), stride, dilate, pad)
    axes = zip(size, kernel, stride, dilate, adj or (0,) * len(size), strict=True)
    whole = [(n - 1) * s + (k - 1) * d + 1 + a for n, k, s, d, a in axes]
    out = np.zeros((len(x), num_group, weight.shape[1], *whole))
    weights = weight.reshape(num_group, -1, *weight.shape[1:])
    for tap in np.ndindex(kernel):
        term = np.einsum("ngc...,gcf->ngf...", _grouped(x, num_group), weights[..., *tap])
        out[_under_tap(tap, size, stride, dilate)] += term
    out = out.reshape(len(x), num_group * weight.shape[1], *whole)
    return out[..., *[slice(p, n - p) for p, n in zip(pad, whole, strict=True)]] + along(bias, 1, x.ndim)


def pooling(
    x, kernel, pool_type="max", stride=(), pad=(), pooling_convention="valid", p_value=1, count_include_pad=True
):
    stride, _, pad = _settings(len(kernel), stride, (), pad)
    axes, spatial = list(zip(x.shape[2:], kernel, stride, pad, strict=True)), tuple(range(2, x.ndim))
    rounded = np.floor if pooling_convention == "valid" else np.ceil
    size = [rounded(n / s if pooling_convention == "same" else (n + 2 * p - k) / s + 1) for n, k, s, p in axes]
    out = np.zeros((*x.shape[:2], *map(int, size)))
    for index in np.ndindex(out.shape[2:]):
        spans = [(o * s - p, min(o * s - p + k, n + p)) for o, (n, k, s, p) in zip(index, axes, strict=True)]
        window = x[..., *[slice(max(start, 0), max(stop, 0)) for start, stop in spans]]
        total = (window ** (p_value if pool_type == "lp" else 1)).sum(spatial)
        count = np.prod([stop - start for start, stop in spans]) if count_include_pad else window[0, 0].size
        out[..., *index] = {
            "max": window.max(spatial, initial=np.finfo(x.dtype).min),
            "sum": total,
            "avg": total / max(count, 1),
            "lp": np.sign(total) * np.abs(total) ** (1 / p_value),
        }[pool_type]
    return out


def standardised(x, axes, eps):
    """The standardised `x`, its mean and its standard deviation."""
    mean, std = x.mean(axes, keepdims=True), np.sqrt(x.var(axes, keepdims=True) + eps)
    return (x - mean) / std, mean, std


def batch_norm(x, gamma, beta, mean=None, variance=None, axis=1, eps=1e-3):
    others = tuple(i for i in range(x.ndim) if i != axis % x.ndim)
    mean, variance = (x.mean(others), x.var(others)) if mean is None else (mean, variance)
    gamma, beta, mean, variance = (along(vector, axis, x.ndim) for vector in (gamma, beta, mean, variance))
    return (x - mean) / np.sqrt(variance + eps) * gamma + beta


def layer_norm(x, gamma, beta, axis=-1, eps=1e-5):
    out, mean, std = standardised(x, axis, eps)
    return [out * along(gamma, axis, x.ndim) + along(beta, axis, x.ndim), mean, std]


def group_norm(x, gamma, beta, eps=1e-5):
    out, mean, std = standardised(x.reshape(len(x), len(gamma), -1), 2, eps)
    return [(out * gamma[:, None] + beta[:, None]).reshape(x.shape), mean[..., 0], std[..., 0]]
