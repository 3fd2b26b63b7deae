"""`Trainer.compile` against the plain loop, where something unusual happens."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import nbtensor as mx
from interruption import LIBRARY
from nbtensor import autograd, gluon, nd
from nbtensor.core.modes import local
from nbtensor.gluon import nn


class Run:
    """Two tables and whatever `head` adds. Runs with the same arguments start alike."""

    def __init__(self, compiled, optimizer="adam", head=None, ctx=None, dtype="float32", **options):
        mx.random.seed(0)
        self.net = nn.Sequential()
        self.net.add(
            *[nn.Embedding(20, 4, dtype=dtype, sparse_grad=True) for _ in range(2)], *([head()] if head else [])
        )
        self.net.initialize(mx.init.Normal(0.5), ctx=ctx)
        self.trainer = gluon.Trainer(self.net.collect_params(), optimizer, {"learning_rate": 0.05, **options})
        self.compiled = compiled

    def loss(self, a, b):
        x = self.net[0](a)
        return ((self.net[2](x) if len(self.net) > 2 else x) * self.net[1](b)).sum(axis=1).square()

    def step_for(self, loss_fn, trainer=None):
        trainer = trainer or self.trainer

        def plain(*batch, batch_size, ignore_stale_grad=False):
            with autograd.record():
                result = loss_fn(*batch)
            (result[0] if isinstance(result, tuple) else result).backward()
            trainer.step(batch_size, ignore_stale_grad)
            return result

        self.step = trainer.compile(loss_fn) if self.compiled else plain
        return self.step

    def weights(self):
        return [param.list_data()[-1].asnumpy() for param in self.net.collect_params().values()]


def batch(seed, rows=6):
    return [nd.array(ids, dtype="int64") for ids in np.random.default_rng(seed).integers(0, 20, (2, rows))]


def both_ways(script, tolerance=1e-5, **options):
    """Run `script(run)` compiled and plain, compare the weights, and return the compiled step's explanation."""
    runs = [Run(compiled, **options) for compiled in (True, False)]
    for run in runs:
        script(run)
    for got, want in zip(*[run.weights() for run in runs], strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    assert (runs[0].weights()[0] != Run(False, **options).net[0].weight.list_data()[-1].asnumpy()).any()
    return runs[0].step.explain()


def steps(run, loss_fn=None, count=4, **keywords):
    step = run.step_for(loss_fn or run.loss)
    return [step(*batch(seed), batch_size=6, **keywords) for seed in range(count)]


def test_a_step_on_tables_is_all_native():
    text = both_ways(steps)
    assert "Python calls 0 of" in text and "From Python" not in text


class Halved(mx.optimizer.Optimizer):
    def update(self, index, weight, grad, state):
        weight -= 0.5 * self.lr * grad.tostype("default")


@pytest.mark.parametrize(
    "options,words",
    [
        ({"optimizer": "lamb"}, "LAMB has Python"),
        ({"optimizer": "rmsprop"}, "not lazy"),
        ({"optimizer": "sgd", "dtype": "float16", "multi_precision": True}, "not a float32"),
        ({"ctx": [mx.cpu(0), mx.cpu(1)]}, "several contexts"),
    ],
)
def test_other_updates_take_the_traced_gradients(options, words):
    text = both_ways(lambda run: steps(run, ignore_stale_grad=True), 2e-3, **options)
    assert words in text and "plain loop" not in text


def test_a_users_optimizer_takes_the_traced_gradients():
    def script(run):
        step = run.step_for(run.loss, gluon.Trainer(run.net.collect_params(), Halved(learning_rate=0.1)))
        for seed in range(3):
            step(*batch(seed), batch_size=1)

    assert "Halved has Python" in both_ways(script)


def test_gradients_that_are_added_go_on_accumulating():
    def script(run):
        step = run.step_for(run.loss)
        for seed in range(6):
            if seed == 3:
                run.net[0].weight.grad_req = "add"
                run.net[0].weight.zero_grad()
            step(*batch(seed), batch_size=6)

    assert "added to an earlier one" in both_ways(script)


def test_another_trainers_parameters_get_their_gradients():
    def script(run):
        first, second = (gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 0.1}) for table in run.net)
        step = run.step_for(run.loss, first)
        for seed in range(4):
            step(*batch(seed), batch_size=6)
            second.step(6)

    assert "Updates, replayed natively" in both_ways(script)


def test_a_parameter_that_the_loss_misses_is_stale_unless_a_backward_pass_has_reached_it():
    def script(run):
        step = run.step_for(lambda a, b: run.net[0](a).square())
        for seed in range(4):
            with pytest.raises(UserWarning, match="stale"):
                step(*batch(seed), batch_size=6)
            step(*batch(seed), batch_size=6, ignore_stale_grad=True)
        with autograd.record():
            other = run.net[1](batch(0)[0]).square()
        other.backward()
        step(*batch(5), batch_size=6)
        with pytest.raises(UserWarning, match="stale"):
            run.trainer.step(1)

    both_ways(script)


def test_a_gradient_that_is_blocked_is_zero_and_not_stale():
    both_ways(lambda run: steps(run, lambda a, b: run.net[0](a) * nd.stop_gradient(run.net[1](b))))


class Doubled(autograd.Function):
    def forward(self, x):
        return 2 * x

    def backward(self, grad):
        return 2 * grad


def counting(run):
    state = {"calls": 0}

    def loss_fn(a, b):
        state["calls"] += 1
        return run.loss(a, b) * (2 if state["calls"] > 2 else 1)

    return loss_fn


def drawing(run):
    rng = np.random.RandomState(0)
    return lambda a, b: run.loss(a, b) * rng.rand()


def remembering(run):
    memory = [nd.zeros(6)]

    def loss_fn(a, b):
        loss = run.loss(a, b) * (1 + memory[0].tanh())
        memory[0] = loss.detach()
        return loss

    return loss_fn


def hooked(run):
    run.net[0].register_forward_hook(lambda block, inputs, out: None)
    return run.loss


@pytest.mark.parametrize(
    "make,words",
    [
        (lambda run: lambda a, b: Doubled()(run.loss(a, b)), "Doubled runs Python"),
        (lambda run: lambda a, b: run.loss(a, b) * a.max().asscalar(), "reads the values"),
        (lambda run: lambda a, b: run.loss(a, b) * run.net[0].weight.data().asnumpy().std(), "reads the values"),
        (counting, "which it also reads"),
        (drawing, "draws from"),
        (remembering, "keeps arrays"),
        (hooked, "has a hook"),
    ],
)
def test_what_cannot_be_replayed_runs_as_the_plain_loop(make, words):
    text = both_ways(lambda run: steps(run, make(run), 5))
    assert "plain loop" in text and words in text


def test_a_function_that_differs_for_a_hidden_reason_is_not_replayed(monkeypatch):
    def script(run):
        step = run.step_for(lambda a, b: run.loss(a, b) * float(os.getenv("HIDDEN_SCALE")))
        for seed in range(4):
            monkeypatch.setenv("HIDDEN_SCALE", str(seed + 1))
            step(*batch(seed), batch_size=6)

    both_ways(script)


def test_a_step_is_compiled_once_its_hook_is_gone():
    run, seen = Run(True), []
    with run.net[0].register_forward_hook(lambda block, inputs, out: seen.append(out.asnumpy())):
        steps(run, count=3)
    run.step(*batch(0), batch_size=6)
    assert len(seen) == 3 and "plain loop" not in run.step.explain()


def test_arrays_and_numbers_that_the_function_uses_are_followed():
    def script(run):
        weights = nd.ones(6)
        step = run.step_for(lambda a, b, power: (run.loss(a, b) + 1) ** power * weights)
        for seed in range(9):
            if seed == 3:
                weights[:3] = 5
            if seed == 6:
                weights = nd.arange(6)
            step(*batch(seed), 1 if seed < 8 else 0.5, batch_size=6)

    assert "plain loop" not in both_ways(script)


def test_a_number_that_changes_at_every_call_is_not_traced_each_time_and_is_replayed_once_it_rests():
    texts = []

    def script(run):
        scale = 1.0
        step = run.step_for(lambda a, b: run.loss(a, b) * scale)
        for seed in range(60):
            scale = 1 + min(seed, 20) / 20
            step(*batch(seed), batch_size=6)
            texts.append(step.explain() if run.compiled else "")

    assert "plain loop" not in both_ways(script, 1e-4)
    assert sum("scale changes at every call" in text for text in texts[:20]) > 12


@pytest.mark.parametrize(
    "change", [pytest.param("cast", marks=pytest.mark.slow), "reset", "clip", "lazy", "lr_mult", "attribute"]
)
def test_changes_to_the_model_and_the_optimizer_are_seen(change):
    def script(run):
        steps(run)
        if change == "cast":
            run.net.cast("float64")
        elif change == "reset":
            mx.random.seed(1)
            run.net.initialize(mx.init.Normal(0.3), force_reinit=True)
        elif change == "clip":
            run.trainer.optimizer.clip_gradient = 0.01
        elif change == "lazy":
            run.trainer.optimizer.lazy_update = False
        elif change == "lr_mult":
            run.net[0].weight.lr_mult = 3
        else:
            run.net[2]._alpha = 0.9
        for seed in range(3):
            run.step(*batch(seed), batch_size=6)

    both_ways(script, optimizer="sgd", wd=0.1, head=lambda: nn.LeakyReLU(0.1))


def test_nested_arguments_and_results_keep_their_form():
    run = Run(True)
    step = run.step_for(lambda pair, names: (run.loss(*pair), {"ids": pair[0], "names": names}))
    for seed in range(3):
        loss, rest = step(batch(seed), ["a", None], batch_size=6)
        assert loss.shape == (6,) and rest["names"] == ["a", None]
        assert rest["ids"].asnumpy().tolist() == batch(seed)[0].asnumpy().tolist()
    assert "plain loop" not in step.explain() and "traced again" not in step.explain()


def test_parameters_whose_shapes_are_deferred_are_initialized_by_the_first_call():
    assert "plain loop" not in both_ways(steps, head=lambda: nn.Dense(4, weight_initializer=mx.init.Constant(0.1)))


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_bad_id_names_itself_and_changes_nothing(is_traced):
    run = Run(True, head=lambda: nn.BatchNorm(in_channels=4))
    steps(run, run.loss if is_traced else hooked(run))
    before, states = run.weights(), run.trainer._updater.get_states()
    with pytest.raises(IndexError, match="position 5 is 20"):
        run.step(batch(0)[0], nd.array([1, 2, 3, 4, 5, 20], dtype="int64"), batch_size=6)
    assert all((a == b).all() for a, b in zip(before, run.weights(), strict=True))
    assert run.trainer._updater.get_states() == states


def test_ids_that_float32_may_have_rounded_are_refused():
    table = nn.Embedding(2**24 + 8, 1, sparse_grad=True)
    table.initialize(mx.init.Zero())
    step = gluon.Trainer(table.collect_params(), "sgd").compile(lambda ids: table(ids) * 2)
    step(nd.array([0, 2**24 - 1]), batch_size=1)
    with pytest.raises(ValueError, match="may have been rounded"):
        step(nd.array([0.0, 2.0**24]), batch_size=1)


def test_a_schedule_that_raises_changes_nothing():
    rates = {0: 0.1, 1: 0.1, 2: 0.1, 3: 0.1}
    run = Run(True, learning_rate=None, lr_scheduler=rates.__getitem__)
    steps(run, count=3)
    before = run.weights()
    with pytest.raises(KeyError):
        run.step(*batch(0), batch_size=6)
    assert run.trainer.optimizer.num_update == 3
    assert all((a == b).all() for a, b in zip(before, run.weights(), strict=True))


def test_bad_arguments_are_named():
    run = Run(True)
    with pytest.raises(TypeError, match="needs a function"):
        run.trainer.compile(3)
    with pytest.raises(TypeError, match="must return an NDArray"):
        run.trainer.compile(lambda a, b: [run.loss(a, b)])(*batch(0), batch_size=1)
    with pytest.raises(mx.MXNetError, match="not in a recorded graph"):
        run.trainer.compile(lambda a, b: a * 2.5)(*batch(0), batch_size=1)
    step = run.trainer.compile(run.loss)
    with pytest.raises(ValueError, match="batch_size must be positive"):
        step(*batch(0), batch_size=0)
    with pytest.raises(ValueError, match="cannot be broadcast"):
        step(batch(0)[0], batch(0, 5)[1], batch_size=1)
    run.net[0].weight.lr_mult = "2"
    with pytest.raises(TypeError, match="multiplier"):
        step(*batch(0), batch_size=1)
    assert all((a == b).all() for a, b in zip(Run(False).weights(), run.weights(), strict=True))


def test_an_empty_batch_is_a_step_with_no_rows():
    def script(run):
        steps(run)
        for _ in range(3):
            assert run.step(*batch(0, 0), batch_size=1).shape == (0,)
        run.step(*batch(1), batch_size=6)

    both_ways(script)


def test_a_graph_that_was_recorded_before_a_step_notices_its_writes():
    run = Run(True, head=lambda: nn.Dense(4, in_units=4))
    steps(run)
    with autograd.record():
        loss = run.loss(*batch(0))
    run.step(*batch(1), batch_size=6)
    with pytest.raises(mx.MXNetError, match="modified in place"):
        loss.backward()


def test_threads_train_models_of_their_own_side_by_side():
    runs = [Run(True) for _ in range(4)]
    threads = [threading.Thread(target=steps, args=(run, None, 50)) for run in runs[1:]]
    for thread in threads:
        thread.start()
    steps(runs[0], count=50)
    for thread in threads:
        thread.join()
    assert all((a == b).all() for run in runs[1:] for a, b in zip(runs[0].weights(), run.weights(), strict=True))


def test_a_dropped_step_lets_go_of_its_model():
    gc.disable()
    try:
        run = Run(True)
        tables = [*run.net]
        step = run.trainer.compile(lambda a, b, tables=tables: tables[0](a) * tables[1](b))
        for seed in range(3):
            step(*batch(seed), batch_size=6)
        weight = weakref.ref(tables[0].weight.data())
        del run, step, tables
        assert weight() is None
    finally:
        gc.enable()


def test_fusion_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("NBTENSOR_FUSION", "off")
    assert "region" not in both_ways(steps)


SCRIPT = """
import sys
import nbtensor as mx

mx.random.seed(0)
table = mx.gluon.nn.Embedding(3000, 24, sparse_grad=True)
table.initialize(mx.init.Normal(1))
step = mx.gluon.Trainer(table.collect_params(), "adam").compile(lambda a, b: (table(a) * table(b)).sum(1).tanh().mean())
for rows in map(int, sys.argv[1:]):
    ids = mx.nd.arange(rows, dtype="int64")
    loss = step(ids * 7 % 3000, ids * ids % 2999, batch_size=1)
print(loss.asscalar(), table.weight.data().asnumpy().tobytes().hex()[:4000], "numba" in sys.modules)
"""


@pytest.mark.slow
def test_a_second_process_finds_its_kernels_on_disk_and_the_portable_launcher_gives_the_same_bits(tmp_path):
    def run(*sizes, **variables):
        environment = os.environ | {"NBTENSOR_CACHE_DIR": str(tmp_path), **variables}
        done = subprocess.run([sys.executable, "-c", SCRIPT, *sizes], env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    first = run("9000", "50")
    assert first[2] == "True"
    assert run("9000", "50") == [*first[:2], "False"]
    assert run("8000", "70")[2] == "False"
    assert run("9000", "50", NBTENSOR_KERNELS="portable")[:2] == first[:2]


@pytest.mark.slow
def test_a_process_that_compiles_says_so_on_a_terminal(tmp_path):
    reader, terminal = os.openpty()
    environment = os.environ | {"NBTENSOR_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", SCRIPT, "9"], env=environment, stderr=terminal, check=True)
    assert os.read(reader, 4096).count(b"compiling") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_any_line_leaves_the_step_whole_or_undone(number):
    def contents():
        return [weight.tobytes() for weight in run.weights()], run.trainer._updater.get_states()

    def restore():
        for param, value in zip(run.net.collect_params().values(), weights, strict=True):
            param.set_data(value)
        for state, values in zip(run.trainer._updater.states.values(), states, strict=True):
            for array, value in zip(state, values, strict=True):
                array[:] = value
        run.trainer.optimizer._index_update_count.update(dict.fromkeys(run.trainer._updater.states, 4))
        run.trainer.optimizer.num_update = 4

    def on_line(frame, event, argument):
        if event == "line" and next(lines) == moment:
            signal.raise_signal(number)
        return on_line

    run, ids = Run(True, head=lambda: nn.BatchNorm(in_channels=4)), batch(9)
    steps(run)
    weights, states = run.weights(), [[x.copy() for x in state] for state in run.trainer._updater.states.values()]
    before = contents()
    run.step(*ids, batch_size=6)
    after, outcomes = contents(), set()
    previous, tracer = signal.signal(number, signal.default_int_handler), sys.gettrace()
    try:
        for moment in itertools.count(0, 3):
            restore()
            lines = itertools.count()
            sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(LIBRARY) else None)
            with contextlib.suppress(KeyboardInterrupt):
                run.step(*ids, batch_size=6)
            sys.settrace(tracer)
            local.mode.undo = local.mode.shared = None  # the lines that restore these make no calls
            outcomes.add([before, after].index(contents()))
            if next(lines) <= moment:
                break
    finally:
        sys.settrace(tracer)
        signal.signal(number, previous)
    assert outcomes == {0, 1}


def test_traces_of_many_shapes_stay_within_their_bound(monkeypatch):
    monkeypatch.setattr("nbtensor.gluon.tracing.sized_cache.MAX_BYTES", 2**21)
    monkeypatch.setattr("nbtensor.gluon.tracing.step_kinds.MAX_BYTES", 2**21)
    replayed = []

    def script(run):
        step = run.step_for(run.loss)
        for rows in 4 * [*range(20, 60)]:
            step(*batch(rows, rows), batch_size=rows)
            if run.compiled:
                replayed.append("plain loop" not in step.explain())
                assert sum(kind.program is not None for kind in step._kinds.values()) <= 17

    both_ways(script, 1e-4, optimizer="sgd")
    assert 8 <= sum(replayed[-40:]) <= 17
