import itertools

import numpy as np

from operator_table import Case, Fixed

SCORES = (4, 3, 3)


def by_enumeration(scores, labels, blank, steps=(4, 4, 4)):
    """Sum the probability of every path that collapses to the label."""
    probabilities = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    losses = []
    for sample, (label, count) in enumerate(zip(labels, steps, strict=True)):
        paths = itertools.product(range(scores.shape[2]), repeat=count)
        fitting = [path for path in paths if [c for c, _ in itertools.groupby(path) if c != blank] == label]
        losses.append(-np.log(probabilities[np.arange(count), sample, np.array(fitting)].prod(1).sum()))
    return np.array(losses)


CASES = [
    Case(
        "CTCLoss",
        lambda F, x, y: F.CTCLoss(x, y),
        (SCORES, Fixed([[1, 1, 2], [2, 0, 0], [0, 0, 0]])),
        lambda x, y: by_enumeration(x, [[1, 1, 2], [2], []], 0),
    ),
    Case(
        "CTCLoss_lengths",
        lambda F, x, y, a, b: F.contrib.ctc_loss(x, y, a, b, True, True, blank_label="last"),
        (SCORES, Fixed([[0, 1], [1, 1], [0, 9]], "int32"), Fixed([2, 4, 3]), Fixed([2, 2, 1], "int64")),
        lambda x, y, a, b: by_enumeration(x, [[0, 1], [1, 1], [0]], 2, (2, 4, 3)),
    ),
]
