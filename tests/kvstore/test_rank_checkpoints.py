"""A Trainer's checkpoints under a real mpiexec."""

import json
from pathlib import Path

import pytest

from kvstore.test_distributed import launch  # noqa: F401

JOBS = Path(__file__).with_name("checkpoint_jobs.py")
OTHERS = [
    "what_each_rank_has_of_its_own",
    "ranks_that_were_seeded_alike_stay_alike",
    "one_rank_saves_alone_and_a_table_without_values_loads",
    "a_failed_load_fails_on_all_ranks",
]


@pytest.mark.slow
def test_a_run_goes_on_with_other_numbers_of_ranks(launch, tmp_path):  # noqa: F811
    launch(1, JOBS, 2)
    launch(3, JOBS, 4)
    launch(2, JOBS, 6, *OTHERS)
    draws = {path.name[6:]: tuple(json.loads(path.read_text())) for path in tmp_path.glob("draws-*")}
    assert draws["2-0"] == draws["4-0"] == draws["6-0"] and draws["4-1"] == draws["6-1"]  # training draws nothing
    assert len({draws["4-0"], draws["4-1"], draws["4-2"]}) == 3
