"""Saving and restoring optimizer state."""

import json
import pickle
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd

OPTIONS = {"sgd": {"momentum": 0.9}, "lbsgd": {"batch_scale": 2}}
NAMES = ["sgd", "adam", "groupadagrad", "rmsprop", "ftrl", "nadam", "dcasgd", "lbsgd"]


def updater(name="adam", **options):
    return mx.optimizer.get_updater(mx.optimizer.create(name, **OPTIONS.get(name, {}), **options))


def scheduled(name):
    return updater(name, learning_rate=0.3, lr_scheduler=mx.lr_scheduler.FactorScheduler(2, 0.5))


def train(step, weights, seeds):
    for seed in seeds:
        grad = np.random.RandomState(seed).randn(4, 2) * (np.arange(4) != seed % 4)[:, None]
        for index, weight in weights.items():
            step(index, nd.array(grad).tostype("row_sparse"), weight)
    return np.stack([weight.asnumpy() for weight in weights.values()])


@pytest.mark.parametrize("dump_optimizer", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_resuming_equals_going_on(name, dump_optimizer):
    part = nd.array([[1, 0], [0, 0], [2, 3], [0, 0]])
    weights = {0: nd.ones((4, 2)), "0": part.tostype("row_sparse")}
    if name != "groupadagrad":
        weights["matrix"] = part.tostype("csr")
    first = scheduled(name)
    train(first, weights, range(3))
    second, copies = updater(name) if dump_optimizer else scheduled(name), {k: w.copy() for k, w in weights.items()}
    second.set_states(first.get_states(dump_optimizer))
    np.testing.assert_array_equal(train(second, copies, range(3, 7)), train(first, weights, range(3, 7)))


def test_the_documented_layout_loads():
    def mapping(items):
        return {"dict": [list(item) for item in items.items()]}

    tree = {"optimizer": "SGD", "num_update": 7, "counts": mapping({0: 7}), "progress": mapping({})}
    tree["layouts"] = mapping({0: {"tuple": [{"tuple": [2]}, "float32"]}})
    tree["states"] = mapping({0: {"array": ["default", "float32", [2], None]}})
    header, values = json.dumps(mapping(tree)).encode(), struct.pack("<2f", 10, 20)
    prefix = b"NBTSTATE" + struct.pack("<IIQ", 1, zlib.crc32(header), len(header))
    step, weight = updater("sgd"), nd.zeros(2)
    step.set_states(prefix + header + values + struct.pack("<I", zlib.crc32(values)))
    step(0, nd.zeros(2), weight)
    assert weight.asnumpy().tolist() == [9, 18] and step.optimizer.num_update == 8


def test_any_damage_is_refused_and_changes_nothing():
    source, target = updater(), updater()
    train(source, {0: nd.ones((4, 2))}, range(2))
    train(target, {0: nd.ones((4, 2))}, [5])
    good, before = source.get_states(), target.get_states()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for damaged in (*flipped, *[good[:length] for length in range(len(good))], good + b"\0"):
        with pytest.raises(ValueError, match="cannot load the states"):
            target.set_states(damaged)
    assert target.get_states() == before


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_a_pickle_is_refused_for_that_reason(protocol):
    with pytest.raises(ValueError, match="pickle"):
        updater().set_states(pickle.dumps({0: None}, protocol))


def test_state_of_another_optimizer_or_weight_is_refused():
    source, target = updater(), updater()
    train(source, {0: nd.ones((4, 2))}, [0])
    with pytest.raises(ValueError, match="state of Adam, not Ftrl"):
        updater("ftrl").set_states(source.get_states())
    target.set_states(source.get_states())
    with pytest.raises(ValueError, match=r"made for \(\(4, 2\)"):
        target(0, nd.ones(3), nd.ones(3))


def test_a_custom_scheduler_must_be_there_to_take_its_attributes():
    class Halving(mx.lr_scheduler.LRScheduler):
        def __call__(self, num_update):
            return self.base_lr / 2**num_update

    saved = updater(learning_rate=8, lr_scheduler=Halving(), begin_num_update=2).get_states(dump_optimizer=True)
    with pytest.raises(ValueError, match="Halving"):
        updater().set_states(saved)
    target = updater(lr_scheduler=Halving())
    target.set_states(saved)
    assert target.optimizer.learning_rate == 2


def test_saving_does_not_copy_a_table(tmp_path):
    store = mx.kv.create()
    store.init("table", nd.zeros((1_000_000, 4)))
    store.set_optimizer(mx.optimizer.AdaGrad())
    store.push("table", nd.sparse.row_sparse_array((np.full((1, 4), 3, "f"), [999_999]), (1_000_000, 4)))
    tracemalloc.start()
    store.save_optimizer_states(tmp_path / "states")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    restored = updater("adagrad")
    restored.set_states((tmp_path / "states").read_bytes())
    assert peak < 1_000_000 and restored.states["table"].sum().asscalar() == 36
