import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as mx
from nbtensor import autograd, nd, sym
from nbtensor.operator import CustomOp, CustomOpProp, register


class Exponential(CustomOp):
    """Keeps its result for backward, and counts its calls in a state and on itself."""

    calls = 0

    def forward(self, is_train, req, in_data, out_data, aux):
        self.kept, self.calls = np.exp(in_data[0].asnumpy()), self.calls + 1
        self.assign(out_data[0], req[0], self.kept)
        out_data[1][:] = self.calls
        aux[0][:] += is_train

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        out_grad[0] *= nd.array(self.kept, dtype=self.kept.dtype)
        self.assign(in_grad[0], req[0], out_grad[0])


@register("exponential")
class ExponentialProp(CustomOpProp):
    def list_outputs(self):
        return ["output", "calls"]

    def list_auxiliary_states(self):
        return ["steps"]

    def infer_shape(self, in_shape):
        return in_shape, [in_shape[0], (1,)], [(1,)]

    def create_operator(self, ctx, shapes, dtypes):
        return Exponential()


class Difference(CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_data[0] - in_data[1].reshape((-1, 1)))


@register("difference")
class DifferenceProp(CustomOpProp):
    def __init__(self):
        super().__init__(need_top_grad=False)

    def list_arguments(self):
        return ["data", "label"]

    def infer_shape(self, in_shape):
        assert len(in_shape[0]) == 2, "needs a matrix"
        return [in_shape[0], in_shape[0][:1]], [in_shape[0]]

    def create_operator(self, ctx, shapes, dtypes):
        return Difference()


class Square(CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] * in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        assert out_grad[0].stype == in_grad[0].stype == in_data[0].stype
        self.assign(in_grad[0], req[0], 2 * in_data[0] * out_grad[0])


@register("dense_square")
class DenseSquareProp(CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Square()


@register("sparse_square")
class SparseSquareProp(DenseSquareProp):
    def infer_storage_type(self, in_stype):
        return in_stype, in_stype, []

    def infer_storage_type_backward(self, ograd_stype, in_stype, out_stype, igrad_stype, aux_stype):
        return in_stype, in_stype, out_stype, in_stype, aux_stype


class Twice(mx.gluon.HybridBlock):
    def hybrid_forward(self, F, x, steps):
        return F.Custom(x, steps, op_type="exponential")[0]


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_each_call_keeps_its_own_values_for_backward(is_hybrid):
    block, x, steps = Twice(), nd.array([0.5, 1], dtype="float64"), nd.zeros(1, dtype="float64")
    block.hybridize(is_hybrid)
    x.attach_grad()
    with autograd.record():
        y = block(x, steps) + block(2 * x, steps.copy())
    y.backward()
    assert_allclose(x.grad.asnumpy(), np.exp([0.5, 1]) + 2 * np.exp([1, 2]))
    assert steps.asscalar() == 1


def test_an_executor_has_one_operator_for_all_its_passes():
    net = sym.load_json(sym.Custom(sym.var("x"), op_type="exponential", name="e").tojson())
    assert (net.list_outputs(), net.list_auxiliary_states()) == (["e_output", "e_calls"], ["e_steps"])
    first, second = (net.simple_bind(mx.cpu(), type_dict={"x": "float64"}, x=(2,)) for _ in range(2))
    for is_train in (True, False, True):
        first.forward(is_train)
    assert (first.outputs[1].asscalar(), first.aux_dict["e_steps"].asscalar()) == (3, 2)
    assert (second.forward()[1].asscalar(), second.outputs[0].dtype) == (1, np.float64)


def test_an_output_layer_infers_its_label_and_needs_no_head_gradient():
    executor = sym.Custom(data=sym.var("x"), op_type="difference", name="d").simple_bind(mx.cpu(), x=(2, 1))
    executor.forward(True, x=nd.array([[5], [7]]), d_label=nd.array([1, 2]))
    executor.backward()
    assert executor.grad_dict["x"].asnumpy().tolist() == [[4], [5]]


def test_storage_hooks_keep_both_passes_sparse():
    executor = sym.Custom(sym.var("x", stype="csr"), op_type="sparse_square").simple_bind(mx.cpu(), x=(1, 3))
    output = executor.forward(True, x=np.array([[0, 3, 0]]))[0]
    executor.backward()
    assert (output.stype, output.data.asnumpy().tolist()) == ("csr", [9])
    assert (executor.grad_dict["x"].stype, executor.grad_dict["x"].asnumpy().tolist()) == ("csr", [[0, 6, 0]])


def test_without_storage_hooks_sparse_inputs_fall_back():
    x = nd.array([[0, 3]]).tostype("csr")
    x.attach_grad()
    with pytest.warns(nd.sparse.StorageFallbackWarning, match="Custom"), autograd.record():
        y = nd.Custom(x, op_type="dense_square")
    y.backward()
    assert (y.stype, x.grad.asnumpy().tolist()) == ("default", [[0, 6]])


def test_an_error_in_user_code_reaches_the_caller_and_leaves_the_flags():
    register("unfinished")(type("Unfinished", (CustomOpProp,), {"create_operator": lambda *_: CustomOp()}))
    with autograd.record():
        with pytest.raises(NotImplementedError, match="forward"):
            nd.Custom(nd.ones(1), op_type="unfinished")
        assert autograd.is_recording()


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda x: nd.Custom(x, op_type="unknown"), "no operator is registered as 'unknown'"),
        (lambda x: nd.Custom(x, op_type="difference"), "'label' is missing"),
        (lambda x: nd.Custom(x, x, op_type="dense_square"), "takes the inputs"),
        (lambda x: nd.Custom(x, op_type="dense_square", power=3), "power"),
        (lambda x: nd.Custom(x, x, op_type="difference"), r"label of shape \(2,\)"),
        (lambda x: nd.Custom(x[0], x[0], op_type="difference"), "needs a matrix"),
        (lambda x: register("name")(CustomOp), "CustomOpProp"),
    ],
)
def test_misuse_is_refused(action, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        action(nd.ones((2, 2)))
