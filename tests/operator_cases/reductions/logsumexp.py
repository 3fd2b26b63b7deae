import numpy as np
from scipy import special

from operator_table import Case

CASES = [
    Case(
        f"logsumexp_{axis}_{keepdims}",
        lambda F, x, axis=axis, keepdims=keepdims: F.logsumexp(x, axis=axis, keepdims=keepdims),
        ((2, 3, 2),),
        lambda x, axis=axis, keepdims=keepdims: np.atleast_1d(special.logsumexp(x, axis, keepdims=keepdims)),
    )
    for axis, keepdims in [(None, False), (1, True), ((0, -1), False)]
]
