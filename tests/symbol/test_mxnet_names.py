"""Names and keywords that MXNet 1.9.1 programs rely on."""

import threading

import pytest

import nbtensor as mx
from nbtensor import nd, sym

x = sym.var("x")


@pytest.mark.parametrize(
    ("make", "output"),
    [
        (x.argmax_channel, "argmax_channel0_output"),
        (lambda: x.broadcast_axes(1, 3), "broadcast_axes0_output"),
        (lambda: -x, "_mulscalar0_output"),
        (lambda: 2**x, "_rpowerscalar0_output"),
        (lambda: sym.hypot(3, x), "_hypotscalar0_output"),
        (lambda: sym.split_v2(x, 1), "_split_v20_output"),
        (lambda: sym.random.normal_like(x), "normal_like0_output"),
        (lambda: sym.random.normal(shape=1), "_random_normal0_output"),
    ],
)
def test_automatic_names(make, output):
    with mx.name.NameManager():
        assert make().list_outputs() == [output]


def test_inputs_by_keyword():
    graphs = [
        sym.maximum(left=1, right=x),
        sym.minimum(lhs=x, rhs=1),
        sym.concat(arg1=x + 1, arg0=x, dim=0),
        x.expand_dims(0).squeeze(0, True),
    ]
    assert [out.asnumpy().tolist() for out in sym.Group(graphs).eval(x=nd.array([0, 2]))] == [
        [1, 2],
        [0, 1],
        [0, 2, 1, 3],
        [0, 2],
    ]
    with pytest.raises(TypeError, match="once"):
        sym.maximum(x, 1, lhs=x)


def test_classes_tell_their_innermost_block():
    with mx.cpu(4), mx.name.Prefix("p_") as names, mx.AttrScope(mood="calm"):
        assert mx.Context.default_ctx is mx.cpu(4) and mx.name.NameManager.current is names
        assert mx.AttrScope.current.get(None) == {"mood": "calm"}
        mx.Context.default_ctx = mx.cpu(5)
        assert nd.ones(1).ctx is mx.cpu(5)
        seen = []
        thread = threading.Thread(target=lambda: seen.append(mx.Context.default_ctx))
        thread.start()
        thread.join()
    assert seen == [mx.cpu()] == [mx.Context.default_ctx]
    with pytest.raises(TypeError, match="must be a Context"):
        mx.Context.default_ctx = "gpu"
