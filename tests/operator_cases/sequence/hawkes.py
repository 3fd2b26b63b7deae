import numpy as np

from operator_table import Case, Fixed, Floats


def by_definition(rates, alpha, beta, state, lags, marks, lengths, ends):
    """With a sum over all earlier events for each one."""
    likelihoods, final = np.zeros(len(rates)), np.zeros(rates.shape)
    for row, k in np.ndindex(rates.shape):
        times = lags[row, : lengths[row]].cumsum()[marks[row, : lengths[row]] == k]
        *memories, final[row, k] = (
            state[row, k] * np.exp(-beta[k] * now) + np.exp(-beta[k] * (now - times[:count])).sum()
            for count, now in enumerate([*times, ends[row]])
        )
        integral = rates[row, k] * ends[row] + alpha[k] * (state[row, k] + len(times) - final[row, k])
        likelihoods[row] += np.log(rates[row, k] + alpha[k] * beta[k] * np.array(memories)).sum() - integral
    return likelihoods, final


PARAMETERS = Floats((3, 2), 0.5, 2), Floats((2,), 0.1, 0.8), Floats((2,), 0.5, 2), Floats((3, 2), 0.1, 1)
EVENTS = Floats((3, 4), 0.1, 0.6), Fixed([[0, 1, 0, 0], [1, 1, -5, 9], [0] * 4], "int32"), Fixed([4, 2, 0], "int32")

CASES = [
    Case(
        "hawkesll",
        lambda F, *x: F.contrib.hawkesll(*x),
        (*PARAMETERS, *EVENTS, Floats((3,), 2.5, 3)),
        by_definition,
        second_order=False,
    )
]
