"""What a process can tell, without starting MPI, of the job that it was launched in and of how it is ending."""

import atexit
import functools
import opcode
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn


def launched_ranks() -> int:
    """How many processes `mpiexec` or `srun` started."""
    sizes = (os.environ.get(name, "") for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    return next((int(size) for size in sizes if size.isdecimal()), 1)


@functools.cache
def watch_exit_status() -> Callable[[], Any]:
    """A function that gives an exit handler the status of the SystemExit that ends the program, if there is one."""
    latest: list[Any] = [None]
    outermost = sys._current_frames()[threading.main_thread().ident or 0]
    while outermost.f_back is not None:
        outermost = outermost.f_back
    monitoring: Any = getattr(sys, "monitoring", None)
    tool = monitoring and next((tool for tool in (4, 3) if monitoring.get_tool(tool) is None), None)

    def on_unwind(code: Any, offset: int, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            latest[0] = error.code

    def noting_exit(status: Any = None, /) -> NoReturn:
        latest[0] = status
        raise SystemExit(status)

    def exit_status() -> Any:
        has_returned = opcode.opname[outermost.f_code.co_code[outermost.f_lasti]].startswith("RETURN")
        return None if has_returned else latest[0]  # a program that ran to its end caught any SystemExit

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
