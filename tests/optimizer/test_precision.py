"""float16 weights, float32 master weights, and the roots and quotients that rounding can spoil."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import nd
from optimizer_cases import OPTIMIZERS, arrays_in, optimizer, updater


def half(values):
    return nd.array(values, dtype="float16")


@pytest.mark.parametrize(("stype", "width"), [("default", 19), ("row_sparse", 19), ("row_sparse", 1)])
@pytest.mark.parametrize("case", [case for case in OPTIMIZERS if case != "sgld"])
def test_a_float16_step_is_the_float64_step_rounded(case, stype, width):
    """The squares of these gradients lie below and above the range of float16."""
    rng = np.random.default_rng(0)
    weight, steps = half(rng.uniform(0.5, 1, (3, width))), [updater(case, learning_rate=2**-6) for _ in range(2)]
    scales = np.array([[2.0**-13], [0], [300 if "sgd" not in OPTIMIZERS[case][0] else 1]])
    for share in (1, 1, 0.5, 2**-6):
        grad, exact = half(share * scales * rng.uniform(1, 2, weight.shape)), weight.astype("float64")
        steps[0](0, grad.tostype(stype), weight)
        steps[1](0, grad.astype("float64").tostype(stype), exact)
        assert_allclose(weight.asnumpy(), exact.asnumpy(), rtol=2e-3, atol=1e-6)
    assert all(array.dtype == np.float32 for array in arrays_in(steps[0].states[0]))


@pytest.mark.parametrize(
    ("case", "as_saved"),
    [
        ("adam", lambda state: state),
        ("lamb", lambda state: state),
        ("signum", lambda state: (state,)),
        ("dcasgd", lambda state: state[1:]),
        ("lbsgd", lambda state: (state, [])),
    ],
)
def test_float16_state_in_the_layout_of_release_0_1_loads(case, as_saved):
    def rounded(state):
        if isinstance(state, tuple | list):
            return type(state)(map(rounded, state))
        return None if state is None else state.astype("float16")

    first, second, weight, grad = updater(case), updater(case), half([1, 2]), half([4, -8])
    first(0, grad, weight)
    state, first.states[0] = first.states[0], as_saved(rounded(first.states[0]))
    second.set_states(first.get_states(dump_optimizer=True))
    first.states[0], resumed = state, weight.copy()
    first(0, grad, weight)
    second(0, grad, resumed)
    assert_allclose(resumed.asnumpy(), weight.asnumpy(), rtol=1e-3)
    assert [array.dtype for array in arrays_in(second.states[0])] == [np.float32] * len(arrays_in(state))


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_an_operator_takes_float32_state_and_refuses_to_lose_squares_in_float16(stype):
    def step(size, dtype):
        weight, moments = half([[1]]), [nd.zeros((1, 1), dtype=dtype) for _ in range(2)]
        try:
            nd.adam_update(weight, half([[size]]).tostype(stype), *moments, lr=0.1, out=weight)
        except mx.MXNetError as error:
            assert weight.asscalar() == 1 and not any(moment.asscalar() for moment in moments)
            return str(error)
        return weight.asscalar()

    moved = pytest.approx(1 - 0.1 * 0.1 / 0.001**0.5, abs=1e-3)
    assert step(2**-10, "float32") == moved and step(4, "float16") == moved
    assert all("'var' keeps are outside the range of float16" in step(size, "float16") for size in (2**-10, 30_000))


class Plain(mx.optimizer.Optimizer):
    def update(self, index, weight, grad, state):
        weight[:] = weight - self.lr * grad.tostype("default")


@pytest.mark.parametrize("stypes", ["default default", "default row_sparse", "row_sparse row_sparse"])
@pytest.mark.parametrize("make", [mx.optimizer.SGD, mx.optimizer.LBSGD, Plain])
@pytest.mark.filterwarnings("ignore::nbtensor.ndarray.sparse.StorageFallbackWarning")
def test_a_master_weight_follows_a_write_and_elsewhere_keeps_its_digits(make, stypes):
    weight_stype, grad_stype = stypes.split()
    step = mx.optimizer.get_updater(make(learning_rate=2**-13, multi_precision=True))
    weight, grad = half([[1], [1], [1], [0]]).tostype(weight_stype), half([[1], [1], [1], [0]]).tostype(grad_stype)
    step(0, grad, weight)
    half([[1], [0], [1 + 2**-10], [0]]).tostype(weight_stype).copyto(weight)
    step(0, grad, weight)
    want = np.array([1 - 2**-12, -(2**-13), 1 + 2**-10 - 2**-13, 0])
    assert_array_equal(step.states[0][0].asnumpy()[:, 0], want)
    assert_array_equal(weight.asnumpy()[:, 0], want.astype("float16"))


def test_a_master_weight_is_kept_exactly_where_it_rounds_to_the_weight():
    rng = np.random.default_rng(0)
    master = (rng.normal(size=5000) * 2.0 ** rng.integers(-28, 18, 5000)).astype("f")
    master[:3] = np.nan, np.inf, 1 - 2**-11 + 2**-14
    with np.errstate(over="ignore"):
        rounded = master.astype("float16")
        weight = np.where(rng.random(5000) < 0.5, rounded, np.nextafter(rounded, np.float16(0)))
    weight[:3] = 1
    weight, master, rounded = (values[np.isfinite(weight)] for values in (weight, master, rounded))
    state = nd.array(master), None
    frozen = mx.optimizer.SGD(learning_rate=0, multi_precision=True)
    frozen.update_multi_precision(0, half(weight), half(np.zeros_like(weight)), state)
    assert_array_equal(state[0].asnumpy(), np.where(rounded == weight, master, weight))


def test_a_module_steps_from_the_weights_that_it_was_given():
    out = mx.sym.MakeLoss(mx.sym.var("data", dtype="float16") * mx.sym.var("a_weight", shape=(1,), dtype="float16"))
    module = mx.mod.Module(out, label_names=None)
    module.bind([mx.io.DataDesc("data", (1,), "float16")])
    module.init_params(mx.init.One())
    module.init_optimizer(optimizer_params={"learning_rate": 0.5, "multi_precision": True})
    for start in (3, 20):
        module.set_params({"a_weight": half([start])}, {})
        module.forward_backward(mx.io.DataBatch([half([1])]))
        module.update()
        assert module.get_params()[0]["a_weight"].asscalar() == start - 0.5


def test_centered_rmsprop_keeps_descending_when_the_variance_vanishes():
    step, grad, weight = updater("centered"), nd.array(np.geomspace(0.01, 100, 50)), nd.zeros(50)
    for _ in range(400):
        before = weight.asnumpy()
        step(0, grad, weight)
        assert (weight.asnumpy() < before).all()


@pytest.mark.parametrize(
    "case", ["adam", "adagrad", "groupadagrad", "rmsprop", "centered", "adadelta", "nadam", "ftml", "lamb"]
)
def test_without_an_epsilon_a_zero_gradient_moves_nothing(case):
    weight = nd.ones((2, 2))
    updater(case, **{"eps" if "adagrad" in case else "epsilon": 0})(0, nd.array([[0, 0], [1, 1]]), weight)
    assert weight[0].asnumpy().tolist() == [1, 1] and np.isfinite(weight.asnumpy()).all()


@pytest.mark.parametrize("case", [case for case in OPTIMIZERS if case != "adadelta"])
def test_a_rate_of_zero_freezes_the_weight_and_spoils_no_state(case):
    step, weight = updater(case, learning_rate=0), nd.array([[1, -2]])
    for _ in range(2):
        step(0, nd.array([[3, 0]]), weight)
    assert weight.asnumpy().tolist() == [[1, -2]]
    assert all(np.isfinite(array.asnumpy()).all() for array in arrays_in(step.states[0]))


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_clipping_at_zero_is_no_clipping(case):
    def stepped(limit, is_set_later=False):
        step, weight = updater(case, clip_gradient=None if is_set_later else limit), nd.array([[1, 2]])
        if is_set_later:
            step.optimizer.clip_gradient = limit
        for _ in range(2):
            step(0, nd.array([[5, -7]]), weight)
        return weight.asnumpy().tolist()

    assert stepped(0) == stepped(0, True) == stepped(None) != [[1, 2]]


def test_an_operator_does_not_clip_at_zero_either():
    assert nd.sgd_update(nd.ones(1), nd.full(1, 3), lr=1, clip_gradient=0).asscalar() == -2


def test_states_are_laid_out_as_in_mxnet():
    def layout(state):
        return (
            tuple(map(layout, state)) if isinstance(state, tuple) else None if state is None else state.asnumpy().sum()
        )

    wanted = {
        None: ["sgd", "sign", "sgld", "lbsgd"],
        0: ["momentum", "nag", "adagrad", "groupadagrad", "signum"],
        (0,): ["rmsprop"],
        (0, 0): ["adam", "ftrl", "adadelta", "adamax", "nadam", "lamb"],
        (0, 0, 0): ["centered", "ftml"],
        (None, 6): ["dcasgd"],
        (0, 6): ["dcasgd momentum"],
    }
    for expected, cases in wanted.items():
        for case in cases:
            assert layout(optimizer(case).create_state(0, nd.ones((3, 2)))) == expected, case
