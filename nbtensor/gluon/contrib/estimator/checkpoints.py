"""Saving an Estimator's training, and resuming it exactly."""

import contextlib
import json
import math
import os
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

from nbtensor.core.errors import FormatError, InvalidArgument, MXNetError
from nbtensor.core.files import FilePath, atomic_write
from nbtensor.gluon.contrib.estimator.handlers import Counting, direction, is_due, monitored_value, period
from nbtensor.gluon.contrib.estimator.run import State
from nbtensor.gluon.data.sampler import at_least

_VERSION = 1
# The progress file is written last and removed first, so a checkpoint that has one is whole.
_EXTENSIONS = (".progress", ".params", ".states")


def _plain(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise InvalidArgument(f"a handler's saved_attributes must be plain JSON, but one is a {type(value).__name__}")
    return value.tolist()


def _encoded(serial: int, state: State) -> bytes:
    body = json.dumps(state, default=_plain).encode()
    return json.dumps({"version": _VERSION, "serial": serial, "crc32": zlib.crc32(body)}).encode() + b"\n" + body


def _decoded(path: Path) -> tuple[int, State]:
    header, _, body = path.read_bytes().partition(b"\n")
    try:
        fields = json.loads(header)
        if fields["version"] != _VERSION:
            raise ValueError(f"it has version {fields['version']}, and this release reads version {_VERSION}")
        if fields["crc32"] != zlib.crc32(body):
            raise ValueError("its checksum is wrong")
        return int(fields["serial"]), json.loads(body)
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"{path}: not a readable progress file: {error}") from None


class CheckpointHandler(Counting):
    """Saves training every `epoch_period` epochs and `batch_period` batches, keeping the last `max_checkpoints`.

    With `resume_from_checkpoint`, `fit` goes on from the latest one, if there is any, and ends as an
    uninterrupted run would. `save_best` also keeps `PREFIX-best.params` by the metric `monitor`.
    It runs after all other handlers, so that it saves what they did.
    """

    priority = math.inf
    saved_attributes = (*Counting.saved_attributes, "best", "saved_checkpoints")

    def __init__(
        self,
        model_dir: FilePath,
        model_prefix: str = "model",
        monitor: Any = None,
        verbose: int = 0,
        save_best: bool = False,
        mode: str = "auto",
        epoch_period: int | None = 1,
        batch_period: int | None = None,
        max_checkpoints: int = 5,
        resume_from_checkpoint: bool = False,
    ) -> None:
        self._sign = direction(monitor, mode) if save_best else 1
        self.model_dir, self.model_prefix, self.verbose = os.fspath(model_dir), model_prefix, verbose
        self.monitor, self.save_best, self.resume_from_checkpoint = monitor, save_best, resume_from_checkpoint
        self.epoch_period = period(epoch_period, "epoch_period")
        self.batch_period = period(batch_period, "batch_period")
        self.max_checkpoints = at_least(1, max_checkpoints, "max_checkpoints")
        self.best = -self._sign * math.inf
        self.saved_checkpoints: list[str] = []
        self._serial, self._is_cut_short = 0, False

    def _path(self, name: str, extension: str) -> Path:
        return Path(self.model_dir, name + extension)

    def _is_checkpoint(self, name: str) -> bool:
        return re.fullmatch(re.escape(self.model_prefix) + r"-epoch\d+batch\d+", name) is not None

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().train_begin(estimator)
        self.best, self.saved_checkpoints, self._is_cut_short = -self._sign * math.inf, [], False
        os.makedirs(self.model_dir, exist_ok=True)
        names = {path.stem for path in Path(self.model_dir).iterdir() if self._is_checkpoint(path.stem)}
        found = {}
        for name in names:
            if all(self._path(name, extension).exists() for extension in _EXTENSIONS):
                with contextlib.suppress(*() if self.resume_from_checkpoint else (FormatError,)):
                    found[name] = _decoded(self._path(name, ".progress"))
        self._serial = max((serial for serial, _ in found.values()), default=0)
        if self.resume_from_checkpoint and found:
            name = max(found, key=lambda name: found[name][0])
            self._resume(estimator, name, found[name][1])
        elif self.resume_from_checkpoint:
            report = estimator.logger.warning if names else estimator.logger.info
            report("%s has no whole checkpoint (.params, .states and .progress): starting afresh", self.model_dir)

    def _resume(self, estimator: Any, name: str, state: State) -> None:
        def reload() -> None:
            estimator.net.load_parameters(str(self._path(name, ".params")), ctx=estimator.context)
            estimator.trainer.load_states(str(self._path(name, ".states")))
            estimator._run.restore(state)

        estimator.trainer._check_states(self._path(name, ".states"))  # before the weights change
        reload()
        estimator._run.reload = reload
        estimator.logger.info("Resuming from %s", self._path(name, ".params"))

    def _write(self, estimator: Any, name: str) -> None:
        estimator.net.save_parameters(str(self._path(name, ".params")))
        estimator.trainer.save_states(str(self._path(name, ".states")))
        if self.verbose:
            estimator.logger.info("Saved %s", self._path(name, ".params"))

    def _write_symbol(self, estimator: Any) -> None:
        """Save the graph of a hybridized net. Resuming does without it, so a net that has none still trains."""
        if getattr(estimator.net, "_graphs", None) is None:
            return
        with tempfile.TemporaryDirectory(dir=self.model_dir) as folder:
            try:
                graph, _ = estimator.net.export(os.path.join(folder, "net"))
            except MXNetError as error:
                estimator.logger.warning("The checkpoint has no symbol file: %s", error)
            else:
                os.replace(graph, self._path(self.model_prefix, "-symbol.json"))

    def _save(self, estimator: Any, epoch: int, batch: int) -> None:
        if self.save_best:
            value = monitored_value(self.monitor, estimator)
            if self._sign * (value - self.best) > 0:
                self._write(estimator, f"{self.model_prefix}-best")
                self.best = value
        if self._is_cut_short:
            return
        if not self.saved_checkpoints:
            self._write_symbol(estimator)
        name = f"{self.model_prefix}-epoch{epoch}batch{batch}"
        names = [*(old for old in self.saved_checkpoints if old != name and self._is_checkpoint(old)), name]
        self.saved_checkpoints = names[-self.max_checkpoints :]
        self._serial += 1
        progress = _encoded(self._serial, estimator._run.state())
        self._path(name, ".progress").unlink(missing_ok=True)
        self._write(estimator, name)
        with atomic_write(self._path(name, ".progress")) as file:
            file.write(progress)
        for old in names[: -self.max_checkpoints]:
            for extension in _EXTENSIONS:
                self._path(old, extension).unlink(missing_ok=True)

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().batch_end(estimator)
        if is_due(self.current_batch, self.batch_period):
            self._save(estimator, self.current_epoch, self.current_batch - 1)
        if estimator._run.is_stopping:
            # The epoch's checkpoint is taken now, before handlers see an end that a longer run would not have.
            if is_due(self.current_epoch + 1, self.epoch_period):
                self._save(estimator, self.current_epoch, self.current_batch)
            self._is_cut_short = True

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().epoch_end(estimator)
        if is_due(self.current_epoch, self.epoch_period):
            self._save(estimator, self.current_epoch - 1, self.current_batch)
