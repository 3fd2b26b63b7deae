"""Every case of the operator table inside a compiled step, against the plain loop."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon.tracing.guards import Guards
from operator_table import all_cases, as_list, sparse_variants

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::nbtensor.core.errors.StorageFallbackWarning")]


@pytest.fixture(autouse=True)
def unguarded(monkeypatch):
    """Some cases are written with `eval`, which would send them to the plain loop."""
    monkeypatch.setattr(Guards, "settle", lambda guards: None)


def train(case, stypes, compiled):
    """The outputs of a step, every input afterwards, and the step."""
    mx.random.seed(0)
    arrays, offset = case.arrays("float32", stypes), gluon.Parameter("offset", shape=(1,))
    offset.initialize(mx.init.Zero())
    params = {}
    for at in [at for at in case.differentiable if arrays[at].stype == "default" and arrays[at].size]:
        params[at] = gluon.Parameter(f"input{at}", shape=arrays[at].shape)
        params[at].initialize(mx.init.Zero())
        params[at].set_data(arrays[at])
        arrays[at] = params[at].data()
    trainer = gluon.Trainer([offset, *params.values()], "sgd", {"learning_rate": 2**-10})

    def loss_fn():
        with autograd.record(train_mode=case.training):
            outputs = as_list(case.call(nd, *arrays))
        terms = [offset.data()]
        for out in outputs if params else ():
            weights = nd.arange(1, out.size + 1).reshape(out.shape) % 7 - 3 if out.size and out.ndim else 1
            terms.append((out.tostype("default").astype("float32") * weights).sum().reshape(1))
        return nd.add_n(*terms), *outputs

    def plain(batch_size, ignore_stale_grad):
        with autograd.record():
            result = loss_fn()
        result[0].backward()
        copies = [out.copy() for out in result]  # a view of a weight would show the update
        trainer.step(batch_size, ignore_stale_grad)
        return copies

    step = trainer.compile(loss_fn) if compiled else plain
    first = step(batch_size=1, ignore_stale_grad=True)
    return first[1:], arrays, step


def check(case, stypes):
    got, got_inputs, step = train(case, stypes, True)
    want, want_inputs, _ = train(case, stypes, False)
    assert "plain loop" not in step.explain()
    if case.random:
        assert case.reference(got[0].asnumpy(), *[x.asnumpy().astype("f8") for x in case.arrays("float32", stypes)])
        return
    for a, b in zip([*got, *got_inputs], [*want, *want_inputs], strict=True):
        assert (a.shape, a.dtype, a.stype) == (b.shape, b.dtype, b.stype)
        np.testing.assert_allclose(a.asnumpy(), b.asnumpy(), rtol=2e-6 * case.tolerance, atol=2e-6 * case.tolerance)


@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_a_compiled_step_gives_the_outputs_and_weights_of_the_plain_loop(case):
    check(case, None)


@pytest.mark.parametrize("case,stypes", [variant[:2] for variant in sparse_variants()], ids=str)
def test_with_sparse_inputs(case, stypes):
    check(case, stypes)
