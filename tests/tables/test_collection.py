import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import nn

SIZES, WAYS = [3, 70, 1, 9], ["eager", "hybridized", "compiled"]


def ids(values):
    return nd.array(np.asarray(values, "int64"), dtype="int64")


def trained(table, way, batches, optimizer="sgd"):
    """The outputs of each step, whose loss is the output times a head."""
    trainer = gluon.Trainer(table.collect_params(), optimizer, {"learning_rate": 0.5})
    table.hybridize(way == "hybridized")

    def loss_fn(x, head):
        out = table(x)
        return out * head, out

    def plain(*batch, batch_size):
        with autograd.record():
            loss, out = loss_fn(*batch)
        loss.backward()
        trainer.step(batch_size)
        return loss, out

    step = trainer.compile(loss_fn) if way == "compiled" else plain
    with nd.sparse.strict_mode():
        outputs = [step(x, nd.array(head), batch_size=1)[1].asnumpy() for x, head in batches]
    assert way != "compiled" or "plain loop" not in step.explain()
    return outputs


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has_bags", [False, True])
def test_a_collection_trains_as_separate_tables_do(way, has_bags):
    rng, tables = np.random.default_rng(0), nn.EmbeddingCollection(SIZES, 3)
    tables.initialize(mx.init.Normal(1))
    weights, batches, want = [tables.field_weight(at).asnumpy() for at in range(len(SIZES))], [], []
    for _ in range(4):
        chosen, head = rng.integers(0, SIZES, (6, len(SIZES))), rng.random((6, len(SIZES), 3))
        bags = [np.eye(size)[column] for size, column in zip(SIZES, chosen.T, strict=True)]
        if has_bags:
            bags = [rng.random((6, size)) * (rng.random((6, size)) < 0.3) for size in SIZES]
        batches.append(([nd.array(bag).tostype("csr") for bag in bags] if has_bags else ids(chosen), head))
        want.append(np.stack([bag @ weight for bag, weight in zip(bags, weights, strict=True)], 1))
        weights = [weight - 0.5 * bags[at].T @ head[:, at] for at, weight in enumerate(weights)]
    np.testing.assert_allclose(trained(tables, way, batches), want, atol=1e-4)
    np.testing.assert_allclose(tables.weight.data().asnumpy(), np.concatenate(weights), atol=1e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("bad", [[0, 0, 1, 0], [0, 0, -1, 0], [0, 0, 2**40, 0]])
def test_an_id_outside_its_field_is_named_and_changes_nothing(way, bad):
    tables = nn.EmbeddingCollection(SIZES, 3)
    tables.initialize(mx.init.One())
    with pytest.raises(IndexError, match=f"id {bad[2]} of sample 1 .* field 2, which has 1 rows"):
        trained(tables, way, [(ids([[2, 69, 0, 8], bad]), np.ones((2, 4, 3)))])
    assert (tables.weight.data().asnumpy() == 1).all()


def test_inputs_of_the_wrong_form_are_refused():
    tables = nn.EmbeddingCollection([2, 3], 1)
    tables.initialize()
    two, three = (nd.ones((4, size)).tostype("csr") for size in (2, 3))
    for x, message in [
        (ids([[0, 0, 0]]), "each of 2 fields"),
        ([two], "has 2 fields"),
        ([two, two], "field 1 must have 3 columns"),
        ([two, three[:2]], "as many rows"),
        ([two, ids([0, 1, 2, 0])], "CSR"),
    ]:
        with pytest.raises(ValueError, match=message):
            tables(x)
    for sizes in ([], [2, 0]):
        with pytest.raises(ValueError, match="sizes"):
            nn.EmbeddingCollection(sizes, 1)


@pytest.mark.parametrize("make", [lambda: nn.EmbeddingCollection([2, 3], 4), lambda: nn.Embedding(3, 4, padding_idx=1)])
def test_it_is_exported(make, tmp_path):
    table = make()
    table.initialize()
    table(ids([[0, 0]]))
    symbol_file, params_file = table.export(tmp_path / "table")
    x = ids([[1, 2], [0, 1], [1, 0]])
    assert (gluon.SymbolBlock.imports(symbol_file, "data", params_file)(x) == table(x)).asnumpy().all()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("padding", "sparse_grad"), [(0, True), (-1, True), (2, False)])
def test_padding_reads_zeros_and_is_never_stepped(way, padding, sparse_grad):
    table = nn.Embedding(4, 3, sparse_grad=sparse_grad, padding_idx=padding)
    table.initialize(mx.init.One())
    outputs = trained(table, way, [(ids([3, padding, 1, padding]), np.ones((4, 3)))] * 3, "adam")
    np.testing.assert_allclose(np.array(outputs)[..., 0], [[x, 0, x, 0] for x in (1, 0.5, 0)], atol=1e-4)
    np.testing.assert_allclose(table.weight.data().asnumpy()[:, 0], [1, -0.5, 1, -0.5], atol=1e-4)
    if sparse_grad and way != "compiled":
        assert table.weight.grad().indices.asnumpy().tolist() == [1, 3]
    for bad in (4, -2 if padding == -1 else -1):
        with pytest.raises(IndexError, match="position 1"):
            table(ids([padding, bad]))


@pytest.mark.parametrize("padding", [-2, 4])
def test_padding_outside_the_table_is_refused(padding):
    with pytest.raises(ValueError, match="padding_idx"):
        nn.Embedding(4, 3, padding_idx=padding)


def test_a_collection_may_live_in_a_file(tmp_path):
    tables = nn.EmbeddingCollection([2, 3], 1, path=tmp_path / "fields")
    tables.initialize(mx.init.One())
    trained(tables, "compiled", [(ids([[1, 0]]), np.ones((1, 2, 1)))])
    assert np.frombuffer((tmp_path / "fields").read_bytes()[-20:], "f4").tolist() == [1, 0.5, 0.5, 1, 1]
