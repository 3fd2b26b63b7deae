"""`group2ctxs` places a module's results, and leaves its numbers alone."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as mx
from nbtensor import nd, sym

X = np.random.RandomState(0).randn(4, 3).astype("f")
CONTEXTS = [mx.cpu(0), mx.cpu(1)]
BY_GROUP = {"low": mx.cpu(2), "high": [mx.cpu(3), mx.cpu(4)]}
BY_CONTEXT = [{"low": mx.cpu(2), "high": mx.cpu(3)}, {"low": mx.cpu(2), "high": mx.cpu(4)}]


def network(key=None):
    with mx.AttrScope(ctx_group="low"):
        scores = sym.FullyConnected(sym.var("data"), num_hidden=2, name="fc")
    with mx.AttrScope(ctx_group="high"):
        return sym.SoftmaxOutput(scores, name="softmax"), ["data"], ["softmax_label"]


def trained(is_bucketed, groups):
    kind, arguments = (mx.mod.BucketingModule, (network, 1)) if is_bucketed else (mx.mod.Module, network())
    module = kind(*arguments, context=CONTEXTS, group2ctxs=groups)
    module.bind([("data", (4, 3))], [("softmax_label", (4,))], inputs_need_grad=True)
    module.init_params(mx.init.One())
    module.init_optimizer()
    module = pickle.loads(pickle.dumps(module))
    for key in (1, 2):
        module.forward_backward(mx.io.DataBatch([nd.array(X)], [nd.array([0, 1, 1, 1])], bucket_key=key))
        module.update()
    return module


@pytest.mark.parametrize("groups", [BY_GROUP, BY_CONTEXT])
@pytest.mark.parametrize("is_bucketed", [False, True])
def test_results_are_on_the_contexts_of_their_groups(is_bucketed, groups):
    module, plain = trained(is_bucketed, groups), trained(is_bucketed, None)
    assert [part.ctx for part in module.get_outputs(False)[0]] == [mx.cpu(3), mx.cpu(4)]
    assert [part.ctx for part in module.get_input_grads(False)[0]] == [mx.cpu(2)] * 2
    assert_allclose(module.get_outputs()[0].asnumpy(), plain.get_outputs()[0].asnumpy())
    assert_allclose(module.get_input_grads()[0].asnumpy(), plain.get_input_grads()[0].asnumpy())


@pytest.mark.parametrize("groups", [{"low": [mx.cpu()] * 3}, [{"low": mx.cpu()}] * 3])
def test_a_list_needs_an_item_for_each_context(groups):
    with pytest.raises(mx.MXNetError, match="has 3 items, but the module has 2 contexts"):
        mx.mod.Module(*network(), context=CONTEXTS, group2ctxs=groups)
