"""`nbtensor train` under a real mpiexec."""

import json
from pathlib import Path

import numpy as np
import pytest

from kvstore.test_distributed import launch  # noqa: F401
from table_files import likes, purchases, write

pytestmark = pytest.mark.slow

MAIN = "import sys; from nbtensor.cli.main import main; {}; sys.exit(main())"
SAVE_OFTEN_THEN_FAIL = (
    "from nbtensor.models import resuming, fitting; resuming.SECONDS_BETWEEN_SAVES = 0; "
    "fitting.Fitting.test_scores = lambda *_: sys.exit(3)"
)


@pytest.fixture
def on_two(launch):  # noqa: F811
    def run(*arguments, setup="pass", **options):
        return launch(2, "-c", MAIN.format(setup), "train", "--save", "model", *arguments, **options)

    return run


def test_two_ranks_reach_the_score_of_one_process(command, on_two):
    rows = purchases(2000)
    rows = [
        rows[0],
        *sorted(rows[1:], key=str),
        ["yes", "Oslo", 1, "old"],
    ]  # only the last rank sees that text, or that town
    arguments = write(Path("a.csv"), rows), "--test", write(Path("b.csv"), purchases(1000, 1)), "--model", "fm"
    alone, chances = command.train(*arguments), command.chances("b.csv")
    assert json.loads(on_two(*arguments, "--json").stdout) == pytest.approx(alone, abs=0.015) and alone["auc"] > 0.85
    assert np.abs(np.subtract(command.chances("b.csv"), chances)).mean() < 0.06


def test_two_ranks_rank_items_and_resume(command, on_two):
    arguments = write(Path("a.csv"), likes(60)), "--task", "ranking", "--epochs", 15, "--rank", 4, "--hold-out", 0
    on_two(*arguments, setup=SAVE_OFTEN_THEN_FAIL, must_pass=False)
    assert on_two(*arguments).stdout.count("resuming") == 1
    got = command.columns("recommend", "model", "--all", "-k", 3)
    assert sum(int(user[1:]) % 2 == int(item) % 2 for user, item in zip(got["user"], got["item"], strict=True)) > 160


def test_a_bad_line_on_one_rank_ends_both(command, on_two):
    Path("rows").write_text("1 1:1\n0 2:1\n" * 50 + "1 x\n")
    failure = on_two("rows", must_pass=False).stderr
    assert "rows, line 101" in failure and "Traceback" not in failure and not Path("model").exists()
