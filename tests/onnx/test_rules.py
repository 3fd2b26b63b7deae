"""Every rule against ONNX Runtime, on the table of operator cases."""

import re

import numpy as np
import pytest

from nbtensor import MXNetError, nd
from nbtensor.gluon.nesting import flatten
from nbtensor.onnx.rules import RULES
from nbtensor.onnx.tracing import listing_of
from onnx_files import Calling, Exported
from operator_table import all_cases, sparse_variants

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be free")

WITHOUT_RULE = {
    # They draw random numbers.
    *("_random_uniform", "_random_normal", "_random_exponential", "_random_gamma", "_random_poisson"),
    *("_random_negative_binomial", "_random_generalized_negative_binomial", "_random_randint"),
    *("_sample_uniform", "_sample_normal", "_sample_exponential", "_sample_gamma", "_sample_poisson"),
    *("_sample_negative_binomial", "_sample_generalized_negative_binomial", "_sample_negatives"),
    *("_draw_categories", "_permutation"),
    # They serve training.
    *("sgd_update", "sgd_mom_update", "nag_mom_update", "adam_update", "ftrl_update", "rmsprop_update"),
    *("rmspropalex_update", "_adadelta_update", "_sparse_adagrad_update", "_contrib_group_adagrad_update"),
    "_ctc_lattice",
    # ONNX has no factorizations, and its operators for detectors have other rules.
    *("_cholesky", "_substitute", "_invert", "_symmetric_eigen", "_lq", "_surviving_boxes", "_sum_cells"),
    # It runs Python.
    "Custom",
}
# These cut or place along the first axis by no simple formula, or have a lower rank for a batch of 1.
WITHOUT_FREE_BATCH = {"diag_(2,)_-2", "diag_(1,)_1", "squeeze"}
WITHOUT_FREE_BATCH_IF_CSR = {
    *("slice_begin=(1,)_end=(4,)", "slice_begin=(0,1)_end=(5,4)_step=(2,2)"),
    "slice_begin=(None,)_end=(None,)_step=(-2,)",
}
# Only layers apply these. test_tables.py runs their rules.
ONLY_IN_LAYERS = {"HashEmbedding", "_read_ahead"}


def call_of(case, fixed_shapes=None):
    """A case without inputs gets one that it ignores."""

    def call(*inputs):
        assert fixed_shapes in (None, [x.shape for x in inputs])
        return case.call(nd, *inputs[: len(case.inputs)])

    return call


def arrays_of(case, dtype="float32", stypes=None):
    return tuple(case.arrays(dtype, stypes) or [nd.zeros(1)])


def operators_in(case, arrays):
    steps = listing_of(Calling(call_of(case)), flatten((arrays, {}), []), [x._spec for x in arrays]).steps
    return {step.name for step in steps} - {"an input", "an array"}


def resized(x, shape, sizes):
    """`x` with its slices repeated along the free axes."""
    values = x.asnumpy()
    for axis, name in enumerate(shape):
        values = values.take(np.arange(sizes[name]), axis, mode="wrap") if name in sizes else values
    return nd.array(values, dtype=x.dtype).tostype(x.stype)


def check_at_own_sizes(case, arrays, folder):
    file = Exported(call_of(case, [x.shape for x in arrays]), arrays, folder)
    file.check(*arrays, tolerance=2e-5 * case.tolerance)


def check_at_any_size(case, arrays, folder):
    call = call_of(case)
    if lacking := operators_in(case, arrays) - RULES.keys():
        names = "|".join("custom operator '" if name == "Custom" else re.escape(name) for name in lacking)
        with pytest.raises(MXNetError, match=names):
            Exported(call, arrays, folder)
        return
    if case.name in WITHOUT_FREE_BATCH | (WITHOUT_FREE_BATCH_IF_CSR if arrays[0].stype == "csr" else set()):
        with pytest.raises(MXNetError, match="with a free batch size"):
            Exported(call, arrays, folder)
        return check_at_own_sizes(case, arrays, folder)
    file = Exported(call, arrays, folder)
    file.check(*arrays, tolerance=2e-5 * case.tolerance)
    ports, shapes = iter(file.shapes), []
    for x in arrays:  # a CSR matrix has three ports, of which the last tells its height
        shapes.append([next(ports) for _ in range(3 if x.stype == "csr" else 1)][-1])
    names = sorted({size for shape in shapes for size in shape if isinstance(size, str)})
    for sizes in [dict.fromkeys(names, 1), dict.fromkeys(names, 11), *[{name: 13} for name in names]]:
        others = [resized(x, shape, sizes) for x, shape in zip(arrays, shapes, strict=True)]
        try:
            call(*others)
        except (MXNetError, ValueError):
            continue
        file.check(*others, tolerance=2e-5 * case.tolerance)


@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_case(case, tmp_path):
    check_at_any_size(case, arrays_of(case), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case, stypes", [variant[:2] for variant in sparse_variants()], ids=str)
def test_sparse_case(case, stypes, tmp_path):
    check_at_any_size(case, arrays_of(case, "float32", stypes), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float16", "int32", "uint8"])
def test_every_case_in_other_dtypes(dtype, tmp_path):
    checked = 0
    for case in all_cases():
        try:
            call_of(case)(*(arrays := arrays_of(case, dtype)))
        except (MXNetError, ValueError):  # the operator does not take the dtype, or these numbers in it
            continue
        if operators_in(case, arrays) <= RULES.keys():
            check_at_own_sizes(case, arrays, tmp_path)
            checked += 1
    assert checked > 20


def test_each_rule_has_a_case_and_the_list_of_the_others_is_true():
    variants = [(case, None) for case in all_cases()] + [variant[:2] for variant in sparse_variants()]
    reached = set().union(*[operators_in(case, arrays_of(case, "float32", stypes)) for case, stypes in variants])
    assert RULES.keys() - reached == ONLY_IN_LAYERS
    assert reached - RULES.keys() >= WITHOUT_RULE
