"""What `nbtensor-bench check` does with no GPU. `tests/cuda/check_command.py` runs it on one."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd
from nbtensor_bench.check import _difference
from nbtensor_bench.cli import main
from nbtensor_ops.cuda.runtime import backend


def test_with_no_gpu_it_says_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(backend, "survey", lambda: (0, "no NVIDIA driver is installed"))
    monkeypatch.setattr(mx.core.context, "_gpu_backends", {})
    assert main(["check", "--device", "gpu"]) == 1
    out, error = capsys.readouterr()
    assert out == "" and "cannot use gpu(0): no NVIDIA driver is installed" in error


def test_a_word_that_names_no_check_is_refused(capsys):
    assert main(["check", "dot", "sofmax"]) == 1
    assert "no check has 'sofmax' in its name" in capsys.readouterr().err


@pytest.mark.parametrize(
    "found,dtype,complaint",
    [
        ([1000.01, 0.01], "float32", None),
        ([1000, 0.5], "float32", "differs in 1 of 2 elements, by up to 0.5 where 0.1 is allowed"),
        ([1000, np.inf], "float32", "by up to inf"),
        ([1001, 0], "int64", "by up to 1 where 0 is allowed"),
        ([[1000, 0]], "float32", "is default float32 (1, 2), and on the CPU default float32 (2,)"),
    ],
)
def test_rounding_passes_and_nothing_else(found, dtype, complaint):
    difference = _difference(nd.array(found, dtype=dtype), nd.array([1000, 0], dtype=dtype))
    assert complaint in difference if complaint else difference is None


def test_a_stored_row_of_zeros_is_a_difference():
    found, expected = (nd.sparse.row_sparse_array(([[0]], [row]), shape=(2, 1)) for row in range(2))
    assert "other indices" in _difference(found, expected)
