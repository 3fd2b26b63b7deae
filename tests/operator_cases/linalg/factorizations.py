import numpy as np

from operator_table import Case, Fixed, Floats

STACK = (2, 3, 3)
# Entries between 1 and 2, times these weights, make matrices that are well conditioned at any scale.
ENTRIES = Floats(STACK, 1, 2)
WEIGHTS = Fixed(np.broadcast_to([[0.5, 0.125, -0.125], [0.0625, 1.25, 0.125], [0.125, -0.25, 3]], STACK))
SWAPS = Fixed(np.eye(3)[[[1, 0, 2], [2, 0, 1]]])


def weighted(name, call, reference, *others, symmetric=False):
    def prepared(x, w):
        a = x * w
        return (a + a.swapaxes(1, 2)) * 0.5 if symmetric else a

    return Case(
        name,
        lambda F, x, w, *rest: call(F, prepared(x, w), *rest),
        (ENTRIES, WEIGHTS, *others),
        lambda x, w, *rest: reference(prepared(x, w), *rest),
    )


def with_swapped_rows(name, reference):
    def call(F, a, swaps):
        return getattr(F.linalg, name)(F.batch_dot(swaps, a))

    return weighted(name, call, lambda a, swaps: reference(swaps @ a), SWAPS)


def eigen(a):
    values, columns = np.linalg.eigh(a)
    peaks = np.take_along_axis(columns, np.abs(columns).argmax(1, keepdims=True), 1)
    return (columns * np.sign(peaks)).mT, values


def with_triangle(name, transpose, rightside, lower):
    def reference(a, b):
        a = np.tril(a) if lower else np.triu(a)
        a = a.mT if transpose else a
        a = np.linalg.inv(a) if name == "trsm" else a
        return 0.5 * (b @ a if rightside else a @ b)

    def call(F, a, b):
        return getattr(F.linalg, name)(a, b, transpose, rightside, lower, 0.5)

    return weighted(f"{name}_{transpose}_{rightside}_{lower}", call, reference, (2, 2, 3) if rightside else (2, 3, 2))


def packed(rows, columns, order):
    def reference(x):
        out = np.zeros((*x.shape[:-1], order, order))
        out[..., rows, columns] = x
        return out

    return reference


CASES = [
    weighted("potrf", lambda F, a: F.linalg.potrf(a), np.linalg.cholesky, symmetric=True),
    weighted("potri", lambda F, a: F.linalg_potri(a), lambda a: np.linalg.inv(np.tril(a) @ np.tril(a).mT)),
    with_triangle("trsm", False, False, True),
    with_triangle("trsm", False, True, False),
    with_triangle("trmm", True, False, True),
    with_triangle("trmm", False, True, False),
    weighted("syevd", lambda F, a: F.linalg.syevd(a), eigen, symmetric=True),
    weighted(
        "gelqf",
        lambda F, a: F.linalg.gelqf(a.slice_axis(1, 0, 2)),
        lambda a: [factor.mT for factor in np.linalg.qr(a[:, :2].mT)],
    ),
    with_swapped_rows("inverse", np.linalg.inv),
    with_swapped_rows("det", np.linalg.det),
    with_swapped_rows("slogdet", np.linalg.slogdet),
    Case("extracttrian", lambda F, x: F.linalg.extracttrian(x), (STACK,), lambda x: x[:, *np.tril_indices(3)]),
    Case(
        "extracttrian_above", lambda F, x: F.linalg.extracttrian(x, 1), ((4, 4),), lambda x: x.T[np.tril_indices(4, -1)]
    ),
    Case("maketrian", lambda F, x: F.linalg.maketrian(x, lower=False), ((2, 6),), packed(*np.tril_indices(3)[::-1], 3)),
    Case("maketrian_below", lambda F, x: F.linalg.maketrian(x, -1, False), ((3,),), packed(*np.tril_indices(3, -1), 3)),
]
