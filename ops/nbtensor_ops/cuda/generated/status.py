"""Learning of a bad id long after the kernel that met it, so that the host waits once for many checks."""

import threading
from collections.abc import Callable
from typing import Any

from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import Device
from nbtensor_ops.cuda.workspace import workspace


class Checks:
    """The checks of some replays on `device`.

    A kernel that meets a bad id sets `cell` and goes on with a harmless position. Lasting writes are skipped if it is
    set. `pending` has, for each replay that may have failed, a function that raises the reason if it has.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.cell: Buffer = device.run(lambda: workspace().clear_cell())
        self.pending: list[Callable[[], object]] = []

    def putting_off(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function`, whose replays leave their checks to this. An error of theirs comes before a later one."""
        outer, joined.checks = joined.checks, self
        try:
            return function(*arguments)
        except Exception:
            joined.checks = outer
            self.settle()
            raise
        finally:
            joined.checks = outer

    def settle(self) -> None:
        """Wait if anything may have failed, and raise the error of the first replay that has. Call it once."""
        pending, self.pending = self.pending, []
        if pending and self.device.run(self.device.download, self.cell)[0]:
            for explain in pending:
                explain()
            raise SystemError("a kernel refused ids that its operator accepts")
        self.device.run(workspace).clear_cells.append(self.cell)


class _Joined(threading.local):
    checks: Checks | None = None


# The checks that this thread's replays join. With none, each replay waits for its own.
joined = _Joined()
