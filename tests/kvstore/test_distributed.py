"""The distributed kvstore under a real mpiexec, on shared memory or loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.kvstore.sharding import owners_of

JOBS = str(Path(__file__).with_name("jobs.py"))
SHARED_MEMORY = {"UCX_TLS": "self,sm"}
LOOPBACK = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
MATCHING = "gluon_matches_one_process+store_api+clipping_between_sum_and_update+module_matches_one_process"


@pytest.fixture
def launch(tmp_path):
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec.gforker", path=os.path.dirname(sys.executable))  # this one opens no port
    if mpiexec is None:
        pytest.skip("needs the mpi extra")

    def run(ranks, *arguments, transport=SHARED_MEMORY, must_pass=True):
        command = [*([mpiexec, "-n", str(ranks)] if ranks > 1 else []), sys.executable, *map(str, arguments)]
        environment = {name: value for name, value in os.environ.items() if name != "NBTENSOR_NUM_THREADS"} | transport
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
        assert (result.returncode == 0) == must_pass, result.stdout + result.stderr
        return result

    return run


@pytest.mark.parametrize("ranks", [2, 3, 4, 16])
def test_every_row_has_one_place_and_skewed_ids_are_spread(ranks):
    rows = np.arange(100_000)
    assert len(set(zip(owners_of(rows, ranks).tolist(), (rows // ranks).tolist(), strict=True))) == len(rows)
    for hot in (rows[:20_000], rows[:20_000] * ranks, rows[:20_000] << 32):
        assert np.bincount(owners_of(hot, ranks), minlength=ranks).max() < 1.15 * len(hot) / ranks


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(mx.MXNetError, match=r"pip install 'nbtensor\[mpi\]'"):
        mx.kv.create("dist_sync")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "jobs", "transport"),
    [
        (1, f"{MATCHING}+dropped_objects_are_freed", SHARED_MEMORY),
        (2, f"{MATCHING}+traffic+two_contexts_and_a_second_trainer", LOOPBACK),
        (3, f"{MATCHING}+unequal_batches", SHARED_MEMORY),
        (2, "drawn_values_are_shared_before_use+dropped_objects_are_freed", SHARED_MEMORY),
        (2, "compiled_steps_match_one_process", SHARED_MEMORY),
        (3, "small_messages+gluon_matches_one_process+store_api+unequal_batches", SHARED_MEMORY),
    ],
    ids=["no mpiexec", "2 over tcp", "3 on shared memory", "lifetimes", "compiled", "in pieces"],
)
def test_ranks_match_one_process(launch, ranks, jobs, transport):
    launch(ranks, JOBS, jobs, transport=transport)


@pytest.mark.slow
def test_hashed_tables_match_one_process(launch):
    launch(3, Path(__file__).with_name("hashed_job.py"))


@pytest.mark.slow
def test_slurm_tasks_without_a_common_mpi_are_refused(launch):
    script = "import nbtensor as mx; mx.kv.create('dist_sync')"
    refused = launch(1, "-c", script, transport=SHARED_MEMORY | {"SLURM_STEP_NUM_TASKS": "3"}, must_pass=False)
    assert "Slurm started 3 tasks" in refused.stderr and "srun --mpi=" in refused.stderr
    launch(1, "-c", script, transport=SHARED_MEMORY | {"SLURM_STEP_NUM_TASKS": "1"})


@pytest.mark.slow
def test_a_checkpoint_resumes_on_other_numbers_of_ranks(launch, tmp_path):
    launch(1, JOBS, "resume", 0, 7)
    uninterrupted = mx.nd.load(tmp_path / "7.params")
    for ranks, first, stop in ((3, 0, 3), (2, 3, 5), (1, 5, 7)):
        launch(ranks, JOBS, "resume", first, stop)
    for name, value in mx.nd.load(tmp_path / "7.params").items():
        np.testing.assert_allclose(value.asnumpy(), uninterrupted[name].asnumpy(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("api", ["gluon", "module"])
def test_no_rank_holds_the_table(launch, tmp_path, api):
    rows = 2_000_000
    launch(4, JOBS, "peak_memory", rows, api)
    peaks = [json.loads((tmp_path / f"peak-4-{rank}.json").read_text()) * 1024 for rank in range(4)]
    assert rows * 256 / 4 < min(peaks) and max(peaks) < rows * 256 * 0.7
    (saved,) = tmp_path.glob("*.params")
    assert saved.stat().st_size > rows * 256
    saved.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "message"),
    [("error", "rank 1 of 2 failed with ValueError: a bad batch"), ("exit", "exited with the status 3"), ("death", "")],
)
def test_a_failure_ends_the_job_and_keeps_the_checkpoint(launch, tmp_path, kind, message):
    result = launch(2, JOBS, "failure", kind, must_pass=False)
    assert message in result.stderr and "the job went on" not in result.stderr
    assert (tmp_path / "last.params").samefile(tmp_path / "first.params")
    assert mx.nd.load(tmp_path / "last.params")["sharded.weight"].shape == (1_000_000, 3)


@pytest.mark.slow
def test_the_bench_command_trains_across_ranks(launch, tmp_path):
    ids = np.random.RandomState(0).randint(1, 40, 1001)
    (tmp_path / "data").write_text("".join(f"{id % 2} {id}:1 50:1\n" for id in ids))
    report = launch(2, "-m", "nbtensor_bench", "train", "data", "--model", "fm", "--epochs", 3).stdout
    assert "in 2 ranks" in report and report.count("accuracy") == 1 and "accuracy             1.0000" in report
