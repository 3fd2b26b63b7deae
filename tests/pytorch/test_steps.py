"""When and how a backward pass steps a table."""

import copy
import gc
import weakref

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.optimizer.base import LazyOptimizer

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from nbtensor.torch import Embedding, EmbeddingBag  # noqa: E402

pytestmark = pytest.mark.slow
close = torch.testing.assert_close
ROWS, WIDTH = 9, 4
IDS = torch.tensor([[1, 2, 1], [7, 0, 2]])
ADAGRAD = "adagrad", {"learning_rate": 0.1, "eps": 1e-16}
BUILT_IN = sorted(
    name
    for name, kind in mx.optimizer.Optimizer.opt_registry.items()
    if issubclass(kind, LazyOptimizer) and kind.__module__.startswith("nbtensor.")
)


def values(layer):
    return layer.weight.detach().clone()


def check_against_pytorch(loss_of, kinds=(Embedding,), **options):
    """Train tables that share a weight, and a factor. Two steps of AdaGrad differ from one with their sum."""
    start, results = torch.randn(ROWS, WIDTH, generator=torch.manual_seed(0)), []
    ours = [kind(ROWS, WIDTH, *ADAGRAD, **options) for kind in kinds]
    for layers in (ours, [getattr(torch.nn, kind.__name__)(ROWS, WIDTH, **options) for kind in kinds]):
        weight, factor = torch.nn.Parameter(start.clone()), torch.ones(WIDTH, requires_grad=True)
        for layer in layers:
            layer.weight = weight
        optimizer = torch.optim.Adagrad([weight, factor], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(factor, *layers).backward()
            optimizer.step()
        results.append([weight, factor])
    assert results[0][0].grad is None and not torch.equal(results[0][0], start)
    close(*results)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda x, table: sum((table((IDS + n) % ROWS) * x).sin().sum() for n in range(12)),
        lambda x, table: ((table(IDS) * x) @ table.weight.T).logsumexp(-1).sum(),
        lambda x, table: table(IDS).sin().sum() + torch.embedding(table.weight, IDS + 1, sparse=True).cos().sum(),
    ],
    ids=["many calls", "tied output", "sparse gradient"],
)
def test_all_uses_of_a_table_make_one_step(loss_of):
    check_against_pytorch(loss_of)


def test_a_hook_on_the_weight_changes_the_step():
    def loss_of(x, table):
        table.weight.register_hook(lambda grad: grad * (torch.arange(ROWS) > 1)[:, None])
        return (table(IDS) * table(IDS + 1) * x).sum()

    check_against_pytorch(loss_of)


def test_layers_that_share_a_weight_step_it_together():
    def loss_of(x, table, bag):
        return (table(IDS) * bag(IDS + 1)[:, None] * x).sin().sum()

    check_against_pytorch(loss_of, (Embedding, EmbeddingBag), padding_idx=2)
    first, second = Embedding(ROWS, WIDTH), Embedding(ROWS, WIDTH, "sgd")
    second.weight = first.weight
    with pytest.raises(ValueError, match="same optimizer"):
        second(IDS)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints_make_one_step(is_reentrant):
    def loss_of(x, table):
        def inner(x):
            return (table(IDS) * x).sin()

        def outer(x):
            return checkpoint(inner, x, use_reentrant=is_reentrant) * table(IDS + 1)

        return checkpoint(outer, outer(x * table(IDS)), use_reentrant=is_reentrant).sum()

    check_against_pytorch(loss_of)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_refuses_to_repeat_a_lookup_of_rows_that_have_changed(is_reentrant):
    table, x = Embedding(ROWS, WIDTH, *ADAGRAD), torch.ones(WIDTH, requires_grad=True)
    first, second = (checkpoint(lambda x: table(IDS) * x, x, use_reentrant=is_reentrant).sum() for _ in range(2))
    first.backward()
    with pytest.raises(mx.MXNetError, match="checkpoint"):
        second.backward()


def test_each_pass_steps_and_other_gradients_come_from_the_rows_as_they_were():
    bag = EmbeddingBag(ROWS, WIDTH, "sgd", {"learning_rate": 1}, mode="sum")
    start, ids, factors = values(bag), IDS.clone(), torch.ones(2, 3, requires_grad=True)
    first, second = (bag(ids, per_sample_weights=factors).sum() for _ in range(2))
    ids.zero_()
    first.backward(retain_graph=True)
    second.backward()
    first.backward()
    close(factors.grad, 3 * start[IDS].sum(-1))
    close(values(bag), start - 3 * IDS.flatten().bincount(minlength=ROWS)[:, None])
    with pytest.raises(RuntimeError, match="second time"):
        first.backward()


@pytest.mark.parametrize("run", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=True)])
def test_a_pass_that_fails_leaves_nothing(run):
    table = Embedding(ROWS, WIDTH, "sgd", {"learning_rate": 1})
    start, x, failures = values(table), torch.ones(1, requires_grad=True) * 1, [ZeroDivisionError]

    def fail(grad):
        if failures:
            raise failures.pop()

    x.register_hook(fail)  # it runs after the lookup's backward
    loss = run(lambda x: table(IDS[1]) * x, x).sum()
    with pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    assert torch.equal(table.weight, start)
    loss.backward()
    close(values(table)[IDS[1]], start[IDS[1]] - 1)


def test_a_checkpoint_that_fails_after_its_inner_pass_leaves_nothing():
    table, failures = Embedding(ROWS, WIDTH, "sgd", {"learning_rate": 1}), [ZeroDivisionError]

    def fail(*_):
        if failures:
            raise failures.pop()

    start = values(table)
    rows = checkpoint(lambda x: table(IDS[1]) * x, torch.ones(1, requires_grad=True), use_reentrant=True)
    rows.grad_fn.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        rows.sum().backward(retain_graph=True)
    rows.sum().backward()
    close(values(table)[IDS[1]], start[IDS[1]] - 1)


def test_no_table_steps_if_another_cannot():
    tables = [Embedding(ROWS, WIDTH, *ADAGRAD) for _ in range(3)]
    tables[1](IDS).sum().backward()
    tables[1].weight.data = torch.zeros(ROWS + 1, WIDTH)
    before = [*map(values, tables)]
    with pytest.raises(ValueError, match="state was made for"):
        sum(table(IDS) for table in tables).sum().backward()
    close([*map(values, tables)], before, rtol=0, atol=0)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_asking_for_gradients_steps_nothing(is_sparse):
    ours = EmbeddingBag(ROWS, WIDTH, *ADAGRAD, 2, "sum", sparse=is_sparse)
    theirs = torch.nn.EmbeddingBag.from_pretrained(values(ours), False, mode="sum", sparse=is_sparse, padding_idx=2)
    factors, results = torch.rand(2, 3, requires_grad=True), []
    for bag in (ours, theirs):
        loss = bag(IDS, None, factors).sin().sum()
        torch.autograd.grad(loss, factors, retain_graph=True)
        loss.backward(inputs=[factors], retain_graph=True)
        grads = torch.autograd.grad(loss, [factors, bag.weight])
        assert grads[1].is_sparse == is_sparse
        results.append([grad.to_dense() for grad in grads])
    close(*results)
    assert torch.equal(ours.weight, theirs.weight)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_is_refused():
    start = values(table := Embedding(ROWS, WIDTH))
    with pytest.raises(mx.MXNetError, match="create_graph"):
        table(IDS).square().sum().backward(create_graph=True)
    assert torch.equal(table.weight, start)


def test_autocast_is_refused_where_it_needs_a_scaled_loss():
    table = Embedding(ROWS, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        assert table(IDS).requires_grad
    with torch.autocast("cpu", torch.float16), pytest.raises(mx.MXNetError, match="GradScaler"):
        table(IDS)


def test_only_freezing_and_disabled_gradients_keep_a_table_still():
    bag, factors = EmbeddingBag(ROWS, WIDTH, *ADAGRAD, mode="sum").eval(), torch.ones(2, 3, requires_grad=True)
    start = values(bag)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not bag(IDS, None, factors).requires_grad
    bag.requires_grad_(False)(IDS, None, factors).sum().backward()
    assert torch.equal(bag.weight, start)
    close(factors.grad, start[IDS].sum(-1))
    bag.requires_grad_()(IDS).sum().backward()
    close(values(bag)[IDS], start[IDS] - 0.1)


def test_a_graph_that_kept_the_weight_notices_a_step():
    table = Embedding(ROWS, WIDTH, *ADAGRAD)
    penalty = table.weight.square().sum()
    table(IDS).sum().backward()
    with pytest.raises(RuntimeError, match="inplace"):
        penalty.backward()


def test_a_table_is_freed_with_its_layer():
    table = Embedding(ROWS, WIDTH, *ADAGRAD)
    table.follow(torch.optim.SGD(table.parameters()))
    table(IDS).sum().backward()
    weight = weakref.ref(table.weight)
    del table
    gc.collect()
    assert weight() is None


def test_the_rate_can_be_set_or_follow_a_scheduler():
    table = Embedding(ROWS, WIDTH, "sgd")

    def rate_of(table):
        before = table.weight[0, 0].item()
        table(IDS).sum().backward()
        return pytest.approx(before - table.weight[0, 0].item(), abs=1e-6)

    table.optimizer.set_learning_rate(0.25)
    assert rate_of(table) == 0.25
    optimizer = torch.optim.AdamW([{"params": [torch.ones(1)]}, {"params": table.parameters(), "lr": 1}])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    table.follow(optimizer)
    for rate in (1, 0.5):
        assert rate_of(table) == rate
        optimizer.step()
        scheduler.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert rate_of(copy.deepcopy(table)) == 0.25
    with pytest.raises(ValueError, match="among its parameters"):
        table.follow(torch.optim.SGD([torch.ones(1)]))


class Halving(mx.optimizer.Optimizer):
    def update(self, index, weight, grad, state):
        weight[:] = weight - grad.tostype("default") / 2


@pytest.mark.parametrize(
    ("name", "options", "width"),
    [
        *[(name, {}, WIDTH) for name in BUILT_IN],
        ("sgd", {"momentum": 0.9, "lazy_update": False}, WIDTH),
        ("sgd", {}, 5000),  # too wide for the fused kernel
        (None, {}, WIDTH),
    ],
)
def test_a_step_is_that_of_the_optimizer_on_the_summed_gradient(name, options, width):
    options = {"learning_rate": 0.1, "wd": 0.01, "rescale_grad": 0.5, "clip_gradient": 0.7, **options}
    table = Embedding(ROWS, width, name, options, 0) if name else Embedding(ROWS, width, Halving(), None, 0)
    updater = mx.optimizer.Updater(mx.optimizer.create(name, **{"lazy_update": True} | options) if name else Halving())
    expected, rng = mx.nd.array(values(table).numpy()), np.random.RandomState(0)
    for step in range(3):
        ids, head = rng.randint(0, ROWS, 6), rng.randn(6, width).astype("float32")
        grad = np.zeros((ROWS, width), "float32")
        np.add.at(grad, ids[ids > 0], head[ids > 0])
        mx.random.seed(step)
        updater(0, mx.nd.array(grad).tostype("row_sparse"), expected)
        mx.random.seed(step)
        table(torch.from_numpy(ids)).backward(torch.from_numpy(head))
    np.testing.assert_allclose(values(table), expected.asnumpy(), rtol=1e-4, atol=1e-5)


def test_a_compiled_model_trains_its_table():
    check_against_pytorch(lambda x, table: torch.compile(lambda: (table(IDS) * x).sin().sum(), backend="eager")())
