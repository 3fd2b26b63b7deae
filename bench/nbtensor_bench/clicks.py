"""The built-in data of `train`."""

from typing import Any

import numpy as np
from scipy import sparse


def synthetic_clicks(
    seed: int, examples: int = 500_000, fields: int = 20, ids_per_field: int = 50_000
) -> tuple[Any, Any]:
    """A CSR matrix with one id from each field, a few of them common and most rare, and labels of -1 and +1.

    Ids and pairs of ids sway the click.
    """
    random = np.random.default_rng(seed)
    width = fields * ids_per_field
    ranks = (ids_per_field ** random.random((examples, fields), np.float32) ** 3).astype(np.int32) - 1
    columns = np.minimum(ranks, ids_per_field - 1) + np.arange(0, width, ids_per_field, dtype=np.int32)
    score = random.normal(0, 0.5, width).astype(np.float32)[columns].sum(axis=1)
    tastes = random.normal(0, 1, (4 * ids_per_field, 2))
    for first in (0, 2):
        score += (tastes[columns[:, first]] * tastes[columns[:, first + 1]]).sum(axis=1)
    labels = np.where(score - score.mean() - 1 > random.logistic(size=examples), 1, -1)
    parts = np.ones(columns.size, np.float32), columns.ravel(), np.arange(0, columns.size + 1, fields)
    return sparse.csr_matrix(parts, (examples, width)), labels
