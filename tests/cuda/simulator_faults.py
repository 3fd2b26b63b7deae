"""The simulator catches the faults that it promises to. `test_simulated.py` runs this."""

import numpy as np
import pytest

from nbtensor_ops.cuda import memory
from nbtensor_ops.cuda.kernel import Variant
from nbtensor_ops.cuda.language import Ids, IdsOut, PacksOut, block_memory, element, shuffle, sync_team, thread_index
from nbtensor_ops.cuda.runtime import simulator

INT64, FLOAT32 = np.dtype("int64"), np.dtype("float32")


def overruns(tasks: int, out: IdsOut):
    out[thread_index() - 1] = 0


def collides(tasks: int, out: IdsOut):
    out[0] = thread_index()


def reads_a_neighbour(tasks: int, out: IdsOut):
    out[thread_index()] = out[(thread_index() + 8) % 16]


def reads_beyond_its_team(tasks: int, out: IdsOut):
    out[thread_index()] = 1
    sync_team(2)
    shuffle(0, 2, 4)
    out[thread_index() + 4] = out[thread_index() ^ 2]


def writes_an_input(tasks: int, x: Ids):
    x[thread_index()] = 0


def diverges(tasks: int, out: IdsOut):
    if thread_index() % 2:
        shuffle(1, 1, 2)


def skips_a_barrier(tasks: int, out: IdsOut):
    shared = block_memory(out)
    shared[thread_index()] = 1
    out[thread_index()] = shared[thread_index() ^ 1]


def stores_packs(tasks: int, out: PacksOut):
    out[0] = element(out, 0)


@pytest.mark.parametrize(
    "function,key,grid,fault",
    [
        (overruns, INT64, (1, 4), "outside a buffer"),
        (collides, INT64, (1, 4), "different values"),
        (reads_a_neighbour, INT64, (2, 8), "written by another"),
        (reads_beyond_its_team, INT64, (1, 4), "written by another"),
        (writes_an_input, INT64, (1, 4), "wrote to an input"),
        (diverges, INT64, (1, 4), "reached a shuffle"),
        (skips_a_barrier, INT64, (1, 4), "no barrier"),
        (stores_packs, (FLOAT32, 4), (1, 4), "was passed as"),
        (overruns, INT64, (0, 4), "0 blocks"),
        (overruns, INT64, (1, 2048), "2048 threads"),
    ],
)
def test_faults_are_caught(monkeypatch, function, key, grid, fault):
    monkeypatch.setattr(simulator, "_SHUFFLE_TIMEOUT", 0.1)
    device, variant = simulator.Simulator(), Variant(function, key)
    misaligned = device.run(memory.empty, (17,), variant.dtype)[1:]
    with pytest.raises(simulator.KernelFault, match=fault):
        device.load(variant)(*grid, 1, misaligned)
