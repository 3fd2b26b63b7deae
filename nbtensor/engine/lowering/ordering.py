"""Moving each large reduction, such as a bias's gradient, to where its input has just been computed."""

from collections.abc import Sequence

from nbtensor.core.graph import Entry
from nbtensor.engine.lowering.calls import Call
from nbtensor.operators.reductions.base import Reduction

# A smaller input costs little to keep, and its reduction might have to leave a replay.
_LARGE = 32768


def with_reductions_early(calls: Sequence[Call]) -> list[Call]:
    """The input is then still in the cache, and its memory is free sooner. Nothing moves past a write."""
    groups: list[list[Call]] = [[]]
    group_of: dict[Entry, int] = {}
    last_write = 0
    for call in calls:
        if isinstance(call.op, Reduction) and call.plan.inputs[0].size >= _LARGE:
            at = max(last_write, *[group_of.get(entry, 0) for entry in call.inputs])
        else:
            at = len(groups)
            groups.append([])
            last_write = at if call.op.writes else last_write
        groups[at].append(call)
        group_of.update(dict.fromkeys(call.outputs, at))
    return [call for group in groups for call in group]
