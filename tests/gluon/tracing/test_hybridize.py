import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import nn

maybe_hybridized = pytest.mark.parametrize("hybridize", [False, True])


class Model(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Dense(3, "tanh", in_units=3) for _ in range(2))
        self.scale, self.traces = 1.0, []

    def forward(self, x):
        self.traces.append(x.shape)
        return self.second(self.first(x)) * (self.scale + autograd.is_training())


def model(hybridize=True):
    mx.random.seed(0)
    net = Model()
    net.initialize(mx.init.Normal(1))
    net.hybridize(hybridize)
    return net


def fresh_layer(net):
    layer = nn.Dense(3, dtype=net.first.weight.dtype)
    layer.initialize(mx.init.Constant(0.3), ctx=net.first.weight.list_ctx())
    net.second = layer


CHANGES = {
    "nothing": lambda net: None,
    "set_data": lambda net: net.first.weight.set_data(net.first.weight.data().T),
    "float64": lambda net: net.cast("float64"),
    "float32": lambda net: net.collect_params().setattr("dtype", "float32"),
    "tie": lambda net: setattr(net.second, "weight", net.first.weight),
    "share": lambda net: net.second.share_parameters(net.first.collect_params("bias")),
    "child": fresh_layer,
    "freeze": lambda net: net.first.setattr("grad_req", "null"),
    "add": lambda net: net.setattr("grad_req", "add"),
    "write": lambda net: net.setattr("grad_req", "write"),
    "reinitialize": lambda net: net.initialize(mx.init.Constant(0.2), force_reinit=True),
    "load": lambda net: net.load_dict({"first.bias": nd.ones(3)}, allow_missing=True, cast_dtype=True),
    "move": lambda net: net.reset_ctx(mx.cpu(1)),
    "attribute": lambda net: setattr(net, "scale", net.scale + 1),
    "activation": lambda net: setattr(net.first, "act", None),
}


def observe(net, rows, is_recording, is_training):
    weight = net.first.weight.list_data()[0]
    x = nd.array(np.linspace(-1, 1, 3 * rows).reshape(rows, 3), weight.ctx, weight.dtype)
    x.attach_grad()
    with (autograd.record if is_recording else autograd.pause)(is_training):
        y = net(x)
    if is_recording:
        y.backward()
    return [y, x.grad, *[p.grad() for p in net.collect_params().values() if p.grad_req != "null"]]


@settings(max_examples=80)
@given(st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_a_cached_graph_is_never_stale(steps):
    plain, cached = model(False), model()
    for change, *flags in [("nothing", *steps[0][1:]), *steps]:
        for net in (plain, cached):
            CHANGES[change](net)
        for got, want in zip(observe(cached, 2, *flags), observe(plain, 2, *flags), strict=True):
            assert (got.dtype, got.ctx) == (want.dtype, want.ctx)
            assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def test_graphs_survive_changes_that_do_not_concern_them():
    net, other = model(), model()
    for step in range(6):
        nn.Dense(1, in_units=1).initialize()
        other.scale, net.scale = step, 1.0
        net.first.setattr("grad_req", ["null", "write"][step % 2])
        net.second.bias.set_data(nd.ones(3) * step)
        observe(net, 1 + step % 2, True, True)
    assert net.traces == [(1, 3), (2, 3)]


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("nbtensor.gluon.tracing.sized_cache.MAX_BYTES", 200_000)
    net = model()
    for rows in [*range(1, 100), 99, 1]:
        net(nd.ones((rows, 3)))
    assert net.traces[-2:] == [(99, 3), (1, 3)] and len(net.traces) == 100


def test_nested_arguments_constants_and_results():
    class Nested(gluon.HybridBlock):
        def forward(self, pair, missing, *, power=1):
            return {"sum": pair[0] ** power + pair[1], "rest": (pair[0], [missing])}

    net, a, b = Nested(), nd.array([2]), nd.array([3])
    net.hybridize()
    for power in (1, 3, 1):
        out = net([a, b], None, power=power)
        assert out["sum"].asscalar() == 2**power + 3 and out["rest"][0].asscalar() == 2 and out["rest"][1] == [None]
    with pytest.raises(TypeError, match="hashable"):
        net([a, b], np.ones(2))


def test_reading_values_in_a_trace_is_explained_and_harmless():
    net = nn.HybridLambda(lambda F, x: x * x.asscalar())
    net.hybridize()
    with pytest.raises(mx.MXNetError, match="cannot read values"):
        net(nd.array([3]))
    net.hybridize(False)
    assert net(nd.array([3])).asscalar() == 9


def test_a_plain_block_inside_still_runs_at_every_call():
    net = nn.HybridSequential()
    net.add(nn.Activation("relu"), nn.Lambda(lambda x: x * x.asscalar()))
    net.hybridize()
    assert [net(nd.array([x])).asscalar() for x in (2, 3)] == [4, 9]


def test_arrays_from_outside_are_read_afresh_and_get_gradients():
    outside = nd.array([2])
    net = nn.HybridLambda(lambda F, x: x * outside)
    net.hybridize()
    with autograd.record():
        net(nd.array([5]))
    outside[:] = 3
    outside.attach_grad()
    with autograd.record():
        y = net(nd.array([5]))
    y.backward()
    assert (y.asscalar(), outside.grad.asscalar()) == (15, 5)


def test_unknown_options_are_refused():
    model().hybridize(static_alloc=True, static_shape=True)
    for options in ({"static": True}, {"backend": "MKLDNN"}):
        with pytest.raises(mx.MXNetError, match=next(iter(options))):
            model().hybridize(**options)


@maybe_hybridized
@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "softrelu"])
def test_second_derivatives_of_a_dense_stack(activation, hybridize):
    functions = {"tanh": np.tanh, "sigmoid": lambda z: 1 / (1 + np.exp(-z)), "softrelu": lambda z: np.log1p(np.exp(z))}
    net, rng = nn.HybridSequential(), np.random.default_rng(0)
    net.add(*[nn.Dense(units, activation, dtype="float64") for units in (4, 3, 1)])
    values = [rng.normal(size=shape) for shape in [(2, 3), (4, 3), 4, (3, 4), 3, (1, 3), 1]]
    x, params = nd.array(values[0], dtype="float64"), list(net.collect_params().values())
    for parameter, value in zip(params, values[1:], strict=True):
        parameter.set_data(value)
    net.hybridize(hybridize)
    x.attach_grad()
    with autograd.record():
        penalty = autograd.grad(net(x), x, create_graph=True)[0].square().sum()
    penalty.backward()

    def output(h, *weights):
        for weight, bias in zip(weights[::2], weights[1::2], strict=True):
            h = functions[activation](h @ weight.T + bias)
        return h.sum()

    def slope(function, point, position, step):
        def moved(shift):
            return function(*point[:position], point[position] + shift, *point[position + 1 :])

        shifts = step * np.eye(point[position].size).reshape(-1, *point[position].shape)
        return np.reshape([(moved(shift) - moved(-shift)) / (2 * step) for shift in shifts], point[position].shape)

    for position, grad in enumerate([x.grad, *[parameter.grad() for parameter in params]]):
        want = slope(lambda *point: np.sum(slope(output, point, 0, 1e-4) ** 2), values, position, 1e-4)
        assert_allclose(grad, want, rtol=1e-4, atol=1e-6)


@maybe_hybridized
def test_threads_share_first_calls_and_later_ones(hybridize):
    interval, gate = sys.getswitchinterval(), threading.Barrier(4)

    def serve(net, worker):
        gate.wait(30)
        return [net(nd.ones((1 + (worker + call) % 3, 5))).asnumpy()[0] for call in range(6)]

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(8):
                net = nn.HybridSequential()
                net.add(nn.Dense(4), nn.Dense(2))
                net.initialize(mx.init.Normal(1))
                net.hybridize(hybridize)
                results = list(pool.map(serve, [net] * 4, range(4)))
                want = net[1].weight.data().asnumpy() @ net[0].weight.data().asnumpy().sum(1)
                assert_allclose(results, np.broadcast_to(want, (4, 6, 2)), atol=1e-4)
    finally:
        sys.setswitchinterval(interval)


def test_a_tied_table_keeps_a_row_sparse_gradient():
    table = nn.Embedding(50, 2, sparse_grad=True)
    net = gluon.contrib.nn.HybridConcurrent()
    net.add(table, nn.Embedding(50, 2, sparse_grad=True, params=table.params))
    net.initialize()
    net.hybridize()
    with nd.sparse.strict_mode():
        with autograd.record():
            y = net(nd.array([30, 4, 30]))
        y.backward()
    assert_array_equal(table.weight.grad().indices, [4, 30])
    assert_array_equal(table.weight.grad().data, [[2, 2], [4, 4]])


class Portable(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.norm, self.rnn, self.head = nn.BatchNorm(axis=2), gluon.rnn.GRU(3), nn.Dense(2)

    def hybrid_forward(self, F, x):
        y = self.head(F.relu(self.rnn(self.norm(x))))
        return y + 1, [y**2, y]


class SymbolsOnly(Portable):
    def hybrid_forward(self, F, x):
        y = self.head(mx.sym.relu(self.rnn(self.norm(x))))
        return y + F.ones((0, 2)), F.Group([F.pow(y, 2), y])


def test_a_forward_that_needs_symbols_trains_and_exports(tmp_path):
    x, results = nd.array(np.random.default_rng(0).normal(size=(4, 2, 3))), []
    for net in (Portable(), SymbolsOnly()):
        net.initialize(mx.init.Constant(0.3))
        net.hybridize(type(net) is SymbolsOnly)
        with autograd.record():
            first, (second, third) = net(x)
        autograd.backward([first, second, third])
        symbol_file, param_file = net.export(tmp_path / "net")
        served = gluon.SymbolBlock.imports(symbol_file, "data", param_file)(x[:3])
        results.append([first, second, net.norm.gamma.grad(), net.norm.running_mean.data(), *served])
    for expected, found in zip(*results, strict=True):
        assert_allclose(found.asnumpy(), expected.asnumpy(), rtol=1e-5, atol=1e-6)
