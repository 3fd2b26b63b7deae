"""`hybridize(jit=True)` against plain `hybridize()`, and the values that its backward pass works out again."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.engine import recomputation
from nbtensor.engine.differentiable import Differentiable
from nbtensor.engine.tracing import Trace
from nbtensor.gluon import SymbolBlock, nn
from nbtensor_ops import launcher


def gated(x, y):
    return nd.sigmoid(x * y + 0.5) * nd.tanh(x)


def block(function, jit):
    net = nn.HybridLambda(lambda F, *inputs: function(*inputs))
    net.hybridize(jit=jit)
    return net


def variables(seed=0, shape=(6, 6), dtype="float32"):
    rng = np.random.RandomState(seed)
    arrays = [nd.array(rng.uniform(-1, 1, shape), dtype=dtype) for _ in range(2)]
    for array in arrays:
        array.attach_grad()
    return arrays


def agree(observe, function, tolerance=1e-5):
    """`observe(net)` gives arrays, or None for an error about an overwritten array. Returns which."""
    found = []
    for jit in (True, False):
        try:
            found.append([array.asnumpy() for array in observe(block(function, jit))])
        except mx.MXNetError as error:
            assert "modified in place" in str(error)
            found.append(None)
    assert (found[0] is None) == (found[1] is None)
    for got, want in zip(found[0] or (), found[1] or (), strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    return found[0] is not None


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def first_order(net, output=0, overwritten=None, **options):
    arrays = variables(**options)
    with autograd.record():
        outputs = listed(net(*arrays))
    if overwritten is not None:
        [*arrays, *outputs][overwritten][:] = 7
    outputs[output].backward()
    return [*outputs, *[array.grad for array in arrays]]


def second_order(net, **options):
    arrays = variables(**options)
    with autograd.record():
        slopes = autograd.grad(listed(net(*arrays)), arrays, create_graph=True)
        penalty = slopes[0].square() + slopes[1] * arrays[0]
    penalty.backward()
    return [*slopes, *[array.grad for array in arrays]]


def traced(function):
    trace = Trace()
    with autograd.record(), trace.active():
        outputs = listed(function(*[trace.variable(array._spec) for array in variables()]))
    return Differentiable(trace, outputs, ("default", "default"), jit=True)


def stored(function):
    """The names of the operators whose results the forward pass leaves for the backward one."""
    return sorted(node.op.name for node, _ in traced(function).kept if node.op is not None)


# ---- the option


def test_the_option_reaches_children_and_survives_copies_and_casts():
    net, inner = nn.Sequential(), nn.HybridSequential()
    inner.add(nn.Dense(2, in_units=2))
    net.add(inner, nn.Lambda("tanh"))
    net.initialize()
    net.hybridize(jit=True, static_alloc=True)
    net.cast("float64")
    for other in (inner, copy.deepcopy(inner), pickle.loads(pickle.dumps(inner))):
        assert other._graphs.jit and other[0]._graphs.jit
    net.hybridize()
    assert not inner._graphs.jit and not inner[0]._graphs.jit
    with pytest.raises(mx.MXNetError, match="jit must be True or False"):
        net.hybridize(jit="fast")
    assert not inner._graphs.jit


def operators_run(net):
    (graph,) = net._graphs._graphs.values()
    return [node.op.name for function in graph.functions.values() for node in function.forward.nodes]


def test_only_the_option_generates_kernels_and_an_exported_block_takes_it_too(tmp_path):
    plain, jit, arrays = block(gated, False), block(gated, True), variables()
    want = plain(*arrays).asnumpy()
    np.testing.assert_allclose(jit(*arrays).asnumpy(), want, atol=1e-6)
    symbol_file, _ = jit.export(tmp_path / "net")
    loaded = SymbolBlock.imports(symbol_file, ["data0", "data1"])
    loaded.hybridize(jit=True)
    np.testing.assert_allclose(loaded(*arrays).asnumpy(), want, atol=1e-6)
    assert operators_run(jit) == operators_run(loaded) == ["_replay"] and "_replay" not in operators_run(plain)


# ---- gradients


def test_gradients_of_first_and_second_order():
    assert agree(first_order, gated) and agree(second_order, gated)


@pytest.mark.parametrize("jit", [False, True])
def test_a_second_derivative_needs_no_gradient_of_constants(jit, monkeypatch):
    monkeypatch.setenv("NBTENSOR_FUSION", "off")
    net, (x, data) = block(lambda x, data: ((x + 1) * nd.full(x.shape, 3) * data).square(), jit), variables()
    with autograd.record():
        (slope,) = autograd.grad(net(x, data.detach()), x, create_graph=True)
    slope.backward()
    np.testing.assert_allclose(x.grad.asnumpy(), 18 * data.asnumpy() ** 2, rtol=1e-5)


def test_a_retained_graph_holds_only_the_output():
    net, (x, y) = block(gated, True), variables(shape=(64, 64))
    with autograd.record():
        net(x, y).backward()
    want, live = x.grad.asnumpy(), launcher.pool_statistics()[0]
    with autograd.record():
        out = net(x, y)
    assert launcher.pool_statistics()[0] - live < 2 * 4 * x.size
    for _ in range(2):
        x.grad[:] = 0
        out.backward(retain_graph=True)
        np.testing.assert_array_equal(x.grad.asnumpy(), want)


def test_threads_share_a_block():
    net = block(gated, True)

    def run(seed):
        return [array.asnumpy() for array in first_order(net, seed=seed)]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([*pool.map(run, range(40))], [*map(run, range(40))])


def test_the_profiler_sees_both_passes(tmp_path):
    net = block(gated, True)
    want = [array.asnumpy() for array in first_order(net)]
    mx.profiler.set_config(filename=str(tmp_path / "profile.json"), profile_all=True)
    mx.profiler.set_state("run")
    try:
        got = [array.asnumpy() for array in first_order(net)]
    finally:
        mx.profiler.set_state("stop")
        mx.profiler.dump()
    np.testing.assert_array_equal(got, want)
    text = (tmp_path / "profile.json").read_text()
    assert text.count('"_replay"') >= 2 and '"backward"' in text


# ---- what is recomputed


def test_what_is_stored():
    assert stored(gated) == []
    assert stored(lambda x, y: gated(x.reshape(-1), y.reshape(-1)).reshape(4, 9)) == ["Reshape", "Reshape"]  # views
    assert stored(lambda x, y: nd.exp(x) * 2 + y) == ["exp"]  # the plain backward pass does not read x
    assert stored(lambda x, y: nd.dot(nd.tanh(x * y), y)) == ["tanh"]  # the product needs it in memory
    assert stored(lambda x, y: gated(nd.dot(x, y), y)) == ["dot"]
    assert stored(lambda x, y: nd.tanh(x * y * nd.random.uniform(shape=x.shape)) * 2) == ["_random_uniform"]
    assert stored(lambda x, y: (nd.exp(x) * 2, x * y)) == ["exp"]  # only the second output's gradient reads x


def test_a_long_chain_is_repeated_only_in_part(monkeypatch):
    def chain(x, y):
        for _ in range(4):
            y = nd.tanh(y * x)
        return y

    monkeypatch.setattr(recomputation, "_MOST_REPEATED", 3)
    assert stored(chain) == ["broadcast_mul"] * 2 + ["tanh"] * 2 and len(traced(chain).recomputed) == 3
    assert agree(first_order, chain) and agree(second_order, chain)


def test_overwriting_an_input_raises_as_it_does_without_the_option():
    assert [agree(lambda net, at=at: first_order(net, 0, at), gated) for at in range(3)] == [False, False, True]


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a + b,
    lambda a, b: nd.tanh(a),
    lambda a, b: nd.sigmoid(a) * 2,
    lambda a, b: nd.relu(a - b),
    lambda a, b: nd.sin(a.reshape(-1)).reshape(a.shape),
    lambda a, b: a.reshape(-1).reshape(a.shape),
    lambda a, b: nd.dot(a, b) / 6,
    lambda a, b: a * nd.full(a.shape, 0.5, dtype=a.dtype),
    lambda a, b: a * b.mean(axis=1, keepdims=True),
    lambda a, b: a * b.detach(),
]


def random_function(seed):
    def function(*inputs):
        rng, values = np.random.RandomState(seed), [*inputs]
        for _ in range(7):
            first, second = values[-1 - rng.randint(2)], values[rng.randint(len(values))]
            values.append(STEPS[rng.randint(len(STEPS))](first, second))
        return [values[-1], values[rng.randint(2, len(values))]][: 1 + seed % 2]

    return function


def check_random_function(seed):
    function, options = random_function(seed), {"dtype": "float64"}
    assert agree(lambda net: second_order(net, **options), function, 1e-10)
    for output in range(1 + seed % 2):
        for overwritten in (None, *range(3 + seed % 2)):
            agree(lambda net, a=output, b=overwritten: first_order(net, a, b, **options), function, 1e-10)


def test_random_functions_without_generated_kernels(monkeypatch):
    monkeypatch.setenv("NBTENSOR_FUSION", "off")
    assert sum(bool(traced(random_function(seed)).recomputed) for seed in range(30)) >= 10
    for seed in range(30):
        check_random_function(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_functions(seed):
    check_random_function(seed)
