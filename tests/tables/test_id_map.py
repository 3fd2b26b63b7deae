"""The map of a hashed table, against dicts."""

from collections import Counter

import numpy as np
import pytest

from nbtensor.tables.id_index import IdIndex
from nbtensor.tables.id_map import IdMap

EDGES = [0, -1, 1, -(2**63), 2**63 - 1, 2**53, 2**53 + 1]


def keys(count):
    return np.array([*EDGES, *[(at + 1) << 32 for at in range(count - len(EDGES))]])


@pytest.mark.parametrize("seed", range(3))
def test_an_index_finds_what_a_dict_does(seed):
    rng, pool, index, model = np.random.default_rng(seed), keys(700), IdIndex(700), {}
    for _ in range(150):
        chosen = rng.choice(pool, rng.integers(0, 90), replace=False)
        entries = index.find(chosen)[0]
        old, new = entries[entries >= 0], chosen[entries < 0]
        count, numbers = min(len(old), len(new)) // 2, rng.integers(1, 99, len(new))
        for key in chosen[entries >= 0]:
            del model[key]
        model.update(zip(new, numbers, strict=True))
        index.replace(old[:count], new[:count], numbers[:count])
        index.drop(old[count:])
        index.reserve(700, index.count + len(new))
        index.append(new[count:], numbers[count:])
        found, any_absent = index.find(pool)
        assert dict(zip(pool[found >= 0], index.numbers[found[found >= 0]], strict=True)) == model
        assert (index.count, any_absent) == (len(model), True)
        assert not index.records[index.count :].any()


@pytest.mark.parametrize(("min_count", "max_rows"), [(1, None), (3, None), (1, 1), (1, 40), (2, 17), (2, 300)])
def test_admission_and_eviction_follow_their_rules(min_count, max_rows):
    rng, pool, id_map = np.random.default_rng(0), keys(600), IdMap(min_count, max_rows)
    used_at, counts = {}, Counter()
    for time in range(200):
        ids = pool[(len(pool) * rng.random(rng.integers(0, 60)) ** 2).astype(int)]
        if time % 50 == 49:
            id_map = id_map.restored(id_map.held.records, id_map.waiting.records)
        id_map.note(ids, id_map.held.find(ids)[0], lambda capacity, count: None)

        counts.update(key for key in ids if key not in used_at)
        used_at.update({key: time for key in ids if key in used_at})
        ready = {key for key in ids if counts[key] >= min_count}
        held = set(id_map.held.ids)
        admitted, evicted = held - used_at.keys(), used_at.keys() - held
        room = (max_rows or len(pool)) - sum(at == time for at in used_at.values())
        assert admitted <= ready and len(admitted) == min(len(ready), room)
        assert len(held) == min(len(used_at) + len(ready), max_rows or len(pool))
        times = [used_at.pop(key) for key in evicted]
        assert max(times, default=-1) <= min(used_at.values(), default=time) and time not in times
        for key in admitted if min_count > 1 else ready:
            del counts[key]
        used_at.update(dict.fromkeys(admitted, time))
        assert dict(zip(id_map.waiting.ids, id_map.waiting.numbers, strict=True)) == counts
