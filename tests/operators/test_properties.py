"""What must hold for every operator in the table, so that none can be silently wrong in a way that one has been."""

import warnings

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd, sym
from nbtensor.core import storage
from nbtensor.gluon import nn
from operator_table import all_cases, as_list, sparse_variants

VARIANTS = [(case, None) for case in all_cases()] + [variant[:2] for variant in sparse_variants()]
every_variant = pytest.mark.parametrize(
    "case,stypes", VARIANTS, ids=lambda x: "-".join(x) if isinstance(x, tuple) else str(x)
)


def as_stored(array):
    """The shape, dtype and storage type of what the kernel really made."""
    data = array._data
    return tuple(data.shape), storage.values_of(data).dtype.type, storage.stype_of(data)


@every_variant
@pytest.mark.parametrize("dtype", ["float16", "float64", pytest.param("int32", marks=pytest.mark.slow)])
def test_inference_equals_execution(case, stypes, dtype):
    try:
        arrays = case.arrays(dtype, stypes)
        with warnings.catch_warnings(action="ignore"):
            outputs, grads = (as_list(case.call(nd, *arrays)), []) if dtype == "int32" else case.run(arrays)
    except mx.MXNetError:
        assert dtype == "int32"
        return
    for array in (*outputs, *grads):
        assert as_stored(array) == (array.shape, array.dtype, array.stype)
    if case.arrays_only or not all(array.size and array.ndim for array in arrays):  # to inference, 0 is unknown
        return
    variables = [sym.var(f"in{at}", shape=x.shape, dtype=x.dtype, stype=x.stype) for at, x in enumerate(arrays)]
    symbol = sym.Group(as_list(case.call(sym, *variables)))
    inferred = symbol.infer_shape()[1], symbol.infer_type()[1], symbol.infer_storage_type()[1]
    assert list(zip(*inferred, strict=True)) == [as_stored(out) for out in outputs]


def among_writes(case):
    """The case on inputs that were written through views, with its outputs then written through views too."""

    def call(F, *arrays):
        inputs = [array * 1 if at in case.differentiable else array for at, array in enumerate(arrays)]
        for at in case.differentiable:
            inputs[at].reshape(-1)[:1] *= 0.875
        outputs = [out.tostype("default") for out in as_list(case.call(F, *inputs))]
        flat = [out.reshape(-1) for out in outputs]
        for out, view in zip(outputs, flat, strict=True):
            out *= 2
            view[1:2] = view[:1] if view.size > 1 else 0
        return outputs + flat

    def without_writes(F, *arrays):
        inputs = list(arrays)
        for at in case.differentiable:
            scale = np.where(np.arange(arrays[at].size), 1, 0.875).reshape(arrays[at].shape)
            inputs[at] = arrays[at] * nd.array(scale, dtype="f8").reshape_like(arrays[at])
        outputs = [out.tostype("default") for out in as_list(case.call(F, *inputs))]
        flat = [2 * out.reshape(-1).take(nd.arange(out.size) - (nd.arange(out.size) == 1)) for out in outputs]
        return [part.reshape_like(out) for part, out in zip(flat, outputs, strict=True)] + flat

    return call, without_writes


@pytest.mark.filterwarnings("ignore:.*the exported graph refuses")
@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_eager_hybridized_and_saved_runs_agree_among_views_and_writes(case, tmp_path):
    (call, without_writes), traces, results = among_writes(case), [], []
    block = nn.HybridLambda(lambda F, *arrays: traces.append(1) or call(F, *arrays))
    block.hybridize()
    for run in (lambda *x: without_writes(nd, *x), lambda *x: call(nd, *x), block, block):
        mx.random.seed(0)
        with warnings.catch_warnings(action="ignore"):  # a row-sparse gradient meets dense code
            outputs, grads = case.run(case.arrays("float64"), run)
        results.append([array.asnumpy() for array in (*outputs, *grads)])
    for want, *others in zip(*results, strict=True):
        for got in others:
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12, strict=True)
    assert len(traces) == 1
    if case.inputs and not (case.arrays_only or case.training):
        names = ["data"] if len(case.inputs) == 1 else [f"data{at}" for at in range(len(case.inputs))]
        symbol, arrays = sym.load(block.export(tmp_path / "net")[0]), case.arrays("float64")
        inputs = {name: x for name, x in zip(names, arrays, strict=True) if name in symbol.list_inputs()}
        inputs |= {key.partition(":")[2]: x for key, x in dict(nd.load(tmp_path / "net-0000.params")).items()}
        mx.random.seed(0)
        for got, want in zip(symbol.bind(mx.cpu(), inputs, aux_states=inputs).forward(), results[0], strict=False):
            np.testing.assert_allclose(got.asnumpy(), want, rtol=1e-9, atol=1e-12, strict=True)


@every_variant
def test_only_indexing_and_reshaping_give_views(case, stypes):
    """Symbols have no views, so an operator that they share with arrays must give memory of its own."""
    arrays = case.arrays("float64", stypes)
    with warnings.catch_warnings(action="ignore"):
        outputs = as_list(case.call(nd, *arrays))
    for at, out in enumerate(outputs):
        for other in (*arrays, *outputs[:at]):
            if np.shares_memory(storage.values_of(out._data), storage.values_of(other._data)):
                assert out._stamp is other._stamp, "autograd would miss a write"


@every_variant
def test_a_recorded_input_gets_its_gradient_or_causes_an_error(case, stypes):
    """Inputs for which the table expects no gradient count too, if the outputs vary smoothly with them."""

    def loss(arrays):
        mx.random.seed(0)
        with autograd.record(train_mode=case.training):
            outputs = as_list(case.call(nd, *arrays))
            terms = zip(outputs, case.heads(outputs), strict=True)
            return sum((out.tostype("default").astype("f8") * nd.array(head, dtype="f8")).sum() for out, head in terms)

    def moved(position, step):
        arrays = case.arrays("float64", stypes)
        values = arrays[position].asnumpy()
        values = values * (1 + step * case.rng().uniform(0.5, 1, values.shape))
        arrays[position] = nd.array(values, dtype="f8").tostype(arrays[position].stype)
        return loss(arrays).item()

    for position, array in enumerate(case.arrays("float64", stypes)):
        if array.dtype != np.float64 or position in case.differentiable:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                here, near, far = (moved(position, step) for step in (0, 1e-7, 2e-7))
                arrays = case.arrays("float64", stypes)
                arrays[position].attach_grad()
                loss(arrays).backward()
        except mx.MXNetError as error:
            assert "not in a recorded graph" not in str(error) or here == near
            continue
        if abs(near - here) > 1e-11 and far - near == pytest.approx(near - here, rel=1e-2):
            assert arrays[position].grad.asnumpy().any(), f"input {position}"
