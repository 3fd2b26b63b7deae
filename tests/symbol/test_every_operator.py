"""Every case of the operator table gives the same on arrays, as a symbol, and as a symbol saved and loaded."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd, sym
from nbtensor.core.spec import spec_of
from nbtensor.engine.tracing import Trace
from operator_table import all_cases, as_list, sparse_variants

DTYPES = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")
CASES = [case for case in all_cases() if not case.arrays_only]
VARIANTS = [(case, None) for case in CASES]
VARIANTS += [(case, stypes) for case, stypes, _ in sparse_variants() if not case.arrays_only]


def build(case, arrays):
    variables = [sym.var(f"in{position}", stype=array.stype) for position, array in enumerate(arrays)]
    return sym.Group(as_list(case.call(sym, *variables)))


def by_name(symbol, arrays):
    return {f"in{at}": array for at, array in enumerate(arrays) if f"in{at}" in symbol.list_inputs()}


def assert_same(actual, expected, case):
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype, got.stype) == (want.shape, want.dtype, want.stype)
        tolerance = 1e-5 * case.tolerance
        np.testing.assert_allclose(got.asnumpy(), want.asnumpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("case", "stypes"), VARIANTS, ids=lambda x: "-".join(x) if isinstance(x, tuple) else str(x))
def test_values_gradients_and_storage_types(case, stypes):
    reference_inputs = case.arrays(stypes=stypes)
    mx.random.seed(1)
    outputs, grads = case.run(reference_inputs)
    built = build(case, reference_inputs)
    for symbol in (built, sym.load_json(built.tojson())):
        arrays = case.arrays(stypes=stypes)
        inputs = by_name(symbol, arrays)
        buffers = {f"in{at}": nd.zeros(arrays[at].shape, stype=arrays[at].stype) for at in case.differentiable}
        executor = symbol.bind(mx.cpu(), inputs, buffers, aux_states=inputs)
        mx.random.seed(1)
        assert_same(executor.forward(case.training), outputs, case)
        heads = zip(case.heads(outputs), outputs, strict=True)
        executor.backward([nd.array(head, dtype=out.dtype) for head, out in heads])
        assert_same(list(buffers.values()), grads, case)
        assert_same(arrays, reference_inputs, case)  # auxiliary states


@pytest.mark.parametrize("case", CASES, ids=str)
def test_inference_predicts_the_outputs(case):
    arrays = case.arrays("float64")
    symbol, outputs = build(case, arrays), as_list(case.call(nd, *arrays))
    inputs = by_name(symbol, arrays)
    shapes = {name: array.shape for name, array in inputs.items()}
    if all(array.size and array.ndim for array in arrays):  # to inference, a size of 0 is an unknown one
        assert symbol.infer_shape(**shapes)[1] == [out.shape for out in outputs]
        assert symbol.infer_storage_type(shapes=shapes)[1] == [out.stype for out in outputs]


def traced_dtypes(case, arrays, dtypes):
    """The dtypes that the case computes from inputs of `dtypes`, or None if it refuses them. No kernel runs."""
    trace = Trace()
    try:
        with trace.active():
            inputs = [
                trace.variable(spec_of(x.shape, np.dtype(d), "default", x.ctx))
                for x, d in zip(arrays, dtypes, strict=True)
            ]
            return [out.dtype for out in as_list(case.call(nd, *inputs))]
    except mx.MXNetError as error:
        assert "its rule gives" not in str(error)
        return None


@pytest.mark.parametrize("case", CASES, ids=str)
def test_inference_gives_the_computed_dtypes(case):
    arrays, own = case.arrays(), [getattr(spec, "dtype", None) for spec in case.specs]
    symbol = build(case, arrays)
    alike = {tuple(fixed or dtype for fixed in own) for dtype in DTYPES}
    floats = [tuple(fixed or dtype for fixed in own) for dtype in ("float16", "float32")]
    mixed = {(*given[:at], dtype, *given[at + 1 :]) for given in floats for at in range(len(own)) for dtype in DTYPES}
    computed = {dtypes: traced_dtypes(case, arrays, dtypes) for dtypes in alike | mixed}
    assert all(computed[dtypes] for dtypes in floats)
    for dtypes, expected in computed.items():
        if expected:
            assert symbol.infer_type(**by_name(symbol, dtypes))[1] == expected, dtypes


@pytest.mark.parametrize("case", [case for case in CASES if case.inputs], ids=str)
def test_partial_inference_claims_nothing_false(case):
    arrays = case.arrays()
    symbol, outputs = build(case, arrays), as_list(case.call(nd, *arrays))
    shapes = {name: array.shape for name, array in by_name(symbol, arrays).items()}
    truth = [shapes[name] for name in symbol.list_arguments()] + [out.shape for out in outputs]
    for name, shape in shapes.items():
        for hidden in [(), *[(*shape[:axis], 0, *shape[axis + 1 :]) for axis in range(len(shape))]]:
            arguments, results, _ = symbol.infer_shape_partial(**shapes | {name: hidden})
            for claimed, true in zip(arguments + results, truth, strict=True):
                assert not claimed or len(claimed) == len(true), (name, hidden)
                assert all(size in (0, real) for size, real in zip(claimed, true, strict=False)), (name, hidden)
