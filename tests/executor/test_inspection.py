"""Head gradients, groups, monitors and the memory of executors."""

import gc
import re
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import gluon, nd, sym

x = sym.var("x")


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize(("dtype", "head_dtype"), [("float16", "float64"), ("float64", "int64"), ("int32", "float32")])
def test_a_head_gradient_is_cast(dtype, head_dtype, stype):
    executor = (x * 3).simple_bind(mx.cpu(), type_dict={"x": dtype}, x=(2, 1))
    executor.forward(True)
    executor.backward(nd.array([[0], [4]], dtype=head_dtype).tostype(stype))
    assert_array_equal(executor.grad_dict["x"], [[0], [12]])


def test_a_fraction_is_no_head_gradient_for_integers():
    executor = (x * 3).simple_bind(mx.cpu(), type_dict={"x": "int32"}, x=(1,))
    executor.forward(True)
    with pytest.raises(ValueError, match="int32"):
        executor.backward(nd.array([1.5]))


def test_groups_place_arguments_gradients_states_and_outputs():
    with mx.AttrScope(ctx_group="low"):
        low = sym.BatchNorm(x, name="bn")
    with mx.AttrScope(ctx_group="high"):
        high = sym.FullyConnected(low, num_hidden=1, name="fc")
    bound = sym.Group([low, -high]).simple_bind(mx.cpu(), group2ctx={"low": mx.cpu(1), "high": mx.cpu(2)}, x=(4, 3))
    for executor in (bound, bound.reshape(allow_up_sizing=True, x=(8, 3))):
        executor.forward(True)
        executor.backward()
        arrays = executor.arg_arrays, executor.grad_arrays, executor.aux_arrays, executor.outputs
        ids = [[array.ctx.device_id for array in part] for part in arrays]
        assert ids == [[1, 1, 1, 2, 2], [1, 1, 1, 2, 2], [1, 1], [1, 2]]


def monitored(executor, pattern, *heads):
    seen = []
    monitor = mx.mon.Monitor(1, lambda array: seen.append(array.asnumpy()), pattern)
    monitor.install(executor)
    monitor.tic()
    executor.forward(True)
    executor.backward(list(heads))
    return dict(zip([name for _, name, _ in monitor.toc()], seen, strict=True))


def test_a_monitor_reports_what_each_layer_passes_back():
    squared = sym.square(x, name="sq")
    executor = sym.elemwise_mul(squared, x, name="cube").simple_bind(mx.cpu(), x=(2,))
    executor.arg_dict["x"][:] = nd.array([2, 3])
    found = monitored(executor, ".*backward", nd.array([1, 10]))
    assert {name: value.tolist() for name, value in found.items()} == {
        "cube_backward_output0": [2, 30],
        "cube_backward_output1": [4, 90],
        "sq_backward_output": [8, 180],
    }
    assert_array_equal(executor.grad_dict["x"], [12, 270])


def test_monitored_gradients_are_those_of_the_pass_and_leave_it_alone():
    graph = sym.SoftmaxOutput(sym.BatchNorm(sym.Dropout(x, name="drop"), name="bn"), name="out")
    results = []
    for pattern in ("nothing", "drop_backward"):
        mx.random.seed(3)
        executor = graph.simple_bind(mx.cpu(), x=(6, 4))
        executor.arg_dict["x"][:] = np.arange(24).reshape(6, 4)
        found = monitored(executor, pattern)
        results.append([executor.grad_dict["x"], *executor.aux_arrays, nd.random.uniform()])
    assert_allclose(found["drop_backward_output"], results[1][0], atol=1e-6)
    for plain, watched in zip(*results, strict=True):
        assert_array_equal(plain, watched)


@pytest.mark.parametrize(("grad_req", "least", "most"), [("null", 2, 2), ("write", 8, 10)])
def test_debug_str_gives_the_most_memory_that_is_held_at_once(grad_req, least, most):
    graph = x
    for _ in range(8):
        graph = sym.softmax(graph)
    text = graph.simple_bind(mx.cpu(), grad_req, x=(512, 512)).debug_str()
    assert least <= int(re.search(r"Total (\d+) MB allocated$", text)[1]) <= most


class Keeping(mx.operator.CustomOp):
    kept = weakref.WeakSet()

    def forward(self, is_train, req, in_data, out_data, aux):
        self.kept.add(self)
        self.assign(out_data[0], req[0], 2 * in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], 2 * out_grad[0])


@mx.operator.register("keeping")
class KeepingProp(mx.operator.CustomOpProp):
    def infer_storage_type_backward(self, heads, inputs, outputs, grads, states):
        return heads, inputs, outputs, ["undefined"], states

    def create_operator(self, *_):
        return Keeping()


@pytest.fixture
def without_the_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_deleted_executor_frees_its_arrays_and_operators(without_the_collector):
    executor = sym.Custom(sym.tanh(x), op_type="keeping").simple_bind(mx.cpu(), x=(3,))
    monitor = mx.mon.Monitor(1)
    monitor.install(executor)
    monitor.tic()
    executor.forward(True)
    executor.backward()
    monitor.toc()
    assert_array_equal(executor.grad_dict["x"], [2, 2, 2])
    arrays = [weakref.ref(part[0]) for part in (executor.arg_arrays, executor.grad_arrays, executor.outputs)]
    del executor
    assert [array() for array in arrays] == [None] * 3 and not Keeping.kept


def test_a_deleted_symbol_block_with_a_hook_frees_its_arrays(without_the_collector):
    block = gluon.SymbolBlock(sym.FullyConnected(x, num_hidden=2, name="fc"), x)
    block.hybridize(False)
    block.register_forward_hook(lambda *_: None)
    block.initialize()
    block(nd.ones((1, 3)))
    weight = weakref.ref(block.params["fc_weight"].data())
    del block
    assert weight() is None
