"""The manual shows the real layout, and the rules that give each job one owner hold."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def test_the_manual_shows_the_layers_that_are_checked():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = [contract["layers"] for contract in contracts if contract.get("containers") == ["nbtensor"]]
    shown = re.findall(r"^  (\S+(?: \S+)*)", PAGE.partition("```text")[2].partition("```")[0], re.MULTILINE)
    assert [line.replace("/", "").split() for line in shown] == [layer.split(" | ") for layer in layers]


def test_the_manual_names_every_family_of_operators():
    (row,) = re.findall(r"^\| `operators/` \|(.*)", PAGE, re.MULTILINE)
    folders = {path.parent.name for path in ROOT.glob("nbtensor/operators/*/__init__.py")}
    assert set(re.findall(r"`(\w+)/`", row)) == folders


def test_only_the_core_touches_write_stamps():
    sources = [path.relative_to(ROOT) for path in ROOT.glob("nbtensor/**/*.py") if "._stamp" in path.read_text()]
    assert {path.parts[1] for path in sources} == {"core"}


@pytest.mark.slow
def test_mypy_checks_calls_of_the_backend(tmp_path):
    lines = [
        "from nbtensor.core.plan import Plan",
        "from nbtensor_ops.backend import Buffer",
        "def kernel(plan: Plan, x: Buffer) -> None:",
        "    plan.backend.gather_rows(x, x)",
        "    plan.backend.gather_row(x, x)",
        "    plan.backend.gather_rows(x)",
        "    x.sum()",
    ]
    (tmp_path / "misuse.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", str(tmp_path / "misuse.py")]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    assert re.findall(r"misuse.py:(\d+): error", report) == ["5", "6", "7"], report
