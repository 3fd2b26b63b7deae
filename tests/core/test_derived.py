"""What is kept of a parameter follows every way of changing it."""

import gc
import weakref

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd
from nbtensor.core.derived import Derivation


class Sum(Derivation):
    def __init__(self):
        self.runs = []
        super().__init__("sum", lambda a, b: self.runs.append(1) or a + b, [0, 1])


WRITES = [
    lambda x: x.__setitem__(slice(None), 5),
    lambda x: x.__setitem__(nd.array([1]), 5),
    lambda x: x[1:].__iadd__(1),
    lambda x: x.detach().__imul__(3),
    lambda x: nd.zeros(3).copyto(x),
    lambda x: nd.sgd_update(x, nd.ones(3), lr=1, out=x),
    lambda x: mx.optimizer.get_updater(mx.optimizer.Adam())(0, nd.ones(3), x),
    lambda x: mx.init.Constant(4)("weight", x),
    lambda x: np.from_dlpack(x).fill(9),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("written", [0, 1])
def test_a_value_is_kept_until_a_source_is_written(write, written):
    arrays, total = [nd.ones(3), nd.ones(3)], Sum()
    assert total.of(arrays) is total.of(arrays) is Sum().of(arrays) and len(total.runs) == 1
    write(arrays[written])
    assert total.of(arrays).tolist() == (arrays[0] + arrays[1]).tolist() != [2] * 3


@pytest.mark.parametrize("direction", ["lent", "borrowed", "zero_copy"])
def test_nothing_is_kept_of_memory_that_another_library_can_write(direction):
    outside = np.ones(3, "f")
    if direction == "lent":
        outside = np.from_dlpack(array := nd.ones(3))
    else:
        array = nd.from_dlpack(outside) if direction == "borrowed" else nd.from_numpy(outside[:])
    arrays, total = [nd.ones(3), array], Sum()
    for value in (2, 3):
        outside[:] = value
        assert total.of(arrays).tolist() == [value + 1] * 3


def test_other_arrays_get_their_own_value():
    shared, total = nd.ones(1), Sum()
    assert [total.of([shared, nd.array([i % 7])]).item() for i in range(20)] == [1 + i % 7 for i in range(20)]


def test_a_write_frees_the_value():
    arrays, total = [nd.ones(3), nd.ones(3)], Sum()
    value = weakref.ref(total.of(arrays))
    gc.collect()
    assert value() is not None
    arrays[1][:] = 0
    assert value() is None
