"""The Python in the README and the manual runs, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*.md")]
MPI_PAGE, TORCH_PAGE = ROOT / "docs" / "distributed.md", ROOT / "docs" / "pytorch.md"
QUICK_PAGES = [page for page in PAGES if page not in (MPI_PAGE, TORCH_PAGE)]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """As GitHub makes them: a heading in lower case, without punctuation, and numbered if it repeats."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{slugs[:at].count(slug)}" if slug in slugs[:at] else slug for at, slug in enumerate(slugs)}


def broken_anchors(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]*)\)", prose_of(page))
    return [f"{path}#{anchor}" for path, anchor in links if anchor not in anchors_of(page.parent / (path or page.name))]


def run_code(page, folder, **environment):
    (folder / "page.py").write_text(code_of(page))
    command, environment = [sys.executable, "page.py"], os.environ | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("page", [page for page in QUICK_PAGES if code_of(page)], ids=lambda p: p.name)
def test_code_runs(page, tmp_path):
    done = run_code(page, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_distributed_code_runs_as_one_rank(tmp_path):
    pytest.importorskip("mpi4py")
    done = run_code(MPI_PAGE, tmp_path, UCX_TLS="self,sm")  # shared memory only
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("*.params"))


@pytest.mark.slow
def test_pytorch_code_runs(tmp_path):
    pytest.importorskip("torch")
    done = run_code(TORCH_PAGE, tmp_path)
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!https?:)([^)#]+)", prose_of(page)) for page in PAGES}
    assert [(page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert set(ROOT.glob("docs/*.md")) <= {ROOT / link for link in links[ROOT / "README.md"]}


def test_anchors_name_headings():
    assert [(page.name, link) for page in PAGES for link in broken_anchors(page)] == []


def test_the_anchor_check_finds_broken_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# Arrays: `nd.save`\n## Limits\n## Limits\n```sh\n# a comment\n```\n")
    working = ["#top", "other.md#arrays-ndsave", "other.md#limits", "other.md#limits-1", "https://example.org/#any"]
    broken = ["#limits", "other.md#top", "other.md#limits-2", "other.md#a-comment"]
    (tmp_path / "page.md").write_text("# Top\n" + " ".join(f"[text]({link})" for link in working + broken))
    assert broken_anchors(tmp_path / "page.md") == broken
