"""`mon`: statistics of the arrays inside executors, for finding where training goes wrong."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nbtensor import ndarray as nd
from nbtensor.core.arguments import as_int
from nbtensor.core.errors import InvalidArgument
from nbtensor.executor.replay import Replay

if TYPE_CHECKING:
    from nbtensor.executor import Executor
    from nbtensor.symbol.nodes import SymbolNode

__all__ = ["Monitor"]


def _root_mean_square(array: nd.NDArray) -> nd.NDArray:
    return nd.norm(array.astype("float32", copy=False)) / math.sqrt(array.size or 1)


def _as_text(statistic: object) -> str:
    parts = statistic if isinstance(statistic, list | tuple) else [statistic]
    values = [(x.asscalar() if x.size == 1 else x.asnumpy()) if isinstance(x, nd.NDArray) else x for x in parts]
    return "".join(f"{value!s}\t" for value in values)


def _gradient_name(node: SymbolNode, position: int) -> str:
    return f"{node.name}_backward_output{position if len(node.inputs) > 1 else ''}"


class Monitor:
    """Every `interval` batches, takes `stat_func`, by default the root mean square, of the arrays that match `pattern`.

    Those are each layer's outputs, the gradients that it passes back (`NAME_backward_output0` for its first input),
    the arguments and the auxiliary states. `monitor_all` adds each layer's inputs. Executors keep none of a
    layer's arrays, so a monitored batch computes them a second time.
    """

    def __init__(
        self,
        interval: int,
        stat_func: Callable[[nd.NDArray], object] | None = None,
        pattern: str = ".*",
        sort: bool = False,
        monitor_all: bool = False,
    ) -> None:
        if as_int(interval, "interval") < 1:
            raise InvalidArgument(f"interval must be at least 1, not {interval}")
        self.interval, self.stat_func, self.sort = interval, stat_func or _root_mean_square, sort
        self.re_prog, self.monitor_all = re.compile(pattern), monitor_all
        self.step, self.activated = 0, False
        self._rows: list[tuple[int, str, str]] = []
        self._executors: dict[Executor, Replay] = {}

    def install(self, exe: Executor) -> None:
        """Watch an Executor."""
        if self not in exe._monitors:
            exe._monitors.append(self)

    def _note(self, name: str, array: nd.NDArray) -> None:
        if self.re_prog.match(name):
            self._rows.append((self.step, name, _as_text(self.stat_func(array))))

    def _before_forward(self, executor: Executor, is_train: bool) -> None:
        if not self.activated:
            return
        replay = self._executors[executor] = Replay(executor, is_train)
        for name, array in replay.labelled_values(self.monitor_all):
            self._note(name, array)

    def _before_backward(self, executor: Executor, head_grads: Sequence[nd.NDArray | None]) -> None:
        if executor not in self._executors:
            return
        names = (_gradient_name(node, at) for node in executor._symbol._nodes() for at in range(len(node.inputs)))
        if any(map(self.re_prog.match, names)):
            for node, position, grad in self._executors[executor].gradients(head_grads):
                self._note(_gradient_name(node, position), grad)

    def tic(self) -> None:
        """Call before a batch's forward pass."""
        if self.step % self.interval == 0:
            self._rows, self._executors, self.activated = [], {}, True
        self.step += 1

    def toc(self) -> list[tuple[int, str, str]]:
        """Call after the batch. If it was watched, returns the step, the name and the statistic of each array."""
        if not self.activated:
            return []
        executors, self._executors, self.activated = self._executors, {}, False
        for executor in executors:
            for name, array in (executor.arg_dict | executor.aux_dict).items():
                self._note(name, array)
        return sorted(self._rows, key=lambda row: row[1]) if self.sort else self._rows

    def toc_print(self) -> None:
        """Log what `toc` returns."""
        for row in self.toc():
            logging.info("Batch: %7d %-30s %s", *row)
