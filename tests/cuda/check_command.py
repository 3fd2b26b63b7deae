"""`nbtensor-bench check` passes on a sound device, and names what is wrong with one that is not."""

import re

import pytest

from nbtensor_bench.check_cases import CASES
from nbtensor_bench.cli import main
from nbtensor_ops.cuda.kernel import _Launch
from nbtensor_ops.cuda.memory import fill
from nbtensor_ops.cuda.runtime.backend import is_simulated

pytestmark = pytest.mark.usefixtures("gpu")


def inject(monkeypatch, name, fault):
    """Call `fault` with the last buffer written by each kernel whose name matches `name`."""
    call = _Launch.__call__

    def faulty(launch, *arguments):
        call(launch, *arguments)
        if arguments[0] and re.search(name, launch.variant.name):
            fault([x for x, kind in zip(arguments, launch.variant.parameters, strict=True) if kind.writes][-1])

    monkeypatch.setattr(_Launch, "__call__", faulty)


def test_every_check_passes_and_the_report_says_where(capsys):
    status, report = main(["check", "--device", "gpu"]), capsys.readouterr().out
    assert status == 0, report
    assert f"{len(CASES)} of {len(CASES)} checks agree" in report and re.search(r"nbtensor +\d", report)
    assert ("simulator, which is not a GPU" in report) == ("No GPU was checked" in report) == is_simulated()


@pytest.mark.parametrize("wrong", [5, float("nan")])
def test_one_wrong_element_is_reported(monkeypatch, capsys, wrong):
    inject(monkeypatch, "^softmaxes", lambda out: fill(out.reshape(-1)[1:2], wrong))
    assert main(["check", "softmax", "where"]) == 1
    report = capsys.readouterr().out
    assert re.search(
        rf"FAILED softmax: result differs in 1 of \d+ .* {wrong} against the CPU's \S+ at \(0, 1\)", report
    )
    assert "1 of 2 checks agree" in report


def test_a_compiled_step_whose_kernels_skip_a_task_is_reported(monkeypatch, capsys):
    call = _Launch.__call__

    def lossy(launch, tasks, *arguments):
        is_float = any(kind.writes and kind.dtype.kind == "f" for kind in launch.variant.parameters)
        call(launch, max(tasks - is_float, 0), *arguments)

    monkeypatch.setattr(_Launch, "__call__", lossy)
    assert main(["check", "compiled_logistic"]) == 1
    assert "FAILED compiled_logistic_regression" in capsys.readouterr().out


def test_an_error_is_reported_and_the_other_checks_still_run(monkeypatch, capsys):
    def crash(out):
        raise RuntimeError("an illegal\naddress")

    inject(monkeypatch, "^softmaxes", crash)
    assert main(["check", "softmax", "one_hot"]) == 1
    report = capsys.readouterr().out
    assert "FAILED softmax: RuntimeError on gpu(0): an illegal address" in report and "1 of 2 checks" in report
