import numpy as np
from scipy import special

from nbtensor.core.op import BUILDERS
from operator_table import C, Case, D, Fixed, Floats, R

MATRIX = (4, 3)
ANY, POSITIVE, UNIT = Floats(MATRIX), Floats(MATRIX, 0.3, 2), Floats(MATRIX, -0.8, 0.8)
KEPT = {(C,): C, (R,): R}
UNION = {(C, C): C, (R, R): R}
MIXED = {(C, D): D, (D, C): D, (R, D): D, (D, R): D}

# name: (input, reference, whether sparse storage is kept)
UNARY = {
    **{
        name: (ANY, getattr(np, name), True) for name in ("abs", "sign", "negative", "square", "floor", "ceil", "trunc")
    },
    **{
        name: (ANY, getattr(np, name), True) for name in ("fix", "cbrt", "expm1", "degrees", "radians", "sin", "arctan")
    },
    **{name: (ANY, getattr(np, name), True) for name in ("sinh", "tanh", "arcsinh", "rint")},
    **{name: (UNIT, getattr(np, name), True) for name in ("tan", "arcsin", "arctanh", "log1p")},
    **{name: (ANY, getattr(np, name), False) for name in ("exp", "cos", "cosh", "logical_not")},
    **{name: (POSITIVE, getattr(np, name), False) for name in ("log", "log2", "log10", "reciprocal")},
    "round": (ANY, np.round, True),
    "relu": (ANY, lambda x: np.maximum(x, 0), True),
    "sqrt": (POSITIVE, np.sqrt, True),
    "softsign": (ANY, lambda x: x / (1 + abs(x)), True),
    "erf": (ANY, special.erf, True),
    "identity": (ANY, lambda x: x, True),
    "zeros_like": (ANY, np.zeros_like, True),
    "rsqrt": (POSITIVE, lambda x: x**-0.5, False),
    "rcbrt": (POSITIVE, lambda x: 1 / np.cbrt(x), False),
    "sigmoid": (ANY, special.expit, False),
    "arccos": (UNIT, np.arccos, False),
    "arccosh": (Floats(MATRIX, 1.3, 3), np.arccosh, False),
    "ones_like": (ANY, np.ones_like, False),
}

# name: (reference, input, sparse storage between arrays of one shape)
BINARY = {
    "add": (np.add, ANY, UNION | MIXED),
    "sub": (np.subtract, ANY, UNION | MIXED),
    "mul": (np.multiply, ANY, UNION | {(C, D): C, (D, C): C, (R, D): R, (D, R): R}),
    "div": (np.divide, POSITIVE, {(C, D): C, (R, D): D}),
    "mod": (np.mod, ANY, {}),
    "power": (np.power, POSITIVE, {}),
    "hypot": (np.hypot, ANY, {}),
    "maximum": (np.maximum, ANY, UNION),
    "minimum": (np.minimum, ANY, UNION),
    "equal": (np.equal, ANY, {}),
    "not_equal": (np.not_equal, ANY, UNION),
    "greater": (np.greater, ANY, UNION),
    "greater_equal": (np.greater_equal, ANY, {}),
    "lesser": (np.less, ANY, UNION),
    "lesser_equal": (np.less_equal, ANY, {}),
    "logical_and": (np.logical_and, ANY, {(C, C): C, (R, D): R}),
    "logical_or": (np.logical_or, ANY, UNION),
    "logical_xor": (np.logical_xor, ANY, UNION),
}
FUNCTIONS = {"sub": "subtract", "mul": "multiply", "div": "divide", "mod": "modulo"}
KEPT_BY_SCALAR = {"mul", "div", "mod", "power", "minimum", "equal", "greater", "greater_equal", "logical_and"}
ACTIVATIONS = {name: UNARY[name][1] for name in ("relu", "sigmoid", "tanh", "softsign")}
ACTIVATIONS["softrelu"] = lambda x: np.logaddexp(0, x)


def binary_cases(name, reference, x, sparse):
    function = FUNCTIONS.get(name, name)
    column, row = Floats((4, 1, 1), x.low, x.high), Floats((2, 3), x.low, x.high)
    with_scalar = KEPT if name in KEPT_BY_SCALAR else {(C,): D, (R,): D} if name in ("add", "sub") else {}
    yield Case(f"broadcast_{name}", lambda F, a, b: getattr(F, f"broadcast_{name}")(a, b), (column, row), reference)
    yield Case(
        f"broadcast_{name}_alike",
        lambda F, a, b: getattr(F, f"broadcast_{name}")(a, b),
        (x, x),
        reference,
        sparse=sparse,
    )
    strict = BUILDERS[f"elemwise_{name}" if name in ("add", "sub", "mul", "div") else f"_{name}"]
    yield Case(f"{name}_of_one_shape", lambda F, a, b: strict(a, b), (x, x), reference)
    yield Case(
        f"{name}_scalar",
        lambda F, a: getattr(F, function)(a, 1.25),
        (x,),
        lambda a: reference(a, 1.25),
        sparse=with_scalar,
    )
    yield Case(f"scalar_{name}", lambda F, a: getattr(F, function)(1.25, a), (x,), lambda a: reference(1.25, a))


CASES = [
    *(
        Case(name, lambda F, x, name=name: getattr(F, name)(x), (x,), reference, sparse=KEPT if keeps else {})
        for name, (x, reference, keeps) in UNARY.items()
    ),
    *(case for name, row in BINARY.items() for case in binary_cases(name, *row)),
    *(
        Case(
            f"elemwise_{name}",
            lambda F, a, b, name=name: getattr(F, f"elemwise_{name}")(a, b),
            (x, x),
            reference,
            sparse=sparse,
        )
        for name, (reference, x, sparse) in BINARY.items()
        if name in ("add", "sub", "mul")
    ),
    Case(
        "elemwise_div", lambda F, a, b: F.elemwise_div(a, b), (ANY, POSITIVE), np.divide, sparse={(C, D): D, (R, D): D}
    ),
    *(
        Case(
            f"{name}_by_{shape}",
            lambda F, a, b, name=name: getattr(F, name)(a, b),
            (ANY, Floats(shape, 0.5, 2)),
            reference,
            sparse={(C, D): C, (R, D): R},
        )
        for name, reference in (("broadcast_mul", np.multiply), ("broadcast_div", np.divide))
        for shape in ((4, 1), (1, 3), (3,), (1,))
    ),
    *(
        Case(f"Activation_{kind}", lambda F, x, kind=kind: F.Activation(x, act_type=kind), (ANY,), reference)
        for kind, reference in ACTIVATIONS.items()
    ),
    Case(
        "broadcast_six_axes",
        lambda F, a, b: F.broadcast_mul(a, b),
        ((2, 1, 2, 1, 2, 1), (1, 2, 1, 2, 1, 2)),
        np.multiply,
    ),
    Case("squared", lambda F, x: x**2, (ANY,), np.square, sparse=KEPT),
    Case("plus_zero", lambda F, x: x + 0, (ANY,), lambda x: x, sparse=KEPT),
    Case("not_zero", lambda F, x: x != 0, (ANY,), lambda x: x != 0, sparse=KEPT),
    Case("clip", lambda F, x: F.clip(x, -1, 0.7), (ANY,), lambda x: x.clip(-1, 0.7), sparse=KEPT),
    Case(
        "clip_above_zero", lambda F, x: F.clip(x, 0.5, 1), (ANY,), lambda x: x.clip(0.5, 1), sparse={(C,): D, (R,): D}
    ),
    Case(
        "add_n",
        lambda F, *x: F.add_n(*x),
        (ANY,) * 3,
        lambda *x: sum(x),
        sparse={(R, R, R): R, (C, C, C): C, (D, C, D): D, (R, D, C): D},
    ),
    Case("add_n_of_six", lambda F, a, b: F.add_n(a, b, a, b, b, a), (ANY, ANY), lambda a, b: 3 * (a + b), sparse=UNION),
    Case("BlockGrad", lambda F, x: F.BlockGrad(x), (ANY,), lambda x: x, gradient=lambda heads, x: [0 * x], sparse=KEPT),
    Case("cast", lambda F, x: F.cast(x, dtype="float64"), (ANY,), lambda x: x, sparse=KEPT),
    Case("cast_to_integers", lambda F, x: F.cast(x, dtype="int32"), (ANY,), np.trunc, gradient=False),
    *(
        Case(
            f"cast_storage_{stype}",
            lambda F, x, stype=stype: F.cast_storage(x, stype=stype),
            (Fixed([[0, 1, 0], [0, 0, 0], [2, 0, 3], [0, 4, 0]]),),
            lambda x: x,
            sparse={(source,): stype for source in (D, C, R)},
        )
        for stype in (D, C, R)
    ),
    Case("through_csr", lambda F, x: F.cast_storage(F.cast_storage(2 * x, C), D), (ANY,), lambda x: 2 * x),
]
