"""Every case of the operator table gives the same on arrays, as a symbol, and as a symbol saved and loaded."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd, sym
from operator_table import all_cases, as_list, sparse_variants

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
    assert symbol.infer_type(**{name: x.dtype for name, x in inputs.items()})[1] == [out.dtype for out in outputs]
    if all(array.size and array.ndim for array in arrays):  # to inference, a size of 0 is an unknown one
        assert symbol.infer_shape(**shapes)[1] == [out.shape for out in outputs]
        assert symbol.infer_storage_type(shapes=shapes)[1] == [out.stype for out in outputs]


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
