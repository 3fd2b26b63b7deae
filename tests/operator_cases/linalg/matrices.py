import numpy as np
from scipy import linalg

from operator_table import Case, Floats

CUBE = (2, 3, 4)


def swapped(x):
    return x.swapaxes(-1, -2)


CASES = [
    *(
        Case(f"diag_{shape}_{k}", lambda F, x, k=k: F.diag(x, k), (shape,), lambda x, k=k: np.diag(x, k))
        for shape, k in [((3,), 0), ((2,), -2), ((1,), 1), ((3, 4), 1), ((4, 2), -1), ((3, 4), 3), ((3, 1), 0)]
    ),
    Case("diag_axes", lambda F, x: x.diag(1, axis1=-1, axis2=0), (CUBE,), lambda x: x.diagonal(1, -1, 0)),
    Case("extractdiag", lambda F, x: F.linalg.extractdiag(x, -1), ((2, 3, 3),), lambda x: x.diagonal(-1, 1, 2)),
    Case("makediag", lambda F, x: F.linalg.makediag(x, 1), ((2, 3),), lambda x: np.stack([np.diag(v, 1) for v in x])),
    Case(
        "sumlogdiag",
        lambda F, x: F.linalg.sumlogdiag(x),
        (Floats((2, 3, 3), 0.5, 3),),
        lambda x: np.log(x).trace(0, 1, 2),
    ),
    Case(
        "gemm",
        lambda F, a, b, c: F.linalg.gemm(a, b, c, transpose_b=True, alpha=0.5, beta=-2),
        (CUBE, (2, 2, 4), (2, 3, 2)),
        lambda a, b, c: 0.5 * a @ swapped(b) - 2 * c,
    ),
    Case("syrk", lambda F, x: F.linalg.syrk(x, alpha=0.5), (CUBE,), lambda x: 0.5 * x @ swapped(x)),
    Case("syrk_transposed", lambda F, x: F.linalg_syrk(x, transpose=True), ((3, 2),), lambda x: x.T @ x),
    Case(
        "khatri_rao",
        lambda F, *x: F.khatri_rao(*x),
        ((2, 3), (3, 3), (2, 3)),
        lambda a, b, c: linalg.khatri_rao(linalg.khatri_rao(a, b), c),
    ),
]
