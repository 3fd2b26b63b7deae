"""What the compiler makes of every kernel, for each dtype that it serves, on sm_80 and sm_90."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nbtensor_ops.cuda.kernel import KERNELS

pytestmark = pytest.mark.slow

SPARSE = ("along", "grouping", "indexing", "patterns", "products", "updates")
MISTAKE = "widening-float32"
# NVIDIA's float32 sine, cosine and tangent reduce a huge argument with these, on a path of its own.
RANGE_REDUCTION = ["cvt.rn.f32.f64", "cvt.rn.f64.s64", "mul.f64"]
TRIGONOMETRIC = ("-sin", "-cos", "-tan", "-normal")


def printed_by(script):
    command = [sys.executable, str(Path(__file__).with_name(script))]
    result = subprocess.run(command, env={**os.environ, "NUMBA_ENABLE_CUDASIM": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return [*map(json.loads, result.stdout.splitlines())]


@pytest.fixture(scope="module")
def compiled():
    return {facts["name"]: facts for facts in printed_by("compile_kernels.py")}


def test_every_variant_gives_two_cubins_under_a_name_of_its_own(compiled):
    assert len(compiled) == sum(len(kernel.served) for kernel in KERNELS) + 1
    assert [name for name, facts in compiled.items() if facts["is_elf"] != [True, True]] == []


def test_sparse_kernels_keep_everything_in_registers(compiled):
    sparse = {name: facts["spilled"] + facts["stack"] for name, facts in compiled.items() if name.startswith(SPARSE)}
    assert {name.partition("-")[0] for name in sparse} == set(SPARSE)
    assert {name: sizes for name, sizes in sparse.items() if any(sizes)} == {}


def test_transposes_keep_their_tiles_out_of_local_memory(compiled):
    tiled = [facts for name, facts in compiled.items() if name.startswith("strided-copy_tiles")]
    assert {size for facts in tiled for size in facts["spilled"] + facts["stack"]} == {0}


def test_only_float64_kernels_have_float64_instructions(compiled):
    widened = [
        name.partition("-")[2]
        for name, facts in compiled.items()
        if facts["float64"]
        and "float64" not in name
        and not (name.endswith(TRIGONOMETRIC) and facts["float64"] == RANGE_REDUCTION)
    ]
    assert widened == [MISTAKE]


def test_packs_move_in_vector_instructions(compiled):
    packed = {name: facts["vector_access"] for name, facts in compiled.items() if facts["has_packs"]}
    assert packed
    assert [name for name, is_vector in packed.items() if not is_vector] == []


def test_launches_pass_the_parameters_that_kernels_declare(compiled):
    assert [name for name, facts in compiled.items() if facts["declared"] != facts["passed"]] == []


def test_steps_of_real_sizes_have_few_kernels_that_keep_everything_in_registers():
    *sparse, other = steps = printed_by("compile_steps.py")
    assert len(sparse) == 4
    for step in sparse:
        assert len(step["kernels"]) == step["launches"] <= 10, step["explanation"]
        assert [facts["name"] for facts in step["kernels"] if facts["float64"]] == []
    assert other["kernels"]
    for facts in [facts for step in steps for facts in step["kernels"]]:
        assert facts["is_elf"] == [True, True]
        assert facts["spilled"] + facts["stack"] == [0] * 4, facts["name"]
        assert facts["declared"] == facts["passed"]
