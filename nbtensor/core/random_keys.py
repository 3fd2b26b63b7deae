"""The stream of keys from which random operators derive their numbers."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator
from contextvars import ContextVar

from nbtensor.core.arguments import as_int
from nbtensor.core.context import Context, as_context

# A seed and a counter for each context that has its own, and under None for all others.
_streams: dict[Context | None, tuple[int, "itertools.count[int]"]] = {}
_own: ContextVar[tuple[int, "itertools.count[int]"] | None] = ContextVar("own_stream", default=None)

# Each stream's context, or None for the common one, then its seed and its position.
Streams = list[tuple[tuple[str, int] | None, int, int]]


def seed(seed_state: int, ctx: Context | str = "all") -> None:
    """Make the random numbers that follow repeatable, on all contexts or on one."""
    stream = as_int(seed_state, "seed_state"), itertools.count()
    if isinstance(ctx, str) and ctx == "all":
        _streams[None] = stream
        for own in [key for key in _streams if key is not None]:
            del _streams[own]
    else:
        _streams[as_context(ctx)] = stream  # type: ignore[arg-type]


@contextlib.contextmanager
def own_stream(seed_state: int) -> Iterator[None]:
    """Have this thread draw from a new stream for a while, which leaves the program's streams as they are."""
    token = _own.set((seed_state, itertools.count()))
    try:
        yield
    finally:
        _own.reset(token)


def next_key(ctx: Context) -> int:
    """A new 63-bit key."""
    start, counter = _own.get() or _streams.get(ctx) or _streams[None]
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (start, next(counter)), digest_size=8).digest()) >> 1


def seeds() -> list[object]:
    """What differs once `seed` has been called."""
    return [*_streams.values()]


def get_state() -> tuple[int, int]:
    """The seed of the common stream and the position that it goes on from, for a checkpoint."""
    start, counter = _streams[None]
    state = start, next(counter)
    set_state(state)
    return state


def set_state(state: tuple[int, int]) -> None:
    """Go on from what `get_state` returned."""
    _streams[None] = state[0], itertools.count(state[1])


def get_streams() -> Streams:
    """Every stream as plain values. A counter's `repr` tells its position without drawing from it."""
    return [
        ((ctx.device_type, ctx.device_id) if ctx else None, start, int(repr(counter).strip("count()")))
        for ctx, (start, counter) in [*_streams.items()]
    ]


def set_streams(streams: Streams) -> None:
    """Go on from what `get_streams` returned."""
    restored = {Context(*ctx) if ctx else None: (start, itertools.count(at)) for ctx, start, at in streams}
    _streams.update(restored)
    for other in _streams.keys() - restored.keys():
        del _streams[other]


def branched(streams: Streams, branch: int) -> Streams:
    """New streams that follow from `streams`, and share no numbers with them or with another `branch`."""
    return [
        (ctx, int.from_bytes(hashlib.blake2b(b"%d %d %d" % (start, at, branch), digest_size=8).digest()), 0)
        for ctx, start, at in streams
    ]


seed(int.from_bytes(os.urandom(8)))
