"""Recorded launches give what direct ones do, with the launcher in C and with its portable twin."""

import numpy as np
import pytest

from nbtensor_ops import formulas, launcher, portable_replay
from nbtensor_ops.cpu.elementwise import _unary, _with_number
from nbtensor_ops.cpu.lookup.indexing import _gather_rows, _resolve_ids
from nbtensor_ops.kernel import FLOAT32, FLOAT64, INT64
from nbtensor_ops.recording import Recording


@pytest.fixture(autouse=True, params=["installed", "portable"])
def replayer(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(launcher, "replayer", portable_replay.replayer)


def test_sizes_numbers_and_buffers_are_read_at_each_replay():
    recording = Recording()
    x, factor = recording.input(0, None, None, FLOAT32), recording.input(1, "T", (2,), FLOAT64)
    first = recording.temporary(x.shape, FLOAT32)
    recording.launch(_unary[FLOAT32, formulas.square], x.size, 64, x, first)
    second = recording.temporary((x.size + 3,), FLOAT32)
    recording.launch(_with_number[FLOAT32, formulas.multiply], x.size, 64, first, factor.cell(1), False, second)
    recording.release(first)
    third, out = recording.temporary((2 * x.size,), FLOAT32), recording.output((3,), FLOAT32)
    recording.launch(_unary[FLOAT32, formulas.negative], x.size, 64, second, third.view(x.shape, x.size))
    recording.launch(_unary[FLOAT32, formulas.absolute], 3, 64, third.view((3,), 2 * x.size + -3), out)
    replay = recording.finish()
    for size in (3, 100_000, 17):
        values = np.random.default_rng(size).random(size, "f")
        (got,) = replay(values, np.array([0, size], "d"))
        np.testing.assert_array_equal(got, (values**2 * np.float32(size))[-3:])


def lookup():
    recording = Recording()
    table, ids = recording.input(0, None, (4, 2), FLOAT32), recording.input(1, None, (3,), INT64)
    positions = recording.temporary((3,), INT64)
    recording.launch(_resolve_ids[INT64, False], 3, 8, ids, 4, 0, positions, may_fail=True)
    recording.launch(_gather_rows[FLOAT32], 3, 8, table, positions, recording.input(2, None, (3, 2), FLOAT32))
    return recording.finish(lambda table, ids, out: f"failed on {ids.max()}")


def test_a_failed_launch_stops_the_replay():
    table, out = np.arange(8, dtype="f").reshape(4, 2), np.zeros((3, 2), "f")
    assert lookup()(table, np.array([0, 9, 1]), out) == "failed on 9" and not out.any()
    assert lookup()(table, np.array([0, 3, 1]), out) == () and (out == table[[0, 3, 1]]).all()


@pytest.mark.parametrize(
    "out", [np.zeros((3, 2)), np.zeros((2, 2), "f"), np.zeros((3, 4), "f")[:, ::2], np.frombuffer(bytes(24), "f"), None]
)
def test_a_buffer_that_does_not_fit_is_refused(out):
    with pytest.raises(TypeError, match="argument 2"):
        lookup()(np.zeros((4, 2), "f"), np.array([0, 1, 2]), out)
