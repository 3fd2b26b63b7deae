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

from nbtensor.core.completion import run_to_end
from nbtensor.core.errors import FormatError, InvalidArgument, MXNetError
from nbtensor.core.files import FilePath, atomic_write, finish_killed_save, read_together, withdraw
from nbtensor.gluon.contrib.estimator.directions import direction
from nbtensor.gluon.contrib.estimator.handlers import Counting, is_due, monitored_value, period
from nbtensor.gluon.contrib.estimator.run import State
from nbtensor.gluon.data.sampler import at_least
from nbtensor.ndarray.files import save_on_one_rank
from nbtensor.optimizer.archive import check_saved_together

_VERSION = 1
# The progress file comes last and is removed first, so a checkpoint that has one is whole.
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
        self._incomplete: set[str] = set()  # checkpoints that a resumed run has passed over, and must not overwrite

    def _path(self, name: str, extension: str) -> Path:
        return Path(self.model_dir, name + extension)

    def _is_checkpoint(self, name: str) -> bool:
        return re.fullmatch(re.escape(self.model_prefix) + r"-epoch\d+batch\d+", name) is not None

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().train_begin(estimator)
        self.best, self.saved_checkpoints, self._is_cut_short = -self._sign * math.inf, [], False
        os.makedirs(self.model_dir, exist_ok=True)
        finish_killed_save(self._path(self.model_prefix, ""))
        files = [path for path in Path(self.model_dir).iterdir() if path.suffix in _EXTENSIONS]
        names, found = {path.stem for path in files if self._is_checkpoint(path.stem)}, {}
        for name in names:
            if all(self._path(name, extension).exists() for extension in _EXTENSIONS):
                with contextlib.suppress(*() if self.resume_from_checkpoint else (FormatError,)):
                    found[name] = _decoded(self._path(name, ".progress"))
        self._serial = max((serial for serial, _ in found.values()), default=0)
        self._incomplete = names - found.keys() if self.resume_from_checkpoint else set()
        if not self.resume_from_checkpoint:
            return
        if found:
            name = max(found, key=lambda name: found[name][0])
            self._resume(estimator, name, found[name][1])
        elif names:
            raise FormatError(
                f"cannot resume from {self.model_dir}: none of its checkpoints, such as {max(names)}, has all of its "
                ".params, .states and .progress files; load the weights with net.load_parameters, and save to "
                "another folder"
            )
        else:
            self._incomplete = {f"{self.model_prefix}-best"}
            estimator.logger.info("%s has no checkpoint: starting afresh", self.model_dir)

    def _resume(self, estimator: Any, name: str, state: State) -> None:
        progress, params, states = (self._path(name, extension) for extension in _EXTENSIONS)

        def reload() -> None:
            with read_together(params, states, progress):
                run_to_end(
                    [
                        lambda: estimator.net.load_parameters(str(params), ctx=estimator.context),
                        lambda: estimator.trainer.load_states(str(states)),
                        lambda: estimator._run.restore(state),
                    ]
                )

        estimator.trainer._check_states(states)  # before the weights change
        check_saved_together(states, params)
        reload()
        estimator._run.reload = reload
        estimator.logger.info("Resuming from %s", params)

    def _set_aside(self, estimator: Any, name: str) -> None:
        paths = [path for extension in _EXTENSIONS if (path := self._path(name, extension)).exists()]
        if paths:
            folder = tempfile.mkdtemp(prefix="not-resumed-", dir=self.model_dir)
            for path in paths:
                with contextlib.suppress(FileNotFoundError):  # another rank was quicker
                    path.rename(Path(folder, path.name))
            estimator.logger.info("Moved %s, which could not be resumed, to %s", name, folder)

    def _write(self, estimator: Any, name: str) -> None:
        if name in self._incomplete:
            self._set_aside(estimator, name)
        estimator.net.save_parameters(str(self._path(name, ".params")))
        estimator.trainer.save_states(str(self._path(name, ".states")))

    def _write_symbol(self, estimator: Any) -> None:
        """Save the graph of a hybridized net. Resuming does without it, so a net that has none still trains."""
        if getattr(estimator.net, "_graphs", None) is None:
            return
        prefix = str(self._path(self.model_prefix, ""))
        try:
            estimator.net.export(prefix)
        except MXNetError as error:
            estimator.logger.warning("The checkpoint has no symbol file: %s", error)
        withdraw(f"{prefix}-0000.params")

    def _save(self, estimator: Any, epoch: int, batch: int) -> None:
        name, is_first = f"{self.model_prefix}-epoch{epoch}batch{batch}", not self.saved_checkpoints
        written, names = [], self.saved_checkpoints
        if self.save_best:
            value = monitored_value(self.monitor, estimator)
            if self._sign * (value - self.best) > 0:
                written, self.best = [f"{self.model_prefix}-best"], value
        if not self._is_cut_short:
            written, names = [*written, name], [*(x for x in names if x != name and self._is_checkpoint(x)), name]
            self.saved_checkpoints = names[-self.max_checkpoints :]
            self._serial += 1
        if not written:
            return
        progress = _encoded(self._serial, estimator._run.state())

        def write() -> None:
            for each in written:
                self._write(estimator, each)
            if name in written:
                if is_first:
                    self._write_symbol(estimator)
                with atomic_write(self._path(name, ".progress")) as file:
                    file.write(progress)

        save_on_one_rank(self._path(written[0], ".params"), write, estimator.trainer._store)
        self._incomplete.difference_update(written)
        for each in written if self.verbose else ():
            estimator.logger.info("Saved %s", self._path(each, ".params"))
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
