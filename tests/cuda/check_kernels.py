"""The backend's functions against NumPy and SciPy, at sizes that split rows and fill blocks on this device."""

import itertools

import numpy as np
import pytest
from scipy import sparse, special

from nbtensor_ops import cpu, formulas, random_bits, update_rules
from nbtensor_ops.cuda.elementwise import BINARY, UNARY
from nbtensor_ops.cuda.kernel import DTYPES, FLOATS
from nbtensor_ops.cuda.vision import convolution
from nbtensor_ops.products import Epilogue, Product
from nbtensor_ops.windows import Window

F32, F64, I64 = map(np.dtype, ("f4", "f8", "i8"))
TOLERANCE = {2: 4e-3, 4: 2e-5, 8: 1e-12}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def close(got, want, scale=1):
    assert got.shape == want.shape
    tolerance = scale * TOLERANCE[got.itemsize] if got.dtype.kind == "f" else 0
    np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), tolerance, tolerance)


def whole(rng, shape, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    return rng.integers(0 if np.dtype(dtype).kind in "ub" else -3, 4, shape).astype(dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_and_fills(call, source):
    values = np.array([0, 1, 2.75, 100, 0.5, 127] + [-1.5, -100] * (source.kind in "fi")).astype(source)
    for target in DTYPES:
        fitting = values[values >= 0] if source.kind == "f" and target.kind == "u" else values
        same(call("cast", fitting, target), fitting.astype(target))
    for size in (0, 1, 6, 32):
        same(call("full", (size,), source, values[-1]), np.full(size, values[-1]))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_rearrangements(call, rng, dtype):
    for rank in (0, 1, 2, 2, 3, 3, 3, 6):
        shape = tuple(rng.choice([1, 2, 3, 4, 8], rank).tolist()) if rank < 6 else (2,) * 6
        x, axes = rng.integers(0, 200, shape).astype(dtype), tuple(rng.permutation(rank).tolist())
        for order in (axes, tuple(range(rank))[::-1]):
            same(call("transpose", x, order), x.transpose(order))
        slices = tuple(slice(rng.choice([None, 0, 1, 4]), None, rng.choice([1, 1, 1, 2, -1])) for _ in shape[:2])
        region = [range(size)[part] for size, part in zip(shape, slices, strict=False)]
        same(call("take_region", x, region), x[slices])
        changed, row = x.copy(), rng.integers(0, 200, x[slices].shape[-1:]).astype(dtype)
        changed[slices] = row
        same(call("put_region", x, region, row, written=True)[0], changed)
        same(call("broadcast", x, (2, *shape)), np.broadcast_to(x, (2, *shape)))
        for axis in range(min(rank, 3)):
            same(call("concatenate", [x, changed], axis), np.concatenate([x, changed], axis))


def test_overlapping_and_misaligned_views(gpu):
    values = np.arange(41, dtype=F32)
    x = gpu.from_host(values, F32)
    same(gpu.to_host(gpu.binary(formulas.add, x[1:], x[:40])), values[1:] + values[:40])
    same(gpu.to_host(gpu.unary(formulas.negative, x[1:])), -values[1:])
    same(gpu.to_host(gpu.gather_rows(x[1:].reshape(10, 4), gpu.arange(2))), values[1:9].reshape(2, 4))
    gpu.assign(x[1:], x[:40])
    same(gpu.to_host(x)[1:], values[:40])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_formulas_agree_with_the_cpu_on_special_numbers(call, dtype):
    special_numbers = (
        [0.25, -0.5, 2.5, np.inf, -np.inf, np.nan, 30, -0.0] if dtype.kind == "f" else [100, -1, 127, -128]
    )
    x = np.array([0, 1, -7, 3, *special_numbers]).astype(dtype)
    y = np.roll(x, 3)
    wide = dtype if dtype in (F32, F64, np.uint64) else F32 if dtype.kind == "f" else I64
    for formula in (*UNARY, *BINARY):
        if dtype.kind == "f" or formula in formulas.FOR_INTEGERS:
            name, operands = ("unary", [x]) if formula in UNARY else ("binary", [x, y])
            want = cpu.cast(getattr(cpu, name)(formula, *(part.astype(wide) for part in operands)), dtype)
            (close if dtype.kind == "f" else same)(call(name, formula, *operands), want)


@pytest.mark.parametrize(
    "shapes", [((3, 8), (8,)), ((3, 1), (4,)), ((), ()), ((0, 4), (4,)), ((2, 1, 2, 1, 2, 1), (2, 1, 2, 1, 2))]
)
def test_broadcasting(call, rng, shapes):
    a, b = (whole(rng, shape, F32) for shape in shapes)
    same(call("binary", formulas.subtract, a, b), np.asarray(a - b))


@pytest.mark.parametrize("count", range(1, 9))
def test_add_all(call, rng, count):
    terms = [whole(rng, 5, F32) for _ in range(count)]
    same(call("add_all", terms), sum(terms))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "i4", "u8"])
def test_reductions(gpu, call, rng, dtype):
    block, span, warp = gpu.device.block, gpu.device.span, gpu.device.warp
    layouts = [((2, 2 * block * span + 3), (1,)), ((3 * span + 1, warp + 1), (0,)), ((3, 5, 2), (0, 2)), ((3, 0), (1,))]
    for shape, axes in layouts:
        x = whole(rng, shape, dtype)
        same(call("reduce", formulas.add, x, axes), x.sum(axes, x.dtype, keepdims=True))
        if x.size:
            same(call("reduce", formulas.minimum, x, axes), x.min(axes, keepdims=True))
            same(call("arg_extreme", x, axes[0], True), x.argmax(axes[0], keepdims=True))
            same(call("argsort", x, axes[0], False, shape[axes[0]]), np.argsort(-x.astype("i8"), axes[0], "stable"))


def test_nan_is_the_extreme(call):
    x = np.array([[1, np.nan, 5, np.nan, 0], [2, 1, 1, 2, 2]], F32)
    same(call("arg_extreme", x, 1, False), np.array([[1], [1]]))
    same(call("reduce", formulas.maximum, x, (1,)), x.max(1, keepdims=True))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softmax(gpu, call, rng, dtype):
    for shape in [(3, 4 * gpu.device.block + 1), (2, 7, 2), (2, 3, gpu.device.warp + 1), (0, 3), (3, 1)]:
        x = (100 + 3 * rng.normal(size=shape)).astype(dtype)
        for logarithm, reference in ((False, special.softmax), (True, special.log_softmax)):
            close(call("softmax", x, 1, logarithm), reference(x.astype("f8"), 1))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i4", "i8"])
@pytest.mark.parametrize("mode", ["raise", "clip", "wrap", "python", "absent", "padded", "optional"])
def test_ids_resolve_as_on_the_cpu(call, dtype, mode):
    extras = [[], [-1], [-6, 5], [7, -100]] + [[np.nan, 9], [np.inf], [-np.inf], [-0.5, 4.5]] * ("f" in dtype)
    for extra, limit in [*itertools.product(extras, [5]), ([], 0)]:
        ids = np.array([0, 4, *extra, 2], dtype)
        (got, bad), (want, first) = call("resolve_ids", ids, limit, mode), cpu.resolve_ids(ids, limit, mode)
        assert bad == first
        if bad is None:
            same(got, want)
        elif limit:
            assert call("resolve_known_ids", ids, limit, mode)[0][bad] == 0


def skewed_ids(gpu, rng):
    """Runs of every kind: loose entries, spans, and spans of spans, on and off their boundaries."""
    span = gpu.device.span
    counts = [span, 1, 2 * span * span + span + 2, 0, 3, 2 * span + 1, span * span, 1]
    return rng.permutation(np.repeat(np.arange(len(counts)) * 3, counts))


@pytest.mark.parametrize("dtype,width", [("f4", 1), ("f4", 3), ("f4", 4), ("f4", 8), ("f8", 2), ("f2", 2), ("i4", 1)])
@pytest.mark.parametrize("offset", [0, 2**40])
def test_sums_by_position_under_skew(gpu, call, rng, dtype, width, offset):
    ids = skewed_ids(gpu, rng)
    rows, want = whole(rng, (len(ids), width), dtype), np.zeros((ids.max() + 1, width))
    np.add.at(want, ids, rows)
    distinct, sums = call("sum_by_position", ids + offset, offset + 30, rows)
    same(distinct, np.unique(ids) + offset)
    same(sums, want[np.unique(ids)].astype(dtype))
    signs = (ids % 2 * 2 - 1).astype(dtype)
    same(call("sum_by_position", ids + offset, offset + 30, rows * signs[:, None], signs)[1], sums)


def test_sums_repeat_to_the_bit(gpu, call, rng):
    ids = skewed_ids(gpu, rng)
    rows = rng.normal(size=(len(ids), 4)).astype(F32)
    same(*(call("sum_by_position", ids, 30, rows)[1] for _ in range(2)))


def random_csr(rng, lengths, columns):
    indices = np.concatenate([np.sort(rng.choice(columns, length, replace=False)) for length in [0, *lengths]])
    values = rng.integers(1, 4, len(indices)).astype(F32)
    matrix = sparse.csr_array((values, indices, np.cumsum([0, *lengths])), (len(lengths), columns))
    return matrix, matrix.indptr.astype(I64), matrix.indices.astype(I64)


@pytest.mark.parametrize("width", [0, 1, 5, 12])
@pytest.mark.parametrize("kind", ["skewed", "empty", "no rows"])
def test_sparse_products(gpu, call, rng, kind, width):
    columns = 2 * gpu.device.span**2 + 5
    lengths = {"skewed": [0, 2, columns, 0, 0, gpu.device.span, 1, 0], "empty": [0, 0], "no rows": []}[kind]
    matrix, *pattern = random_csr(rng, lengths, columns)
    right, left = whole(rng, (columns, width), F32), whole(rng, (len(lengths), width), F32)
    same(call("csr_dot", *pattern, matrix.data, right), matrix @ right)
    distinct, sums = call("csr_transposed_dot", *pattern, matrix.data, columns, left, {})
    same(distinct, np.unique(pattern[1]))
    same(sums, (matrix.T @ left)[distinct])
    same(call("sampled_dot", *pattern, left, right), (left @ right.T)[matrix.nonzero()])


@pytest.mark.parametrize("lengths", [([3, 0, 9, 1, 0], [2, 4, 9, 0, 0]), ([0, 0], [1, 5]), ([4, 1], [0, 0]), ([], [])])
def test_patterns(call, rng, lengths):
    (a, *first), (b, *second) = (random_csr(rng, own, 12) for own in lengths)
    union, flipped = a + b, a.T.tocsr()
    indptr, indices, in_a, in_b = call("pattern_union", *first, *second)
    same(indptr, union.indptr.astype(I64))
    same(indices, union.indices.astype(I64))
    same(np.append(a.data, 0)[in_a] + np.append(b.data, 0)[in_b], union.data.astype(np.append(a.data, 0).dtype))
    places = {place: at for at, place in enumerate(zip(*b.nonzero(), strict=True))}
    assert call("locate_entries", *first, *second).tolist() == [
        places.get(p, -1) for p in zip(*a.nonzero(), strict=True)
    ]
    transposed = call("order_by_slot", first[1], 12, first[0], a.data)
    assert [part.tolist() for part in transposed] == [
        x.tolist() for x in (flipped.indptr, flipped.indices, flipped.data)
    ]
    rows = np.arange(a.shape[0])[::-1].repeat(2)
    for columns, want in ((None, a[rows]), ((2, 9), a[rows][:, 2:9])):
        found = call("csr_rows", *first, a.data, rows, columns)
        assert [part.tolist() for part in found] == [x.tolist() for x in (want.indptr, want.indices, want.data)]
    for got, want in zip(call("group", first[1], 12), np.unique(first[1], return_inverse=True), strict=True):
        same(got, want)


@pytest.mark.parametrize("blocks,extra", [(0, 0), (0, 1), (1, -1), (1, 0), (3, 1), (None, 0), (None, 5)])
def test_grouping_around_the_ends_of_tiles(gpu, call, rng, blocks, extra):
    block = gpu.device.block
    count = (4 * block if blocks is None else blocks) * block + extra  # None: tiles of more than one block
    ids = rng.integers(0, count // 2 + 1, count)
    for got, want in zip(call("group", ids, count + 1), np.unique(ids, return_inverse=True), strict=True):
        same(got, want)


@pytest.mark.parametrize("dtype", ["?", "f2", "f4", "i8"])
@pytest.mark.parametrize("width", [1, 3, 16])
def test_rows(call, rng, dtype, width):
    table, rows, positions = whole(rng, (6, width), dtype), whole(rng, (3, width), dtype), np.array([4, 0, 5])
    same(call("gather_rows", table, np.array([[5, -1]])), np.stack([table[5], np.zeros_like(table[0])])[None])
    for accumulate in (False, True):
        want = table.copy()
        want[positions] = table[positions] + rows if accumulate else rows
        same(call("put_rows", table, positions, rows, accumulate, written=True)[0], want)
    table[1:3], table[2, -1] = 0, 1
    same(call("nonzero_rows", table), np.flatnonzero(table.any(1)))


@pytest.mark.parametrize("dtype", ["f4", "i1", "i8"])
@pytest.mark.parametrize("flips", list(itertools.product([False, True], repeat=2)))
def test_matmul(call, rng, dtype, flips):
    for stack, terms in (((), 4), ((2,), 4), ((), 0)):
        a, b = whole(rng, (*stack, 3, terms), dtype), whole(rng, (*stack, terms, 2), dtype)
        same(call("matmul", a.mT if flips[0] else a, b.mT if flips[1] else b, *flips), a @ b)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "epilogue", [Epilogue(True), Epilogue(False, True, low=0.0), Epilogue(True, True, -2.0, 1.0, formulas.tanh)]
)
def test_matmul_with_an_epilogue(gpu, rng, dtype, epilogue):
    a, b, bias, residual = (whole(rng, shape, dtype) for shape in ((3, 4), (5, 4), (5,), (3, 5)))
    a[0, 0], product = np.nan, Product(1, 3, 4, 5, False, True)
    want = np.clip(a @ b.T + bias * epilogue.has_bias + residual * epilogue.has_residual, epilogue.low, epilogue.high)
    a, b, *terms = (gpu.from_host(x, dtype) for x in (a, b, *itertools.compress((bias, residual), epilogue)))
    assert not gpu.packed_size(product, dtype)
    for right, is_packed in ((b, False), (gpu.pack_factor(b, 4, 5, True), True)):
        got = gpu.prepare_matmul(product, dtype, (3, 5), epilogue, is_packed)(a, right, *terms)
        close(gpu.to_host(got), np.tanh(want) if epilogue.activation else want)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("terms", [1, 7, 64])
def test_a_stack_of_inner_products(call, rng, dtype, terms):
    a, b = whole(rng, (5, 1, terms), dtype), whole(rng, (5, 1, terms), dtype)
    same(call("matmul", a, b, False, True), a @ b.mT)


@pytest.mark.parametrize("stack", [(), (1,), (2,)])
@pytest.mark.parametrize("flips", list(itertools.product([False, True], repeat=2)))
def test_a_float16_inner_product_is_summed_in_float32(call, stack, flips):
    for left, right, total in (([400, -400, 3], [500, 500, 2], 6), ([2048] + [1] * 40, [1] * 41, 2088)):
        a, b = np.tile(np.array(left, "f2"), (*stack, 1, 1)), np.tile(np.array(right, "f2"), (*stack, 1, 1)).mT
        got = call("matmul", a.mT if flips[0] else a, b.mT if flips[1] else b, *flips)
        same(got, np.full((*stack, 1, 1), total, "f2"))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(
    "stack,rows,columns,extra", [((), 1, 1, 5), ((), 2, 3, 1024), ((2,), 1, 1, 1), ((2,), 2, 1, 7)]
)
def test_long_products_do_not_drift(call, dtype, stack, rows, columns, extra):
    terms = 3 * 2**20 + extra
    a = np.tile(np.linspace(0.1, 0.2, rows).astype(dtype)[:, None], (*stack, 1, terms))
    b = np.tile(np.linspace(0.01, 0.03, columns).astype(dtype), (*stack, terms, 1))
    want = a[..., :1].astype("f8") * b[..., :1, :] * terms
    close(call("matmul", a, b), want)
    close(call("matmul", a.mT, b.mT, True, True), want)


@pytest.mark.parametrize("dtype", ["f2", "f4", "i8"])
@pytest.mark.parametrize("shape,axis", [((5,), 0), ((3, 5), 1), ((2, 5, 4), 1), ((0, 5), 1)])
def test_lookups_along_an_axis(call, rng, dtype, shape, axis):
    x, ids = rng.integers(0, 9, shape).astype(dtype), np.array([4, 0, 4])
    slices, want = x.take(ids, axis), np.zeros_like(x)
    np.add.at(want, (*[slice(None)] * axis, ids), slices)
    same(call("gather_slices", x, ids, axis), slices)
    same(call("scatter_slices", slices, ids, axis, 5), want)
    positions = np.indices(shape)[axis].take(ids, axis)
    same(call("add_along", x, slices, positions, axis, written=True)[0], x + want)
    same(
        call("one_hot", ids - 1, 4, np.array([2, 7], dtype)), np.where(ids[:, None] == range(1, 5), 7, 2).astype(dtype)
    )


@pytest.mark.parametrize("dtype", ["f2", "f4", "i8"])
@pytest.mark.parametrize("density", [0, 0.4])
def test_the_product_of_two_csr_matrices(call, rng, dtype, density):
    a, b = (sparse.csr_array(rng.integers(1, 4, shape) * (rng.random(shape) < density)) for shape in ((5, 6), (6, 7)))
    left, right, want = (
        (x.indptr.astype(I64), x.indices.astype(I64), x.data.astype(dtype)) for x in (a, b, (a @ b).sorted_indices())
    )
    for found, expected in zip(call("csr_times_csr", *left, *right, 7), want, strict=True):
        same(found, expected)
    same(call("csr_to_dense", *want, 7), (a @ b).toarray().astype(dtype))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(8,), (64,), (2, 8)])
def test_every_nan_sorts_last_and_ties_keep_their_order(call, dtype, shape):
    x = np.resize(np.array([np.nan, 0.0, np.copysign(np.nan, -1), -0.0, np.inf, np.nan, -np.inf, -2], dtype), shape)
    x.reshape(-1).view(f"u{x.itemsize}")[0] += 1  # a NaN with a payload
    for ascending in (True, False):
        for count in (3, shape[-1]):
            same(call("argsort", x, x.ndim - 1, ascending, count), cpu.argsort(x, x.ndim - 1, ascending, count))


@pytest.mark.parametrize(
    "rule", [*update_rules.STATE_COUNTS, None], ids=lambda rule: getattr(rule, "__name__", "by_row")
)
@pytest.mark.parametrize("dtype,width", [("f2", 2), ("f4", 3), ("f4", 16), ("f8", 1)])
@pytest.mark.parametrize("rows", [None, [1, 4], []])
def test_updates_agree_with_the_cpu(call, rng, rule, dtype, width, rows):
    rows = None if rows is None else np.array(rows, I64)
    weight, grad = (rng.normal(size=(count, width)).astype(dtype) for count in (5, 5 if rows is None else len(rows)))
    hyper, wide = (0.1, 0.01, 0.5, 0.4, 0.9, 0.01, 2.0, 0.5), np.promote_types(dtype, "f4")
    if rule:
        states = [rng.uniform(1, 2, weight.shape).astype(wide) / 4**k for k in range(update_rules.STATE_COUNTS[rule])]
        name, arguments = "update", (rule, rows, grad, weight, states, hyper)
    else:
        name, arguments = "update_by_row", (rows, grad, weight, rng.uniform(1, 2, 5).astype(wide), hyper)
    found = call(name, *arguments, written=True)
    getattr(cpu, name)(*arguments)
    close(found[-3], weight)
    close(np.array(found[-2], wide), np.array(arguments[-2], wide))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_random_streams_are_the_cpus(call, dtype):
    key = 2**63 - 12345
    same(call("dropout_mask", key, (40,), dtype, 0.3), cpu.dropout_mask(key, (40,), dtype, 0.3))
    for draw in (random_bits.uniform, random_bits.normal):
        close(call("sample", draw, key, (40,), dtype, 1.0, 2.0), cpu.sample(draw, key, (40,), dtype, 1.0, 2.0))


def test_channel_statistics_over_several_spans(gpu, call, rng):
    device = gpu.device
    for shape in [(3, 2, device.block * device.span + 1), (2 * device.span + 1, device.warp + 1, 1)]:
        x, center = rng.normal(50, 1, shape), rng.normal(size=shape[1])
        close(np.array(call("channel_moments", x)), np.array([x.mean((0, 2)), x.var((0, 2))]))
        sums = [x.sum((0, 2)), (x * (x - center[:, None])).sum((0, 2))]
        close(np.array(call("channel_sums", x, x, center)), np.array(sums))


def test_convolution_in_several_batches_agrees_with_the_cpu(call, rng, monkeypatch):
    monkeypatch.setattr(convolution, "_MAX_PATCH_ELEMENTS", 200)
    window = Window((2, 2), (2, 1), (1, 2), (1, 0))
    x, weight, y = (whole(rng, shape, F32) for shape in ((3, 4, 4, 4), (2, 2, 2, 2), (3, 2, 3, 2)))
    for name, *arguments in (
        ("convolve", x, weight, whole(rng, 2, F32), window, 2, (3, 2)),
        ("convolve_transposed", y, weight, whole(rng, 4, F32), window, 2, (4, 4)),
        ("convolve_weight_gradient", x, y, window, 2),
    ):
        same(call(name, *arguments), getattr(cpu, name)(*arguments))


FAR = 2**59
WINDOWS = [
    (Window((3, 2), (1, 2), (1, 1), (1, 1)), (4, 3)),
    (Window((2, 2), (1, 1), (2, 1), (0, 0)), (2, 4)),
    (Window((2, 2), (FAR, 1), (1, 1), (FAR, 3)), (3, 10)),
    (Window((3, 3), (1, 1), (FAR, FAR), (FAR, FAR)), (4, 5)),
]


@pytest.mark.parametrize("window,size", WINDOWS)
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_convolution_leaves_padding_out_as_the_cpu_does(call, rng, window, size, dtype):
    x, weight, y = (whole(rng, shape, dtype) for shape in ((2, 2, 4, 5), (4, 1, *window.kernel), (2, 4, *size)))
    x[1, 0, 1, 0] = weight[1, 0, 0, 0] = y[1, 2, 0, 0] = np.inf
    for name, *arguments in (
        ("convolve", x, weight, whole(rng, 4, dtype), window, 2, size),
        ("convolve", x, weight, whole(rng, 4, dtype), window, 2, size, (-1.5, 6.0)),
        ("convolve", x, weight[:, :, 1:2, :1].copy(), whole(rng, 4, dtype), window, 2, size),
        ("convolve_transposed", y, weight, whole(rng, 2, dtype), window, 2, (4, 5)),
        ("convolve_transposed", y, weight[:, :, 1:2, :1].copy(), whole(rng, 2, dtype), window, 2, (4, 5)),
        ("convolve_weight_gradient", x, y, window, 2),
    ):
        same(call(name, *arguments), getattr(cpu, name)(*arguments))


def test_a_vast_depthwise_convolution_builds_no_patches(call, rng, monkeypatch):
    monkeypatch.setattr(convolution, "_MAX_DEPTHWISE_PATCH_ELEMENTS", 10)
    monkeypatch.delattr(convolution, "matmul")
    x, weight, window = whole(rng, (2, 2, 7), F32), whole(rng, (2, 1, 3), F32), Window((3,), (1,), (1,), (1,))
    for name in ("convolve", "convolve_transposed"):
        same(call(name, x, weight, None, window, 2, (7,)), getattr(cpu, name)(x, weight, None, window, 2, (7,)))


@pytest.mark.parametrize(
    "kernel,stride,pad,size",
    [((3, 2), (2, 1), (1, 1), (2, 6)), ((1, 2), (3, 3), (2, 0), (3, 2)), ((FAR, FAR), (1, 2), (0, 0), (4, 3))],
)
def test_max_pooling_chooses_as_the_cpu_does(call, rng, kernel, stride, pad, size):
    x, y, window = whole(rng, (1, 3, 4, 5), F32), whole(rng, (1, 3, *size), F32), Window(kernel, stride, (1, 1), pad)
    x[0, 0, 1:], x[0, 1, 1, 1] = -np.inf, np.nan
    (out, choices), (want, cpu_choices) = call("max_pool", x, window, size, -9.0), cpu.max_pool(x, window, size, -9.0)
    same(out, want)
    same(call("scatter_chosen", y, choices, window, (4, 5)), cpu.scatter_chosen(y, cpu_choices, window, (4, 5)))
    same(call("scatter_chosen", y, choices, window, (4, 5), x), cpu.scatter_chosen(y, cpu_choices, window, (4, 5), x))
    same(call("gather_chosen", x, choices, window), cpu.gather_chosen(x, cpu_choices, window))
