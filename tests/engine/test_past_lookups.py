"""A function of each row of a table moves past a lookup in a trace, and gives what eager code does."""

import json

import numpy as np
import pytest
import scipy.sparse

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.engine.program import Program

pytestmark = pytest.mark.filterwarnings("ignore::nbtensor.core.errors.StorageFallbackWarning")

HEIGHT, WIDTH = 61, 4

FUNCTIONS = {
    "square": lambda t: t.v.square(),
    "product": lambda t: t.v * t.v,
    "chain": lambda t: (0.5 * t.v + 1).tanh().exp(),
    "scaled": lambda t: t.v.square() * t.scale.exp(),
    "two tables": lambda t: t.v + t.w.sigmoid() * t.mask,
    "masked": lambda t: t.v * t.mask,
    "sum": lambda t: (t.v * t.v).sum(axis=1, keepdims=True),
    "square_sum": lambda t: nd._internal._square_sum(t.v, axis=1, keepdims=True),
    "normalized": lambda t: nd.L2Normalization(t.v),
    "by norm": lambda t: t.v / t.v.norm(axis=1, keepdims=True),
    "softmax": lambda t: t.v.softmax(),
    "layer norm": lambda t: nd.LayerNorm(t.v, t.scale, t.scale * 2),
    "cast": lambda t: t.v.astype("float64").sin().astype("float32"),
    "columns": lambda t: t.v[:, 1:3],
    "joined": lambda t: nd.concat(t.v.relu(), t.w, dim=1),
    "split": lambda t: nd.split(t.v, 2, axis=1)[1].clip(-0.5, 0.5),
    "reshaped": lambda t: t.v.reshape(0, 2, 2).max(axis=2),
    "low rank": lambda t: nd.dot(t.v, t.small),
    "layer": lambda t: nd.FullyConnected(t.v, t.small, t.scale, num_hidden=WIDTH),
    "stopped": lambda t: t.v * nd.stop_gradient(t.w),
    "paused": lambda t: t.v * paused(lambda: t.w.square()),
    "chosen": lambda t: nd.where(t.mask.sum(axis=1) > 2, t.v.square(), t.w),
}
LOOKUPS = {
    "take": lambda table, ids, x: nd.take(table, ids),
    "wrapped": lambda table, ids, x: nd.take(table, ids + HEIGHT, mode="wrap"),
    "index": lambda table, ids, x: table[ids.reshape(-1) - HEIGHT],
    "embedding": lambda table, ids, x: nd.Embedding(ids, table, *table.shape, sparse_grad=True),
    "dot": lambda table, ids, x: nd.dot(x.square(), table),
    "csr bags": lambda table, ids, x: bag(x, table, mode="mean"),
    "bags": lambda table, ids, x: bag(ids, table, padding_idx=7),
}


def bag(*inputs, **options):
    return mx.operators.lookup.bags.embedding_bag(*inputs, **options)


def paused(function):
    with autograd.pause():
        return function()


class Model(gluon.HybridBlock):
    def __init__(self, body, stype="default", grad_stype="row_sparse", is_partial=False):
        super().__init__()
        self.body, rng = body, np.random.default_rng(0)
        shapes = {"v": (HEIGHT, WIDTH), "w": (HEIGHT, WIDTH), "scale": (WIDTH,), "small": (WIDTH, WIDTH)}
        for name, shape in shapes.items():
            values = rng.normal(size=shape)
            values[:: 3 if name == "v" else 4] *= not (is_partial and name in "vw")
            array = nd.array(values, dtype="float32").tostype(stype if name in "vw" else "default")
            array.attach_grad(stype=grad_stype if name in "vw" else "default")
            setattr(self, name, array)
        self.mask = nd.array(rng.random((HEIGHT, WIDTH)) < 0.7, dtype="float32")

    def forward(self, ids, x):
        return self.body(self, ids, x)

    def trained(self):
        return [self.v, self.w, self.scale, self.small]


def batch(seed=0):
    rng = np.random.default_rng(seed)
    ids = nd.array([[3, 7, 3], [0, HEIGHT - 1, 9], *rng.integers(0, HEIGHT, (4, 3))], dtype="int64")
    return ids, nd.array(scipy.sparse.random(6, HEIGHT, 0.12, "csr", "float32", rng))


def results(model, inputs, order=1):
    """The output and the gradients. Some samples have a gradient of zero, as with a hinge loss."""
    with autograd.record():
        out = model(*inputs)
        weights = np.random.default_rng(1).normal(size=out.shape)
        weights[1::2] = 0
        loss = (out.tostype("default") * nd.array(weights, dtype=out.dtype)).sum()
        if order == 2:
            loss = autograd.grad(loss.square(), [model.v], create_graph=True)[0].tostype("default").square().sum()
    loss.backward()
    return [out, *[array.grad for array in model.trained()]]


def assert_agree(body, inputs=None, order=1, **storage):
    eager, traced = Model(body, **storage), Model(body, **storage)
    traced.hybridize()
    inputs = inputs or batch()
    for got, want in zip(results(traced, inputs, order), results(eager, inputs, order), strict=True):
        assert (got.stype, got.shape, got.dtype) == (want.stype, want.shape, want.dtype)
        is_number = np.isfinite(want.asnumpy())  # a NaN in a row that is not in use may vanish
        size = abs(want.asnumpy()[is_number]).max(initial=1)
        np.testing.assert_allclose(got.asnumpy()[is_number], want.asnumpy()[is_number], 1e-4, 2e-5 * size)
        if want.stype == "row_sparse" and is_number.all() and order == 1:
            assert got.indices.asnumpy().tolist() == want.indices.asnumpy().tolist()


@pytest.fixture
def whole_tables(monkeypatch):
    """The operators in new Programs that read or make a whole table."""
    found, build = [], Program.__init__

    def watched(self, *arguments, **options):
        build(self, *arguments, **options)
        for node in self.traced_nodes:
            makes_dense = any(x.shape[:1] == (HEIGHT,) and x.stype == "default" for x in node.plan.outputs)
            reads_all = node.plan.kernel_name == "stored_entries" and node.inputs[0][0].op is None
            if makes_dense or (reads_all and node.plan.spec.stype == "row_sparse"):
                found.append(node.op.name)

    monkeypatch.setattr(Program, "__init__", watched)
    return found


def body_of(function, lookup):
    return lambda model, ids, x: LOOKUPS[lookup](FUNCTIONS[function](model), ids, x)


@pytest.mark.parametrize("lookup", ["take", "embedding", "dot", "bags"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_of_rows_costs_the_rows_in_use(function, lookup, whole_tables):
    assert_agree(body_of(function, lookup))
    assert whole_tables == []


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("function", ["square", "square_sum", "masked", "normalized"])
def test_row_sparse_tables_cost_the_rows_in_use(function, lookup, whole_tables):
    assert_agree(body_of(function, lookup), stype="row_sparse", is_partial=True)
    assert whole_tables == []


@pytest.mark.parametrize("lookup", ["take", "dot"])
@pytest.mark.parametrize("function", [lambda t: t.v.tanh().sum(axis=1), lambda t: nd.stack(t.v, t.w.exp(), axis=-1)])
def test_tables_with_one_axis_or_three(function, lookup, whole_tables):
    assert_agree(lambda model, ids, x: LOOKUPS[lookup](function(model), ids, x))
    assert whole_tables == []


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_storage_gives_the_eager_results(function):
    for lookup in ("take", "dot"):
        assert_agree(body_of(function, lookup), grad_stype="default")
        assert_agree(body_of(function, lookup), stype="row_sparse")
        assert_agree(body_of(function, lookup), stype="row_sparse", is_partial=True)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_second_order_gradients(function):
    for lookup in ("take", "dot", "bags"):
        assert_agree(body_of(function, lookup), order=2)


@pytest.mark.parametrize("seed", range(40))
def test_sums_of_random_lookups_store_the_eager_rows(seed):
    rng = np.random.default_rng(seed)
    names = [*FUNCTIONS, *["plain"] * 8]
    terms = [(rng.choice(names), rng.choice([*LOOKUPS])) for _ in range(3)]

    def body(model, ids, x):
        tables = {name: FUNCTIONS.get(name, lambda t: t.v)(model) for name, _ in terms}
        return sum(LOOKUPS[lookup](tables[name], ids, x).reshape(6, -1).sum(axis=1) for name, lookup in terms)

    assert_agree(body, batch(seed), stype=["default", "row_sparse"][seed % 3 == 0])


@pytest.mark.parametrize("lookup", ["take", "dot", "bags"])
def test_rows_that_are_not_stored_stay_zero(lookup):
    def body(model, ids, x):
        return LOOKUPS[lookup](model.v * (1 / model.v.norm(axis=1, keepdims=True)), ids, x)

    model = Model(body, "row_sparse", is_partial=True)
    want = model(*batch()).asnumpy()
    model.hybridize()
    assert np.isfinite(want).all()
    np.testing.assert_allclose(model(*batch()).asnumpy(), want, 1e-5, 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.v.softmax(axis=0),
        lambda t: t.v - t.v.mean(axis=0),
        lambda t: t.v[::-1].square(),
        lambda t: t.v.reshape(WIDTH, HEIGHT).square().reshape(HEIGHT, WIDTH),
        lambda t: nd.concat(t.v[30:], t.w[:30], dim=0),
        lambda t: t.v.sum(axis=1, keepdims=True) * t.w.sum(axis=1),
        lambda t: nd.dot(nd.dot(t.v, t.w.T), t.w),
        lambda t: nd.cumsum(t.v, axis=0),
    ],
)
def test_functions_that_mix_rows(function):
    for lookup in ("take", "dot"):
        assert_agree(lambda model, ids, x, lookup=lookup: LOOKUPS[lookup](function(model), ids, x))


def test_dropout_of_a_table_gives_equal_ids_equal_rows():
    model = Model(lambda t, ids, x: nd.take(nd.Dropout(t.v.exp(), 0.5), ids))
    model.hybridize()
    with autograd.record():
        rows = model(nd.array([5] * 20 + [6] * 20), batch()[1]).asnumpy()
    assert len(np.unique(rows, axis=0)) <= 2


def test_a_table_that_the_graph_writes_is_read_before_the_write():
    def run(is_traced):
        def body(model, ids, x):
            doubled = model.mean * 2
            nd.BatchNorm(model.mask.T, model.ones, model.ones, model.mean, model.variance)
            return nd.take(doubled, ids)

        model = Model(body)
        model.mean, model.variance, model.ones = (nd.ones(HEIGHT) for _ in range(3))
        model.hybridize(is_traced)
        with autograd.record():
            return model(*batch()).asnumpy(), model.mean.asnumpy()

    np.testing.assert_allclose(run(True)[0], 2)
    np.testing.assert_allclose(run(True)[1], run(False)[1])


def test_many_ids_leave_the_function_on_the_table(whole_tables):
    assert_agree(body_of("square", "take"), (nd.arange(3 * HEIGHT) % HEIGHT, batch()[1]))
    assert "square" in whole_tables


@pytest.mark.parametrize("lookup", ["take", "embedding", "dot", "bags"])
def test_empty_batches(lookup):
    inputs = nd.zeros((0, 3), dtype="int64"), nd.sparse.zeros("csr", (3, HEIGHT))
    for function in ("square", "layer norm", "columns"):
        assert_agree(body_of(function, lookup), inputs)


@pytest.mark.parametrize("function", ["normalized", "masked"])
@pytest.mark.parametrize("lookup", ["take", "index", "embedding", "bags"])
def test_bad_ids_give_the_eager_message(lookup, function):
    model, messages = Model(body_of(function, lookup), "row_sparse"), []
    for is_traced in (False, True):
        model.hybridize(is_traced)
        with pytest.raises(IndexError) as caught:
            model(nd.array([[1, 2], [2 * HEIGHT, 4]], dtype="int64"), batch()[1])
        messages.append(str(caught.value))
    assert messages[0].removeprefix("_embedding_bag: ") == messages[1]


@pytest.mark.parametrize("stype", ["csr", "default"])
def test_the_gradient_of_the_matrix(stype):
    found = []
    for is_traced in (False, True):
        model, (ids, x) = Model(lambda t, ids, x: nd.dot(x, t.v.softmax())), batch()
        model.hybridize(is_traced)
        x.attach_grad(stype=stype)
        results(model, (ids, x))
        found.append(x.grad.asnumpy())
    np.testing.assert_allclose(*found, 1e-5, 1e-6)


@pytest.mark.slow
def test_means_of_float16_rows(whole_tables):
    model = Model(lambda t, ids, x: bag(x.astype("float16"), t.v.astype("float16").square(), mode="mean"))
    want = results(model, batch())[1].copy()
    model.hybridize()
    np.testing.assert_allclose(results(model, batch())[1].asnumpy(), want.asnumpy(), 5e-3, 1e-3)
    assert whole_tables == []


@pytest.mark.parametrize(
    ("function", "stype", "grad_stype"),
    [
        (mx.sym.square, "default", "row_sparse"),
        (mx.sym.square, "row_sparse", "row_sparse"),
        (mx.sym.L2Normalization, "default", "default"),
        (mx.sym.L2Normalization, "row_sparse", "default"),
    ],
)
def test_an_executor_keeps_the_storage_types_of_its_gradients(function, stype, grad_stype):
    v = mx.sym.Variable("v", shape=(HEIGHT, WIDTH), stype=stype)
    net = mx.sym.dot(mx.sym.Variable("x", stype="csr"), function(v))
    executor = net.simple_bind(mx.cpu(), x=(6, HEIGHT), grad_req={"v": "write"})
    assert executor.grad_dict["v"].stype == grad_stype


def test_export_saves_the_graph_as_written(tmp_path):
    class Lookup(gluon.HybridBlock):
        def forward(self, table, ids):
            return nd.take(table.square(), ids)

    block = Lookup()
    block.hybridize()
    block(nd.ones((HEIGHT, WIDTH)), batch()[0])
    block.export(str(tmp_path / "net"))
    nodes = json.loads((tmp_path / "net-symbol.json").read_text())["nodes"]
    assert [node["op"] for node in nodes if node["op"] != "null"] == ["square", "take"]


def test_a_forward_may_ask_for_the_gradient_of_the_function():
    def body(model, ids, x):
        table = model.v.tanh()
        rows = nd.take(table, ids)
        return rows + autograd.grad(rows.square(), [table], create_graph=True)[0].sum()

    assert_agree(body)


@pytest.mark.parametrize("function", ["product", "sum"])
def test_products_of_row_sparse_tables_keep_to_the_rows_in_use(function, whole_tables):
    model, (ids, x) = Model(body_of(function, "dot"), "row_sparse"), batch()
    assert results(model, (ids, x))[1].indices.asnumpy().tolist() == np.unique(x.indices.asnumpy()).tolist()
    assert_agree(body_of(function, "dot"), stype="row_sparse")
    assert whole_tables == []
