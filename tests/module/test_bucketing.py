import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as mx
from nbtensor import nd, sym

PLAIN_STEP = {"learning_rate": 1, "rescale_grad": 1}


def generator(sparse=False):
    """Sums embeddings; the bucket of length 1 also adds a bias of its own."""

    def sym_gen(length):
        out = sym.sum(sym.Embedding(sym.var("data"), input_dim=7, output_dim=2, sparse_grad=sparse), axis=1)
        if length == 1:
            out = sym.broadcast_add(out, sym.var("own_bias", shape=(1, 2)))
        return sym.MakeLoss(out), ["data"], None

    return sym_gen


def bound(sparse=False, grad_req="write", **options):
    mod = mx.mod.BucketingModule(generator(sparse), 5, **options)
    mod.bind([("data", (2, 5))], grad_req=grad_req)
    return mod


def batch(ids):
    ids = nd.array(ids)
    return mx.io.DataBatch([ids], bucket_key=ids.shape[1], provide_data=[("data", ids.shape)])


def params(mod):
    return {name: value.asnumpy() for name, value in mod.get_params()[0].items()}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("grad_req", ["write", "add", "null", {"embedding0_weight": "add"}])
@pytest.mark.parametrize("context", [mx.cpu(), [mx.cpu(0), mx.cpu(1)]])
def test_grad_req_holds_for_random_buckets(sparse, grad_req, context):
    rng, mod = np.random.RandomState(3), bound(sparse, grad_req, context=context)
    mod.init_params(mx.init.Zero())
    mod.init_optimizer(optimizer_params=PLAIN_STEP)
    expected, counts = np.zeros(7), np.zeros(7)
    for action in rng.choice(["backward", "backward", "backward", "update", "zero", "predict"], 40):
        ids = rng.randint(0, 7, (2, rng.randint(2, 7)))
        if action == "backward":
            mod.forward_backward(batch(ids))
            counts = np.bincount(ids.ravel(), minlength=7) + (0 if grad_req == "write" else counts)
        elif action == "update":
            mod.update()
            expected -= 0 if grad_req == "null" else counts
        elif action == "zero":
            mod.zero_grad()
            counts = np.zeros(7)
        else:
            mod.forward(batch(ids), is_train=False)
            assert_allclose(mod.get_outputs()[0].asnumpy()[:, 0], expected[ids].sum(1))
    assert_allclose(params(mod)["embedding0_weight"][:, 1], expected)


@pytest.mark.parametrize("kvstore", [lambda: "local", mx.kv.create])
def test_a_parameter_of_one_bucket_is_stepped_only_with_that_bucket(kvstore):
    mod = bound()
    mod.init_params(mx.init.Mixed([".*bias", ".*"], [lambda _, array: array.__setitem__(..., 4), mx.init.Zero()]))
    mod.init_optimizer(kvstore(), optimizer_params=PLAIN_STEP | {"wd": 0.5})
    for ids in ([[1], [2]], [[1, 1], [2, 2]], [[3], [3]]):
        mod.forward_backward(batch(ids))
        mod.update()
    assert_allclose(params(mod)["own_bias"], [[0, 0]])


def test_a_loaded_value_waits_for_its_bucket(tmp_path):
    mod = bound()
    mod.set_params({"embedding0_weight": nd.ones((7, 2)), "own_bias": nd.array([[3, 4]])}, {})
    mod.save_checkpoint(tmp_path / "b", 1)
    loaded = mx.mod.BucketingModule.load(tmp_path / "b", 1, generator(), 5)
    loaded.bind([("data", (2, 5))], for_training=False)
    loaded.forward(batch([[0], [1]]))
    assert_allclose(loaded.get_outputs()[0], [[4, 5]] * 2)


def test_a_parameter_without_a_value_is_named_and_changes_nothing():
    mod = bound()
    mod.set_params({"embedding0_weight": nd.ones((7, 2))}, {})
    with pytest.raises(mx.MXNetError, match="own_bias"):
        mod.forward(batch([[0], [1]]))
    assert list(params(mod)) == ["embedding0_weight"]
    assert mod.data_shapes == [("data", (2, 5))]


def test_prepare_does_not_switch_buckets():
    mod = bound()
    mod.init_params(mx.init.One())
    mod.forward(batch([[0, 1], [1, 2]]))
    mod.prepare(batch([[0, 1, 2]] * 2))
    assert_allclose(mod.get_outputs()[0], np.full((2, 2), 2))


def test_states_are_shared_by_buckets():
    def sym_gen(length):
        return sym.sum(sym.var("data"), axis=1) + sym.var("total"), ["data"], None

    mod = mx.mod.BucketingModule(sym_gen, 3, state_names=["total"])
    mod.bind([("data", (1, 3))], for_training=False)
    mod.init_params()
    for ids in ([[1, 2, 3]], [[4]], [[5, 6]]):
        mod.forward(batch(ids))
        mod.set_states(mod.get_outputs())
    assert mod.get_states()[0].asscalar() == 21
