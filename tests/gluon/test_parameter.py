import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import Constant, Parameter, ParameterDict

VALUES = np.array([[1, 2], [0, 0], [3, 4]], "float32")
TWO = [mx.cpu(0), mx.cpu(1)]


def filled(**options):
    parameter = Parameter("p", shape=VALUES.shape, **options)
    parameter.initialize()
    parameter.set_data(nd.array(VALUES))
    return parameter


def square_and_backward(parameter):
    with autograd.record():
        loss = parameter.data().square()
    loss.backward()


@pytest.mark.parametrize("own,given,default,value", [(None, None, 3, 3), (2, None, 3, 2), (2, 1, 3, 1)])
def test_which_initializer_wins(own, given, default, value):
    own, given, default = (number and mx.init.Constant(number) for number in (own, given, default))
    parameter = Parameter("anything_bias", shape=2, init=own)
    parameter.initialize(given, default_init=default)
    assert_array_equal(parameter.data(), [value, value])


def test_a_second_initialize_warns_unless_forced():
    parameter = filled()
    with pytest.warns(UserWarning, match="already initialized"):
        parameter.initialize("ones")
    assert_array_equal(parameter.data(), VALUES)
    parameter.initialize("ones", force_reinit=True)
    assert_array_equal(parameter.data(), np.ones((3, 2)))


def test_a_deferred_shape_is_filled_in_but_never_changed():
    parameter = Parameter("p", shape=(2, -1), allow_deferred_init=True)
    parameter.initialize("ones")
    with pytest.raises(gluon.DeferredInitializationError, match="'p'"):
        parameter.data()
    with pytest.raises(ValueError, match=r"\(2, 0\).*\(3, 4\)"):
        parameter.shape = 3, 4
    parameter.shape = 0, 4
    assert_array_equal(parameter.data(), np.ones((2, 4)))


@pytest.mark.parametrize(
    "action,message",
    [
        (lambda: Parameter("p", shape=(2, 0)).initialize(), "not fully known"),
        (lambda: Parameter("p", shape=2).data(), "not been initialized"),
        (lambda: Parameter("p", grad_req="sum"), "grad_req"),
        (lambda: Parameter("p", stype="sparse"), "stype"),
        (lambda: Parameter("p", shape=2).initialize(mx.init.Xavier), "initializer"),
        (lambda: filled(grad_req="null").grad(), "no gradient"),
        (lambda: filled().data(mx.cpu(1)), r"cpu\(1\)"),
        (lambda: filled().set_data(nd.ones((1, 2))), r"\(3, 2\).*\(1, 2\)"),
        (lambda: filled().row_sparse_data(nd.array([3])), "out of range"),
    ],
)
def test_misuse_is_named(action, message):
    with pytest.raises(mx.MXNetError, match=message):
        action()


@pytest.mark.parametrize("source", ["default", "csr", "row_sparse"])
@pytest.mark.parametrize("stype", ["default", "csr", "row_sparse"])
def test_set_data_copies_into_the_same_array(stype, source):
    parameter = Parameter("p", shape=(3, 2), stype=stype)
    parameter.initialize("ones")
    held, value = parameter.data(), nd.array(VALUES, dtype="float64").tostype(source)
    parameter.set_data(value)
    value[:] = 0
    assert parameter.data() is held and (held.stype, held.dtype) == (stype, np.float32)
    assert_array_equal(held.asnumpy(), VALUES)
    if stype == "row_sparse":
        assert_array_equal(held.indices, [0, 1, 2])


PEAK_IN_TABLES = """
import sys
import nbtensor as mx

def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

for rows in (10, 1_000_000):  # the first round loads the code
    value = mx.nd.ones((rows, 32))
    before = peak()
    table = mx.gluon.Parameter("table", shape=value.shape, stype=sys.argv[1], grad_stype="row_sparse")
    table.initialize()
    table.set_data(value)
    assert table.grad().indices.size == 0
print((peak() - before) / (4 * value.size))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_a_large_table_is_held_once(stype):
    assert 0.9 < float(subprocess.check_output([sys.executable, "-c", PEAK_IN_TABLES, stype])) < 1.4


def test_grad_req_can_change_at_any_time():
    parameter = filled()
    for request, times in [("write", 1), ("add", 2), ("add", 3), ("write", 1)]:
        parameter.grad_req = request
        square_and_backward(parameter)
        assert_array_equal(parameter.grad(), 2 * times * VALUES)
    parameter.grad_req = "null"
    assert parameter.data().grad is None
    parameter.grad_req = "add"
    assert_array_equal(parameter.grad(), 0 * VALUES)


def test_cast_keeps_the_value_the_gradient_and_its_storage():
    parameter = filled(stype="row_sparse", grad_stype="row_sparse", grad_req="add")
    square_and_backward(parameter)
    parameter.cast("float64")
    square_and_backward(parameter)
    assert (parameter.grad().stype, parameter.grad().dtype) == ("row_sparse", np.float64)
    assert_array_equal(parameter.data().indices, [0, 1, 2])
    assert_array_equal(parameter.grad().asnumpy(), 4 * VALUES)
    parameter.zero_grad()
    assert parameter.grad().indices.size == 0


def test_rows_fetched_before_recording_still_pass_their_gradient():
    parameter, ids = filled(stype="row_sparse", grad_stype="row_sparse"), nd.array([2, 2])
    rows = parameter.row_sparse_data(ids)
    assert_array_equal(rows.indices, [2])
    with autograd.record():
        out = nd.Embedding(ids, rows, 3, 2, sparse_grad=True)
    out.backward()
    assert_array_equal(out, VALUES[[2, 2]])
    assert_array_equal(parameter.grad().asnumpy(), [[0, 0], [0, 0], [2, 2]])


def test_each_context_has_its_own_copy():
    parameter = Parameter("p", shape=(3, 2))
    parameter.initialize(ctx=TWO)
    first, second = parameter.list_data()
    assert_array_equal(first, second)
    first[:] = 7
    assert parameter.list_ctx() == TWO and second.ctx == TWO[1] and second.asnumpy().max() < 1
    with TWO[1]:
        assert parameter.data() is second
    parameter.set_data(VALUES)
    parameter.reset_ctx(mx.cpu(2))
    assert parameter.grad().ctx == mx.cpu(2)
    assert_array_equal(parameter.data(), VALUES)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_learns_on_its_own(duplicate):
    original = filled(stype="row_sparse", grad_stype="row_sparse")
    other = duplicate(original)
    square_and_backward(other)
    assert_array_equal(other.grad().asnumpy(), 2 * VALUES)
    assert not original.grad().asnumpy().any()


def test_a_constant_keeps_its_value_and_takes_no_gradient():
    for constant in (Constant("c", VALUES), Constant(nd.array(VALUES))):
        constant.initialize(default_init=mx.init.Zero())
        constant.grad_req = "write"
        assert constant.grad_req == "null"
        assert_array_equal(constant.data(), VALUES)


def test_get_creates_once_and_checks_later_requests():
    params = ParameterDict("net_")
    weight = params.get("weight", shape=(2, 0))
    assert params.get("weight", shape=(0, 3)) is weight is params["net_weight"] and weight.shape == (2, 3)
    assert ParameterDict("net_", shared=params).get("weight") is weight
    for conflict in ({"shape": (4, 3)}, {"dtype": "float64"}):
        with pytest.raises(ValueError, match="net_weight"):
            params.get("weight", **conflict)
    assert params.get_constant("c", [1]) is params.get_constant("c")
    with pytest.raises(ValueError, match="another value"):
        params.get_constant("c", [2])


def test_update_keeps_parameters_whose_paths_collide():
    a, b = gluon.nn.Dense(1), gluon.nn.Dense(1)
    params = a.collect_params()
    params.update(b.collect_params())
    assert set(params.values()) == {a.weight, a.bias, b.weight, b.bias}


def test_a_dict_saves_without_its_prefix_and_loads_under_another(tmp_path):
    old, new = ParameterDict("old_"), ParameterDict("new_")
    old.get("w", shape=(3, 2)).set_data(VALUES)
    old.save(tmp_path / "p", strip_prefix="old_")
    new.get("w")
    new.load(tmp_path / "p", restore_prefix="new_")
    assert_array_equal(new["new_w"].data(), VALUES)


def test_a_failed_initialize_initializes_nothing():
    params = ParameterDict()
    good, _ = params.get("good", shape=2), params.get("bad", shape=(2, 0))
    with pytest.raises(ValueError, match="bad"):
        params.initialize()
    with pytest.raises(RuntimeError, match="not been initialized"):
        good.data()
