import copy
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.gluon import nn


class Scoped(gluon.HybridBlock):
    """In the style of MXNet 1.x, with a shape that only symbols can settle."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        with self.name_scope():
            self.inner = nn.Dense(3)
            self.kernel = self.params.get("w", shape=(2, 0), allow_deferred_init=True)

    def hybrid_forward(self, F, x, kernel):
        return F.FullyConnected(self.inner(x), kernel, num_hidden=2, no_bias=True)


def chain(*blocks):
    net = nn.HybridSequential()
    net.add(*blocks)
    return net


def test_paths_are_keys_and_prefixed_names_are_aliases():
    net = Scoped(prefix="net_")
    params = net.collect_params()
    assert list(params) == ["kernel", "inner.weight", "inner.bias"]
    assert [p.name for p in params.values()] == ["net_w", "net_dense0_weight", "net_dense0_bias"]
    assert params["net_dense0_bias"] is net.inner.bias and "net_w" in params
    assert list(net.collect_params("net_dense0_.*")) == ["inner.weight", "inner.bias"]
    assert params.get("nothing") is None and len(params) == 3
    with pytest.raises(KeyError, match="nothing"):
        params["nothing"]


def test_params_shares_through_name_scopes():
    first = Scoped()
    assert Scoped(params=first.collect_params()).collect_params() == first.collect_params()
    table = nn.Embedding(5, 3)
    decoder = nn.Dense(5, params=table.params)
    assert decoder.weight is table.weight and list(table.params) == ["weight"]
    with pytest.raises(ValueError, match="shape"):
        nn.Dense(4, params=table.params)
    with pytest.raises(ValueError, match="grad_stype"):
        nn.Embedding(5, 3, sparse_grad=True, params=table.params)


def test_sharing_that_does_not_fit_shares_nothing():
    a, b = chain(nn.Dense(2), nn.Dense(3)), chain(nn.Dense(2), nn.Dense(4))
    with pytest.raises(ValueError, match="shape"):
        b.share_parameters(a.collect_params())
    assert b[0].weight is not a[0].weight


@pytest.mark.parametrize("hybridize", [False, True])
def test_default_shape_inference(hybridize):
    net = Scoped()
    net.initialize(mx.init.One())
    net.hybridize(hybridize)
    assert_array_equal(net(nd.ones((1, 4))), [[12, 12]])
    assert (net.kernel.shape, net.inner.weight.shape) == ((2, 3), (3, 4))


@pytest.mark.parametrize("hybridize", [False, True])
def test_forward_style_blocks_settle_their_own_shapes(hybridize):
    class Gain(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.gain = gluon.Parameter("gain", shape=(0,), init="ones", allow_deferred_init=True)

        def forward(self, x):
            return x.reshape(x.shape) * self.gain.data()

    class Inferring(Gain):
        def infer_shape(self, x):
            self.gain.shape = x.shape[1:]

    net, helpless = Inferring(), Gain()
    for block in (net, helpless):
        block.initialize()
        block.hybridize(hybridize)
    assert_array_equal(net(nd.ones((2, 3))), np.ones((2, 3)))
    with pytest.raises(gluon.DeferredInitializationError, match="gain"):
        helpless(nd.ones((2, 3)))


def test_attributes_can_be_replaced_and_removed():
    net = Scoped()
    net.inner = nn.Dense(1, use_bias=False)
    assert list(net.collect_params()) == ["kernel", "inner.weight"]
    net.kernel = None
    del net.inner
    assert not net.collect_params()


def test_structural_mistakes_are_named():
    class Forgetful(gluon.Block):
        def __init__(self):
            self.layer = nn.Dense(1)

    net = Scoped()
    with pytest.raises(mx.MXNetError, match="super"):
        Forgetful()
    with pytest.raises(TypeError, match="inner"):
        net.inner = 3
    with pytest.raises(ValueError, match="itself"):
        net.inner.parent = net
    with pytest.raises(TypeError, match=r"NDArray.*ndarray"):
        net(np.ones((1, 2)))
    net.layers = [nn.Dense(1)]
    with pytest.warns(UserWarning, match="'layers' are not children"):
        net.initialize()


@pytest.mark.parametrize("hybridize", [False, True])
def test_hooks_see_real_values_at_every_call(hybridize):
    net, seen = chain(nn.Activation("relu"), nn.HybridLambda("square")), []
    net.hybridize(hybridize)
    net(nd.array([1]))
    before = net.register_forward_pre_hook(lambda block, inputs: seen.append(inputs[0].asscalar()))
    with net[0].register_forward_hook(lambda block, inputs, output: seen.append(output.asscalar())):
        assert [net(nd.array([x])).asscalar() for x in (-2, 3)] == [0, 9]
    before.detach()
    net(nd.array([5]))
    assert seen == [-2, 0, 3, 3]


def test_apply_visits_children_first():
    net, order = chain(nn.Flatten(), chain(nn.Dropout(0))), []
    assert net.apply(order.append) is net
    assert order == [net[0], net[1][0], net[1], net]


def test_summary_counts_shared_and_frozen_parameters(capsys):
    layer = nn.Dense(3)
    net = chain(layer, layer, nn.Dense(1, use_bias=False))
    net.initialize()
    net[2].weight.grad_req = "null"
    net.hybridize()
    net.summary(nd.ones((5, 3)))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[3:7] == ["Input (5, 3) 0", "Dense-1 (5, 3) 12", "Dense-2 (5, 3) 12", "Dense-3 (5, 1) 3"]
    assert {"Total params: 27", "Non-trainable params: 3", "Unique parameters in model: 15"} <= set(lines)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_hybridized_block_has_its_own_parameters(duplicate):
    net, x = Scoped(), nd.ones((1, 4))
    net.initialize(mx.init.One())
    net.hybridize()
    net(x)
    other = duplicate(net)
    other.kernel.set_data(2 * np.ones((2, 3)))
    assert_array_equal(other(x), [[24, 24]])
    assert_array_equal(net(x), [[12, 12]])
    assert other.collect_params()["kernel"] is other.kernel


@pytest.mark.parametrize("hybridize", [False, True])
def test_forward_runs_in_the_context_of_its_input(hybridize):
    class Shift(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.shift = gluon.Parameter("shift", shape=1)

        def forward(self, x):
            return self.shift.data() + x, nd.ones(1)

    net, other = Shift(), mx.cpu(1)
    net.initialize("zeros", [mx.cpu(0), other])
    net.hybridize(hybridize)
    net.shift.data(other)[:] = 5
    shifted, made = net(nd.ones(1, other))
    assert (shifted.asscalar(), made.ctx, mx.current_context()) == (6, other, mx.cpu(0))


def test_data_parallel_gradients_add_up():
    contexts, x = [mx.cpu(0), mx.cpu(1)], np.arange(8.0).reshape(4, 2)
    net = nn.Dense(1)
    net.initialize(ctx=contexts)
    net.hybridize()
    with mx.autograd.record():
        outputs = [net(part) for part in gluon.utils.split_and_load(x, contexts)]
    mx.autograd.backward(outputs)
    assert_allclose([grad.asnumpy()[0] for grad in net.weight.list_grad()], [x[:2].sum(0), x[2:].sum(0)])


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (".*batchnorm.*gamma|.*weight", ["0.weight", "1.gamma"]),
        ("0.(weight|bias)|m_batchnorm0_beta", ["0.weight", "0.bias", "1.beta"]),
        (r"(?i)[|(0]\.BIAS|\(|.*NORM0_GAMMA", ["0.bias", "1.gamma"]),
        (r"(x)|(0)\.\2?bias", ["0.bias"]),
    ],
)
def test_each_alternative_of_a_pattern_falls_back_on_old_names(select, expected):
    net = nn.HybridSequential(prefix="m_")
    with net.name_scope():
        net.add(nn.Dense(1), nn.BatchNorm())
    assert list(net.collect_params(select)) == expected


@pytest.mark.parametrize("hide", [lambda x: [x], lambda x: {"a": [(x,)]}, lambda x: {x}, lambda x: [x.weight]])
def test_parameters_in_plain_containers_are_warned_of(hide, tmp_path):
    outer, block, layer = nn.Sequential(), gluon.Block(), nn.Dense(1, in_units=1)
    outer.add(block)
    block.hidden, block.loop = hide(layer), [outer]
    block.loop.append(block.loop)
    for action in (outer.collect_params, outer.initialize, lambda: outer.save_parameters(tmp_path / "p")):
        with pytest.warns(UserWarning, match="'0.hidden'"):
            action()
    block.register_child(layer)
    with warnings.catch_warnings(action="error"):
        assert len(outer.collect_params()) == 2
