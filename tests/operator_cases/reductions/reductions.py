import numpy as np
from scipy import special

from operator_table import C, Case, D, Fixed, Floats, R

CUBE, MATRIX = (2, 3, 4), (4, 3)
TO_DENSE = {(C,): D, (R,): D}
LENGTHS = np.array([2, 0, 3, 1])


def reduction(name, reference, shape, axes, sparse=(), **options):
    def call(F, x):
        return getattr(F._internal if name.startswith("_") else F, name)(x, **options)

    def expected(x):
        return np.atleast_1d(reference(x, axis=axes, keepdims=options.get("keepdims", False)))

    return Case(f"{name}_{len(shape)}d_{options}".replace(" ", ""), call, (shape,), expected, sparse=dict(sparse))


def square_sum(x, **options):
    return np.sum(x * x, **options)


def masked_softmax(x, lengths):
    weights = np.exp(x) * (np.arange(3) < lengths[:, None])
    return weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)


def is_dropped(out, x):
    return np.all((out == 0) | np.isclose(out, 2 * x, rtol=1e-2)) and 0.3 < np.mean(out[x != 0] == 0) < 0.7


CASES = [
    *(
        reduction(name, reference, CUBE, axes, **options)
        for name, reference in {"sum": np.sum, "mean": np.mean, "prod": np.prod, "max": np.max, "min": np.min}.items()
        for axes, options in [(None, {}), (-1, {"axis": -1}), ((0, 2), {"axis": 1, "exclude": True, "keepdims": True})]
    ),
    *(
        reduction(name, reference, MATRIX, axis, TO_DENSE, axis=axis)
        for name, reference in {
            "sum": np.sum,
            "mean": np.mean,
            "_square_sum": square_sum,
            "norm": np.linalg.norm,
        }.items()
        for axis in (None, 0, 1)
    ),
    reduction("_square_sum", square_sum, MATRIX, 1, {(R,): R, (C,): D}, axis=1, keepdims=True),
    reduction("norm", lambda x, **options: np.abs(x).sum(**options), MATRIX, 1, TO_DENSE, ord=1, axis=1),
    Case(
        "prod_with_zeros",
        lambda F, x, m: F.prod(x * m, axis=1),
        ((3, 3), Fixed([[1, 0, 1], [0, 0, 1], [1, 1, 1]])),
        lambda x, m: (x * m).prod(1),
        second_order=False,
    ),
    Case("moments", lambda F, x: F.moments(x, axes=(0, 2)), (CUBE,), lambda x: [x.mean((0, 2)), x.var((0, 2))]),
    Case("argmax", lambda F, x: F.argmax(x, axis=1), (CUBE,), lambda x: x.argmax(1)),
    Case("argmin", lambda F, x: F.argmin(x), (CUBE,), lambda x: x.argmin().reshape(1)),
    Case("argmax_channel", lambda F, x: F.argmax_channel(x), (MATRIX,), lambda x: x.argmax(1)),
    Case("sort", lambda F, x: F.sort(x, axis=1, is_ascend=False), (CUBE,), lambda x: -np.sort(-x, 1)),
    Case("sort_flat", lambda F, x: F.sort(x, axis=None), (MATRIX,), lambda x: np.sort(x, None)),
    Case("argsort", lambda F, x: F.argsort(x), (CUBE,), np.argsort),
    Case("topk", lambda F, x: F.topk(x), (CUBE,), lambda x: x.argmax(-1)[..., None]),
    Case(
        "topk_both",
        lambda F, x: F.topk(x, axis=0, k=2, ret_typ="both", is_ascend=True),
        (MATRIX,),
        lambda x: [np.sort(x, 0)[:2], x.argsort(0)[:2]],
    ),
    Case("topk_mask", lambda F, x: F.topk(x, k=2, ret_typ="mask"), (MATRIX,), lambda x: x > x.min(1, keepdims=True)),
    *(
        Case(
            f"{name}_{shape}_{axis}".replace(" ", ""),
            lambda F, x, name=name, axis=axis: getattr(F, name)(x, axis=axis, temperature=2.0),
            (shape,),
            lambda x, name=name, axis=axis: getattr(special, name)(x / 2, axis),
        )
        for name in ("softmax", "log_softmax")
        for shape, axis in ((CUBE, -1), (CUBE, 1), ((1, 19), 1), ((2, 17), 0))
    ),
    Case(
        "softmax_length",
        lambda F, x, n: F.softmax(x, n, use_length=True),
        (MATRIX, Fixed(LENGTHS, "int32")),
        masked_softmax,
    ),
    Case("Dropout_predict", lambda F, x: F.Dropout(x), (MATRIX,), lambda x: x, sparse={(C,): C}),
    Case(
        "Dropout",
        lambda F, x: F.Dropout(x),
        (Floats((16, 20), 1, 2),),
        is_dropped,
        gradient=False,
        random=True,
        training=True,
        sparse={(C,): C, (R,): R},
    ),
]

GAPS = Fixed([[0, np.nan, 0], [np.nan, np.nan, 0]])
CASES += [
    Case("nansum", lambda F, x, g: F.nansum(x + g, axis=0), ((2, 3), GAPS), lambda x, g: np.nansum(x + g, 0)),
    Case("nanprod", lambda F, x, g: (x + g).nanprod(axis=1), ((2, 3), GAPS), lambda x, g: np.nanprod(x + g, 1)),
    *(
        Case(
            f"cumsum_{axis}",
            lambda F, x, axis=axis: F.cumsum(x, axis),
            ((1, 3, 5),),
            lambda x, axis=axis: x.cumsum(axis),
        )
        for axis in (None, 0, 1, -1)
    ),
]
