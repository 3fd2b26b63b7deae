import itertools

import numpy as np

from operator_table import C, Case, D, R

FLAGS = list(itertools.product((False, True), repeat=2))
# For each pair of transposition flags.
STORAGE = {
    (False, False): {(C, D): D, (C, R): D, (D, C): C, (C, C): C, (D, R): D, (R, D): R},
    (True, False): {(C, D): R, (C, R): R, (D, C): D, (C, C): C, (R, D): D},
    (False, True): {(C, D): D, (C, R): D, (D, C): C, (C, C): C, (D, R): D},
    (True, True): {(C, D): R, (D, C): D},
}


def product(name, a, b, flip_a, flip_b, sparse):
    shapes = [(*shape[:-2], *shape[:-3:-1]) if flip else shape for shape, flip in ((a, flip_a), (b, flip_b))]
    return Case(
        f"{name}_{flip_a}_{flip_b}",
        lambda F, a, b: getattr(F, name)(a, b, transpose_a=flip_a, transpose_b=flip_b),
        tuple(shapes),
        lambda a, b: (a.mT if flip_a else a) @ (b.mT if flip_b else b),
        sparse=sparse,
    )


CASES = [
    *(product("dot", (4, 5), (5, 3), *flags, STORAGE[flags]) for flags in FLAGS),
    *(product("batch_dot", (2, 3, 4), (2, 4, 3), *flags, {}) for flags in FLAGS),
    Case("dot_vectors", lambda F, a, b: F.dot(a, b), ((4,), (4,)), lambda a, b: (a @ b).reshape(1)),
    Case("dot_vector", lambda F, a, b: F.dot(a, b), ((4, 5), (5,)), np.dot, sparse={(C, D): D, (C, R): D}),
    Case(
        "dot_transposed_vector",
        lambda F, a, b: F.dot(a, b, True),
        ((4, 5), (4,)),
        lambda a, b: b @ a,
        sparse={(C, D): R},
    ),
    Case("dot_column", lambda F, a, b: F.dot(a, b), ((4, 5), (5, 1)), np.dot, sparse={(C, D): D}),
    Case("dot_cubes", lambda F, a, b: F.dot(a, b), ((2, 2, 3), (3, 2, 2)), lambda a, b: np.tensordot(a, b, 1)),
    *(
        Case(
            f"dot_as_{stype}",
            lambda F, a, b, stype=stype: F.dot(a, b, forward_stype=stype),
            ((4, 5), (5, 3)),
            np.dot,
            sparse={(C, D): stype, (D, C): stype},
        )
        for stype in (D, C, R)
    ),
    Case(
        "gemm2",
        lambda F, a, b: F.linalg.gemm2(a, b, transpose_b=True, alpha=0.5, axis=0),
        ((3, 2, 4), (2, 2, 4)),
        lambda a, b: 0.5 * np.einsum("ibk,jbk->ibj", a, b),
    ),
    Case(
        "FullyConnected",
        lambda F, *x: F.FullyConnected(*x, num_hidden=3),
        ((4, 5), (3, 5), (3,)),
        lambda x, w, b: x @ w.T + b,
        sparse={(D, R, R): D, (D, R, D): D, (C, D, D): D},
    ),
    Case(
        "FullyConnected_flatten",
        lambda F, *x: F.FullyConnected(*x, num_hidden=2, no_bias=True),
        ((2, 2, 3), (2, 6)),
        lambda x, w: x.reshape(2, 6) @ w.T,
    ),
    Case(
        "FullyConnected_last_axis",
        lambda F, *x: F.FullyConnected(*x, num_hidden=2, flatten=False),
        ((2, 2, 3), (2, 3), (2,)),
        lambda x, w, b: x @ w.T + b,
    ),
]
