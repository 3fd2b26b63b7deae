import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.engine.differentiable import Differentiable
from nbtensor.engine.tracing import Trace

IDS = np.array([3, 0, 3, 5])


def compiled(function, arrays):
    trace = Trace()
    with autograd.record(), trace.active():
        outputs = function(*[trace.variable(array._spec) for array in arrays])
    wanted = [None if array.grad is None else array.grad.stype for array in arrays]
    return Differentiable(trace, outputs if isinstance(outputs, list) else [outputs], wanted), tuple(wanted)


def leaves(*shapes, stype=None):
    rng = np.random.default_rng(0)
    arrays = [nd.array(rng.normal(size=shape), dtype="float64") for shape in shapes]
    for array in arrays:
        array.attach_grad(stype=stype)
    return arrays


def results(function, arrays, order):
    with autograd.record():
        out = function(*arrays)
        tracked = [array for array in arrays if array.grad is not None]
        head = out.square() if order == 1 else autograd.grad(out.square(), tracked, create_graph=True)[0].square()
    head.backward()
    return [out.asnumpy()] + [array.grad.asnumpy() for array in tracked]


def factorization(users, items, ids):
    user, item = (nd.Embedding(ids, table, 6, 5, sparse_grad=True) for table in (users, items))
    return (user * item).sum(axis=1)


CHAINS = {
    "bias_relu": (lambda x, b: (x + b).relu(), [(4, 5), (5,)], None, {"_add_relu"}),
    "bias_tanh": (lambda x, b: (x + b).tanh(), [(4, 5), (5,)], None, set()),  # its gradient reads the sum
    "squares": (
        lambda x: x.square().sum(axis=-1, keepdims=True),
        [(4, 5)],
        None,
        {"_mul_sum", "_square_slope_stretched"},
    ),
    "factorization": (factorization, [(6, 5), (6, 5)], "row_sparse", {"_mul_sum", "_mul_scatter_rows"}),
    "shared_sum": (lambda x, b: (lambda y: y.relu() * y)(x + b), [(4, 5), (5,)], None, set()),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", CHAINS)
def test_fused_chains_compute_what_their_operators_do(name, order):
    function, shapes, stype, fused = CHAINS[name]
    arrays = leaves(*shapes, stype=stype) + [nd.array(IDS)] * (name == "factorization")
    program, wanted = compiled(function, arrays)
    nodes = program.forward.nodes + program.backward(("default",), wanted).program.nodes
    assert {node.op.name for node in nodes} - set(mx.core.op.OPERATORS) == fused
    got, want = results(lambda *inputs: program(inputs)[0], arrays, order), results(function, arrays, order)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-12)


def test_a_sum_and_tanh_are_fused_without_gradients():
    arrays = [array.detach() for array in leaves((4, 5), (5,))]
    program, _ = compiled(lambda x, b: (x + b).tanh(), arrays)
    assert [node.op.name for node in program.forward.nodes] == ["_add_tanh"]
    np.testing.assert_allclose(program(arrays)[0].asnumpy(), np.tanh(arrays[0].asnumpy() + arrays[1].asnumpy()))


def test_a_run_keeps_only_what_backward_reads():
    (x,) = leaves((64,))
    program, _ = compiled(lambda x: ((x + 1) * 2).exp() + 3, [x])
    outputs, slots = program.forward.call([x])
    kept = [slot for slot in slots if isinstance(slot, np.ndarray)]
    assert len(kept) == 3  # the input, the result of exp and the output
    np.testing.assert_allclose(kept[1] + 3, outputs[0].asnumpy())


def test_outputs_have_memory_of_their_own():
    x = nd.ones((2, 2))
    program, _ = compiled(lambda x: [x, x.reshape(4), *[x * 2] * 2], [x])
    outputs = program([x])
    for value, out in enumerate(outputs):
        out[:] = 10 + value
    assert [out.asnumpy().mean() for out in (x, *outputs)] == [1, 10, 11, 12, 13]


@pytest.mark.parametrize("victim", [0, 1])
def test_overwriting_what_a_program_saved_is_refused(victim):
    (x,) = leaves((3,))
    program, _ = compiled(lambda x: x.reshape(3, 1).square().exp(), [x])
    with autograd.record():
        (y,) = program([x])
    (x, y)[victim][:] = 0
    with pytest.raises(mx.MXNetError, match="modified in place"):
        y.backward()


def test_traced_arrays_have_no_values():
    with pytest.raises(mx.MXNetError, match="traced"):
        compiled(lambda x: x * x.sum().asscalar(), [nd.ones(2)])
