import tracemalloc
from unittest import mock

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import init, nd


def filled(initializer, shape, name="a_weight", **options):
    mx.random.seed(0)
    array = nd.zeros(shape, **options)
    initializer(init.InitDesc(name) if type(name) is str else name, array)
    return array.asnumpy()


@pytest.mark.parametrize(
    ("initializer", "deviation", "limit"),
    [
        (init.Uniform(), 0.07 / 3**0.5, 0.07),
        (init.Normal(2), 2, None),
        (init.Xavier(), (1 / 400) ** 0.5, (3 / 400) ** 0.5),
        (init.Xavier("gaussian", "in", 2), (2 / 200) ** 0.5, None),
        (init.Xavier(factor_type="out"), (1 / 600) ** 0.5, (3 / 600) ** 0.5),
        (init.MSRAPrelu(slope=1), (1 / 400) ** 0.5, None),
    ],
)
def test_random_initializers_have_their_scale(initializer, deviation, limit):
    values = filled(init.create(initializer.dumps()), (150, 50, 4))
    assert values.std() == pytest.approx(deviation, rel=0.02) and abs(values.mean()) < 0.03 * deviation
    assert abs(values).max() == pytest.approx(limit, rel=0.01) if limit else abs(values).max() > 3 * deviation


@pytest.mark.parametrize(
    ("name", "value"), [("weight", 5), ("a_bias", 0), ("gamma", 1), ("beta", 0), ("a_moving_var", 1), ("a_min", 0)]
)
def test_the_end_of_the_name_decides(name, value):
    assert filled(init.Constant(5), 1, name) == value


def test_a_variables_own_initializer_wins():
    desc = init.InitDesc("bias", {"__init__": init.LSTMBias(2).dumps()})
    assert filled(init.One(), 8, desc).tolist() == [0, 0, 2, 2, 0, 0, 0, 0]


@pytest.mark.parametrize("shape", [(3, 2, 4), (8, 3)])
def test_orthogonal(shape):
    values = filled(init.Orthogonal(2), shape).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(values, compute_uv=False), 2, rtol=1e-5)


def test_bilinear():
    line = np.array([1, 3, 3, 1]) / 4
    np.testing.assert_allclose(filled(init.Bilinear(), (2, 1, 4, 4))[1, 0], np.outer(line, line))


def test_fused_rnn_fills_weights_then_biases():
    desc = init.InitDesc("parameters", {"__init__": init.FusedRNN(None, 1, 1, "lstm", forget_bias=3).dumps()})
    assert filled(init.Constant(2), 20, desc).tolist() == [2] * 12 + [0, 3, 0, 0] * 2


def test_mixed_and_load():
    loading = init.Load({"arg:a_weight": nd.array([7])}, init.Mixed(["b", ".*"], [init.One(), init.Constant(2)]))
    assert [filled(loading, 1, f"{name}_weight")[0] for name in "abc"] == [7, 1, 2]
    with pytest.raises(ValueError, match="shape"):
        filled(loading, 2)


def test_a_subclass_defines_init_weight():
    @init.register
    class Counting(init.Initializer):
        def _init_weight(self, name, arr):
            arr[:] = nd.arange(arr.size)

    assert filled(init.create("counting"), 3).tolist() == [0, 1, 2]


def test_row_sparse_tables_get_the_dense_values_block_by_block():
    dense = filled(init.Normal(1), (70_000, 32))
    np.testing.assert_array_equal(filled(init.Normal(1), (70_000, 32), stype="row_sparse"), dense)
    assert len(np.unique(dense[:, :2], axis=0)) == len(dense)
    huge = nd.sparse.zeros("row_sparse", (2**40, 4))
    init.Zero()("weight", huge)
    assert huge.indices.size == 0


def test_a_table_is_not_held_twice():
    table, row = nd.zeros((2_000_000, 4)), np.arange(4.0)
    tracemalloc.start()
    init.Constant(row)("weight", table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.size * 4 / 3 and table[1_999_999].asnumpy().tolist() == row.tolist()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: filled(init.One(), 1, "foo"), "foo"),
        (lambda: filled(init.Xavier(), 3), "2 axes"),
        (lambda: filled(init.Normal(), 3, dtype="int32"), "floating-point"),
        (lambda: filled(init.Constant([1, 2]), 3), "shape"),
        (lambda: filled(init.Mixed(["b"], [init.One()]), 1), "patterns"),
        (lambda: init.Xavier("normal"), "rnd_type"),
        (lambda: init.Normal(-1), "sigma"),
        (lambda: init.create("glorot"), "glorot"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@mock.patch.dict(mx.registry.registered(mx.init.Initializer))
def test_an_alias_is_another_name_for_an_initializer():
    @mx.initializer.alias("Lucky", "seven")
    class Sevens(mx.init.Initializer):
        def _init_weight(self, name, array):
            array[:] = 7

    assert {type(mx.init.create(name)) for name in ("lucky", "SEVEN", Sevens().dumps())} == {Sevens}
    with pytest.raises(TypeError, match="alias takes names"):
        mx.init.alias(Sevens)


def test_mixed_and_load_take_names_of_initializers():
    weights = [nd.full(1, 5) for _ in range(3)]
    mixed = mx.init.Mixed(["a", ".*"], ["ones", mx.init.Constant(2).dumps()])
    mixed("a_weight", weights[0])
    mixed("b_weight", weights[1])
    mx.init.Load({}, "zeros")("c_weight", weights[2])
    assert [weight.asscalar() for weight in weights] == [1, 2, 0]
    for initializers, message in ((["onse"], "unknown initializer"), ([mx.init.One], "for 'a'"), ("z", "a list")):
        with pytest.raises(mx.MXNetError, match=message):
            mx.init.Mixed(["a"], initializers)
