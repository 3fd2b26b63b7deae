"""The passes that turn a Program's calls into native replays of generated and prebuilt kernels."""

import os
from collections.abc import Collection, Sequence

from nbtensor.core.errors import InvalidArgument
from nbtensor.core.graph import Entry
from nbtensor.engine.lowering import dense, movement  # noqa: F401 (they register their rules)
from nbtensor.engine.lowering.calls import Call
from nbtensor.engine.lowering.lookups import split_lookups, with_wide_lookups
from nbtensor.engine.lowering.machines import machine_of
from nbtensor.engine.lowering.ordering import with_reductions_early
from nbtensor.engine.lowering.regions import gather_regions
from nbtensor.engine.lowering.replays import join_replays
from nbtensor.engine.lowering.sparse import gather_products
from nbtensor.engine.lowering.splits import with_splits_as_slices


def generates_kernels() -> bool:
    """False if NBTENSOR_FUSION is `off`."""
    choice = os.environ.get("NBTENSOR_FUSION") or "on"
    if choice not in ("on", "off"):
        raise InvalidArgument(f"NBTENSOR_FUSION must be on or off, not {choice!r}")
    return choice == "on"


def lower(
    calls: Sequence[Call], needed: Sequence[Entry], full_tables: Collection[Entry]
) -> tuple[list[Call], dict[Entry, Entry]]:
    """Calls that give the `needed` entries, and for each entry that they leave out, an equal one if there is any."""
    calls, same = split_lookups(calls, full_tables)
    needed = [same.get(entry, entry) for entry in needed]
    calls = with_wide_lookups(calls, needed)
    if generates_kernels() and calls:
        machine = machine_of(calls[0].plan.spec.ctx)
        calls, checked = gather_products(calls, needed, full_tables)
        needed, same = [checked.get(entry, entry) for entry in needed], same | checked
        calls = machine.with_own_kernels(calls, full_tables)
        calls = gather_regions(with_splits_as_slices(calls, needed), needed)
    return join_replays(with_reductions_early(calls), needed), same
