import numpy as np

import nbtensor as mx
from operator_table import C, Case, D, Fixed, R

CUBE, MATRIX = (2, 3, 4), (5, 4)
KEPT = {(C,): C, (R,): R}
WIDE = Fixed(np.zeros((3, 2, 4)))


def unary(name, options, reference, shape=CUBE, **rest):
    label = "_".join([name, *(f"{key}={value}" for key, value in options.items())]).replace(" ", "")
    return Case(label, lambda F, x: getattr(F, name)(x, **options), (shape,), reference, **rest)


def subscript(label, key, shape=CUBE, **rest):
    return Case(
        f"getitem_{label}", lambda F, x: x[key], (shape,), lambda x: np.atleast_1d(x[key]), arrays_only=True, **rest
    )


def assignment(label, key, value_shape):
    def assign(x, value):
        out = x * 1
        out[key] = value
        return out

    return Case(f"setitem_{label}", lambda F, *inputs: assign(*inputs), (CUBE, value_shape), assign, arrays_only=True)


def made(name, make, expected):
    return Case(name, lambda F, x: F.broadcast_add(x, make(F)), (Fixed([2], "float32"),), lambda x: x + expected)


CASES = [
    *(
        unary("reshape", {"shape": codes}, lambda x, shape=shape: x.reshape(shape))
        for codes, shape in {
            (0, -1): (2, 12),
            (-2, 1): (2, 3, 4, 1),
            (-3, 0): (6, 4),
            (0, 0, -4, 2, -1): (2, 3, 2, 2),
        }.items()
    ),
    unary("reshape", {"shape": (-1, 0), "reverse": True}, lambda x: x.reshape(6, 4)),
    unary("reshape", {"shape": (2, 10)}, lambda x: x.reshape(2, 10), MATRIX, sparse={(C,): C}),
    unary("flatten", {}, lambda x: x.reshape(2, 12), sparse={(R,): R}),
    unary("expand_dims", {"axis": -2}, lambda x: x[:, :, None]),
    unary("squeeze", {}, np.squeeze, (1, 3, 1, 2)),
    unary("squeeze", {"axis": 2}, lambda x: x[:, :, 0], (1, 3, 1, 2)),
    unary("transpose", {}, np.transpose, MATRIX, sparse={(C,): C, (R,): C}),
    unary("transpose", {"axes": (1, 2, 0)}, lambda x: x.transpose(1, 2, 0)),
    unary("swapaxes", {"dim1": 1, "dim2": 2}, lambda x: x.swapaxes(1, 2), sparse={(R,): R}),
    unary("broadcast_to", {"shape": (0, 3, 2)}, lambda x: np.broadcast_to(x, (2, 3, 2)), (2, 1, 1)),
    unary("broadcast_axis", {"axis": 1, "size": 3}, lambda x: x.repeat(3, 1), (2, 1, 2)),
    unary("tile", {"reps": (2, 1, 2)}, lambda x: np.tile(x, (2, 1, 2)), (2, 3)),
    unary("repeat", {"repeats": 2}, lambda x: x.repeat(2)),
    unary("repeat", {"repeats": 2, "axis": -2}, lambda x: x.repeat(2, 1)),
    unary("flip", {"axis": (0, 2)}, lambda x: x[::-1, :, ::-1]),
    unary("slice", {"begin": (1,), "end": (4,)}, lambda x: x[1:4], MATRIX, sparse=KEPT),
    unary("slice", {"begin": (1, 1), "end": (None, -1)}, lambda x: x[1:, 1:-1], MATRIX, sparse=KEPT),
    unary("slice", {"begin": (0, 1), "end": (5, 4), "step": (2, 2)}, lambda x: x[::2, 1::2], MATRIX, sparse=KEPT),
    unary("slice", {"begin": (None,), "end": (None,), "step": (-2,)}, lambda x: x[::-2], MATRIX, sparse={(C,): C}),
    unary("slice_axis", {"axis": -1, "begin": 1, "end": None}, lambda x: x[:, 1:], MATRIX, sparse=KEPT),
    unary("split", {"num_outputs": 2, "axis": 2}, lambda x: np.split(x, 2, 2)),
    unary("split", {"num_outputs": 3, "squeeze_axis": True}, lambda x: list(x.swapaxes(0, 1))),
    unary("split_v2", {"indices_or_sections": (1, 3), "axis": 2}, lambda x: np.split(x, (1, 3), 2)),
    unary("split_v2", {"indices_or_sections": 2}, lambda x: np.split(x, 2)),
    unary("shape_array", {}, lambda x: np.array(x.shape), gradient=False),
    unary("size_array", {}, lambda x: np.array([x.size]), gradient=False),
    Case("split_unused", lambda F, x: F.split(x, num_outputs=3)[1], (CUBE,), lambda x: x[:, 1:2]),
    Case("reshape_like", lambda F, a, b: F.reshape_like(a, b), (CUBE, WIDE), lambda a, b: a.reshape(b.shape)),
    Case("broadcast_like", lambda F, a, b: F.broadcast_like(a, b), ((3, 1, 1), WIDE), lambda a, b: a + b),
    Case("slice_like", lambda F, a, b: F.slice_like(a, b, axes=(1,)), (CUBE, WIDE), lambda a, b: a[:, :2]),
    Case("concat", lambda F, *x: F.concat(*x), (CUBE, (2, 1, 4)), lambda *x: np.concatenate(x, 1)),
    Case(
        "concat_rows",
        lambda F, *x: F.concat(*x, dim=0),
        (MATRIX, (3, 4)),
        lambda *x: np.vstack(x),
        sparse={(C, C): C, (R, R): R},
    ),
    Case("stack", lambda F, *x: F.stack(*x, axis=-1), (MATRIX, MATRIX), lambda *x: np.stack(x, -1)),
    made("zeros", lambda F: F.zeros((2, 3)), np.zeros((2, 3))),
    made("ones", lambda F: F.ones((2, 3)), np.ones((2, 3))),
    made("arange", lambda F: F.arange(1, 3, 0.5, repeat=2), np.arange(1, 3, 0.5).repeat(2)),
    made("eye", lambda F: F.eye(2, 3, 1), np.eye(2, 3, 1)),
    subscript("row", -1, sparse={(R,): D}),
    subscript("element", (1, -2, 3)),
    subscript("mixed", (None, ..., slice(None, None, -2), 1)),
    subscript("rows", [4, 0, -1], MATRIX, sparse={(C,): C, (R,): D}),
    subscript("pairs", ([1, 0], slice(None), [3, 3])),
    subscript("mask", np.arange(6).reshape(2, 3) % 2 == 0),
    assignment("region", (slice(None), 1), (4,)),
    assignment("rows", [1, 0, 1], (3, 3, 4)),
    assignment("pairs", ([1, 0], 2, [3, 1]), (2,)),
    Case(
        "copyto",
        lambda F, x: x.copyto(mx.Context(x.ctx.device_type, x.ctx.device_id)),
        (MATRIX,),
        lambda x: x,
        sparse=KEPT,
        arrays_only=True,
    ),
]

CASES += [
    Case("linspace", lambda F: F.linspace(-1, 2, 4), (), lambda: np.array([-1, 0, 1, 2])),
    Case("linspace_open", lambda F: F.linspace(0, 10, 4, False, dtype="int32"), (), lambda: np.array([0, 2, 5, 7])),
    Case(
        "arange_like",
        lambda F, x: F.contrib.arange_like(x, 1, 0.5, repeat=2),
        ((2, 3),),
        lambda x: np.array([[1, 1, 1.5], [1.5, 2, 2]]),
    ),
    Case("arange_like_axis", lambda F, x: F.contrib.arange_like(x, axis=-1), ((2, 3),), lambda x: np.arange(3)),
    Case(
        "moveaxis",
        lambda F, x: F.moveaxis(x, (0, 1), (-1, 0)),
        ((2, 3, 4),),
        lambda x: np.moveaxis(x, (0, 1), (-1, 0)),
        arrays_only=True,
    ),
]
