import functools
import runpy
from pathlib import Path

import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_reference.py"))
page = functools.cache(TOOL["render"])


def test_the_page_is_fresh():
    assert TOOL["PAGE"].read_text(encoding="utf-8") == page(), "run `python tools/operator_reference.py`"


@pytest.mark.parametrize(
    ("name", "text"),
    [("abs", "(csr) → csr"), ("max", "host for (csr)"), ("CTCLoss", "host"), ("cos", "|  | CPU, GPU |")],
)
def test_known_rows(name, text):
    assert text in next(row for row in page().splitlines() if row.startswith(f"| `{name}`"))
