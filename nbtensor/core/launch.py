"""What a process can tell, without starting MPI, of the job that it was launched in and of how it is ending."""

import atexit
import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn


def launched_ranks() -> int:
    """How many processes `mpiexec` or `srun` started."""
    sizes = (os.environ.get(name, "") for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    return next((int(size) for size in sizes if size.isdecimal()), 1)


@functools.cache
def watch_exit_status() -> Callable[[], Any]:
    """A function that gives an exit handler the status of the SystemExit that ends the program, if there is one."""
    latest: list[SystemExit] = []
    monitoring: Any = getattr(sys, "monitoring", None)
    tool = monitoring and next((tool for tool in (4, 3) if monitoring.get_tool(tool) is None), None)

    def on_unwind(code: Any, offset: int, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            latest[:] = [error]

    def noting_exit(status: Any = None, /) -> NoReturn:
        latest[:] = [SystemExit(status)]
        raise latest[0]

    def exit_status() -> Any:
        outermost = latest[0].__traceback__ if latest else None
        return latest[0].code if outermost and outermost.tb_frame.f_back is None else None  # else it was caught

    if tool:
        monitoring.use_tool_id(tool, "nbtensor")
        monitoring.register_callback(tool, monitoring.events.PY_UNWIND, on_unwind)
        monitoring.set_events(tool, monitoring.events.PY_UNWIND)
    else:  # Python 3.11 shows only the calls that look `sys.exit` up from now on
        sys.exit = noting_exit
    return exit_status


def end_the_job_on_early_failure() -> None:
    """Under MPICH's mpiexec, have a rank that fails before it starts MPI die of a signal.

    mpiexec overlooks a plain exit of such a rank, and the others would wait for it forever.
    """
    if "PMI_SIZE" not in os.environ or launched_ranks() == 1:
        return
    process, exit_status, show_error = os.getpid(), watch_exit_status(), sys.excepthook
    uncaught: list[type] = []

    def on_error(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        uncaught.append(kind)
        show_error(kind, error, traceback)

    def on_exit() -> None:
        has_failed = bool(uncaught) or exit_status() not in (None, 0)
        if has_failed and os.getpid() == process and "mpi4py.MPI" not in sys.modules:
            sys.stdout.flush()
            sys.stderr.flush()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(process, signal.SIGTERM)

    sys.excepthook = on_error
    atexit.register(on_exit)
