import numpy as np

from nbtensor.operators.lookup.quantized import quantized_embedding, quantized_embedding_bag
from operator_table import C, Case, D, Fixed

CODES = Fixed([[127, -3, 0], [-127, 64, 5], [0, 0, 0], [9, 127, -127]], "int8")
PEAKS = Fixed([2, 0.5, 0, 3], "float32")
PADDED, BATCH = Fixed([[3, -1, 3], [0, 2, 1]], "int32"), Fixed([[0, 2, 0, -1], [1, 0, 0, 0], [0, 1, 3, 0]], "float32")


def rows(ids, codes, peaks):
    return (codes / 127 * peaks[:, None]).astype("float32")[ids] * (ids >= 0)[..., None]


def case(name, call, first, reference, **more):
    """These compute in float32 whatever the dtype under test, so a result is rounded to a coarse grid."""

    def on_grid(F, *inputs):
        return F.rint(call(*inputs) * 1000)

    return Case(name, on_grid, (first, CODES, PEAKS), lambda *x: np.rint(reference(*x) * 1000), gradient=False, **more)


CASES = [
    case("quantized_rows", lambda *x: quantized_embedding(*x, padding_idx=-1), PADDED, rows),
    case(
        "quantized_bags",
        lambda *x: quantized_embedding_bag(*x, mode="mean", padding_idx=-1),
        PADDED,
        lambda ids, *table: rows(ids, *table).sum(1) / (ids >= 0).sum(1, keepdims=True),
    ),
    case(
        "quantized_csr",
        lambda batch, *table: quantized_embedding_bag(batch.tostype(C), *table),
        BATCH,
        lambda batch, *table: batch @ rows(np.arange(4), *table),
        sparse={(C, D, D): D},
        arrays_only=True,
    ),
]
