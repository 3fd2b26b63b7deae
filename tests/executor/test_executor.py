import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import autograd, nd, sym

D, C, R = "default", "csr", "row_sparse"
X, W = sym.var("x"), sym.var("w")
LAYER = sym.FullyConnected(X, W, num_hidden=2, no_bias=True, name="fc")


def product(**options):
    executor = (X * W).simple_bind(mx.cpu(), x=(2,), **options)
    executor.copy_params_from({"x": nd.array([1, 2]), "w": nd.array([3, 4])})
    return executor


def values(array):
    return array.asnumpy().tolist()


@pytest.mark.parametrize("grad_req", [{"x": "add", "w": "write"}, ["add", "write"]])
def test_grad_req_holds_for_each_argument(grad_req):
    executor = product(grad_req=grad_req)
    for _ in range(2):
        executor.forward(True)
        executor.backward(nd.array([1, 10]))
    assert [values(grad) for grad in executor.grad_arrays] == [[6, 80], [1, 20]]


def test_null_is_the_default_in_a_dict_and_leaves_a_given_buffer_alone():
    assert product(grad_req={"w": "write"}).grad_dict["x"] is None
    buffers = [nd.full(1, 7), nd.zeros(1)]
    executor = (X * W).bind(mx.cpu(), [nd.array([2]), nd.array([3])], buffers, ["null", "write"])
    executor.forward()
    executor.backward()
    assert [values(buffer) for buffer in buffers] == [[7], [2]]


def test_outputs_and_their_views_follow_each_pass():
    executor = product()
    output = executor.outputs[0]
    tail = output[1:]
    executor.forward(x=np.array([5, 6]))
    assert (values(output), values(tail), values(executor.arg_dict["x"])) == ([15, 24], [24], [5, 6])
    assert next(iter(executor.output_dict.values())) is output


def test_writing_to_an_output_does_not_change_the_gradient():
    executor = sym.exp(X).simple_bind(mx.cpu(), x=(1,))
    executor.forward(True)[0][:] = 9
    executor.backward()
    assert values(executor.grad_dict["x"]) == [1]


def test_an_executor_stays_off_the_tape():
    executor, x = product(grad_req="add"), nd.ones(2)
    x.attach_grad()
    with autograd.record():
        output = executor.forward(True, x=x)[0]
        executor.backward(x)
    with pytest.raises(mx.MXNetError, match="not in a recorded graph"):
        output.backward()


def test_batch_norm_updates_its_states_only_in_training():
    executor = sym.BatchNorm(X, momentum=0.5, name="bn").simple_bind(mx.cpu(), x=(2, 1))
    executor.forward(False, x=nd.array([[2], [6]]))
    assert values(executor.aux_dict["bn_moving_mean"]) == [0]
    executor.forward(True)
    assert [values(state) for state in executor.aux_arrays] == [[2], [2]]


def test_only_output_layers_may_go_without_a_head_gradient_when_others_have_one():
    loss = sym.LinearRegressionOutput(X, sym.var("label"))
    executor = sym.Group([sym.sin(X, name="sin"), loss]).simple_bind(mx.cpu(), x=(1, 1))
    executor.forward(True, label=nd.array([2]).reshape(executor.arg_dict["label"].shape))
    for heads in ([nd.array([[5]])], {"sin_output": nd.array([[5]])}):
        executor.backward(heads)
        assert values(executor.grad_dict["x"]) == [[3]]
    with pytest.raises(mx.MXNetError, match="'sin_output' needs a head gradient"):
        executor.backward([None, nd.ones((1, 1))])


@pytest.mark.parametrize("shape", [(1, 3), (1, 3, 1)])  # the second is read through a view
def test_an_input_overwritten_before_backward_is_an_error(shape):
    executor = LAYER.simple_bind(mx.cpu(), x=shape, grad_req={"w": "write"})
    executor.forward(True)
    executor.arg_dict["w"][:] = 1  # this gradient does not need it
    executor.backward()
    executor.arg_dict["x"][:] = 1
    with pytest.raises(mx.MXNetError, match="'x' was modified"):
        executor.backward()


def test_a_label_may_be_filled_in_after_forward():
    executor = sym.SoftmaxOutput(X, name="out").simple_bind(mx.cpu(), x=(1, 2))
    executor.forward(True)
    executor.arg_dict["out_label"][:] = 1
    executor.backward()
    assert values(executor.grad_dict["x"]) == [[0.5, -0.5]]


def lookup(sparse_grad):
    return lambda ids, table: sym.Embedding(ids, table, input_dim=4, output_dim=4, sparse_grad=sparse_grad)


@pytest.mark.parametrize(
    ("function", "stypes", "expected"),
    [
        (lookup(True), (D, D), (D, R)),
        (lookup(False), (D, R), (D, D)),
        (sym.dot, (C, D), (C, R)),
        (lambda a, b: sym.dot(a, b, transpose_a=True), (C, R), (C, D)),
        (lambda a, b: sym.broadcast_add(sym.dot(a, b), sym.sum(b)), (C, D), (C, D)),
        (sym.elemwise_add, (R, R), (R, R)),
        (sym.elemwise_add, (R, D), (D, D)),
        (sym.elemwise_mul, (R, D), (R, D)),
        (lambda a, b: sym.square(a) + sym.sin(b), (R, R), (R, D)),
        (lambda a, b: sym.concat(a, b, dim=0), (C, C), (D, D)),
        (lambda a, b: sym.BlockGrad(a) + b, (R, R), (R, R)),
    ],
)
def test_gradient_buffers_get_the_storage_type_of_the_backward_graph(function, stypes, expected):
    executor = function(X, W).simple_bind(mx.cpu(), stype_dict=dict(zip("xw", stypes, strict=True)), x=(4, 4), w=(4, 4))
    assert tuple(grad.stype for grad in executor.grad_arrays) == expected


def test_a_factorization_machine_touches_only_the_rows_of_its_features():
    x, v = sym.var("x", stype=C), sym.var("v", stype=R)
    net = sym.dot(x, v).square().sum(1, keepdims=True) - sym.dot(x.square(), sym._internal._square_sum(v, 1, True))
    features, factors = np.array([[0, 2, 0, 3.0]]), np.arange(1.0, 9).reshape(4, 2)
    executor = net.simple_bind(mx.cpu(), grad_req={"v": "write"}, x=(1, 4), v=(4, 2))
    executor.forward(True, x=features, v=factors)
    executor.backward()
    assert values(executor.grad_dict["v"].indices) == [1, 3]
    assert_allclose(executor.grad_dict["v"].asnumpy(), 2 * features.T * (features @ factors - features.T * factors))


def test_sparse_gradients_add_up():
    executor = lookup(True)(X, W).simple_bind(mx.cpu(), grad_req={"w": "add"}, x=(2,))
    for ids in ([0, 3], [3, 3]):
        executor.forward(True, x=nd.array(ids))
        executor.backward()
    assert values(executor.grad_dict["w"].indices) == [0, 3]
    assert values(executor.grad_dict["w"].data[:, 0]) == [1, 3]


def test_shared_parameters_are_the_same_arrays_and_data_reuses_the_buffer():
    buffer = {}
    first = LAYER.simple_bind(mx.cpu(), shared_arg_names=["w"], shared_buffer=buffer, x=(4, 3))
    options = {"shared_arg_names": ["w", "own"], "shared_exec": first, "shared_buffer": buffer}
    second = (LAYER + sym.var("own")).simple_bind(mx.cpu(), x=(2, 3), **options)
    assert second.arg_dict["w"] is first.arg_dict["w"]
    assert second.grad_dict["w"] is first.grad_dict["w"]
    second.arg_dict["x"][:] = 1
    assert first.arg_dict["x"].asnumpy().sum() == 6
    with pytest.raises(mx.MXNetError, match="shared array 'w'"):
        LAYER.simple_bind(mx.cpu(), x=(9, 5), **options)
    assert buffer["x"].shape == (4, 3)


def test_reshape_keeps_the_parameters():
    executor = LAYER.simple_bind(mx.cpu(), x=(4, 3))
    smaller, larger = executor.reshape(x=(1, 3)), executor.reshape(allow_up_sizing=True, x=(5, 3))
    executor.arg_dict["w"][:] = 2
    for other, rows in ((smaller, 1), (larger, 5), (executor, 4)):
        assert_array_equal(other.forward(True, x=nd.ones((rows, 3)))[0].asnumpy(), np.full((rows, 2), 6))
        other.backward()
        assert_array_equal(executor.grad_dict["w"].asnumpy(), np.full((2, 3), rows))
    assert executor.reshape(partial_shaping=True, x=(4, 2)).arg_dict["w"].shape == (2, 2)


def test_explain_lists_both_passes_and_marks_fallbacks():
    x = sym.var("x", stype=C)
    net = sym.Group([sym.dot(x, W, name="wide"), sym.exp(x, name="grow")])
    lines = net.simple_bind(mx.cpu(), grad_req={"w": "write"}, x=(2, 5), w=(5, 3)).explain().splitlines()
    rows = {tuple(line.split()[:2]): line for line in lines}
    assert "float32[2, 5] csr" in rows["forward", "wide"]
    assert "float32[5, 3] row_sparse" in rows["backward", "wide"]
    assert [key for key, line in rows.items() if "FALLBACK" in line] == [("forward", "grow")]


def test_explain_prints_names_as_they_are_and_needs_no_kernel():
    x = sym.var("x")
    lines = sym.sin(sym.exp(x, name="1e5"), name="007").bind(mx.cpu(), [nd.ones(2)]).explain().splitlines()
    assert [line.split()[1] for line in lines[1:-1]] == ["1e5", "007"]
    assert "kernel calls: 0" in x.bind(mx.cpu(), [nd.ones(2)]).explain()


def test_variables_of_one_name_take_one_array_in_bind():
    twice = sym.var("x") * sym.var("x")
    executor = twice.bind(mx.cpu(), {"x": nd.array([3])}, {"x": nd.zeros(1)})
    executor.forward(True)
    executor.backward()
    assert values(executor.grad_dict["x"]) == [6]
    with pytest.raises(mx.MXNetError, match="duplicate"):
        twice.simple_bind(mx.cpu(), x=(1,))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda e: e.backward(), "forward pass first"),
        (lambda e: e.forward(x=nd.zeros(2), w=nd.zeros(3)), r"'w' is bound with the shape \(2,\)"),
        (lambda e: e.forward(x=nd.zeros(2), y=nd.zeros(2)), "no argument 'y'"),
        (lambda e: e.forward(x="text"), "NDArray"),
        (lambda e: (e.forward(), e.backward(nd.ones(3))), "head gradient 0"),
        (lambda e: (e.forward(), e.backward([nd.ones(2)] * 2)), "2 head gradients"),
        (lambda e: e.copy_params_from({"x": nd.zeros(2), "y": nd.zeros(2)}), "no argument 'y'"),
        (lambda e: e.reshape(x=(1,)), "partial_shaping"),
        (lambda e: e.reshape(x=(3,), w=(3,)), "allow_up_sizing"),
        (lambda e: product(grad_req="sum"), "grad_req"),
        (lambda e: product(grad_req=["write"]), "needs 2"),
        (lambda e: product(type_dict={"x": "float32", "w": "float64"}), "one dtype"),
        (lambda e: LAYER.simple_bind(mx.cpu()), "cannot infer the shapes of x"),
        (lambda e: LAYER.bind(mx.cpu(), {"x": nd.ones((1, 3))}), r"no array for \['w'\]"),
        (lambda e: LAYER.bind(mx.cpu(), [nd.ones((1, 3)), nd.ones((2, 4))]), "in the symbol 'fc'"),
        (lambda e: X.bind(mx.cpu(), [nd.ones(2)], [nd.ones(3)]), "gradient of 'x'"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(action, cause):
    executor = product()
    with pytest.raises(mx.MXNetError, match=cause):
        action(executor)
    assert values(executor.arg_dict["x"]) == [1, 2]


@pytest.mark.parametrize("convert", [np.array, nd.array])
def test_ids_that_the_bound_dtype_would_round_are_refused(convert):
    executor = (X + 0).simple_bind(mx.cpu(), x=(1,))
    assert executor.forward(x=convert([2**24], dtype="int64"))[0].asscalar() == 2**24
    with pytest.raises(mx.MXNetError, match=r"'x'.*float32.*16777217"):
        executor.forward(x=convert([2**24 + 1], dtype="int64"))


def test_integer_data_beside_weights_has_a_gradient_of_zero():
    net = sym.FullyConnected(sym.cast(sym.var("x"), "float32"), num_hidden=1, no_bias=True, name="fc")
    executor = net.simple_bind(mx.cpu(), x=(1, 2), type_dict={"x": "uint8"})
    executor.forward(True, x=nd.array([[2, 5]], dtype="uint8"), fc_weight=nd.full((1, 2), -3))
    executor.backward()
    assert [grad.tolist() for grad in executor.grad_arrays] == [[[0, 0]], [[2, 5]]]
