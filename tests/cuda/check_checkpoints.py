"""A Trainer's checkpoints of arrays on the GPU, which also move to and from the CPU."""

import pytest

import nbtensor as mx
from checkpoint_runs import Run, assert_holds, bytes_saved

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_checkpoints_are_incremental_and_move_between_devices(tmp_path, stype):
    run, on_cpu, twin = (Run("adagrad", (600, 8), ctx, stype=stype) for ctx in (mx.gpu(), mx.cpu(), mx.gpu()))
    full = bytes_saved(run.step(2), tmp_path)
    assert bytes_saved(run.step(2, 1), tmp_path) < full / 10
    assert_holds(tmp_path, run, on_cpu)
    on_cpu.step(2, 2).save(tmp_path)
    assert_holds(tmp_path, on_cpu, twin)
    assert twin.trainer._updater.states[0].ctx == mx.gpu()
