"""Dense operators are replayed natively, with the bits and the errors of their own kernels."""

import numpy as np
import pytest

from nbtensor import autograd, nd
from nbtensor.core.errors import MXNetError
from nbtensor.engine.gradients import backpropagate
from nbtensor.engine.program import Program
from nbtensor.engine.tracing import Trace


@pytest.fixture(autouse=True)
def no_generated_kernels(monkeypatch):
    monkeypatch.setenv("NBTENSOR_FUSION", "off")


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [nd.array(rng.normal(size=shape), dtype=dtype) for shape in shapes]


def programs(function, arrays, differentiated=0):
    """With and without jit. They give the output, and the gradients of the first inputs for the output as a head."""
    trace = Trace()
    with autograd.record(), trace.active():
        inputs = [trace.variable(array._spec) for array in arrays]
        out = nd.concat(*[x.reshape(-1) for x in function(*inputs)], dim=0)
    entries, targets = [trace.entry_of(out)], {trace.entry_of(x): "default" for x in inputs[:differentiated]}
    if targets:
        with autograd.pause(), trace.active():
            entries += map(trace.entry_of, backpropagate(entries[:1], [out], targets)[0].values())
    assert len(entries) == 1 + differentiated
    return Program(trace, entries, jit=True), Program(trace, entries)


def check(function, arrays, differentiated=0, in_python=()):
    replayed, plain = programs(function, arrays, differentiated)
    left = {node.op.name for node in replayed.nodes if node.plan.kernel_name != "native" and not node.plan.aliases}
    assert left == set(in_python)
    for got, want in zip(replayed.call(arrays)[0], plain.call(arrays)[0], strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_array_equal(got.asnumpy(), want.asnumpy())
    return replayed


# Rows, depth and columns: blocks, inner products, weighted rows, outer products and spans.
SIZES = [(9, 20, 33), (2, 50, 40), (40, 50, 1), (3, 600, 40), (20, 1, 40), (7, 4200, 9), (70, 300, 130)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", SIZES)
def test_products_with_their_epilogues_and_gradients(sizes, dtype):
    def layers(x, weight, bias, residual, other):
        hidden = nd.FullyConnected(x, weight, bias, num_hidden=len(weight)).relu()
        return [nd.dot(hidden, other), nd.dot(x, weight.T) + residual]

    rows, depth, columns = sizes
    arrays = normal((rows, depth), (columns, depth), (columns,), (rows, columns), (columns, 5), dtype=dtype)
    check(layers, arrays, 3)


def test_the_gradient_of_relu_is_taken_in_the_product_before_it():
    def layers(x, weight):
        return [nd.dot(x.relu(), weight)]

    x, weight = arrays = normal((9, 37), (37, 5))
    x[0, 0], weight[1, 1] = np.nan, np.inf
    program = programs(layers, arrays, 1)[1]
    assert "_dot_relu_slope" in [node.op.name for node in program.nodes]
    got = program.call(arrays)[0][1]
    x.attach_grad()
    with autograd.record():
        (out,) = layers(x, weight)
    out.backward(out)
    np.testing.assert_array_equal(got.asnumpy(), x.grad.asnumpy())


def test_one_replay_takes_factors_with_and_without_zeros():
    x, weight = normal((256, 600), (600, 130))
    replayed = check(lambda x, weight: [nd.dot(x, weight)], [x, weight])
    assert "pack_and_mark" in [launch[0] for launch in replayed.nodes[0].op.launches]
    for factor in (x.relu(), x, x * 0):
        got = replayed.call([factor, weight])[0][0].asnumpy()
        np.testing.assert_allclose(got, (factor.asnumpy() @ weight.asnumpy()).ravel(), atol=1e-3)


CASES = {
    "sums": (lambda x: [x.sum(0), x.sum((0, 2)), x.max(1), x.mean(0), x.mean()], [(600, 3, 5)], 0),
    "softmax": (
        lambda x: [x.softmax(axis=1, temperature=2), x.log_softmax(axis=2), x.softmax(axis=0)],
        [(3, 40, 7)],
        1,
    ),
    "long_softmax": (lambda x: [x.log_softmax()], [(3, 70)], 1),
    "layer_norm": (lambda *inputs: [nd.LayerNorm(*inputs)], [(5, 9, 37), (37,), (37,)], 3),
    "instance_norm": (lambda *inputs: [nd.InstanceNorm(*inputs)], [(5, 3, 37), (3,), (3,)], 3),
    "joins": (lambda *parts: [nd.stack(*parts, axis=1), nd.concat(*parts, dim=-1)], [(4, 3)] * 19, 2),
    "split": (lambda x: nd.split(x, 3, axis=-1), [(4, 5, 6)], 1),
    "transposes": (lambda x: [x.transpose((2, 0, 1)), x.swapaxes(0, 1)], [(18, 5, 21)], 1),
    "slices": (lambda x: [x[:, 1:4], x[::-2, :, 2:], x[1:3]], [(5, 6, 7)], 1),
    "casts": (lambda x: [x.astype("float16").astype(x.dtype), x.astype(x.dtype)], [(5, 21)], 1),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_operators_and_their_gradients(name, dtype):
    function, shapes, differentiated = CASES[name]
    arrays = normal(*shapes, dtype=dtype)
    sums = {node.op.name for node in programs(function, arrays, differentiated)[1].nodes} & {"add_n"}
    check(function, arrays, differentiated, sums)


def choices(x, ids):
    return [
        x.pick(ids, axis=2),
        x.pick(ids, axis=2, mode="clip"),
        x.take(ids, axis=2),
        x.take(ids, axis=1, mode="clip"),
    ]


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_picks_and_takes_with_good_and_bad_ids(dtype):
    (x,), ids = normal((2, 3, 5)), nd.array([[0, 4, -1], [2, 2, 3]], dtype=dtype)
    for each in range(4):
        check(lambda *inputs, each=each: choices(*inputs)[each : each + 1], [x, ids], 1)
    replayed = check(lambda *inputs: choices(*inputs)[:2], [x, ids], 1)
    ids[1, 1] = 5
    with pytest.raises(IndexError, match="pick: the index at position 4 is 5"):
        replayed.call([x, ids])


def test_many_repeats_of_an_id_are_still_summed_widely():
    check(lambda x, ids: [x.take(ids, axis=1)], [*normal((2, 3)), nd.zeros(5000)], 1, ["_scatter_slices"])


def test_a_cast_refuses_what_does_not_fit():
    (x,) = normal((5, 7))
    replayed = check(lambda x: [x.astype("int32").T], [x])
    with pytest.raises(MXNetError, match="clip it first"):
        replayed.call([x * 1e12])


def test_float32_overflow_is_still_taken_in_float64():
    x, gamma, beta = normal((4, 600), (600,), (600,))
    big = (x.abs() + 1) * 1e37
    np.testing.assert_allclose(
        check(lambda x: [x.mean(1)], [x]).call([big])[0][0].asnumpy(), big.asnumpy().mean(1, "f8"), 1e-6
    )
    normalised = check(lambda *inputs: [nd.LayerNorm(*inputs)], [big, gamma, beta]).call([big, gamma, beta])[0][0]
    assert np.isfinite(normalised.asnumpy()).all()


def test_a_ranked_product():
    check(lambda x, items: nd.dot(x, items).topk(k=3, ret_typ="both"), normal((7, 9), (9, 2100)), 1)


def test_empty_arrays_keep_their_own_kernels():
    x, weight = normal((3, 0), (0, 4))
    replayed = programs(lambda x, w: [nd.dot(x, w).tanh(), x.T, x.sum(1), x.softmax(axis=0)], [x, weight], 2)[0]
    assert replayed.call([x, weight])[0][0].asnumpy().tolist() == [0] * 15


def launches(program):
    return [launch[0] for node in program.nodes for launch in getattr(node.op, "launches", ())]


def test_a_bias_gradient_is_summed_before_the_next_layer():
    def layers(x, weight, first, second):
        return [nd.FullyConnected(nd.FullyConnected(x, weight, first, num_hidden=64), weight, second, num_hidden=64)]

    def biases_first(first, second, x, weight):
        return layers(x, weight, first, second)

    names = launches(check(biases_first, normal((64,), (64,), (512, 64), (64, 64)), 2))
    assert names[-5:] == ["reduce_blocks", "reduce_blocks", "multiply", "reduce_blocks", "reduce_blocks"]


def test_the_parts_of_a_split_are_read_in_place_unless_they_are_returned(monkeypatch):
    def function(x):
        first, second, _ = nd.split(x, 3, axis=0, squeeze_axis=True)
        return [nd.dot(first, second), nd.dot(second, first)]

    monkeypatch.setenv("NBTENSOR_FUSION", "on")
    (x,) = normal((3, 5, 5))
    assert "split" not in launches(check(function, [x]))
    trace = Trace()
    with trace.active():
        row = nd.split(trace.variable(x._spec), 3, axis=0)[1].reshape(-1)
    (got,), want = Program(trace, [trace.entry_of(row)], jit=True).call([x])[0], x.asnumpy()[1].ravel()
    x[:] = 0
    np.testing.assert_array_equal(got.asnumpy(), want)
