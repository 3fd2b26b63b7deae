"""Factorizations and solvers, which `nd`, `sym` and their `linalg` namespaces import on first use."""

from nbtensor.operators.linalg.determinants import det, inverse, slogdet
from nbtensor.operators.linalg.factorizations import gelqf, potrf, potri, syevd
from nbtensor.operators.linalg.triangles import extracttrian, maketrian, trmm, trsm

linalg_det, linalg_inverse, linalg_slogdet = det, inverse, slogdet
linalg_gelqf, linalg_potrf, linalg_potri = gelqf, potrf, potri
linalg_extracttrian, linalg_maketrian, linalg_trmm, linalg_trsm = extracttrian, maketrian, trmm, trsm

__all__ = [
    "det", "extracttrian", "gelqf", "inverse", "linalg_det", "linalg_extracttrian", "linalg_gelqf", "linalg_inverse",
    "linalg_maketrian", "linalg_potrf", "linalg_potri", "linalg_slogdet", "linalg_trmm", "linalg_trsm", "maketrian",
    "potrf", "potri", "slogdet", "syevd", "trmm", "trsm",
]  # fmt: skip
