"""The ranks of an MPI job, and how they agree on which exchange comes next.

Ranks may be at different places in a program, for instance with unequal numbers of batches. So a rank never
starts an exchange on its own: it asks for one. In each round all ranks state what they want, and all run the most
urgent service, those that did not ask for it with nothing to give. A meeting, such as a barrier or the end of the
program, is the least urgent, so a rank that waits at one keeps serving the others.

A service lasts until every rank has dropped the object that offers it, since any of them may still ask.
"""

import atexit
import functools
import itertools
import json
import os
import socket
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import MethodType, TracebackType
from typing import Any, TypeVar, cast

import numpy as np

from nbtensor.core.errors import MXNetError
from nbtensor.core.files import FilePath, is_saving_together
from nbtensor.core.launch import launched_ranks, watch_exit_status
from nbtensor_ops import launcher
from nbtensor_ops.backend import HostArray

# From the most urgent. Reads come before a step, so that a rank sees no step that it has not yet joined.
READ, _WRITTEN, STEP, _MEETING = range(4)
# A wait spins, then yields the core between looks, and at last naps between them.
_YIELD_AFTER, _NAP_AFTER, _NAP_SECONDS = 0.0002, 0.02, 0.0005
# Before MPI 4, counts and offsets are C ints. No call is given more bytes than this.
MAX_BYTES = 1 << 30

# A service gets the asking rank's argument, or None on a rank that only serves, and the two details of the request.
Service = Callable[[Any, int, int], Any]
_Result = TypeVar("_Result")


def _import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # RuntimeError: mpi4py found no MPI library
        raise MXNetError(f"a distributed kvstore needs MPI: pip install 'nbtensor[mpi]' ({error})") from None
    return MPI


def _as_bytes(array: HostArray) -> HostArray:
    return array.reshape(-1).view(np.uint8)


def _pieces(array: HostArray) -> Iterator[HostArray]:
    """Flat views of a contiguous array, each of a size that MPI takes."""
    flat, count = array.reshape(-1), max(MAX_BYTES // array.itemsize, 1)
    return (flat[start : start + count] for start in range(0, len(flat), count))


def _split(rows: HostArray, counts: HostArray) -> list[HostArray]:
    """The bytes of the next `counts[r]` rows, for each r."""
    flat, bounds = _as_bytes(rows), [0, *(counts.cumsum() * rows[:1].nbytes).tolist()]
    return [flat[start:stop] for start, stop in itertools.pairwise(bounds)]


def _check_launch(size: int) -> None:
    """Refuse to train alone in a job of several processes."""
    if size > 1 or launched_ranks() == 1:
        return
    if "PMI_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        raise MXNetError("the launcher belongs to another MPI than the one mpi4py loaded, so the ranks cannot meet")
    raise MXNetError(
        f"Slurm started {launched_ranks()} tasks, but MPI cannot see the others, so each would train alone. Start "
        "them with srun --mpi=pmi2 or --mpi=pmix, whichever your MPI has (see srun --mpi=list), or with mpiexec. "
        "For tasks that are meant to be independent, use kvstore='local'"
    )


class World:
    """All ranks. `bytes_sent` counts what this one has addressed to the others."""

    def __init__(self) -> None:
        self._mpi = _import_mpi()
        self._comm = self._mpi.COMM_WORLD.Dup()
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self.bytes_sent = 0
        _check_launch(self.size)
        self._services: dict[int, tuple[int, Service]] = {}
        self._numbers = itertools.count()
        self._owners: dict[int, weakref.ref[object]] = {}
        # How many services this rank has ever dropped, and how many each had when they last compared them.
        self._drops, self._compared_drops = 0, [0] * self.size
        self._claim = self._add(READ, lambda path, *_: self.gather_json(path))
        self._report = self._add(_WRITTEN, lambda outcome, *_: self.gather_json(outcome))
        if self.size > 1:
            self._share_cores()
            self._watch_the_end()

    # ---- collectives, for use within a service or right after a meeting

    def _wait(self, request: Any, may_nap: bool = False) -> None:
        """MPI's own wait would keep a core from the ranks that it waits for."""
        started = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - started
            if may_nap and waited > _NAP_AFTER:
                time.sleep(_NAP_SECONDS)
            elif waited > _YIELD_AFTER:
                os.sched_yield()

    def gather(self, row: HostArray, may_nap: bool = False) -> HostArray:
        """Every rank's `row`, stacked. They have one shape."""
        rows = np.empty((self.size, *row.shape), row.dtype)
        if rows.nbytes > MAX_BYTES:
            self._exchange([_as_bytes(row)] * self.size, list(_as_bytes(rows).reshape(self.size, -1)), may_nap)
        else:
            self._wait(self._comm.Iallgather(_as_bytes(row), _as_bytes(rows)), may_nap)
        self.bytes_sent += row.nbytes * (self.size - 1)
        return rows

    def gather_rows(self, rows: HostArray, counts: HostArray) -> HostArray:
        """Every rank's `rows`, joined. Rank r has `counts[r]` of them."""
        joined = np.empty((counts.sum(), *rows.shape[1:]), rows.dtype)
        if joined.nbytes > MAX_BYTES:
            self._exchange([_as_bytes(rows)] * self.size, _split(joined, counts))
        else:
            segments = [_as_bytes(joined), (counts * joined[:1].nbytes).tolist(), self._mpi.BYTE]
            self._wait(self._comm.Iallgatherv(_as_bytes(rows), segments))
        self.bytes_sent += rows.nbytes * (self.size - 1)
        return joined

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """Every rank's `data`."""
        sizes = self.gather(np.array([len(data)]))[:, 0]
        joined = self.gather_rows(np.frombuffer(data, np.uint8), sizes)
        return [part.tobytes() for part in np.split(joined, sizes.cumsum()[:-1])]

    def gather_json(self, value: object) -> list[Any]:
        """Every rank's plain `value`."""
        return [json.loads(text) for text in self.gather_bytes(json.dumps(value).encode())]

    def exchange_counts(self, counts: HostArray) -> HostArray:
        """What each rank's `counts` has at this rank's position."""
        received = np.empty_like(counts)
        self._wait(self._comm.Ialltoall(counts, received))
        self.bytes_sent += counts.nbytes - counts.itemsize
        return received

    def exchange_rows(self, rows: HostArray, sent: HostArray, received: HostArray) -> HostArray:
        """Send the next `sent[r]` rows to each rank r, and return the `received[r]` rows from each, joined."""
        joined = np.empty((received.sum(), *rows.shape[1:]), rows.dtype)
        self._exchange(_split(rows, sent), _split(joined, received))
        self.bytes_sent += rows[:1].nbytes * (len(rows) - int(sent[self.rank]))
        return joined

    def _exchange(self, outgoing: list[HostArray], incoming: list[HostArray], may_nap: bool = False) -> None:
        """Send `outgoing[r]` to each rank r, and fill `incoming[r]` from it.

        Alltoallv would need all ranks to agree on whether anyone's part is too large. Here only each pair must.
        """
        others = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        requests = [self._comm.Irecv(piece, rank) for rank in others for piece in _pieces(incoming[rank])]
        requests += [self._comm.Isend(piece, rank) for rank in others for piece in _pieces(outgoing[rank])]
        incoming[self.rank][:] = outgoing[self.rank]
        for request in requests:
            self._wait(request, may_nap)

    def sum(self, values: HostArray) -> HostArray:
        """The sum of every rank's `values`."""
        total = np.empty(values.shape, values.dtype)
        for piece, summed in zip(_pieces(values), _pieces(total), strict=True):
            self._wait(self._comm.Iallreduce(piece, summed))
        self.bytes_sent += 2 * values.nbytes * (self.size - 1) // self.size  # the least that any algorithm sends
        return total

    def broadcast(self, values: HostArray, root: int) -> None:
        """Overwrite `values` with those of `root`."""
        for piece in _pieces(_as_bytes(values)):
            self._wait(self._comm.Ibcast(piece, root))
        self.bytes_sent += values.nbytes * (self.size - 1) if self.rank == root else 0

    # ---- rounds

    def _add(self, urgency: int, service: Service) -> int:
        number = next(self._numbers)
        self._services[number] = urgency, service
        return number

    def register(self, urgency: int, method: Service) -> int:
        """The number by which to ask for an object's `method`. Every rank registers the same ones in the same order.

        A twin that shares the object's attributes does the serving, so that we can tell when the program has dropped
        the object itself.
        """
        bound = cast(MethodType, method)
        twin = object.__new__(type(bound.__self__))
        twin.__dict__ = bound.__self__.__dict__
        number = self._add(urgency, MethodType(bound.__func__, twin))
        self._owners[number] = weakref.ref(bound.__self__, lambda _: self._note_drop(number))
        return number

    def _note_drop(self, number: int) -> None:
        self._drops += 1
        if self.size == 1:
            del self._owners[number], self._services[number]

    def _release_dropped(self) -> None:
        """End the services that no rank can ask for any more."""
        dropped = self.gather_json([number for number, owner in self._owners.items() if owner() is None])
        for number in set(dropped[0]).intersection(*dropped):
            del self._owners[number], self._services[number]

    def _serve_until(self, wish: Sequence[int]) -> list[list[int]]:
        """Run the others' services until `wish` is the most urgent, or all want a meeting. Returns all wishes."""
        while True:
            wishes = self.gather(np.array([*wish, self._drops], np.int64), may_nap=True).tolist()
            drops = [theirs.pop() for theirs in wishes]
            if self.size > 1 and drops != self._compared_drops:
                self._compared_drops = drops
                self._release_dropped()
                continue  # a store that ends drops its tables
            urgency, number, *details = chosen = min(wishes)
            if chosen == wish or urgency == _MEETING:
                return wishes
            self._services[number][1](None, *details)

    def ask(self, number: int, argument: object, details: tuple[int, int] = (0, 0)) -> Any:
        """Have all ranks run a service, and return what it gives on this one."""
        urgency, service = self._services[number]
        self._serve_until([urgency, number, *details])
        return service(argument, *details)

    def meet(self, purpose: str) -> None:
        """Wait for every rank to come here. If they come for different purposes, all of them raise."""
        wishes = self._serve_until([_MEETING, zlib.crc32(purpose.encode()), 0, 0])
        if any(wish != wishes[0] for wish in wishes):
            places = "; ".join(f"rank {rank} is at {place}" for rank, place in enumerate(self.gather_json(purpose)))
            raise MXNetError(f"every rank must make this call, with the same shapes, but {places}")

    def together(self, purpose: str, attempt: Callable[[], _Result]) -> _Result:
        """Meet, and return `attempt()`. If that fails on any rank, it raises on all."""
        self.meet(purpose)
        try:
            result = attempt()
        except Exception as error:
            self.gather_json(str(error))
            raise
        for rank, problem in enumerate(self.gather_json(None)):
            if problem is not None:
                raise MXNetError(f"{purpose} failed on rank {rank}: {problem}")
        return result

    def write_once(self, path: FilePath, write: Callable[[], None]) -> None:
        """Of the ranks that call this together with one `path`, the first calls `write` while the others wait."""
        if is_saving_together():  # this rank has claimed all the files, and the others wait for the last
            write()
            return
        name = os.path.abspath(os.fsdecode(path))
        writer = self.ask(self._claim, name).index(name)
        if writer != self.rank:
            problem = self.ask(self._report, None, (writer, 0))[writer]
            if problem is not None:
                raise MXNetError(f"rank {writer} could not write {name}: {problem}")
            return
        try:
            write()
        except Exception as error:
            self.ask(self._report, str(error), (writer, 0))
            raise
        self.ask(self._report, None, (writer, 0))

    # ---- the life of the job

    def _share_cores(self) -> None:
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
        host = socket.gethostname()
        places = self.gather_json([host, cores])
        sharers = sum(name == host and not set(theirs).isdisjoint(cores) for name, theirs in places)
        available = launcher.available_cores()
        if not os.environ.get("NBTENSOR_NUM_THREADS", "").strip() and launcher.get_num_threads() == available:
            launcher.set_num_threads(max(available // sharers, 1))

    def _abort(self, cause: str) -> None:
        sys.stdout.flush()
        print(f"nbtensor: rank {self.rank} of {self.size} {cause}; ending the job", file=sys.stderr, flush=True)
        time.sleep(0.2)  # mpiexec may drop what it has not yet passed on
        self._comm.Abort(1)

    def _watch_the_end(self) -> None:
        """A rank that fails ends the job. One that finishes serves the others until they have too."""
        process, show_error, exit_status = os.getpid(), sys.excepthook, watch_exit_status()

        def on_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            show_error(kind, error, traceback)
            if os.getpid() == process:
                self._abort(f"failed with {kind.__name__}: {error}")

        def on_exit() -> None:
            if os.getpid() != process or self._mpi.Is_finalized():
                return
            if exit_status() not in (None, 0):
                self._abort(f"exited with the status {exit_status()!r}")
            try:
                self.meet("the end of the program")
            except BaseException as error:
                self._abort(f"failed at its end: {error}")

        sys.excepthook = on_error
        atexit.register(on_exit)


@functools.cache
def the_world() -> World:
    """The job that this process is part of. The first call starts MPI."""
    return World()
