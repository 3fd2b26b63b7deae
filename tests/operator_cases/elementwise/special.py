import math
from statistics import NormalDist

import numpy as np

from operator_table import Case, Floats

MATRIX = (2, 3)
POSITIVE = Floats(MATRIX, 0.5, 4)

CASES = [
    Case("gamma_function", lambda F, x: F.gamma(x), (POSITIVE,), np.vectorize(math.gamma)),
    Case("gammaln", lambda F, x: F.gammaln(x), (POSITIVE,), np.vectorize(math.lgamma)),
    Case(
        "erfinv",
        lambda F, x: F.erfinv(x),
        (Floats(MATRIX, -0.9, 0.9),),
        np.vectorize(lambda x: NormalDist().inv_cdf((x + 1) / 2) / math.sqrt(2)),
    ),
    Case(
        "softmin",
        lambda F, x: x.softmin(axis=0, temperature=2),
        (MATRIX,),
        lambda x: np.exp(-x / 2) / np.exp(-x / 2).sum(0),
    ),
    Case("div_sqrt_dim", lambda F, x: F.contrib.div_sqrt_dim(x), (MATRIX,), lambda x: x / math.sqrt(3)),
    Case(
        "gradientmultiplier",
        lambda F, x: F.contrib.gradientmultiplier(x, scalar=-2),
        (MATRIX,),
        lambda x: x,
        gradient=lambda heads, x: [-2 * heads[0]],
    ),
    Case("round_ste", lambda F, x: F.contrib.round_ste(x), (MATRIX,), np.round, gradient=lambda heads, x: heads),
    Case("sign_ste", lambda F, x: F.contrib.sign_ste(x), (MATRIX,), np.sign, gradient=lambda heads, x: heads),
]
