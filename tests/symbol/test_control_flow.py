"""Loops, branches and masks in symbols, executors and exported blocks."""

import json
import pickle

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym

RNG = np.random.default_rng(0)
X, H, W = RNG.normal(size=(4, 2, 3)), RNG.normal(size=(2, 3)), RNG.normal(size=(3, 3))


def recurrence(F, x, h, w):
    doubled = w * 2  # computed outside the loop, and read inside

    def body(row, states):
        new = F.tanh(F.dot(states[0], doubled) + row)
        return [new, row], [new]

    (outputs, rows), (last,) = F.contrib.foreach(body, x, [h])
    return [outputs, rows, last]


def recurrence_reference(x, h, w):
    outputs = [h := np.tanh(h @ (2 * w) + row) for row in x]
    return [np.stack(outputs), x, h]


def nested(F, x, h, w):
    def outer(matrix, total):
        rows, _ = F.contrib.foreach(lambda row, none: (F.dot(w, row), []), matrix, [])
        return F.contrib.cond(F.sum(rows) > 0, lambda: rows, lambda: total), total + rows

    return list(F.contrib.foreach(outer, x, h))


def nested_reference(x, h, w):
    totals = h + np.cumsum([0 * h, *(x @ w.T)], axis=0)
    return [np.stack([rows if rows.sum() > 0 else totals[at] for at, rows in enumerate(x @ w.T)]), totals[-1]]


def growing(F, x, h, w):
    step = F.sum(x * x, axis=0)
    outputs, (last,) = F.contrib.while_loop(
        lambda h: F.sum(h) < 60, lambda h: (F.dot(h, w), [h + step]), [h], max_iterations=9
    )
    return [outputs, last]


def growing_reference(x, h, w):
    outputs, count = np.zeros((9, 2, 3)), 0
    while h.sum() < 60 and count < 9:
        outputs[count], h, count = h @ w, h + (x * x).sum(axis=0), count + 1
    return [outputs, h]


MODELS = {
    "foreach": (recurrence, recurrence_reference),
    "nested": (nested, nested_reference),
    "while_loop": (growing, growing_reference),
    "boolean_mask": (
        lambda F, x, h, w: [F.dot(F.contrib.boolean_mask(x, F.sum(x, axis=(1, 2)) > 0), w), h * 2],
        lambda x, h, w: [x[x.sum(axis=(1, 2)) > 0] @ w, h * 2],
    ),
}
each_model = pytest.mark.parametrize(("model", "reference"), MODELS.values(), ids=MODELS)


def arrays(*values):
    return [nd.array(value, dtype="float64") for value in values]


def graph(model):
    return sym.Group(model(sym, *map(sym.var, "xhw")))


def assert_same(found, expected):
    for array, values in zip(found, expected, strict=True):
        np.testing.assert_allclose(array.asnumpy(), values, atol=1e-6, strict=True)


def slopes(reference):
    """The gradients of the sum of all outputs, by finite differences."""
    found = [np.zeros_like(value) for value in (X, H, W)]
    for position, slope in enumerate(found):
        for at in np.ndindex(slope.shape):
            for sign in (1, -1):
                values = [X.copy(), H.copy(), W.copy()]
                values[position][at] += sign * 1e-6
                slope[at] += sign * sum(out.sum() for out in reference(*values)) / 2e-6
    return found


@each_model
def test_an_executor_of_the_saved_graph_gives_values_and_gradients(model, reference):
    loaded = pickle.loads(pickle.dumps(graph(model)))
    dtypes = dict.fromkeys("xhw", "float64")
    executor = loaded.simple_bind(mx.cpu(), x=X.shape, h=H.shape, w=W.shape, type_dict=dtypes)
    assert_same(executor.forward(x=-X, h=H, w=W), reference(-X, H, W))
    assert_same(executor.forward(is_train=True, x=X), reference(X, H, W))
    executor.backward()
    assert_same([executor.grad_dict[name] for name in "xhw"], slopes(reference))


@each_model
@pytest.mark.parametrize("on_symbols_alone", [False, True])
def test_a_hybridized_block_trains_and_exports_its_control_flow(model, reference, on_symbols_alone, tmp_path):
    net = gluon.nn.HybridLambda(lambda F, *inputs: model(sym if on_symbols_alone else F, *inputs))
    net.hybridize()
    inputs = arrays(X, H, W)
    for array in inputs:
        array.attach_grad()
    with autograd.record():
        outputs = net(*inputs)
    autograd.backward(outputs)
    assert_same([array.grad for array in inputs], slopes(reference))
    loaded = gluon.SymbolBlock.imports(net.export(tmp_path / "net")[0], ["data0", "data1", "data2"])
    longer = np.concatenate([-X, X[:1]])
    assert_same(loaded(*arrays(longer, H, W)), reference(longer, H, W))


def test_the_parameters_of_a_layer_in_a_loop_are_inferred_and_trained():
    def body(row, state):
        new = sym.BatchNorm(sym.FullyConnected(row, num_hidden=3, name="fc"), fix_gamma=False, name="bn") + state
        return [], new

    _, last = sym.contrib.foreach(body, sym.var("data"), sym.zeros((2, 3)))
    assert last.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    assert last.infer_shape(data=(7, 2, 5)) == ([(7, 2, 5), (3, 5), (3,), (3,), (3,)], [(2, 3)], [(3,), (3,)])
    executor = last.simple_bind(mx.cpu(), data=(7, 2, 5))
    executor.forward(fc_bias=np.ones(3))
    assert executor.aux_dict["bn_moving_mean"].asnumpy().tolist() == [0, 0, 0]
    executor.forward(is_train=True)
    np.testing.assert_allclose(executor.aux_dict["bn_moving_mean"].asnumpy(), 1 - 0.9**7, rtol=1e-5)


def test_a_module_fits_a_graph_that_branches():
    data = sym.var("data")
    sized = sym.contrib.cond(sym.max(data) > 10, lambda: data / 100, lambda: data)
    net = sym.LinearRegressionOutput(sym.FullyConnected(sized, num_hidden=1), name="softmax")
    x = RNG.uniform(0.2, 1, (64, 1))
    batches = mx.io.NDArrayIter(np.concatenate([x, 100 * x]), np.concatenate([3 * x, 3 * x]), 16)
    module = mx.mod.Module(net)
    module.fit(batches, num_epoch=40, eval_metric="mse", optimizer_params={"learning_rate": 0.7}, jit=True)
    assert module.score(batches, "mse")[0][1] < 1e-4


def test_a_loop_that_takes_no_step_gives_zeros():
    outputs, last = sym.contrib.while_loop(lambda i: i < 0, lambda i: (i * 2, i + 1), sym.var("i"), max_iterations=3)
    assert [x.asnumpy().tolist() for x in sym.Group([outputs, last]).eval(i=nd.array([5]))] == [[[0], [0], [0]], [5]]


def test_only_the_chosen_branch_is_computed():
    ids, table = sym.var("ids"), sym.var("table")
    rows = sym.contrib.cond(ids < 2, lambda: sym.take(table, ids, mode="raise"), lambda: ids * 0)
    assert [rows.eval(ids=nd.array([at]), table=nd.array([4, 5]))[0].asscalar() for at in (1, 9)] == [5, 0]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda x, h: sym.contrib.foreach(lambda row, s: (row, [s, s]), x, h), "takes 1 states, but gives 2"),
        (lambda x, h: sym.contrib.foreach(lambda row, s: (s, s), x, h), "does not use 'x'"),
        (lambda x, h: sym.contrib.foreach(lambda row, s: (row, s), nd.ones(2), h), "must be a Symbol"),
        (lambda x, h: sym.contrib.while_loop(lambda s: s, lambda s: (s, s), h), "max_iterations"),
        (lambda x, h: sym.contrib.cond(x, lambda: [h, h], lambda: h), "one branch has 2 outputs"),
        (lambda x, h: sym.contrib.cond(x, lambda: h, lambda: x).infer_shape(x=(1,), h=(2,)), "one branch gives"),
        (
            lambda x, h: sym.contrib.foreach(lambda row, s: (row, s.tile(2)), x, h)[1].infer_shape(x=(3, 2), h=(2,)),
            r"shape \(2,\) before a step, but \(4,\) after",
        ),
    ],
)
def test_a_loop_or_branch_that_cannot_work_is_refused(make, problem):
    with pytest.raises(mx.MXNetError, match=problem):
        make(sym.var("x"), sym.var("h"))


@pytest.mark.parametrize("model", [recurrence, nested, growing])
def test_damaged_attributes_of_a_saved_loop_are_refused(model):
    text = graph(model).tojson()
    at, node = next((at, node) for at, node in enumerate(json.loads(text)["nodes"]) if "subgraphs" in node)
    damage = [{"attrs": node["attrs"] | {key: bad}} for key in node["attrs"] if "locs" in key for bad in ("[9]", "x")]
    for change in [*damage, {"subgraphs": []}, {"subgraphs": [1] * len(node["subgraphs"])}, {"inputs": []}]:
        damaged = json.loads(text)
        damaged["nodes"][at] |= change
        with pytest.raises(mx.MXNetError, match=f"cannot load a symbol .* node {at}"):
            sym.load_json(json.dumps(damaged))
