"""Optimizers against their formulas in NumPy."""

import tracemalloc

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd

LR, WD, RESCALE, CLIP = 0.05, 0.1, 0.5, 0.4
SHARED = {"learning_rate": LR, "wd": WD, "rescale_grad": RESCALE, "clip_gradient": CLIP}


def clip(g):
    return np.clip(g, -CLIP, CLIP)


# Each rule takes the step's number, the weight, the rescaled gradient and three states, and returns four arrays.
def sgd(t, w, g, a, b, c):
    return w - LR * (clip(g) + WD * w), a, b, c


def momentum(t, w, g, m, b, c):
    m = 0.9 * m - LR * (clip(g) + WD * w)
    return w + m, m, b, c


def nag(t, w, g, m, b, c):
    w = w + 0.81 * m - 1.9 * LR * (clip(g) + WD * w)
    return w, 0.9 * m - LR * (clip(g) + WD * w), b, c  # as in MXNet, the momentum decays the new weight


def averages(g, m, v, beta1=0.9):
    return beta1 * m + (1 - beta1) * g, 0.999 * v + 0.001 * g * g


def adam(t, w, g, m, v, c):
    m, v = averages(clip(g + WD * w), m, v)
    return w - LR * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8), m, v, c


def adagrad(t, w, g, s, b, c):
    s = s + clip(g) ** 2
    return w - LR * (clip(g) / np.sqrt(s + 1e-7) + WD * w), s, b, c


def group_adagrad(t, w, g, s, b, c):
    s = s + (clip(g) ** 2).mean(1, keepdims=True)
    return w - LR * (clip(g) / np.sqrt(s + 1e-5) + WD * w), s, b, c


def ftrl(t, w, g, z, n, c):
    g = clip(g)
    z, n = z + g - (np.sqrt(n + g * g) - np.sqrt(n)) * w / LR, n + g * g
    return (np.sign(z) * 0.01 - z) / ((1 + np.sqrt(n)) / LR + WD) * (abs(z) > 0.01), z, n, c


def rmsprop(t, w, g, n, b, c):
    g = clip(g + WD * w)
    n = 0.9 * n + 0.1 * g * g
    return w - LR * g / np.sqrt(n + 1e-8), n, b, c


def centered_rmsprop(t, w, g, n, mean, delta):
    g = clip(g + WD * w)
    n, mean = 0.9 * n + 0.1 * g * g, 0.9 * mean + 0.1 * g
    delta = 0.9 * delta - LR * g / np.sqrt(n - mean**2 + 1e-8)
    return np.clip(w + delta, -1, 1), n, mean, delta


def adadelta(t, w, g, squares, deltas, c):
    squares = 0.9 * squares + 0.1 * clip(g) ** 2
    delta = np.sqrt((deltas + 1e-5) / (squares + 1e-5)) * clip(g)
    return w - delta - WD * w, squares, 0.9 * deltas + 0.1 * delta**2, c


def adamax(t, w, g, m, u, c):
    g = clip(g + WD * w)
    m, u = 0.9 * m + 0.1 * g, np.maximum(0.999 * u, abs(g))
    return w - LR / (1 - 0.9**t) * m / u, m, u, c


def nadam(t, w, g, m, v, c):
    g, mu = clip(g + WD * w), 0.9 * (1 - 0.5 * 0.96 ** (0.004 * np.arange(1, t + 2)))
    m, v = averages(g, m, v)
    ahead = (1 - mu[-2]) * g / (1 - mu[:-1].prod()) + mu[-1] * m / (1 - mu.prod())
    return w - LR * ahead / (np.sqrt(v / (1 - 0.999**t)) + 1e-8), m, v, c


def ftml(t, w, g, z, v, d):
    z, v = averages(clip(g + WD * w), z, v, 0.6)
    new_d = (1 - 0.6**t) / LR * (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    z = z - (new_d - 0.6 * d) * w
    return -z / new_d, z, v, new_d


def lamb(t, w, g, m, v, c):
    m, v = averages(clip(g), m, v)
    step = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + WD * w
    return w - LR * min(np.linalg.norm(w), 2) / np.linalg.norm(step) * step, m, v, c


def signum(t, w, g, m, b, c):
    m = 0.9 * m - 0.1 * (clip(g) + WD * w)
    return (1 - LR * 0.2) * w + LR * np.sign(m), m, b, c


def dcasgd(t, w, g, m, last_step, c):
    m = 0.9 * m - LR * (clip(g) + WD * w + 0.04 * clip(g) ** 2 * last_step)
    return w + m, m, m, c


# The name, the options, and the storage types of the weight for which it is lazy by default.
ALWAYS, NEVER = ("default", "row_sparse"), ()
CASES = {
    sgd: ("sgd", {}, ALWAYS),
    momentum: ("sgd", {"momentum": 0.9}, ALWAYS),
    nag: ("nag", {"momentum": 0.9}, NEVER),
    adam: ("adam", {}, ALWAYS),
    adagrad: ("adagrad", {}, ALWAYS),
    group_adagrad: ("groupadagrad", {}, ALWAYS),
    ftrl: ("ftrl", {}, ("row_sparse",)),
    rmsprop: ("rmsprop", {}, NEVER),
    centered_rmsprop: ("rmsprop", {"centered": True, "clip_weights": 1}, NEVER),
    adadelta: ("adadelta", {}, NEVER),
    adamax: ("adamax", {}, NEVER),
    nadam: ("nadam", {}, NEVER),
    ftml: ("ftml", {}, NEVER),
    lamb: ("lamb", {"upper_bound": 2}, NEVER),
    signum: ("signum", {"wd_lh": 0.2}, NEVER),
    dcasgd: ("dcasgd", {"momentum": 0.9}, NEVER),
}


def updater(name, **options):
    return mx.optimizer.get_updater(mx.optimizer.create(name, **options))


def gradients(count, rows=6):
    rng = np.random.RandomState(1)
    for _ in range(count):
        stored = np.sort(rng.choice(rows, 3, replace=False))
        grad = np.zeros((rows, 3))
        grad[stored] = rng.randn(3, 3)
        yield stored, grad


@pytest.mark.parametrize("lazy", [None, True, False])
@pytest.mark.parametrize("stypes", ["default default", "default row_sparse", "row_sparse row_sparse"])
@pytest.mark.parametrize("rule", CASES, ids=lambda rule: rule.__name__)
def test_steps_follow_the_formula(rule, stypes, lazy):
    (name, options, lazy_for), (weight_stype, grad_stype) = CASES[rule], stypes.split()
    step = updater(name, **SHARED, **options, **({} if lazy is None else {"lazy_update": lazy}))
    is_lazy = grad_stype == "row_sparse" and (weight_stype in lazy_for if lazy is None else lazy)
    want = np.zeros((4, 6, 3))
    want[0] = np.random.RandomState(0).randn(6, 3)
    weight = nd.array(want[0], dtype="float64").tostype(weight_stype)
    for t, (stored, grad) in enumerate(gradients(5), 1):
        step(0, nd.array(grad, dtype="float64").tostype(grad_stype), weight)
        rows = stored if is_lazy else slice(None)
        want[:, rows] = rule(t, want[0, rows], RESCALE * grad[rows], *want[1:, rows])
    np.testing.assert_allclose(weight.asnumpy(), want[0], atol=1e-6)


@pytest.mark.parametrize("name", ["adam", "adamax"])
@pytest.mark.parametrize("stype", ["row_sparse", "csr"])
def test_a_partly_stored_weight_has_state_of_its_type(name, stype):
    start = np.outer([1, 0, 2, 0, 0, 0], [1, 2, 3])
    sparse, dense = nd.array(start).tostype(stype), nd.array(start)
    steps = [updater(name, wd=0.1, lazy_update=stype != "csr") for _ in range(2)]
    for _, grad in gradients(2):
        for step, weight in zip(steps, (sparse, dense), strict=True):
            step(0, nd.array(grad).tostype("row_sparse"), weight)
    assert [state.stype for step in steps for state in step.states[0]] == [stype, stype, "default", "default"]
    np.testing.assert_allclose(sparse.asnumpy(), dense.asnumpy() * (start != 0 if stype == "csr" else 1), atol=1e-6)


def test_a_lazy_step_allocates_nothing_like_the_table():
    weight, step = nd.zeros((2_000_000, 4)), updater("nadam", lazy_update=True)
    grad = nd.sparse.row_sparse_array((np.ones((1, 4), "f"), [7]), weight.shape)
    step(0, grad, weight)
    tracemalloc.start()
    step(0, grad, weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and weight[7].asnumpy().max() < 0 == weight[8].asnumpy().max()


def test_sgld_adds_noise_whose_variance_is_the_rate():
    mx.random.seed(0)
    weight = nd.zeros(20_000)
    updater("sgld", learning_rate=0.04)(0, nd.full(20_000, 10), weight)
    assert (weight.asnumpy().mean(), weight.asnumpy().std()) == pytest.approx((-0.2, 0.2), abs=0.005)


def test_lbsgd_steps_with_the_mean_of_several_gradients():
    weight, grad = nd.zeros(1), nd.zeros(1)
    step, seen = updater("lbsgd", learning_rate=1, batch_scale=2, warmup_epochs=1, updates_per_epoch=4), []
    for value in (1, 3, 5, 7):
        grad[:] = value
        step(0, grad, weight)
        seen.append(weight.asscalar())
    assert seen == [0, -2 * 1.5, -3, -3 - 6 * 2]


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_multi_precision_keeps_steps_that_float16_would_lose(stype):
    weight, step = nd.ones((2, 1), dtype="float16"), updater("sgd", learning_rate=1e-4, multi_precision=True)
    for _ in range(100):
        step(0, nd.array([[1], [0]], dtype="float16").tostype(stype), weight)
    np.testing.assert_array_equal(weight.asnumpy(), np.float16([[0.99], [1]]))


def test_only_named_weights_decay_and_multipliers_apply():
    names = {0: "a_weight", 1: "a_bias", 2: "b_gamma"}
    step, weights = updater("sgd", learning_rate=0.5, wd=1, param_idx2name=names), [nd.ones(1) for _ in range(4)]
    step.optimizer.set_lr_mult({"b_gamma": 0.5})
    step([0, 1, 2, 3], [nd.zeros(1)] * 4, weights)
    assert [weight.asscalar() for weight in weights] == [0.5, 1, 0.75, 0.5]


def test_a_scheduled_rate_cannot_be_set():
    with pytest.raises(UserWarning, match="lr_scheduler"):
        mx.optimizer.SGD(lr_scheduler=mx.lr_scheduler.FactorScheduler(5)).set_learning_rate(1)


def test_a_subclass_can_be_registered():
    @mx.optimizer.register
    class Counting(mx.optimizer.Optimizer):
        def update(self, index, weight, grad, state):
            self._update_count(index)
            weight[:] -= self._get_lr(index) * self.num_update * grad

    weight, step = nd.zeros(1), updater("COUNTING", learning_rate=2, begin_num_update=4)
    step("w", nd.ones(1), weight)
    del mx.optimizer.Optimizer.opt_registry["counting"]
    assert weight.asscalar() == -10


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adm", {}, "unknown optimizer"),
        ("adam", {"beta1": 1}, "beta1"),
        ("sgd", {"learning_rate": "0.1"}, "learning_rate"),
        ("sgd", {"learning_rate": float("nan")}, "learning_rate"),
        ("sgd", {"clip_gradient": float("nan")}, "clip_gradient"),
        ("adam", {"begin_num_update": -1}, "begin_num_update"),
        ("adagrad", {"momentum": 0.9}, "momentum"),
    ],
)
def test_bad_settings_are_refused(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.optimizer.create(name, **options)


@pytest.mark.parametrize("name", ["adam", "nadam", "lbsgd"])
@pytest.mark.parametrize(("shape", "dtypes"), [(3, "f f"), (2, "d f"), (2, "i i")])
def test_one_bad_pair_stops_the_whole_call(name, shape, dtypes):
    step, good, (grad_dtype, dtype) = updater(name), nd.ones(2), dtypes.split()
    with pytest.raises(mx.MXNetError, match="the weight 1"):
        step([0, 1], [nd.ones(2), nd.ones(shape, dtype=grad_dtype)], [good, nd.ones(2, dtype=dtype)])
    assert good.asnumpy().tolist() == [1, 1] and step.optimizer.num_update == 0


def test_lamb_takes_the_norm_of_the_whole_of_a_large_weight():
    start = np.linspace(0, 2, 2**20 + 2**19)
    weight = nd.array(start)
    updater("lamb", learning_rate=0.5)(0, nd.ones(len(start)), weight)
    np.testing.assert_allclose(weight.asnumpy(), start - 0.5 * np.sqrt(np.mean(start**2)), atol=1e-5)
