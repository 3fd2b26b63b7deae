import gc
import io
import subprocess
import sys
import weakref

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.core.errors import FormatError
from nbtensor.gluon import nn
from nbtensor.gluon.contrib import estimator as loops

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
RNG = np.random.RandomState(0)
X, Y = RNG.randn(10, 3).astype("f"), RNG.randn(10, 1).astype("f")


def loader(size=5, **options):
    return gluon.data.DataLoader(gluon.data.ArrayDataset(X, Y), size, **options)


def linear(rate=0.1, **options):
    net = nn.Dense(1, use_bias=False)
    net.initialize(mx.init.One())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": rate})
    return loops.Estimator(net, gluon.loss.L2Loss(), trainer=trainer, **options)


def test_fit_and_validation_follow_numpy():
    val_net = nn.Dense(1)
    val_net.bias.initialize(mx.init.Constant(2))
    estimator = linear(val_net=val_net, val_loss=gluon.loss.L1Loss())
    val_net.share_parameters(estimator.net.collect_params())
    estimator.fit(loader(), loader(), batches=3)
    w = np.ones((1, 3))
    for rows in (slice(5), slice(5, 10), slice(5)):
        error = X[rows] @ w.T - Y[rows]
        w = w - 0.1 * error.T @ X[rows] / 5
    np.testing.assert_allclose(estimator.net.weight.data(), w, 1e-5)
    assert estimator.train_metrics[0].get() == ("training l2loss", pytest.approx(np.mean(error**2) / 2, 1e-5))
    assert estimator.val_metrics[0].get() == ("validation l1loss", pytest.approx(np.abs(X @ w.T + 2 - Y).mean(), 1e-5))


def test_defaults_for_a_classifier(capsys):
    estimator = loops.Estimator(nn.Dense(2), gluon.loss.SoftmaxCELoss(), initializer=mx.init.Zero())
    estimator.fit([(nd.array(X), nd.zeros(10))], epochs=1)
    assert f"training accuracy: 1.0000, training softmaxcrossentropyloss: {np.log(2):.4f}" in capsys.readouterr().out


class Interrupt(loops.BatchBegin):
    def __init__(self, batches):
        self.left = batches

    def batch_begin(self, estimator, **_):
        self.left -= 1
        if self.left < 0:
            raise KeyboardInterrupt


class Decay(loops.EpochBegin):
    def epoch_begin(self, estimator):
        estimator.trainer.set_learning_rate(estimator.trainer.learning_rate * 0.8)


def noisy_run(folder, seed, extra=(), workers=0, batch_period=None, **length):
    mx.random.seed(seed)
    np.random.seed(seed)
    net = nn.HybridSequential()
    net.add(nn.Dense(4), nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(1))
    net.initialize()
    net.hybridize()
    estimator = loops.Estimator(net, gluon.loss.L2Loss(), trainer=gluon.Trainer(net.collect_params(), "adam"))
    saver = loops.CheckpointHandler(folder, batch_period=batch_period, max_checkpoints=2, resume_from_checkpoint=True)
    dataset = gluon.data.ArrayDataset(X, Y).transform_first(lambda x: x * np.random.rand())
    data = gluon.data.DataLoader(dataset, 3, shuffle=True, last_batch="rollover", num_workers=workers)
    estimator.fit(data, loader(), event_handlers=[saver, Decay(), *extra], **(length or {"epochs": 3}))
    weights = [parameter.data().asnumpy().tolist() for parameter in net.collect_params().values()]
    return weights, [metric.get() for metric in estimator.train_metrics + estimator.val_metrics]


@pytest.mark.parametrize(
    ("stop", "options"),
    [(4, {}), (8, {}), *[(stop, {"batch_period": 1}) for stop in (1, 3, 5)], (5, {"batch_period": 2, "workers": 2})],
)
def test_resuming_matches_an_uninterrupted_run(tmp_path, stop, options):
    whole = noisy_run(tmp_path / "whole", 0, **options)
    with pytest.raises(KeyboardInterrupt):
        noisy_run(tmp_path, 0, [Interrupt(stop)], **options)
    assert noisy_run(tmp_path, 1, **options) == whole
    assert noisy_run(tmp_path, 2, [Interrupt(0)], **options) == whole  # a finished run trains no further
    assert len(list(tmp_path.glob("*.params"))) == 2
    assert "BatchNorm" in (tmp_path / "model-symbol.json").read_text()


def test_a_metric_that_counts_in_an_array_resumes_within_an_epoch(tmp_path):
    def run(folder, *extra):
        net = nn.Dense(2, in_units=2)
        net.initialize(mx.init.Constant([[1, 0], [0, 1]]))
        estimator = loops.Estimator(net, gluon.loss.SoftmaxCELoss(), train_metrics=mx.metric.PCC())
        saver = loops.CheckpointHandler(folder, batch_period=1, resume_from_checkpoint=True)
        batches = [(nd.eye(2), nd.array(labels)) for labels in ([0, 1], [0, 1], [1, 1], [1, 0])]
        estimator.fit(batches, epochs=1, event_handlers=[saver, *extra])
        return estimator.train_metrics[0].get()

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, Interrupt(3))
    assert run(tmp_path) == run(tmp_path / "whole")


def test_a_run_of_batches_can_be_extended(tmp_path):
    noisy_run(tmp_path, 0, batches=4)
    assert noisy_run(tmp_path, 1, batches=8) == noisy_run(tmp_path / "whole", 0, batches=8)


def test_a_damaged_progress_file_is_named(tmp_path):
    noisy_run(tmp_path, 0, epochs=1)
    (path,) = tmp_path.glob("*.progress")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(FormatError, match=path.name):
        noisy_run(tmp_path, 0)


def test_early_stopping_and_the_best_checkpoint(tmp_path):
    estimator = linear(5)  # diverges
    loss = estimator.val_metrics[0]
    stopper = loops.EarlyStoppingHandler(loss, patience=2)
    saver = loops.CheckpointHandler(tmp_path, monitor=loss, save_best=True)
    estimator.fit(loader(10), loader(), 20, [stopper, saver])
    assert stopper.stopped_epoch == 2
    first = 1 - 5 * (X.sum(1, keepdims=True) - Y).T @ X / 10
    np.testing.assert_allclose(nd.load(tmp_path / "model-best.params")["weight"], first, 1e-4)


def test_progress_bar_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for stream, is_drawn in ((io.StringIO(), False), (Terminal(), True)):
        monkeypatch.setattr("sys.stderr", stream)
        linear().fit(loader(), epochs=1)
        assert ("] 1/2 training l2loss" in stream.getvalue()) == is_drawn


@pytest.mark.parametrize(("data", "shown"), [(loader(2), "] 1/5 "), (iter(loader(2)), "Epoch 0 1 ")])
def test_the_progress_bar_fits_its_line_and_is_erased(monkeypatch, data, shown):
    monkeypatch.setenv("COLUMNS", "50")
    stream = io.StringIO()
    linear().fit(data, batches=3, event_handlers=[loops.ProgressBarHandler(stream)])
    frames = list(filter(None, stream.getvalue().split("\r")))
    assert shown in frames[0] and max(map(len, frames)) < 50 and "\n" not in stream.getvalue()
    assert frames[-1] == " " * len(frames[-2].rstrip())


def test_the_progress_bar_starts_no_thread_and_leaves_the_start_method_open():
    code = """if True:
        import io, multiprocessing, threading
        from nbtensor.gluon.contrib.estimator.epoch_bar import EpochBar
        bar = EpochBar(0, 1, 2, str, io.StringIO())
        print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "None"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear().fit(loader()), "epochs or batches"),
        (lambda: linear().fit(loader(), epochs=0), "epochs"),
        (lambda: linear().fit(iter(loader()), epochs=2), "no batches"),
        (lambda: linear().fit(loader(), epochs=1, event_handlers=[print]), "handler"),
        (lambda: linear(train_metrics="acc"), "EvalMetric"),
        (lambda: loops.CheckpointHandler("unused", save_best=True), "monitor"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainer": "sgd"}, "Trainer"),
        ({"val_loss": "l1"}, "val_loss"),
        ({"val_metrics": ["mse"]}, "EvalMetric"),
        ({"context": ["cpu"]}, "Context"),
        ({"context": mx.gpu(77)}, r"gpu\(77\)"),
        ({"initializer": mx.init.One()}, "already initialized"),
    ],
)
def test_a_wrong_setting_is_a_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        loops.Estimator(linear().net, gluon.loss.L2Loss(), **options)


class Difference(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.weight = gluon.Parameter(shape=(1, 3), init=mx.init.One())

    def hybrid_forward(self, F, first, second, weight):
        return F.dot(first - second, weight, transpose_b=True)


WEIGHTS = RNG.rand(10)


@pytest.mark.parametrize("context", [[mx.cpu()], [mx.cpu(0), mx.cpu(1)]])
@pytest.mark.parametrize("weights", [(), (WEIGHTS,), (WEIGHTS[:, None],)])
@pytest.mark.parametrize("inputs", [(X,), (3 * X, 2 * X), ((3 * X, 2 * X),)])
def test_batches_with_several_inputs_and_with_weights(inputs, weights, context):
    net = nn.Dense(1, use_bias=False) if inputs[0] is X else Difference()
    net.initialize(mx.init.One(), context)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    estimator, batches = loops.Estimator(net, gluon.loss.L2Loss(), trainer=trainer), [(*inputs, Y, *weights)]
    estimator.fit(batches, batches, epochs=1)
    scale = WEIGHTS[:, None] if weights else 1
    w = 1 - 0.1 * (scale * (X.sum(1, keepdims=True) - Y)).T @ X / 10
    np.testing.assert_allclose(net.weight.data(context[0]), w, 1e-5)
    assert estimator.val_metrics[0].get()[1] == pytest.approx(np.mean(scale * (X @ w.T - Y) ** 2) / 2, 1e-5)


def test_a_batch_whose_arrays_have_no_clear_roles_is_refused():
    class Masked(nn.Dense):
        def forward(self, x, mask=None):
            return super().forward(x)

    with pytest.raises(ValueError, match="3 arrays"):
        loops.Estimator(Masked(1), gluon.loss.L2Loss()).fit([(X, X, Y)], epochs=1)
    with pytest.raises(ValueError, match="4 arrays"):
        linear().fit([(X, Y, WEIGHTS, WEIGHTS)], epochs=1)


def named(name):
    return mx.metric.CustomMetric(lambda label, pred: 0, name)


@pytest.mark.parametrize(
    ("monitor", "best"),
    [
        *[(named(name), 3) for name in ("validation recall@10", "MeanAveragePrecision", "ndcg5", "F1", "val_AUC")],
        *[(named(name), 1) for name in ("accumulated_error", "logloss", "RMSE")],
        (mx.metric.Accuracy(name="right"), 3),
        (mx.metric.Loss("auc_surrogate"), 1),
    ],
)
def test_auto_mode_keeps_the_better_value(monitor, best):
    stopper = loops.EarlyStoppingHandler(monitor, patience=5)
    for monitor.sum_metric in (2, 1, 3, 2):
        monitor.num_inst = 1
        stopper.epoch_end(None)
    assert stopper.best == best


@pytest.mark.parametrize("name", ["score", "precision_error", "1-auc", "neg_mse", "vaccination"])
def test_auto_mode_refuses_to_guess(name):
    with pytest.raises(ValueError, match="mode='max'"):
        loops.CheckpointHandler("unused", monitor=named(name), save_best=True)


def test_the_log_counts_batches_in_an_epoch_and_samples_in_the_run(capsys):
    handler = loops.LoggingHandler(log_interval=1)
    linear().fit(loader(), epochs=2, event_handlers=[handler])
    assert "[Epoch 1][Batch 0][Samples 15]" in capsys.readouterr().out and handler.batch_index == 0


def test_checkpoints_that_cannot_be_resumed_are_never_overwritten(tmp_path):
    def fit(rate):
        saver = loops.CheckpointHandler(tmp_path, resume_from_checkpoint=True)
        linear(rate).fit(loader(), epochs=2, event_handlers=[saver])

    fit(0.1)
    later = tmp_path / "model-epoch1batch4.params"
    nd.save(later, {"weight": nd.zeros((1, 3))})
    precious = later.read_bytes()
    later.with_suffix(".progress").unlink()
    fit(0.1)
    assert [path.read_bytes() for path in tmp_path.glob("not-resumed-*/*.params")] == [precious]
    for path in tmp_path.glob("*.progress"):
        path.unlink()
    before = later.read_bytes()
    with pytest.raises(FormatError, match="progress"):
        fit(0.5)
    assert later.read_bytes() == before != precious


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_deleted_estimator_frees_its_weights_at_once(tmp_path, is_resumed):
    saver = loops.CheckpointHandler(tmp_path, resume_from_checkpoint=True)
    if is_resumed:
        linear().fit(loader(), epochs=1, event_handlers=[saver])
    gc.disable()
    try:
        estimator = linear()
        estimator.fit(loader(), loader(), epochs=2, event_handlers=[saver])
        weight = weakref.ref(estimator.net.weight.data())
        del estimator
        assert weight() is None
    finally:
        gc.enable()
