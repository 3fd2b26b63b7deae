"""`Estimator.fit` with compiled steps, against the same run with plain ones."""

import logging
import time

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.gluon import nn
from nbtensor.gluon.contrib import estimator as est
from nbtensor.training import switching
from nbtensor.training.compiled import StepProgram


@pytest.fixture
def compiled_steps(monkeypatch):
    steps, compute = [], StepProgram.compute
    monkeypatch.setattr(StepProgram, "compute", lambda *arguments: steps.append(1) or compute(*arguments))
    return steps


class Notes(est.BatchEnd):
    def __init__(self):
        self.seen = []

    def batch_end(self, estimator, *args, **kwargs):
        self.time = time.time()
        self.seen += [kwargs[name][0].asnumpy() for name in ("pred", "label", "loss")]
        self.seen += [estimator.train_metrics[0].get()[1], estimator.net[-1].weight.data().asnumpy()]


def batches(is_weighted=False):
    rng = np.random.RandomState(0)
    parts = [(rng.rand(rows, 3), rng.rand(rows, 2), rng.rand(rows)) for rows in (8, 8, 8, 8, 5)]
    return [tuple(map(nd.array, part[: 2 + is_weighted])) for part in parts]


def fit(layers=(), loss=None, handlers=(), data=None, settings=None, **options):
    """What a handler sees after each batch, and the net."""
    mx.random.seed(0)
    net, notes = nn.HybridSequential(), Notes()
    net.add(*layers, nn.Dense(2, in_units=3))
    net.initialize(mx.init.Normal(0.5), (settings or {}).get("context"))
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.1, "wd": 0.1})
    estimator = est.Estimator(net, loss or gluon.loss.L2Loss(), trainer=trainer, **(settings or {}))
    estimator.logger.setLevel(logging.ERROR)
    estimator.fit(data or batches(), event_handlers=[notes, *handlers], **{"epochs": 2, **options})
    return notes.seen, net


def assert_alike(got, want):
    for first, second in zip(got, want, strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"layers": [nn.BatchNorm(), nn.Dropout(0.2)]},
        lambda: {"data": batches(is_weighted=True)},
        lambda: {"loss": lambda pred, label: (pred - label).square().reshape(-1)},
    ],
)
def test_handlers_see_what_they_see_in_the_plain_loop(options, compiled_steps):
    assert_alike(fit(jit=True, **options())[0], fit(jit=False, **options())[0])
    assert len(compiled_steps) == 10


@pytest.mark.slow
def test_a_long_run_switches_and_resumes_to_the_bit(compiled_steps, monkeypatch, tmp_path):
    monkeypatch.setattr(switching, "_EXAMPLES_TO_REPAY", 2 * 1008)
    whole, net = fit()
    assert len(compiled_steps) == 2 + 4
    assert_alike([net[0].weight.grad().asnumpy()], [fit(jit=False)[1][0].weight.grad().asnumpy()])
    for count in (7, 9):
        saver = est.CheckpointHandler(tmp_path, batch_period=1, resume_from_checkpoint=True)
        resumed, net = fit(handlers=[saver], epochs=None, batches=count)
    assert mx.sym.load(net.export(tmp_path / "last")[0]).list_arguments()[0] == "data"  # after compiled steps alone
    np.testing.assert_equal(resumed, whole[7 * 5 : 9 * 5])


def norm_of(net):
    return net[0].weight.grad().norm().asscalar()


class Reader(est.EpochEnd):
    def epoch_end(self, estimator, *args, **kwargs):
        self.norm = norm_of(estimator.net)


class Early(est.BatchEnd):
    priority = -3000


class Updates(est.GradientUpdateHandler):
    pass


class Processor(est.BatchProcessor):
    def fit_batch(self, *arguments):
        return super().fit_batch(*arguments)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"handlers": [Reader()]}, "may read gradients"),
        ({"settings": {"train_metrics": mx.metric.np(lambda y, p: len(y) or y.grad, name="n")}}, "may read gradients"),
        ({"handlers": [Early()]}, "between the backward pass and the update"),
        ({"handlers": [Updates()]}, "subclass"),
        ({"settings": {"batch_processor": Processor()}}, "batch processor"),
        ({"settings": {"context": [mx.cpu(0), mx.cpu(1)]}}, "several contexts"),
    ],
)
def test_what_needs_the_plain_loop_keeps_it(options, words, compiled_steps, monkeypatch):
    monkeypatch.setattr(switching, "_EXAMPLES_TO_REPAY", 0)
    monkeypatch.setattr(Notes, "batch_end", lambda *_, **__: None)
    fit(**options)
    assert not compiled_steps
    with pytest.raises(mx.MXNetError, match=words):
        fit(jit=True, **options)


def test_a_loss_that_keeps_a_log_runs_at_every_step(monkeypatch):
    monkeypatch.setattr(switching, "_EXAMPLES_TO_REPAY", 0)
    sizes = []
    fit(loss=lambda pred, label: sizes.append(len(label)) or (pred - label).square().sum(axis=1))
    assert sizes == [8, 8, 8, 8, 5] * 2


def test_a_short_run_compiles_nothing(compiled_steps):
    fit()
    assert not compiled_steps
