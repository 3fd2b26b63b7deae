"""Compiled steps on sparse tables agree with the plain loop, and fuse what they should."""

import numpy as np
import pytest
import scipy.sparse

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.operators.lookup.bags import embedding_bag

ROWS, BATCH, WIDTH = 90, 12, 5
SLOW = pytest.mark.slow


def batch(seed):
    rng = np.random.RandomState(seed)
    low = 10 * seed  # so that each step leaves rows alone that earlier ones have stepped
    ids, many = rng.randint(low, low + 15, (2, BATCH)), rng.randint(low, low + 30, (BATCH, 3))
    matrix = scipy.sparse.random(BATCH, ROWS, 0.03 * (seed % 3), "csr", "float32", rng)
    offsets = np.r_[0, np.sort(rng.randint(0, many.size + 1, BATCH - 1))]
    padded = np.where(rng.rand(many.size) < 0.3, -1, many.ravel())
    whole = [nd.array(x, dtype="int64") for x in (*ids, many)]
    return [*whole, nd.array(matrix), *map(nd.array, (padded, offsets, rng.randn(many.size)))]


def rows(table, ids):
    return nd.Embedding(ids, table, *table.shape, sparse_grad=True)


def textbook_machine(w, v, u, a, b, many, x, *_):
    return nd.dot(x, w) + (nd.dot(x, v).square() - nd.dot(x.square(), v.square())).sum(axis=1, keepdims=True)


def ranking(w, v, u, a, b, many, *_):
    return (rows(u, a) * (rows(v, a) - rows(v, b))).sum(axis=1)


def skipgram(w, v, u, a, b, many, *_):
    return nd.batch_dot(rows(v, many), rows(u, a).expand_dims(2))


def fields(w, v, u, a, b, many, *_):
    return rows(w, many).sum(axis=1) * rows(v, many).sum(axis=1) + rows(u, many).square().sum(axis=1)


def padded_bags(w, v, u, a, b, many, x, ids, offsets, weights):
    options = {"padding_idx": -1, "use_offsets": True}
    sums = embedding_bag(ids, v, offsets, weights, use_weights=True, **options)
    return sums * embedding_bag(ids, u, offsets, mode="mean", **options)


def bags_and_ids(w, v, u, a, b, many, x, *_):
    return (embedding_bag(x, v, mode="mean") + rows(v, a)) * embedding_bag(many, u)


def scaled_values(w, v, u, a, b, many, x, *_):
    return nd.dot(2 * (x * x), v * v) + nd.dot(-x, u)


def square_beside_lookup(w, v, u, a, b, many, x, *_):
    """The two sums of this gradient have different rows, so it is stored."""
    return nd.dot(x, v.square()) * rows(v, a)


class Run:
    def __init__(self, model, optimizer, stype="default", **options):
        mx.random.seed(0)
        widths = {"w": 1, "v": WIDTH, "u": WIDTH}
        self.tables = [
            gluon.Parameter(name, shape=(ROWS, width), stype=stype, grad_stype="row_sparse")
            for name, width in widths.items()
        ]
        for table in self.tables:
            table.initialize(mx.init.Normal(0.5))
        self.model, self.trainer = model, gluon.Trainer(self.tables, optimizer, {"learning_rate": 0.1, **options})
        self.step = self.trainer.compile(self.loss)

    def loss(self, *arrays):
        return (self.model(*[table.data() for table in self.tables], *arrays) - 1).square()

    def compiled(self, arrays):
        return self.step(*arrays, batch_size=BATCH, ignore_stale_grad=True)

    def plain(self, arrays):
        with autograd.record():
            loss = self.loss(*arrays)
        loss.backward()
        self.trainer.step(BATCH, ignore_stale_grad=True)
        return loss

    def values(self):
        return np.hstack([table.data().asnumpy() for table in self.tables])


def explained_after_agreeing(*settings, **options):
    compiled, plain = Run(*settings, **options), Run(*settings, **options)
    for arrays in map(batch, range(6)):
        got, want = compiled.compiled(arrays), plain.plain(arrays)
        np.testing.assert_allclose(got.asnumpy(), want.asnumpy(), rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(compiled.values(), plain.values(), rtol=1e-4, atol=1e-4)
    return compiled.step.explain()


@pytest.mark.parametrize(
    ("model", "stype", "groups"),
    [
        (textbook_machine, "default", ["w, v"]),
        pytest.param(textbook_machine, "row_sparse", ["w, v"], marks=SLOW),
        pytest.param(ranking, "default", ["v", "u"], marks=SLOW),
        pytest.param(skipgram, "default", ["v", "u"], marks=SLOW),
        pytest.param(fields, "default", ["w, v, u"], marks=SLOW),
        pytest.param(padded_bags, "row_sparse", ["v, u"], marks=SLOW),
        pytest.param(bags_and_ids, "default", ["v", "u"], marks=SLOW),
        pytest.param(scaled_values, "default", ["v, u"], marks=SLOW),
        pytest.param(square_beside_lookup, "default", [], marks=SLOW),
    ],
)
def test_tables_are_stepped_as_in_the_plain_loop(model, stype, groups):
    text = explained_after_agreeing(model, "sgd", stype, momentum=0.5, wd=0.1, clip_gradient=0.3)
    assert [line.partition("[")[0].strip() for line in text.splitlines() if "update_rows" in line] == groups


@pytest.mark.parametrize("optimizer", ["adam", "groupadagrad"])
def test_stored_gradients_serve_when_fusion_is_off(optimizer, monkeypatch):
    monkeypatch.setenv("NBTENSOR_FUSION", "off")
    text = explained_after_agreeing(textbook_machine, optimizer)
    assert "Updates, replayed natively" in text
    assert "update_rows" not in text


@SLOW
@pytest.mark.parametrize(
    ("position", "at", "value", "error", "words"),
    [
        (4, 7, ROWS, IndexError, "position 7"),
        (4, 2, -2, IndexError, "position 2"),
        (4, 0, np.nan, IndexError, "NaN"),
        (5, 0, 1, mx.MXNetError, "start at 0"),
        (5, BATCH - 1, 0, mx.MXNetError, "never decrease"),
        (5, BATCH - 1, 3 * BATCH + 1, IndexError, "offsets"),
    ],
)
def test_bad_bags_are_named_and_change_nothing(position, at, value, error, words):
    run = Run(padded_bags, "sgd", "row_sparse", momentum=0.5)
    arrays = batch(1)
    run.compiled(arrays)
    before, arrays[position][at] = run.values(), value
    with pytest.raises(error, match=words):
        run.compiled(arrays)
    assert np.array_equal(run.values(), before)


@SLOW
def test_a_term_reads_a_table_as_it_was_before_the_step():
    tables = [gluon.Parameter(name, shape=(4, WIDTH), grad_stype="row_sparse") for name in "ab"]
    for table in tables:
        table.initialize(mx.init.One())

    def loss_fn(ids, others):
        a, b = (table.data() for table in tables)
        return (rows(a, ids) * b.detach() + rows(b, others) * a.detach()).sum(axis=1)

    step = gluon.Trainer(tables, "sgd", {"learning_rate": 0.5}).compile(loss_fn)
    step(nd.arange(4), nd.arange(4), batch_size=1)
    assert step.explain().count("update_rows") == 2
    assert all((table.data().asnumpy() == 0.5).all() for table in tables)
