"""Launches that depend on a flag which an earlier launch has written."""

import types
from typing import Any

from nbtensor_ops.kernel import INT64, Launch, index_kernel
from nbtensor_ops.language import Ids, IdsOut
from nbtensor_ops.routines import AT_ONCE, Stage


@index_kernel
def _range_if(lo: int, hi: int, flag: Ids, wanted: int, size: int, out: IdsOut) -> None:
    out[0] = size if (flag[0] != 0) == wanted else 0


def stage_if(on: Stage, flag: Any, wanted: bool) -> Stage | None:
    """The stage for launches that run only if the int64 `flag` is true, or only if it is false. None: skip them.

    A recording takes them all, and a replay gives them an empty range.
    """
    if on is AT_ONCE:
        return on if bool(flag[0]) == wanted else None

    def launch(kernel: Launch, size: int, grain: int, *arguments: Any) -> None:
        own = on.temporary((1,), INT64)
        on.launch(_range_if[INT64], 1, 0, flag, wanted, size, own)
        on.launch(kernel, own.cell(0), grain, *arguments)
        on.release(own)

    return types.SimpleNamespace(launch=launch, temporary=on.temporary, release=on.release)
