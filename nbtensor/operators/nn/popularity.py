"""The logarithm by which a sampled softmax corrects its scores. A popularity of 0 would turn a whole batch into NaN."""

from typing import Any

import numpy as np

from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import kernel
from nbtensor.core.plan import Plan
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import SameShape
from nbtensor.operators.nn.weighting import _may_be_saved
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


class _LogPopularity(SameShape):
    name = "_log_popularity"
    float_only = True

    @kernel()
    def dense(self, plan: Plan, popularity: Buffer) -> Buffer:
        values = plan.backend.to_host(popularity)
        if (wrong := np.flatnonzero(~((values > 0) & (values < np.inf)))).size:
            raise InvalidArgument(
                f"SampledSoftmaxLoss: the popularity at position {wrong[0]} is {values.flat[wrong[0]]:g}; it must be "
                "a positive count or probability, and not its logarithm"
            )
        return plan.backend.unary(formulas.log, popularity)

    def gradient(self, step: Step, grad: Tensor, popularity: Tensor) -> list[Tensor | None]:
        return [grad / popularity]


_LOG_POPULARITY = _LogPopularity()


def log_popularity(popularity: Any) -> Any:
    """The logarithm of numbers that must be positive. A graph that may be saved gets the plain `log`."""
    return popularity.log() if _may_be_saved(popularity) else apply1(_LOG_POPULARITY, popularity)
