"""Each way of installing, in a fresh environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from nbtensor_ops import targets

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
OLDEST = targets.known()[-1]
USE_EVERY_DEPENDENCY = [
    "tests/ndarray/test_interchange.py",
    "tests/operators/lookup/test_csr.py",
    "tests/io/test_charsets.py",
    "tests/bench/test_train.py",
    "tests/profiler/test_profiler.py",
    "tests/ops/test_targets.py",
]


def run(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that git does not ignore, committed to a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", "-A", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=repository)
    return next(folder.glob("*.tar.gz"))


def install(source, folder, **environment):
    run(sys.executable, "-m", "venv", folder / "env", cwd=folder)
    return run(folder / "env/bin/pip", "install", "-v", "--no-compile", source, cwd=folder, **environment)


def train(folder, **environment):
    """Run the main job, and return how its kernels were found."""
    lines = run(folder / "env/bin/nbtensor-bench", "train", cwd=folder, **environment).splitlines()
    assert any("accuracy" in line for line in lines)
    script = "import nbtensor; assert 'site-packages' in nbtensor.__file__; print(*nbtensor.runtime.kernel_info())"
    return run(folder / "env/bin/python", "-c", script, cwd=folder, **environment).split()


def audited(wheel, folder):
    """The wheel with a tag that says which glibc it needs."""
    run(sys.executable, "-m", "venv", folder / "tools", cwd=folder)
    run(folder / "tools/bin/pip", "install", "--no-compile", "auditwheel", "patchelf", cwd=folder)
    run("auditwheel", "repair", wheel, cwd=folder, PATH=f"{folder / 'tools/bin'}:{os.environ['PATH']}")
    (repaired,) = (folder / "wheelhouse").glob("*.whl")
    return repaired


def test_a_wheel_for_distribution_serves_this_cpu_and_an_older_one(sdist, tmp_path):
    chosen = ",".join({targets.supported()[0], OLDEST})
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-cache-dir",
        sdist,
        cwd=tmp_path,
        NBTENSOR_TARGETS=chosen,
    )
    wheel = audited(*tmp_path.glob("*.whl"), tmp_path)
    assert re.search(r"-cp311-abi3-.*manylinux_2_\d+_", wheel.name)
    assert sum(name.endswith("/py.typed") for name in zipfile.ZipFile(wheel).namelist()) == 3
    install(f"{wheel}[tables]", tmp_path, CC="absent-compiler")
    command, clicks = tmp_path / "env/bin/nbtensor", shutil.copy(ROOT / "examples/clicks.csv", tmp_path)
    assert "AUC" in run(command, "train", clicks, "--save", "model", cwd=tmp_path)
    assert run(command, "predict", "model", clicks, cwd=tmp_path).count("\nyes,0.") > 200
    assert train(tmp_path) == [targets.supported()[0], "True", "True"]
    assert train(tmp_path, NBTENSOR_MAX_TARGET=OLDEST) == [OLDEST, "True", "True"]


def test_from_a_git_url(repository, tmp_path):
    install(f"git+{repository.as_uri()}", tmp_path)
    command = [tmp_path / "env/bin/nbtensor", "train", ROOT / "examples/clicks.csv"]
    assert "pip install pyarrow" in subprocess.run(command, capture_output=True, text=True).stderr
    assert train(tmp_path)[1:] == ["True", "True"]


def test_from_the_sdist_with_no_c_compiler(sdist, tmp_path):
    assert "No working C compiler" in install(sdist, tmp_path, CC="absent-compiler", PIP_NO_CACHE_DIR="1")
    assert train(tmp_path, NBTENSOR_CACHE_DIR=str(tmp_path / "kernels"))[1:] == ["False", "False"]


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the lowest SciPy has no wheel for this Python")
def test_the_lowest_versions_of_the_dependencies(tmp_path):
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [requirement.partition(",")[0].replace(">=", "==") for requirement in required]
    assert all("==" in requirement for requirement in lowest)
    run(sys.executable, "-m", "venv", tmp_path / "env", cwd=tmp_path)
    run(tmp_path / "env/bin/pip", "install", "--no-compile", *lowest, "pytest", "hypothesis", cwd=tmp_path)
    run(
        *(tmp_path / "env/bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider", *USE_EVERY_DEPENDENCY),
        cwd=ROOT,
        PYTHONPATH=os.pathsep.join(str(ROOT / folder) for folder in (".", "ops", "bench")),
        NBTENSOR_CACHE_DIR=str(tmp_path / "kernels"),  # empty, so that this Numba compiles some kernels
    )
