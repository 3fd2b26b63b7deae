"""Drawing negative classes for sampled softmax and noise-contrastive losses."""

import math
from typing import Any

from nbtensor.core.arguments import FLOAT64, INT64, as_int
from nbtensor.core.array import Array, T
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument
from nbtensor.operators.elementwise.casting import cast
from nbtensor.operators.random.sampling import uniform


def rand_zipfian(true_classes: T, num_sampled: int, range_max: int, ctx: Context | None = None) -> tuple[T, T, T]:
    """`num_sampled` classes below `range_max`, drawn with replacement from the log-uniform distribution.

    Class `c` has the probability `log((c + 2) / (c + 1)) / log(range_max + 1)`. Returns the int64 classes, and
    in float64 how often each of `true_classes`, and each drawn class, is expected among the draws.
    """
    num_sampled, range_max = as_int(num_sampled, "num_sampled"), as_int(range_max, "range_max")
    if min(num_sampled, range_max) < 1:
        raise InvalidArgument(f"rand_zipfian: cannot draw {num_sampled} of {range_max} classes")
    if isinstance(true_classes, Array):
        ctx = ctx or true_classes.ctx
        true_classes = true_classes.as_in_context(ctx)  # type: ignore[attr-defined]
    span = math.log(range_max + 1)

    def expected_counts(classes: Any) -> Any:
        return (1 / (cast(classes, FLOAT64) + 1)).log1p() * (num_sampled / span)

    drawn: Any = cast(uniform(0, span, num_sampled, FLOAT64, ctx).expm1(), INT64).clip(0, range_max - 1)
    return drawn, expected_counts(true_classes), expected_counts(drawn)
