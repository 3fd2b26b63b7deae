import numpy as np
import pytest
from scipy import special

import nbtensor as mx
from nbtensor import autograd, nd, sym


@pytest.mark.parametrize(
    "layer,options,data,label",
    [
        ("SoftmaxOutput", {}, (4, 3), (4,)),
        ("SoftmaxOutput", {"multi_output": True}, (4, 3, 2, 5), (4, 10)),
        ("SoftmaxOutput", {"preserve_shape": True}, (4, 3, 2), (4, 3)),
        ("LinearRegressionOutput", {}, (4, 1), (4,)),
        ("LogisticRegressionOutput", {}, (4, 3), (4, 3)),
        ("SVMOutput", {}, (4, 3), (4,)),
    ],
)
def test_label_shapes_are_inferred(layer, options, data, label):
    net = getattr(sym, layer)(sym.var("x"), name="out", **options)
    assert net.list_arguments() == ["x", "out_label"]
    assert net.infer_shape(x=data)[0] == [data, label]


def test_a_module_without_labels_predicts():
    x = np.random.default_rng(0).normal(size=(6, 3))
    module = mx.mod.Module(sym.SoftmaxOutput(sym.var("data"), name="softmax"), label_names=None)
    module.bind([("data", (2, 3))], for_training=False)
    module.set_params({}, {}, allow_missing=True)
    np.testing.assert_allclose(module.predict(mx.io.NDArrayIter(x, None, 3)).asnumpy(), special.softmax(x, 1), 1e-5)


def test_the_gradient_of_softmax_output_can_be_differentiated():
    values, direction = np.array([0.5, -1, 2]), np.array([1.0, 2, -3])
    x = nd.array([values], dtype="float64")
    x.attach_grad()
    with autograd.record():
        (grad,) = autograd.grad(nd.SoftmaxOutput(x, nd.array([1])), [x], create_graph=True)
    grad.backward(nd.array([direction], dtype="float64"))
    p = special.softmax(values)
    np.testing.assert_allclose(x.grad.asnumpy()[0], (np.diag(p) - np.outer(p, p)) @ direction)


def test_a_label_of_the_datas_shape_holds_probabilities():
    x = nd.zeros((2, 2))
    x.attach_grad()
    with autograd.record():
        out = nd.SoftmaxOutput(x, nd.array([[0.25, 0.75], [1, 0]]), grad_scale=2)
    out.backward()
    assert x.grad.asnumpy().tolist() == [[0.5, -0.5], [-1, 1]]


def test_a_batch_of_ignored_labels_has_a_gradient_of_zero():
    x = nd.ones((2, 3))
    x.attach_grad()
    with autograd.record():
        out = nd.SoftmaxOutput(x, nd.array([-1, -1]), use_ignore=True, normalization="valid")
    out.backward()
    assert not x.grad.asnumpy().any()


def test_prelu_infers_a_gamma_for_each_channel():
    assert sym.LeakyReLU(sym.var("x"), act_type="prelu").infer_shape(x=(2, 5, 3))[0] == [(2, 5, 3), (5,)]


def test_elu_is_accurate_near_zero_and_far_from_it():
    x = np.array([-1e-20, -1e-4, -1, -200, -np.inf, 200, np.inf], "f4")
    want = np.where(x > 0, x, np.expm1(np.minimum(x, 0)))
    np.testing.assert_allclose(nd.LeakyReLU(nd.array(x), act_type="elu", slope=1).asnumpy(), want, 1e-6)


def test_sequence_mask_replaces_any_padding():
    x = nd.array([[1, 2], [np.nan, 3], [np.inf, 4]])
    out = nd.SequenceMask(x, nd.array([1, 9], dtype="int32"), True, value=-np.inf)
    assert out.asnumpy().tolist() == [[1, 2], [-np.inf, 3], [-np.inf, 4]]


@pytest.mark.parametrize(
    "call,cause",
    [
        (lambda x: nd.SoftmaxOutput(x, nd.zeros(2)), r"SoftmaxOutput.*label must have shape \(3,\)"),
        (lambda x: nd.SoftmaxOutput(x, nd.zeros(3), normalization="mean"), "normalization"),
        (lambda x: nd.LinearRegressionOutput(x, x.T), "label must have shape"),
        (lambda x: nd.softmax_cross_entropy(x, nd.array([0, 1, 2])), "position 2 is 2"),
        (lambda x: nd.LeakyReLU(x, nd.ones(2)), "only prelu"),
        (lambda x: nd.LeakyReLU(x, nd.ones(7), "prelu"), "shape"),
        (lambda x: nd.SequenceMask(x, nd.ones(2)), "use_sequence_length is not set"),
        (lambda x: nd.SequenceMask(x, nd.ones(3), True), r"sequence_length must have shape \(2,\)"),
        (
            lambda x: nd.SequenceLast(x, nd.array([1, 0]), True),
            "is 0.0 at position 1, which is out of range: .* 1 to 3",
        ),
        (lambda x: nd.SequenceReverse(x, nd.array([4, 1]), True), "is 4.0 at position 0"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call(nd.ones((3, 2)))
