"""Each example learns its generated data, and reads files in the format that it documents."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nbtensor as mx

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    command = [sys.executable, "-W", "error::UserWarning", EXAMPLES / f"{name}.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def score(name, *arguments):
    """The number that ends an example's output."""
    result = run(name, *arguments)
    assert result.returncode == 0, result.stderr
    return float(result.stdout.split()[-1])


def test_factorization_machine_learns_what_no_linear_model_can():
    assert score("factorization_machine") > 0.95


def test_matrix_factorization_beats_biases_alone():
    assert score("matrix_factorization") < 0.7  # biases alone leave about 1.4


def test_matrix_factorization_reads_a_file(tmp_path):
    lines = [f"u{user}::{item:07}::{user % 3 + item % 5}::0\n" for user in range(41) for item in range(31)]
    (tmp_path / "ratings.gz").write_bytes(gzip.compress("".join(lines).encode()))
    assert score("matrix_factorization", tmp_path / "ratings.gz") < 0.3


def test_two_towers_retrieve_held_out_items_from_a_file(tmp_path):
    """Each of 40 users rates all 21 items of one of eight genres, in an order of their own."""
    rng = np.random.RandomState(0)
    lines = [f"{user},{1000 * (user % 8) + item},4.5,0\n" for user in range(40) for item in rng.permutation(21)]
    (tmp_path / "ratings.gz").write_bytes(
        gzip.compress("".join(["userId,movieId,rating,timestamp\n", *lines]).encode())
    )
    assert score("two_tower", tmp_path / "ratings.gz") > 0.9  # chance is 0.07


def test_two_towers_learn_generated_data():
    assert score("two_tower", "--validate") > 0.15  # chance is 0.04, and the truth gives 0.28


def test_graph_convolution_learns():
    assert score("graph_convolution", "--seeds", 1) > 0.85  # chance is 0.25


def test_graph_attention_learns():
    assert score("graph_attention", "--seeds", 1, "--epochs", 100) > 0.7  # chance is 0.25


def test_language_model_learns_to_spell():
    assert score("language_model", "--hidden", 32, "--epochs", 2) < 1.3  # letter frequencies give about 2.7


def test_inference_on_a_generated_checkpoint():
    assert re.search(r"shape \(1, 4, 22, 22\), mean 0\.2500", run("checkpoint_inference").stdout)


@pytest.mark.parametrize(("factor", "status"), [(2, 0), (3, 1)])
def test_inference_compares_with_the_expected_outputs(tmp_path, factor, status):
    symbol = mx.sym.broadcast_mul(mx.sym.var("data"), mx.sym.var("scale", shape=(1,)), name="scaled")
    mx.model.save_checkpoint(tmp_path / "net", 0, symbol, {"scale": mx.nd.array([2])}, {})
    output = factor * np.random.RandomState(1).uniform(0, 1, (2, 3))
    np.savez(tmp_path / "z.npz", seed=1, low=0, high=1, shape=(2, 3), output_names=["scaled_output"], output0=output)
    result = run("checkpoint_inference", tmp_path / "net", "--expected", tmp_path / "z.npz")
    assert "largest difference" in result.stdout, result.stderr
    assert result.returncode == status
