import numpy as np
import pytest
from scipy import sparse, special

from nbtensor_bench.report import signatures_agree
from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.operator_steps import prepare, signature
from nbtensor_bench.suite.sweep import lines

SIZE = 0.004


def signatures(line, library="nbtensor", dtype="float32"):
    return prepare(line, library, Data(SIZE, dtype), "cpu")[1]


@pytest.mark.slow
@pytest.mark.parametrize("line", lines([]))
def test_each_line_computes_the_same_in_both_dtypes(line):
    single = signatures(line)
    assert single[0][0] > 0 and signatures_agree(single, signatures(line, dtype="float64"))


@pytest.mark.parametrize("line", [line for line, peer in lines([]).items() if peer == "scipy"])
def test_csr_lines_agree_with_scipy(line):
    assert signatures_agree(signatures(line), signatures(line, "scipy"))


def test_a_line_gives_its_output_and_its_backward_line_the_gradient():
    data = Data(SIZE, "float32")
    x, head = (data.normal(data.count(1500), 900) for _ in range(2))
    assert signatures_agree(signatures("erf"), [signature(special.erf(x))])
    assert signatures_agree(signatures("erf +backward"), [signature(head * 2 / np.pi**0.5 * np.exp(-x * x))])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_size_and_dtype_reach_the_inputs(dtype):
    result = prepare("subtract", "nbtensor", Data(0.01, dtype), "cpu")[0]()
    assert result.shape == (15, 900) and result.dtype == np.dtype(dtype)


def test_signatures_allow_rounding_but_no_wrong_or_misplaced_value():
    x = np.random.default_rng(0).normal(size=(300, 300))
    wrong, diverged = x.copy(), x.copy()
    wrong[7, 7], diverged[7, 7] = wrong[7, 7] + 1, np.nan
    for same in (x.astype("float32"), sparse.csr_matrix(x)):
        assert signatures_agree([signature(x)], [signature(same)])
    for different in (wrong, diverged, x.T, -x, x * 1.01):
        assert not signatures_agree([signature(x)], [signature(different)])
    assert not signatures_agree([signature(x)], [signature(x)] * 2)


def test_random_results_are_compared_by_their_moments():
    first, second = np.random.default_rng(0).normal(size=(2, 100_000))
    assert signatures_agree([signature(first, True)], [signature(second, True)])
    assert not signatures_agree([signature(first, True)], [signature(1.1 * second, True)])
