"""After a load, training goes on as if it had never stopped; a checkpoint that does not fit changes nothing."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import nbtensor as mx
from checkpoint_runs import Growing, Run, assert_holds, bytes_saved, everything
from nbtensor import autograd, gluon, nd
from nbtensor.core import writes
from nbtensor.gluon import nn
from nbtensor.tables.mapped import mapping_of

TWO = [mx.cpu(0), mx.cpu(1)]


def network(ctx=None, is_initialized=True):
    net = nn.HybridSequential()
    net.add(nn.Embedding(20, 4, sparse_grad=True), nn.Dropout(0.5), nn.Dense(3), nn.BatchNorm(), nn.Dense(1))
    net[2].bias.grad_req = "null"
    if is_initialized:
        net.initialize(mx.init.Normal(1), ctx)
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.7)
    return net, gluon.Trainer(net.collect_params(), "nadam", {"learning_rate": 0.1, "lr_scheduler": schedule})


def go_on(net, trainer):
    for _ in range(3):
        with autograd.record():
            contexts = net[0].weight.list_ctx()
            losses = [(net(nd.random.randint(0, 20, (8,), ctx=ctx)) - 1).square() for ctx in contexts]
        autograd.backward(losses)
        trainer.step(8)
    return everything(trainer)


@pytest.mark.parametrize(("ctx", "is_initialized"), [(None, True), (None, False), (TWO, True)])
def test_a_network_with_deferred_shapes_resumes(tmp_path, ctx, is_initialized):
    mx.random.seed(1)
    mx.random.seed(2, mx.cpu(1))
    net, trainer = network(ctx)
    go_on(net, trainer)
    trainer.save_checkpoint(tmp_path)
    expected = go_on(net, trainer)
    mx.random.seed(3)
    mx.random.seed(4, mx.cpu(0))
    for model in (network(ctx, is_initialized), (net, trainer)):
        model[1].load_checkpoint(tmp_path)
        assert go_on(*model) == expected


def test_a_save_before_the_first_call_leaves_the_shapes_deferred(tmp_path):
    (net, trainer), (twin, resumed) = network(), network()
    trainer.save_checkpoint(tmp_path)
    expected = go_on(net, trainer)
    resumed.load_checkpoint(tmp_path)
    assert go_on(twin, resumed) == expected
    with pytest.raises(mx.MXNetError, match="not been initialized"):
        network(is_initialized=False)[1].save_checkpoint(tmp_path)


def test_saving_draws_no_random_numbers(tmp_path):
    run, draws = Run(), []
    for is_saved in (False, True):
        mx.random.seed(5)
        mx.random.seed(6, mx.cpu(1))
        if is_saved:
            run.save(tmp_path)
        draws.append([nd.random.uniform(ctx=ctx).asscalar() for ctx in TWO])
    assert draws[0] == draws[1]


def test_a_compiled_step_goes_on_after_a_load(tmp_path):
    table = nn.Embedding(1000, 8, sparse_grad=True)
    table.initialize()
    trainer = gluon.Trainer(table.collect_params(), "adagrad")
    step = trainer.compile(lambda ids: table(ids).square())
    for ids in ([1, 2], [2, 3], [3, 4], [4, 5]):
        step(nd.array(ids), batch_size=2)
        trainer.save_checkpoint(tmp_path)
    results = []
    for _ in range(2):
        step(nd.array([5, 1]), batch_size=2)
        results.append(everything(trainer))
        trainer.load_checkpoint(tmp_path)
    assert results[0] == results[1] != everything(trainer)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("sgd", {}),
        ("adam", {"stype": "row_sparse", "ctx": TWO}),
        ("adam", {"stype": "csr", "grad_stype": "csr"}),
        ("adam", {"dtype": "float16", "multi_precision": True}),
        ("groupadagrad", {"dtype": "float64"}),
        ("dcasgd", {"grad_stype": "default"}),
        ("sgld", {}),
        ("lbsgd", {"batch_scale": 2, "momentum": 0.5, "dtype": "float16", "multi_precision": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::nbtensor.core.errors.StorageFallbackWarning")
def test_every_kind_of_weight_and_state(tmp_path, optimizer, options):
    run, twin = Run(optimizer, **options), Run(optimizer, **options)
    for seed in range(4):
        run.step(50, seed).save(tmp_path)
        assert_holds(tmp_path, run, twin)
    run.step(50)
    twin.load(tmp_path)
    assert everything(twin.step(50).trainer) == everything(run.trainer)


class Odd(mx.optimizer.Optimizer):
    """Its state has arrays that `create_state` does not make, one that stores few rows, and plain values."""

    def create_state(self, index, weight):
        return {"sum": nd.zeros(weight.shape, stype="row_sparse"), "steps": 0, "later": []}

    def update(self, index, weight, grad, state):
        state["sum"] += grad
        state.update(steps=state["steps"] + 1, later=[grad.sum().reshape(()), np.arange(state["steps"])])
        weight -= state["sum"]


def test_the_state_of_a_users_optimizer(tmp_path):
    run = Run(Odd(), (20_000, 8))
    full = bytes_saved(run.step(10_000), tmp_path)
    assert bytes_saved(run.step(20, 1), tmp_path) < 0.4 * full  # half of the weight's rows, and 20 of the sum's
    assert_holds(tmp_path, run, Run(Odd(), (20_000, 8)))


@pytest.mark.parametrize("shape", [(), (70_000,), (3, 2, 5), (1, 1_100_000)])
def test_any_shape_and_any_bits(tmp_path, shape):
    run, twin = (Run("sgd", param=gluon.Parameter("w", "null", shape)) for _ in range(2))
    flat = run.param.data().reshape(-1)
    for value in (0.0, -0.0, np.nan):
        flat[len(flat) - 1 :] = value
        assert bytes_saved(run, tmp_path) < 2000 or str(value) == "0.0"
        assert_holds(tmp_path, run, twin)


def test_a_table_that_grows_and_its_companions(tmp_path):
    run, twin = Run("sgd", param=Growing(70_000)), Run("sgd", param=Growing())
    full = bytes_saved(run, tmp_path / "run")
    run.save(tmp_path / "early")
    for rows in (70_000, 140_000):
        run.param.grow(rows)
        run.param.keys[[5, rows - 1]] = -rows
        run.param.data()[rows - 1] = 3
        assert bytes_saved(run, tmp_path / "run") < full / 100
        assert_holds(tmp_path / "run", run, twin)
    run.load(tmp_path / "early")
    run.save(tmp_path / "run")
    assert_holds(tmp_path / "run", run, twin)
    assert twin.param.shape == (70_000, 8)
    with pytest.raises(ValueError, match="keys"):
        Run("sgd", (70_000, 8)).load(tmp_path / "run")


def test_the_state_of_a_growing_table_takes_the_saved_size(tmp_path):
    run = Run("adam", param=Growing(300)).step(10)
    run.save(tmp_path)
    twin = Run("adam", param=Growing()).step(10)
    twin.load(tmp_path)
    assert everything(twin.step(20).trainer) == everything(run.step(20).trainer)


def test_tables_are_written_in_place_and_never_held_twice(tmp_path):
    run = Run(shape=(200_000, 64)).step(100)
    arrays = run.param.data(), run.trainer._updater.states[0]
    addresses, expected = [x._data.ctypes.data for x in arrays], everything(run.trainer)
    tracemalloc.start()
    run.save(tmp_path)
    run.param.data()[:] *= 2
    tracemalloc.reset_peak()
    run.load(tmp_path)
    writes.note_write(arrays[0])
    run.save(tmp_path)
    run.save(tmp_path / "other")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * arrays[0]._data.nbytes
    assert [x._data.ctypes.data for x in (run.param.data(), run.trainer._updater.states[0])] == addresses
    assert everything(run.trainer) == expected


def test_extra_comes_back_as_it_went_in(tmp_path):
    run = Run()
    extra = {"text": "é\ud800\n", "big": 2**80, 3: [None, True, (0.1, float("inf"))], "loss": np.float32(0.5)}
    run.save(tmp_path, extra)
    for bad in ({1, 2}, nd.ones(1), np.ones(1), {(1, 2): 3}):
        with pytest.raises(TypeError, match="extra must be a JSON value"):
            run.save(tmp_path, bad)
    assert run.load(tmp_path) == extra


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Run(shape=(2000, 9)).trainer, r"\(2000, 9\).*\(2000, 8\)"),
        (lambda: Run(dtype="float64").trainer, "float64"),
        (lambda: Run(stype="row_sparse").trainer, "row_sparse"),
        (lambda: Run("adam").step(5).trainer, "AdaGrad, not Adam"),
        (lambda: Run(param=Growing(2000)).trainer, "not a growing table"),
        (lambda: gluon.Trainer([Run().param, Run().param], "adagrad"), "1 parameters, but this trainer has 2"),
    ],
)
def test_another_model_is_refused_and_left_alone(tmp_path, other, message):
    Run().step(5).save(tmp_path)
    trainer = other()
    before = everything(trainer), mx.core.random_keys.get_streams()
    with pytest.raises(ValueError, match=message):
        trainer.load_checkpoint(tmp_path)
    assert (everything(trainer), mx.core.random_keys.get_streams()) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_trainer_saves_its_own_values(tmp_path, clone):
    run, twin = Run().step(5), Run()
    run.save(tmp_path)
    twin.param, twin.trainer = clone((run.param, run.trainer))
    twin.step(5, 1).trainer.save_checkpoint(tmp_path)
    assert_holds(tmp_path, twin, run)


@pytest.mark.parametrize("is_initialized", [True, False])
def test_a_table_in_a_file_goes_back_to_its_checkpoint(tmp_path, is_initialized):
    def table():
        return nn.Embedding(2000, 8, sparse_grad=True, path=tmp_path / "table").weight

    run = Run("adam", param=table())
    full = bytes_saved(run.step(500), tmp_path / "run")
    assert bytes_saved(run.step(20, 1), tmp_path / "run") < 0.03 * full
    expected, weight = everything(run.trainer), table()
    run.step(100, 2)
    del run
    if is_initialized:
        weight.initialize()
    trainer = gluon.Trainer([weight], "adam")
    trainer.load_checkpoint(tmp_path / "run")
    assert everything(trainer) == expected
    assert all(map(mapping_of, (weight.data(), *trainer._updater.states[0])))
    assert (tmp_path / "table").read_bytes().endswith(weight.data().asnumpy().tobytes())
