"""The checkpoints from which a run that was interrupted goes on."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.gluon import Trainer
from nbtensor.io.table.ranks import Ranks

SECONDS_BETWEEN_SAVES = 10.0
_MOST_TIME_SAVING = 0.05
_VERSION = 1


class Unfinished:
    """A folder for the latest checkpoint of a run. One with another `fingerprint` is not resumed, but replaced."""

    def __init__(self, folder: str, fingerprint: str, ranks: Ranks) -> None:
        self.folder, self._mark, self._ranks = folder, [_VERSION, fingerprint], ranks
        self._due, self._is_stopping = time.monotonic() + SECONDS_BETWEEN_SAVES, False

    def exists(self) -> bool:
        """Whether some run has left a checkpoint."""
        return bool(self._ranks.values(os.path.isdir(self.folder))[0])

    def resume(self, trainer: Trainer) -> Any:
        """The progress that was saved, or None. Either way the trainer's weights may have been replaced."""
        try:
            saved = trainer.load_checkpoint(self.folder)
        except (FileNotFoundError, FormatError, InvalidArgument):  # it is for another model, or was never finished
            return None
        return saved["progress"] if isinstance(saved, dict) and saved.get("run") == self._mark else None

    def save_if_due(self, trainer: Trainer, progress: dict[str, Any]) -> None:
        """Save now and then, and before the run gives way to a signal. All ranks must call this together."""
        is_stopping, started = self._is_stopping, time.monotonic()
        if self._ranks.values(is_stopping or started >= self._due)[0]:
            os.makedirs(self.folder, exist_ok=True)
            trainer.save_checkpoint(self.folder, {"run": self._mark, "progress": progress})
            ended = time.monotonic()
            self._due = ended + max(SECONDS_BETWEEN_SAVES, (ended - started) / _MOST_TIME_SAVING)
        if is_stopping:
            raise KeyboardInterrupt("the same command goes on from here")

    @contextlib.contextmanager
    def saving_at_signals(self) -> Iterator[None]:
        """Have a first Ctrl-C or SIGTERM wait for `save_if_due`."""

        def note(*_: object) -> None:
            if self._is_stopping:
                raise KeyboardInterrupt
            self._is_stopping = True

        can_wait = self._ranks.count == 1 and threading.current_thread() is threading.main_thread()
        numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if can_wait and signal.getsignal(n) != signal.SIG_IGN]
        handlers = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if self._is_stopping:
            raise KeyboardInterrupt

    def remove(self) -> None:
        """Delete the checkpoint's files, and the folder if it has no others."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder):
                if name.lstrip(".").startswith("nbtensor-"):
                    os.remove(os.path.join(self.folder, name))
            os.rmdir(self.folder)
