"""No output is computed from the labels of an earlier batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as mx
from nbtensor import nd, sym

X, Y = np.array([1, 2, 3, 4], "f"), np.array([5, 3, 1, 0], "f")
DATA, LABEL = sym.var("data"), sym.var("softmax_label")
LOSS = sym.MakeLoss(sym.square(DATA - LABEL), name="loss")
LABELLED, UNLABELLED = mx.io.DataBatch([nd.array(X)], [nd.array(Y)]), mx.io.DataBatch([nd.array(X)])


def bound(symbol, label_shapes=(("softmax_label", (4,)),), context=None):
    module = mx.mod.Module(symbol, context=context)
    module.bind([("data", (4,))], label_shapes, for_training=False)
    module.init_params()
    return module


def outputs(module, batch):
    module.forward(batch)
    return [output.asnumpy() for output in module.get_outputs()]


@pytest.mark.parametrize("context", [[mx.cpu()], [mx.cpu(0), mx.cpu(1)]])
def test_a_loss_beside_a_prediction_is_nan_without_labels(context):
    module = bound(sym.Group([sym.BlockGrad(DATA), LOSS, sym.BlockGrad(LABEL)]), context=context)
    for _ in range(2):
        assert_allclose(outputs(module, UNLABELLED), [X, X * np.nan, X * np.nan])
        assert_allclose(outputs(module, LABELLED), [X, (X - Y) ** 2, Y])


@pytest.mark.parametrize("symbol", [LOSS, sym.Group([DATA * 2, sym.cast(DATA - LABEL, "int32")])])
def test_outputs_that_nan_cannot_stand_for_are_refused(symbol):
    module = bound(symbol)
    before = outputs(module, LABELLED)
    with pytest.raises(mx.MXNetError, match="computed from the label 'softmax_label'"):
        module.forward(mx.io.DataBatch([nd.zeros(4)]))
    assert_allclose([output.asnumpy() for output in module.get_outputs()], before)


@pytest.mark.parametrize(
    "symbol",
    [
        sym.LinearRegressionOutput(DATA, sym.reshape(LABEL, (-1,)) * 2),
        sym.MAERegressionOutput(DATA, LABEL),
        DATA + sym.zeros_like(LABEL),
        DATA * sym.ones_like(LABEL),
        sym.reshape_like(DATA, LABEL),
        sym.broadcast_like(DATA, LABEL),
        sym.slice_like(DATA, LABEL),
    ],
)
def test_a_label_that_serves_a_gradient_or_a_shape_may_be_absent(symbol):
    assert_allclose(outputs(bound(symbol), UNLABELLED), [X])


def test_labels_that_were_not_bound_reach_an_output_that_reads_them():
    assert_allclose(outputs(bound(LOSS, None), LABELLED), [(X - Y) ** 2])


def test_a_program_may_fill_in_the_label():
    module = bound(LOSS)
    module._exec_group.execs[0].arg_dict["softmax_label"][:] = Y
    assert_allclose(outputs(module, UNLABELLED), [(X - Y) ** 2])
