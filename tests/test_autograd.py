import itertools
import threading

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd

STYPES = ["default", "csr", "row_sparse"]
X = np.array([[0, 2, 0], [0, 0, 0], [3, 0, -1.0]])


def leaf(values, *options, dtype=None):
    array = nd.array(values, dtype=dtype)
    array.attach_grad(*options)
    return array


def equal(array, want):
    np.testing.assert_allclose(array.asnumpy(), want, rtol=1e-6)


def flags():
    return autograd.is_recording(), autograd.is_training()


SCOPES = [
    (autograd.record, True, True),
    (lambda: autograd.record(train_mode=False), True, False),
    (autograd.pause, False, False),
    (lambda: autograd.pause(train_mode=True), False, True),
    (autograd.train_mode, None, True),
    (autograd.predict_mode, None, False),
]


def test_scopes_nest_and_survive_an_interrupt():
    for (outer, *first), (inner, recording, training) in itertools.product(SCOPES, repeat=2):
        with outer():
            with pytest.raises(KeyboardInterrupt), inner():
                assert flags() == (bool(first[0]) if recording is None else recording, training)
                raise KeyboardInterrupt
            assert flags() == (bool(first[0]), first[1])
        assert flags() == (False, False)


def test_flags_belong_to_one_thread():
    seen = []
    with autograd.record():
        thread = threading.Thread(target=lambda: seen.extend([flags(), autograd.set_training(True), flags()]))
        thread.start()
        thread.join()
        assert flags() == (True, True)
    assert seen == [(False, False), False, (False, True)]


@pytest.mark.parametrize("grad_req,times", [("write", 1), ("add", 2), ("null", 0)])
@pytest.mark.parametrize("source,buffer", list(itertools.product(STYPES, repeat=2)))
def test_grad_req_for_every_storage_type(source, buffer, grad_req, times):
    x = leaf(np.ones((3, 3)), grad_req, buffer)
    for _ in range(2):
        with autograd.record():
            y = x * nd.array(X).tostype(source)
        y.backward()
    assert x.grad.stype == buffer
    equal(x.grad, times * X)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_an_unused_output_contributes_zeros_of_its_dtype(dtype):
    x = leaf([[1, 2, 3, 4]], dtype=dtype)
    with autograd.record():
        y = x.split(2)
    y[0].backward()
    assert x.grad.dtype == np.dtype(dtype)
    equal(x.grad, [[1, 1, 0, 0]])


def test_gradients_of_any_order():
    x = leaf([0.3, 1.1], dtype="float64")
    with autograd.record():
        y = x.sin() * x
        for _ in range(4):
            (y,) = autograd.grad(y, x, create_graph=True)
    values = x.asnumpy()
    equal(y, values * np.sin(values) - 4 * np.cos(values))
    equal(x.grad, [0, 0])


def test_grad_of_an_intermediate_and_of_an_unrelated_variable():
    x, other = leaf([1, 2]), leaf([5])
    with autograd.record():
        hidden = x * 3
        y = hidden.square()
    for got, want in zip(autograd.grad(y, [hidden, x, other]), ([6, 12], [18, 36], [0]), strict=True):
        equal(got, want)


def test_a_blocked_leaf_is_written_zeros():
    x = leaf([1, 2])
    x.grad[:] = 7
    with autograd.record():
        y = nd.stop_gradient(x) * 2
    y.backward()
    equal(x.grad, [0, 0])


def test_mark_variables_checks_everything_before_marking():
    a, b = nd.ones(2), nd.ones(3)
    with pytest.raises(mx.MXNetError, match="shape"):
        autograd.mark_variables([a, b], [nd.zeros(2), nd.zeros(4)])
    assert a.grad is None
    buffer = nd.ones(2)
    autograd.mark_variables(a, buffer, "add")
    with autograd.record():
        y = a * 5
    y.backward()
    equal(buffer, [6, 6])


def test_buffers_never_share_memory_with_the_head_or_each_other():
    a, b = leaf(X, "write", "row_sparse"), leaf(X, "write", "row_sparse")
    head = nd.array(X).tostype("row_sparse")
    with autograd.record():
        y = a + b
    y.backward(head)
    nd.sgd_update(a.grad, head, lr=1, out=a.grad)
    equal(a.grad, 0 * X)
    equal(b.grad, X)
    equal(head, X)


def test_a_freed_graph_is_an_error_for_old_users_and_a_constant_for_new_ones():
    x = leaf([2])
    with autograd.record():
        hidden = x * x
        first, second = hidden * 2, hidden * 3
    first.backward()
    for head in (first, second):
        with pytest.raises(mx.MXNetError, match="retain_graph"):
            head.backward()
    with autograd.record():
        later = hidden * x
    later.backward()
    equal(x.grad, [4])


WRITES = {
    "setitem": lambda c: c.__setitem__(0, 9),
    "view": lambda c: c.reshape(2, 1).__imul__(2),
    "out": lambda c: nd.exp(c, out=c),
    "update": lambda c: nd.sgd_update(c, nd.ones(2), lr=1, out=c),
    "copyto": lambda c: nd.zeros(2).copyto(c),
}


@pytest.mark.parametrize("write", WRITES)
def test_overwriting_matters_only_if_the_gradient_reads_the_array(write):
    x, c = leaf([1, 2]), nd.array([3, 4])
    with autograd.record():
        product, total = x * c, x + c
    WRITES[write](c)
    with pytest.raises(mx.MXNetError, match="modified in place"):
        product.backward()
    equal(x.grad, [0, 0])
    total.backward()
    equal(x.grad, [1, 1])


def test_in_place_arithmetic_is_recorded():
    x, total = leaf([1, 2]), nd.zeros(2)
    same = total
    with autograd.record():
        total += x * x
        total *= x
        total[0] = 0
    same.backward()
    equal(same, [0, 8])
    equal(x.grad, [0, 12])


def test_writes_to_a_variable_are_refused_while_recording():
    x = leaf([1, 2])
    earlier = x[1:]
    with autograd.record():
        for target in (x, x[:1], earlier):
            with pytest.raises(mx.MXNetError, match="in place"):
                target += 1
    equal(x, [1, 2])


def test_a_bad_head_gradient_changes_nothing():
    x = leaf([1, 2])
    with autograd.record():
        y = x * x
    for head in (nd.ones(1), nd.ones(2, dtype="float64"), [1, 1]):
        with pytest.raises(mx.MXNetError, match="head"):
            y.backward(head)
    y.backward()
    equal(x.grad, [2, 4])


def test_deep_graphs_are_walked_and_freed_without_recursion():
    x = leaf([0])
    for differentiate in (True, False):
        with autograd.record():
            y = x
            for _ in range(100_000):
                y = y + 1
        if differentiate:
            y.backward()
        assert y.asscalar() == 100_000
        del y
    equal(x.grad, [1])


class Cube(autograd.Function):
    def forward(self, x):
        self.save_for_backward(x)
        return x**3, x * 0

    def backward(self, grad, unused):
        (x,) = self.saved_tensors
        return 3 * x * x * grad + unused


def test_function_has_first_and_second_derivatives():
    x = leaf([1, 2], dtype="float16")
    with autograd.record():
        (slope,) = autograd.grad(Cube()(x)[0], x, create_graph=True)
    slope.backward()
    equal(slope, [3, 12])
    equal(x.grad, [6, 12])


def test_function_misuse_is_named():
    class Wrong(Cube):
        def backward(self, *grads):
            return nd.ones(5)

    x, function = leaf([1, 2]), Wrong()
    with autograd.record():
        y, _ = function(x)
        with pytest.raises(mx.MXNetError, match="new instance"):
            function(x)
    with pytest.raises(mx.MXNetError, match=r"Wrong\.backward.*shape"):
        y.backward()


@pytest.mark.parametrize(
    "build",
    [
        lambda w: nd.sparse.csr_matrix((w, [2, 0, 2], [0, 1, 3]), shape=(2, 3)),
        lambda w: nd.sparse.csr_matrix((w, ([0, 1, 0], [2, 0, 2])), shape=(2, 3)),
        lambda w: nd.sparse.row_sparse_array((w.reshape(3, 1), [1, 0, 1]), shape=(2, 1)),
    ],
)
@pytest.mark.parametrize("read", [lambda m: m.tostype("default"), lambda m: m.data, lambda m: m * m])
def test_gradients_pass_into_and_out_of_sparse_arrays(build, read):
    def loss(w):
        part = read(build(w * w)).tostype("default")
        return (part * nd.arange(1, part.size + 1, dtype="f8").reshape(part.shape)).sum()

    def slope(w):
        with autograd.record():
            return autograd.grad(loss(w), w, create_graph=True)[0]

    for function in (loss, lambda w: slope(w)):
        w, step = nd.array([1, 2, 3], dtype="f8"), 1e-5 * nd.eye(3, dtype="f8")
        ends = [[w + sign * row for sign in (1, -1)] for row in step]
        for x in (w, *[end for pair in ends for end in pair]):
            x.attach_grad()
        with autograd.record():
            y = function(w)
        y.backward()
        want = [(function(above) - function(below)).sum().item() / 2e-5 for above, below in ends]
        assert w.grad.tolist() == pytest.approx(want, rel=1e-6)


def test_a_list_of_recorded_arrays_is_not_read_as_numbers():
    x = leaf([1, 2])
    assert nd.array([x, x]).shape == (2, 2)
    with autograd.record(), pytest.raises(mx.MXNetError, match=r"no gradient.*stack"):
        nd.array([[x * 2], [x]])


def test_a_constant_gradient_has_a_gradient_of_zero():
    x = leaf([1, 2])
    x.grad[:] = 9
    with autograd.record():
        slope = autograd.grad(3 * x, x, create_graph=True)[0]
    slope.backward()
    equal(x.grad, [0, 0])


@pytest.mark.parametrize("keep", [lambda f, y: f.save_for_backward(y), lambda f, y: setattr(f, "kept", y)])
def test_a_second_derivative_that_needs_an_unrecorded_array_is_refused(keep):
    class Cube(autograd.Function):
        def forward(self, x):
            keep(self, x * x)
            return x**3

        def backward(self, grad):
            return 3 * grad * (self.saved_tensors[0] if self.saved_tensors else self.kept)

    x = leaf([2])
    with autograd.record():
        slope = autograd.grad(Cube()(x), x, create_graph=True)[0]
    equal(slope, [12])
    with pytest.raises(mx.MXNetError, match="forward computed without recording"):
        slope.backward()


@pytest.mark.parametrize("name, slope", [("sigmoid", 0.25), ("tanh", 1)])
def test_the_input_of_a_squashing_function_may_be_overwritten(name, slope):
    x = leaf([0])
    with autograd.record():
        hidden = x * 1
        y = getattr(hidden, name)()
        hidden += 5
    y.backward()
    equal(x.grad, [slope])


@pytest.mark.parametrize("hybridized", ["nothing", "everything", "the use"])
@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool"])
@pytest.mark.parametrize(
    "use", [lambda n: n, lambda n: n.astype("uint8") * 0.5, lambda n: n.mean(), lambda n: n.clip(0.5, 2.5)]
)
def test_integers_made_from_recorded_numbers_are_constants(use, dtype, hybridized):
    """Their gradient, which the dtype cannot hold, is neither an error nor cut off and passed on."""
    product = mx.gluon.nn.HybridLambda(lambda F, x, n: -1e12 * use(n).astype("float32") * x)
    whole = mx.gluon.nn.HybridLambda(lambda F, x: product(x, x.astype(dtype)))
    whole.hybridize(hybridized == "everything")
    product.hybridize(hybridized != "nothing")
    x = leaf([0.5, 1.5, 3.5])
    with autograd.record():
        y = whole(x)
    y.backward()
    equal(x.grad, y.asnumpy() / x.asnumpy())


def test_an_integer_variable_gets_its_gradient_through_a_cast():
    x = leaf([1, 2], dtype="int32")
    with autograd.record():
        y = (x * 2).astype("float32") * 3
    y.backward()
    assert x.grad.tolist() == [6, 6]
