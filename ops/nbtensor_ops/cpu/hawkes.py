"""The likelihood of Hawkes processes with exponential decay, and its gradient, in float64.

Each mark has a memory, which an event raises by one and time wears away. A row's memories are brought up to date only
at the events of their own mark, so a row costs its events plus its marks.
"""

from typing import Any

import numpy as np

from nbtensor_ops.backend import HostArray
from nbtensor_ops.kernel import FLOAT64, grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRows, Ids, Rows, RowsOut
from nbtensor_ops.launcher import empty
from nbtensor_ops.maths import exp, log

# Intensities are multiplied while they stay between these, which saves most logarithms.
_SMALL, _LARGE = 1e-100, 1e100


@kernel(prebuilt=())
def _forward(
    lo: int, hi: int, rates: Rows, alpha: Flat, beta: Flat, state: Rows, lags: Rows, marks: IdRows, lengths: Ids,
    ends: Flat, likelihoods: FlatOut, memory: RowsOut, latest: RowsOut, recalled: RowsOut, gaps: RowsOut,
) -> None:  # fmt: skip
    """For the gradient it keeps each mark's `latest` time, and each event's memory and time since its mark's last."""
    for row in range(lo, hi):
        now, total, product = 0.0, 0.0, 1.0
        for k in range(alpha.size):
            memory[row, k], latest[row, k] = state[row, k], 0.0
        for i in range(lengths[row]):
            k = marks[row, i]
            now += lags[row, i]
            gaps[row, i] = now - latest[row, k]
            recalled[row, i] = memory[row, k] * exp(-beta[k] * gaps[row, i])
            intensity = rates[row, k] + alpha[k] * beta[k] * recalled[row, i]
            if not (_SMALL < product < _LARGE and _SMALL < intensity < _LARGE):
                total, product = total + log(product), 1.0
            total, product = total - alpha[k], product * intensity
            memory[row, k], latest[row, k] = recalled[row, i] + 1, now
        for k in range(alpha.size):
            memory[row, k] *= exp(-beta[k] * (ends[row] - latest[row, k]))
            total -= rates[row, k] * ends[row] + alpha[k] * (state[row, k] - memory[row, k])
        likelihoods[row] = total + log(product)


@kernel(prebuilt=())
def _backward(
    lo: int, hi: int, rates: Rows, alpha: Flat, beta: Flat, state: Rows, marks: IdRows, lengths: Ids, ends: Flat,
    memory: Rows, latest: Rows, recalled: Rows, gaps: Rows, head: Flat, memory_head: Rows, for_rates: RowsOut,
    for_alpha: RowsOut, for_beta: RowsOut, for_state: RowsOut, for_lags: RowsOut, for_ends: FlatOut, pulls: RowsOut,
) -> None:  # fmt: skip
    """Going back in time, `for_state` is the gradient of each memory, and `pulls` that of its latest time."""
    for row in range(lo, hi):
        g, for_end, for_now = head[row], 0.0, 0.0
        for k in range(alpha.size):
            for_memory, gap = memory_head[row, k] + g * alpha[k], ends[row] - latest[row, k]
            for_rates[row, k], for_alpha[row, k] = -g * ends[row], g * (memory[row, k] - state[row, k])
            for_beta[row, k], for_state[row, k] = -for_memory * memory[row, k] * gap, for_memory * exp(-beta[k] * gap)
            pulls[row, k] = for_memory * memory[row, k] * beta[k]
            for_end -= g * rates[row, k] + pulls[row, k]
        for_ends[row] = for_end
        for i in range(lengths[row] - 1, -1, -1):
            k, before = marks[row, i], recalled[row, i]
            for_intensity = g / (rates[row, k] + alpha[k] * beta[k] * before)
            for_memory = for_state[row, k] + for_intensity * alpha[k] * beta[k]
            for_rates[row, k] += for_intensity
            for_alpha[row, k] += for_intensity * beta[k] * before - g
            for_beta[row, k] += (for_intensity * alpha[k] - for_memory * gaps[row, i]) * before
            pull = for_memory * before * beta[k]
            for_now += pulls[row, k] - pull
            for_lags[row, i], pulls[row, k] = for_now, pull
            for_state[row, k] = for_memory * exp(-beta[k] * gaps[row, i])
        for k in range(alpha.size):
            for_state[row, k] -= g * alpha[k]


def _run(kind: Any, rates: HostArray, lags: HostArray, *arguments: HostArray) -> None:
    kind[FLOAT64](len(rates), grain_for(16 * (rates.shape[1] + lags.shape[1])), *arguments)


def likelihood(*inputs: HostArray) -> list[HostArray]:
    """From the checked inputs of `hawkesll`: the log-likelihoods, the final memories, and what the gradient needs."""
    rates, lags = inputs[0], inputs[4]
    outputs = [empty(shape, FLOAT64) for shape in (rates.shape[:1], rates.shape, rates.shape, lags.shape, lags.shape)]
    _run(_forward, rates, lags, *inputs, *outputs)
    return outputs


def likelihood_gradient(head: HostArray, memory_head: HostArray, *inputs: HostArray) -> list[HostArray]:
    """The gradients of all inputs but the marks and the lengths."""
    rates, lags = inputs[0], inputs[4]
    for_rates, for_alpha, for_beta, for_state, pulls = np.empty((5, *rates.shape))
    grads = for_rates, for_alpha, for_beta, for_state, np.zeros(lags.shape), np.empty(len(rates))
    _run(_backward, rates, lags, *inputs[:4], *inputs[5:], *likelihood(*inputs)[1:], head, memory_head, *grads, pulls)
    return [for_rates, for_alpha.sum(0), for_beta.sum(0), *grads[3:]]
