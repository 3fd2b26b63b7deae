"""The operators that take a CSR matrix through SciPy."""

import numpy as np

from operator_table import C, Case, D, Fixed

MATRIX, COLUMNS = (4, 5), Fixed([4, 0, 4, 2], "int64")


def on_csr(name, call, reference, stype, *others, **options):
    return Case(f"csr_{name}", call, (MATRIX, *others), reference, sparse={(C, *[D] * len(others)): stype}, **options)


CASES = [
    on_csr("take_columns", lambda F, x, i: F.take(x, i, axis=1), lambda x, i: x[:, i], C, COLUMNS),
    on_csr("index_columns", lambda F, x, i: x[:, i], lambda x, i: x[:, i], C, COLUMNS, arrays_only=True),
    on_csr("pick", lambda F, x, i: F.pick(x, i), lambda x, i: x[range(4), i], D, COLUMNS),
    on_csr("pick_0", lambda F, x, i: F.pick(x, i, 0), lambda x, i: x[i, range(5)], D, Fixed([3, 0, 0, 1, 2], "int32")),
    on_csr("batch_take", lambda F, x, i: F.batch_take(x, i), lambda x, i: x[range(4), i], D, COLUMNS),
    on_csr(
        "gather_nd", lambda F, x, i: F.gather_nd(x, i), lambda x, i: x[*i], D, Fixed([[3, 0, 3], [1, 4, 1]], "int64")
    ),
    on_csr("diag", lambda F, x: F.diag(x, 1), lambda x: x.diagonal(1), D),
    on_csr("diag_swapped", lambda F, x: F.diag(x, 1, 1, 0), lambda x: x.diagonal(1, 1, 0), D),
    on_csr("extractdiag", lambda F, x: F.linalg.extractdiag(x, -2), lambda x: x.diagonal(-2), D),
    on_csr("flip_columns", lambda F, x: F.flip(x, 1), lambda x: x[:, ::-1], C),
    on_csr("split_rows", lambda F, x: F.split(x, 2, axis=0), lambda x: np.split(x, 2), C),
    on_csr("split_columns", lambda F, x: F.split_v2(x, (2, 3), axis=1), lambda x: np.split(x, (2, 3), 1), C),
    on_csr("beside_dense", lambda F, x, y: F.concat(x, y), lambda x, y: np.hstack([x, y]), C, (4, 2)),
    on_csr("under_dense", lambda F, x, y: F.concat(y, x, dim=0), lambda x, y: np.vstack([y, x]), C, (2, 5)),
    on_csr("gemm2", lambda F, x, y: F.linalg.gemm2(x, y, True, alpha=2), lambda x, y: 2 * x.T @ y, D, (4, 2)),
    on_csr("syrk", lambda F, x: F.linalg.syrk(x), lambda x: x @ x.T, C),
    *(
        on_csr(
            f"{name}_{axis}",
            lambda F, x, name=name, axis=axis: getattr(F, name)(x, axis=axis),
            lambda x, name=name, axis=axis: np.atleast_1d(getattr(np, name)(x, axis)),
            D,
            gradient=False if name.startswith("arg") else None,
        )
        for name in ("max", "min", "argmax", "argmin")
        for axis in (None, 0, -1)
    ),
    Case("csr_beside", lambda F, x, y: F.concat(x, y), (MATRIX, (4, 2)), lambda *xs: np.hstack(xs), sparse={(C, C): C}),
    Case("csr_outer", lambda F, x, y: F.broadcast_mul(x, y), ((4, 1), (1, 5)), np.multiply, sparse={(C, C): C}),
]
