import numpy as np
import pytest

import nbtensor as mx
from nbtensor import gluon, nd


def parameter(name="weight", shape=(3, 1), ctx=None, **options):
    param = gluon.Parameter(name, shape=shape, **options)
    param.initialize(mx.init.One(), ctx)
    return param


def backward(*params):
    with mx.autograd.record():
        loss = sum(array.sum().as_in_context(mx.cpu()) for param in params for array in param.list_data())
    loss.backward()


def values(param):
    return [array.asnumpy().ravel().tolist() for array in param.list_data()]


def test_a_step_divides_by_the_batch_and_steps_a_tied_parameter_once():
    tied, slow, frozen = parameter(), parameter(lr_mult=0.5, wd_mult=0), parameter(grad_req="null")
    options = {"learning_rate": 1, "wd": 0.5, "rescale_grad": 2}
    trainer = gluon.Trainer({"a": tied, "b": tied, "c": slow, "d": frozen}, "sgd", options)
    backward(tied, slow)
    trainer.step(8)
    assert [values(param)[0][0] for param in (tied, slow, frozen)] == [0.25, 0.875, 1]


def test_a_stale_gradient_fails_the_whole_step_or_is_skipped():
    used, unused = parameter("used"), parameter("unused")
    trainer = gluon.Trainer([used, unused], "sgd", {"learning_rate": 1})
    backward(used)
    with pytest.raises(UserWarning, match="'unused'"):
        trainer.step(1)
    with pytest.raises(ValueError, match="batch_size"):
        trainer.step(0, ignore_stale_grad=True)
    assert values(used) == [[1, 1, 1]] and trainer.optimizer.num_update == 0
    for _ in range(2):
        trainer.step(1, ignore_stale_grad=True)
    assert (values(used), values(unused)) == ([[0, 0, 0]], [[1, 1, 1]])


@pytest.mark.parametrize("spoil", [lambda param: param.cast("float64"), lambda param: setattr(param, "lr_mult", "x")])
def test_a_parameter_that_cannot_be_stepped_spares_the_others(spoil):
    first, second = parameter("first"), parameter("second")
    trainer = gluon.Trainer([first, second], "adam")
    backward(first, second)
    trainer.step(1)
    before = values(first)
    backward(first, second)
    spoil(second)
    with pytest.raises(mx.MXNetError, match="'second'"):
        trainer.step(1)
    assert values(first) == before


@pytest.mark.parametrize("in_two_calls", [False, True])
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_sparse_gradients_on_several_contexts_are_summed(stype, in_two_calls):
    contexts = [mx.cpu(0), mx.cpu(1)]
    table = parameter(ctx=contexts, stype=stype, grad_stype="row_sparse")
    trainer = gluon.Trainer([table], "sgd", {"learning_rate": 1, "wd": 1}, kvstore=None)
    for ctx, rows in zip(contexts, ([0], [0, 2]), strict=True):
        ids = nd.array(rows, ctx)
        with mx.autograd.record():
            loss = nd.Embedding(ids, table.row_sparse_data(ids), 3, 1, sparse_grad=True).sum()
        loss.backward()
    if in_two_calls:
        trainer.allreduce_grads()
        assert [grad.asnumpy().ravel().tolist() for grad in table.list_grad()] == [[2, 0, 1]] * 2
    (trainer.update if in_two_calls else trainer.step)(1)
    assert values(table) == [[-2, 1, -1]] * 2


def test_states_restore_the_moments_the_count_and_the_schedule(tmp_path):
    def steps(param, trainer, count):
        for _ in range(count):
            with mx.autograd.record():
                loss = param.data().square()
            loss.backward()
            trainer.step(1)
        return param.data().asnumpy()

    first, second, schedule = parameter(), parameter(), mx.lr_scheduler.CosineScheduler(9, 0.3)
    trainer, resumed = gluon.Trainer([first], "adam", {"lr_scheduler": schedule}), gluon.Trainer([second], "adam")
    second.set_data(steps(first, trainer, 3))
    trainer.save_states(tmp_path / "states")
    resumed.load_states(tmp_path / "states")
    np.testing.assert_array_equal(steps(second, resumed, 3), steps(first, trainer, 3))
    with pytest.raises(ValueError, match=r"states: its weight 0 is \(\(3, 1\)"):
        gluon.Trainer([parameter(shape=2)], "adam").load_states(tmp_path / "states")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([nd.ones(1)], "sgd"), "Parameters"),
        (([], mx.optimizer.SGD(), {"wd": 1}), "optimizer_params"),
        (([], "sgd", None, "remote"), "remote"),
        (([], "sgd", None, "local", {"type": "2bit"}), "compression"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(mx.MXNetError, match=message):
        gluon.Trainer(*arguments)


@pytest.mark.parametrize(("kvstore", "expected"), [("device", [0.75, 1.75]), (None, [0.75, 2.25])])
def test_a_kvstore_shares_running_averages_at_the_first_step_only(kvstore, expected):
    contexts, layer = [mx.cpu(0), mx.cpu(1)], mx.gluon.nn.BatchNorm(momentum=0.5, in_channels=1)
    layer.initialize(ctx=contexts)
    trainer = mx.gluon.Trainer(layer.collect_params(), "sgd", kvstore=kvstore)
    for _ in range(2):
        with mx.autograd.record():
            outputs = [layer(mx.nd.full((2, 1), value, ctx)) for value, ctx in zip((1, 3), contexts, strict=True)]
        mx.autograd.backward(outputs)
        trainer.step(4)
    assert [mean.asscalar() for mean in layer.running_mean.list_data()] == expected
