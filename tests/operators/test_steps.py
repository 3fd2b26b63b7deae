"""What the steps that are imported on first use write, and what they leave alone."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from step_reference import STEPS

every_step = pytest.mark.parametrize("step", STEPS, ids=str)
BY_NAME = {step.name: step for step in STEPS}


def arrays_for(step, dtype="float32"):
    return [nd.array(values, dtype="float32" if is_wide else dtype) for values, is_wide in step.inputs()]


def values_of(arrays):
    return [array.asnumpy().astype("f8") for array in arrays]


def weights_in(step, arrays):
    return arrays[: step.count * step.width : step.width]


def assert_hold(arrays, expected):
    for array, values in zip(arrays, expected, strict=True):
        tolerance = 2e-3 if array.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(array.asnumpy(), values, tolerance, tolerance)


@every_step
@pytest.mark.parametrize("out", ["none", "weights", "others"])
def test_states_and_masters_are_written_in_place(step, out):
    arrays = arrays_for(step, "float16" if step.has_master else "float32")
    outputs, after = step.expected(*values_of(arrays))
    weights = weights_in(step, arrays)
    if "phase1" in step.name:  # it gives a direction, in float32
        weights = [weight.astype("float32") for weight in weights]
    elif out == "weights":
        after[: step.count * step.width : step.width] = outputs
    targets = weights if out == "weights" else [weight.copy() for weight in weights]
    results = step.call(nd, *arrays, **({} if out == "none" else {"out": targets if step.count > 1 else targets[0]}))
    assert_hold([*results, *arrays], [*outputs, *after])
    assert all((result is target) == (out != "none") for result, target in zip(results, targets, strict=True))


@pytest.mark.parametrize("step", [step for step in STEPS if "phase2" not in step.name], ids=str)
def test_a_row_sparse_gradient_is_lazy_for_sgd_alone(step):
    arrays = arrays_for(step)
    for at in range(1, step.count * step.width, step.width):
        arrays[at][1:3] = 0
        arrays[at] = arrays[at].tostype("row_sparse")
    before = values_of(arrays)
    outputs, after = step.expected(*before)
    if "_sgd" in step.name:
        for new, old in zip([*outputs, *after], [*weights_in(step, before), *before], strict=True):
            new[1:3] = old[1:3]
    with nd.sparse.strict_mode():
        assert_hold([*step.call(nd, *arrays), *arrays], [*outputs, *after])


@every_step
@pytest.mark.parametrize("fault", ["shape", "dtype", "out"])
def test_a_refused_step_changes_nothing(step, fault):
    arrays, last_grad = arrays_for(step), (step.count - 1) * step.width + 1
    targets = weights_in(step, arrays)
    if fault == "out":
        targets[-1] = nd.zeros(5)
    else:
        arrays[last_grad] = arrays[last_grad][:2] if fault == "shape" else arrays[last_grad].astype("float64")
    before = values_of(arrays)
    with pytest.raises(mx.MXNetError, match=step.name):
        step.call(nd, *arrays, out=targets)
    np.testing.assert_equal(values_of(arrays), before)


def test_a_square_that_float16_loses_leaves_the_earlier_weights_alone():
    weights, means, variances = ([nd.full(3, value, dtype="float16") for _ in range(2)] for value in (1, 0, 0))
    grads = [nd.full(3, size, dtype="float16") for size in (1, 1e-4)]
    with pytest.raises(mx.MXNetError, match="make that array float32"):
        nd.contrib.multi_adamw_update(weights, grads, means, variances, 1, [1, 1], [0, 0], [1, 1], out=weights)
    np.testing.assert_equal(values_of([*weights, *means]), [[1] * 3] * 2 + [[0] * 3] * 2)


@pytest.mark.parametrize("name", ["adamw_update", "multi_mp_adamw_update"])
@pytest.mark.parametrize("rescale", [0, np.inf, np.nan])
def test_adamw_skips_a_step_without_a_usable_scale(name, rescale):
    step = BY_NAME[name]
    before = values_of(arrays := arrays_for(step))
    outputs = step.call(nd, *arrays, rescale_grad=nd.array([rescale]))
    np.testing.assert_equal(values_of([*outputs, *arrays]), [*weights_in(step, before), *before])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nd.multi_sgd_update(x, x, x, lrs=[1], wds=[0]), "but got 3 arrays"),
        (lambda x: nd.multi_sgd_update(x, x, lrs=[1], wds=[0], num_weights=2), "each of 2 weights"),
        (lambda x: nd.multi_sgd_update(x, x, lrs=[1, 2], wds=[0]), "lrs must have a number for each"),
        (lambda x: nd.preloaded_multi_sgd_update(x, x, x, x), "lrs must be a dense array of size 1"),
        (lambda x: nd.mp_sgd_update(x, x, x.astype("float16"), lr=1), "must be float32"),
        (lambda x: nd.ftml_update(x, x, x, x, x, lr=1, t=0), "steps count from 1"),
        (lambda x: nd.contrib.multi_lamb_update([x], [x, x], [x], [x], [1], [1], [0]), "equally many"),
        (lambda x: nd.lamb_update_phase1(*[nd.eye(2).tostype("csr")] * 4, t=1, wd=0), "cannot be csr"),
        (lambda x: nd.reset_arrays(x, None), "only NDArrays"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call(x := nd.ones(3))
    assert x.asnumpy().tolist() == [1, 1, 1]


def test_backward_notices_that_a_step_has_overwritten_a_weight():
    weight = nd.ones(3)
    weight.attach_grad()
    with autograd.record():
        loss = weight * weight
    nd.multi_sgd_update(weight, nd.ones(3), lrs=[1], wds=[0], out=[weight])
    with pytest.raises(mx.MXNetError, match="in place"):
        loss.backward()


def test_reset_arrays_clears_any_storage():
    dense, rows = nd.full(3, np.nan), nd.ones((4, 2)).tostype("row_sparse")
    assert nd.reset_arrays(dense, rows, num_arrays=2) == []
    assert (dense.asnumpy().tolist(), rows.indices.size) == ([0, 0, 0], 0)


def test_sums_of_squares_do_not_overflow_float16_and_have_a_gradient():
    half, empty, table = nd.full(2, 300, dtype="float16"), nd.zeros((0, 2)), nd.array([[1, -2]])
    table.attach_grad()
    with autograd.record():
        sums = nd.multi_sum_sq(half, empty, table, num_arrays=3)
    sums.backward(nd.array([0, 0, 3]))
    assert (sums.asnumpy().tolist(), table.grad.asnumpy().tolist()) == ([180_000, 0, 5], [[6, -12]])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_all_finite_finds_one_bad_number_among_the_largest(dtype):
    x = nd.full(1000, float(np.finfo(dtype).max), dtype=dtype)
    assert nd.multi_all_finite(x, nd.ones(2, dtype="int32")).asscalar() == 1
    for bad in (np.inf, -np.inf, np.nan):
        x[777] = bad
        assert nd.all_finite(x).asscalar() == 0


def test_all_finite_can_add_to_an_earlier_answer():
    answer, seen = nd.ones(1), []
    for value in (1, np.inf, 1):
        nd.all_finite(nd.full(2, value), init_output=False, out=answer)
        seen.append(answer.asscalar())
    assert seen == [1, 0, 0]


def test_casts_leave_ids_alone_also_in_a_saved_graph():
    ids, half = nd.array([2**24 + 1], dtype="int64"), nd.ones(1, dtype="float16")
    x = mx.sym.amp_cast(mx.sym.var("x"), dtype="float16")
    graph = mx.sym.load_json(mx.sym.amp_multicast(x, mx.sym.var("y"), num_outputs=2).tojson())
    assert [out.asscalar() for out in graph.eval(x=ids, y=ids)] == [2**24 + 1] * 2
    assert [out.dtype for out in graph.eval(x=nd.ones(1), y=half)] == [np.float16] * 2
