"""`mon`: statistics of the arrays inside executors, for finding where training goes wrong."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbtensor import ndarray as nd
from nbtensor.core import random_keys
from nbtensor.core.arguments import as_int
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import Scope
from nbtensor.symbol.evaluation import evaluate

if TYPE_CHECKING:
    from nbtensor.executor import Executor

__all__ = ["Monitor"]


def _root_mean_square(array: nd.NDArray) -> nd.NDArray:
    return nd.norm(array.astype("float32", copy=False)) / math.sqrt(array.size or 1)


def _as_text(statistic: object) -> str:
    parts = statistic if isinstance(statistic, list | tuple) else [statistic]
    values = [(x.asscalar() if x.size == 1 else x.asnumpy()) if isinstance(x, nd.NDArray) else x for x in parts]
    return "".join(f"{value!s}\t" for value in values)


class Monitor:
    """Every `interval` batches, takes `stat_func`, by default the root mean square, of the arrays that match `pattern`.

    Those are each layer's outputs, the arguments and the auxiliary states; `monitor_all` adds each layer's
    inputs. Executors do not keep layers' outputs, so a monitored batch runs the forward pass a second time.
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
        self._executors: dict[Executor, None] = {}

    def install(self, exe: Any) -> None:
        """Watch an Executor."""
        run = exe._run

        def watched(inputs: list[nd.NDArray], is_train: bool) -> Any:
            if self.activated:
                self._executors[exe] = None
                self._note_layers(exe, dict(zip(exe._graph.specs, inputs, strict=True)), is_train)
            return run(inputs, is_train)

        exe._run = watched

    def _note(self, name: str, array: nd.NDArray) -> None:
        if self.re_prog.match(name):
            self._rows.append((self.step, name, _as_text(self.stat_func(array))))

    def _note_layers(self, executor: Executor, inputs: dict[str, nd.NDArray], is_train: bool) -> None:
        """Compute the layers on the same random numbers, and on copies of the states that they write."""
        internals, keys = executor._symbol.get_internals(), random_keys.get_state()
        try:
            with Scope(False, is_train), executor._ctx:
                arrays = evaluate(internals, inputs | {name: inputs[name].copy() for name in executor.aux_dict})
        finally:
            random_keys.set_state(keys)
        by_entry = dict(zip(internals._heads, arrays, strict=True))
        for name, (node, index) in zip(internals.list_outputs(), internals._heads, strict=True):
            if node.op is not None:
                for position, entry in enumerate(node.inputs if self.monitor_all and not index else ()):
                    self._note(f"{node.name}_{node.input_name(position)}", by_entry[entry])
                self._note(name, by_entry[node, index])

    def tic(self) -> None:
        """Call before a batch's forward pass."""
        if self.step % self.interval == 0:
            self._rows, self._executors, self.activated = [], {}, True
        self.step += 1

    def toc(self) -> list[tuple[int, str, str]]:
        """Call after the batch. If it was watched, returns the step, the name and the statistic of each array."""
        if not self.activated:
            return []
        self.activated = False
        for executor in self._executors:
            for name, array in (executor.arg_dict | executor.aux_dict).items():
                self._note(name, array)
        return sorted(self._rows, key=lambda row: row[1]) if self.sort else self._rows

    def toc_print(self) -> None:
        """Log what `toc` returns."""
        for row in self.toc():
            logging.info("Batch: %7d %-30s %s", *row)
