import numpy as np
from scipy import special

from nbtensor.gluon.loss import SampledSoftmaxLoss
from operator_table import Case, Fixed, Floats

IDS = Fixed([7, 2, 7, 5], "int64")


def sampled_softmax(queries, items, ids, popularity):
    is_hit = (ids[:3, None] == ids) & ~np.eye(3, 4, dtype=bool)
    return -special.log_softmax(np.where(is_hit, -np.inf, queries @ items.T / 2 - np.log(popularity)), 1).diagonal()


CASES = [
    Case(
        "sampled_softmax_loss",
        lambda F, *x: SampledSoftmaxLoss(2)(*x),
        ((3, 2), (4, 2), IDS, Floats((4,), 0.5, 2)),
        sampled_softmax,
    )
]
