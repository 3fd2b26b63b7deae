"""The tqdm bar of one epoch. It is imported only to draw, since tqdm is slow to import."""

import shutil
import threading
from collections.abc import Callable
from typing import Any, TextIO

from tqdm import tqdm


class EpochBar(tqdm):
    """Counts batches from `done`, and calls `metrics` only when it draws, since reading them waits for the device."""

    monitor_interval = 0  # no thread of tqdm's may read the metrics while training writes them

    def __init__(self, epoch: int, done: int, total: int | None, metrics: Callable[[], str], stream: TextIO) -> None:
        self._metrics, self._stream = metrics, stream
        progress = "[{bar:24}] {n}/{total} {desc}, {remaining} left" if total else "{n} {desc}"
        columns, lines = shutil.get_terminal_size()
        super().__init__(
            total=total, initial=done, file=stream, bar_format=f"Epoch {epoch} {progress}", leave=False, miniters=1,
            ncols=columns - 1, nrows=lines,
        )  # fmt: skip

    @property
    def format_dict(self) -> dict[str, Any]:
        return super().format_dict | {"prefix": self._metrics()}

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        is_drawn = super().display(msg, pos)
        self._stream.write("\r")  # the cursor stays in front, so a log line overwrites the bar
        self._stream.flush()
        return is_drawn


# tqdm's own lock comes from multiprocessing, after which a program could no longer choose its start method.
EpochBar.set_lock(threading.RLock())
