import numpy as np

from operator_table import Case, Floats

HEADS = 2


def part(x, which, parts):
    """With the axes length, batch, head and width."""
    return x.reshape(*x.shape[:2], HEADS, parts, -1)[:, :, :, which]


def scores(queries, keys):
    products = np.einsum("qbhw,kbhw->bhqk", queries, keys) / np.sqrt(keys.shape[-1])
    return products.reshape(-1, len(queries), len(keys))


def weighted(values, attention):
    out = np.einsum("bhqk,kbhw->qbhw", attention.reshape(-1, HEADS, *attention.shape[1:]), values)
    return out.reshape(*out.shape[:2], -1)


def product(name, inputs, reference):
    return Case(
        name, lambda F, *x: getattr(F.contrib, f"interleaved_matmul_{name}")(*x, heads=HEADS), inputs, reference
    )


CASES = [
    product("selfatt_qk", (Floats((3, 2, 12), -1, 1),), lambda x: scores(part(x, 0, 3), part(x, 1, 3))),
    product("encdec_qk", ((2, 2, 4), (3, 2, 8)), lambda q, kv: scores(part(q, 0, 1), part(kv, 0, 2))),
    product("selfatt_valatt", ((3, 2, 6), (4, 3, 3)), lambda x, w: weighted(part(x, 2, 3), w)),
    product("encdec_valatt", ((3, 2, 8), (4, 2, 3)), lambda kv, w: weighted(part(kv, 1, 2), w)),
]
