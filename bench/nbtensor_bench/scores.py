"""How well log odds predict labels of -1 and +1."""

from typing import Any

import numpy as np


def accuracy(labels: Any, log_odds: Any) -> float:
    """The share of examples on the right side of even odds."""
    return float(np.mean((log_odds > 0) == (labels > 0)))


def log_loss(labels: Any, log_odds: Any) -> float:
    """The mean negative log-likelihood, in nats."""
    return float(np.mean(np.logaddexp(0, -labels * log_odds), dtype=np.float64))


def auc(labels: Any, log_odds: Any) -> float | None:
    """The chance that a positive example outranks a negative one, with ties as halves. None for one class."""
    positives, negatives = np.sort(log_odds[labels > 0]), np.sort(log_odds[labels < 0])
    if not len(positives) or not len(negatives):
        return None
    beaten = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))
    return beaten / (2 * len(positives) * len(negatives))
