"""`Module.fit` with compiled steps, against the same run with plain ones."""

import pickle

import numpy as np
import pytest
from scipy import sparse

import nbtensor as mx
from nbtensor.training import switching
from nbtensor.training.compiled import StepProgram

sym = mx.sym


@pytest.fixture
def compiled_steps(monkeypatch):
    steps, compute = [], StepProgram.compute
    monkeypatch.setattr(StepProgram, "compute", lambda *arguments: steps.append(1) or compute(*arguments))
    return steps


def batches(is_sparse=False):
    rng = np.random.RandomState(0)
    x = (rng.rand(36, 6) * (rng.rand(36, 6) < 0.3)).astype("float32")
    data = mx.nd.array(sparse.csr_matrix(x)) if is_sparse else x
    return mx.io.NDArrayIter(data, rng.randint(0, 2, 36).astype("float32"), 8)


def linear():
    return sym.SoftmaxOutput(sym.FullyConnected(sym.var("data"), num_hidden=2, name="out"), name="softmax")


def deep():
    hidden = sym.BatchNorm(sym.FullyConnected(sym.var("data"), num_hidden=4, name="first"), name="norm")
    scores = sym.FullyConnected(sym.Dropout(hidden.tanh(), 0.3), num_hidden=2, name="out")
    return sym.Group([sym.SoftmaxOutput(scores, name="softmax"), sym.BlockGrad(hidden), scores.argmax(axis=1)])


def table():
    weight = sym.var("table_weight", shape=(6, 2), stype="row_sparse")
    return sym.SoftmaxOutput(sym.dot(sym.var("data", stype="csr"), weight), name="softmax")


def partly_blocked():
    hidden = sym.BlockGrad(sym.FullyConnected(sym.var("data"), num_hidden=4, name="first"))
    return sym.SoftmaxOutput(sym.FullyConnected(hidden, num_hidden=2, name="out"), name="softmax")


def fit(module, data, **options):
    """The outputs and the metric after each batch, and then the weights."""
    mx.random.seed(0)
    seen = []

    def note(param):
        seen.extend([*[output.asnumpy() for output in module.get_outputs()], param.eval_metric.get()[1]])

    metric = mx.metric.CrossEntropy(output_names=["softmax_output"], label_names=["softmax_label"])
    settings = {"learning_rate": 0.1, "wd": 0.01, "momentum": 0.9}
    options = {"batch_end_callback": note, "optimizer_params": settings, "num_epoch": 2, **options}
    module.fit(data, eval_metric=metric, initializer=mx.init.Normal(0.5), **options)
    return seen + [value.asnumpy() for group in module.get_params() for value in group.values()]


def assert_alike(got, want):
    for first, second in zip(got, want, strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "optimizer", "fixed"),
    [(deep, "sgd", []), (deep, "nag", ["first_weight"]), (table, "sgd", []), (linear, "dcasgd", [])],
)
def test_callbacks_and_weights_are_those_of_the_plain_loop(model, optimizer, fixed, compiled_steps):
    runs = [
        fit(mx.mod.Module(model(), fixed_param_names=fixed), batches(model is table), optimizer=optimizer, jit=jit)
        for jit in (True, False)
    ]
    assert_alike(*runs)
    assert len(compiled_steps) == 10


@pytest.mark.slow
def test_weights_that_no_gradient_reaches_still_decay():
    assert_alike(*[fit(mx.mod.Module(partly_blocked()), batches(), jit=jit) for jit in (True, False)])


@pytest.mark.slow
def test_buckets_share_their_weights(compiled_steps):
    def graph(length):
        words = sym.Embedding(sym.var("data"), input_dim=9, output_dim=2, name="words")
        return sym.SoftmaxOutput(words.reshape((-1, 2)), sym.var("softmax_label").reshape(-1) % 2, name="softmax")

    def run(jit):
        sentences = [[1 + (at * word) % 8 for word in range(3 + at % 2)] for at in range(16)]
        np.random.seed(0)
        data = [*mx.rnn.BucketSentenceIter(sentences, 4, [3, 4], invalid_label=0)]
        module = mx.mod.BucketingModule(lambda length: (graph(length), ["data"], ["softmax_label"]), 4)
        module.bind([("data", (4, 4))], [("softmax_label", (4, 4))])
        listed = type("Batches", (list,), {"reset": lambda _: None})(
            sorted(data, key=lambda x: x.data[0].sum().asscalar())
        )
        mx.random.seed(0)
        module.fit(listed, eval_metric="loss", initializer=mx.init.Normal(1), num_epoch=2, optimizer="adam", jit=jit)
        return [module.get_params()[0]["words_weight"].asnumpy()]

    assert_alike(run(True), run(False))
    assert len(compiled_steps) == 8


@pytest.mark.slow
def test_a_long_run_switches_and_resumes_to_the_bit(compiled_steps, monkeypatch, tmp_path):
    monkeypatch.setattr(switching, "_EXAMPLES_TO_REPAY", 3 * 1008)
    whole, first = mx.mod.Module(linear()), mx.mod.Module(linear())
    want = fit(whole, batches())[-2:]
    assert len(compiled_steps) == 7
    fit(first, batches(), num_epoch=1)
    first.save_checkpoint(tmp_path / "net", 1, save_optimizer_states=True)
    loaded = mx.mod.Module.load(tmp_path / "net", 1, load_optimizer_states=True)
    for resumed in (loaded, pickle.loads(pickle.dumps(first)), first):
        np.testing.assert_equal(fit(resumed, batches(), begin_epoch=1)[-2:], want)


def gradient_norm(module):
    return module._exec_group.grad_arrays[0][0].norm()


class Clipped(mx.mod.Module):
    def update(self):
        super().update()


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: Clipped(linear()), {}, "steps of its own"),
        (lambda: mx.mod.Module(linear(), context=[mx.cpu(0), mx.cpu(1)]), {}, "several contexts"),
        (lambda: mx.mod.Module(linear()), {"monitor": mx.mon.Monitor(1)}, "Monitor"),
        (lambda: mx.mod.Module(linear()), {"batch_end_callback": [lambda x: gradient_norm(x.locals["self"])]}, "read"),
        (lambda: mx.mod.SequentialModule().add(mx.mod.Module(linear()), take_labels=True), {}, "no single graph"),
    ],
)
def test_what_needs_the_plain_loop_keeps_it(make, options, words, compiled_steps, monkeypatch):
    monkeypatch.setattr(switching, "_EXAMPLES_TO_REPAY", 0)
    fit(make(), batches(), **options)
    assert not compiled_steps
    with pytest.raises(mx.MXNetError, match=words):
        fit(make(), batches(), jit=True, **options)


def test_a_short_run_compiles_nothing(compiled_steps):
    fit(mx.mod.Module(linear()), batches())
    assert not compiled_steps
    with pytest.raises(mx.MXNetError, match="jit"):
        fit(mx.mod.Module(linear()), batches(), jit="always")
