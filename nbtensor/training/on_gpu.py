"""What a compiled step does differently on a GPU, where the host learns of a bad id only after the last launch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core.array import Tensor
from nbtensor.core.context import device_of
from nbtensor.core.modes import local
from nbtensor.engine.program import Program
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cuda.generated.status import Checks
from nbtensor_ops.cuda.generated.updates import numbers_layout, uploaded


class GpuStep:
    """For `weights` on one GPU. `pack_numbers` writes the numbers of their step into the host's `numbers`."""

    def __init__(self, weights: Sequence[Tensor], numbers: HostArray) -> None:
        self._device, self._numbers = device_of(weights[0].ctx), numbers
        layout = numbers_layout([weight._spec.dtype for weight in weights])
        self.pack_numbers = functools.partial(layout.pack_into, numbers.data, 0)

    def compute(self, program: Program, inputs: Sequence[Tensor], is_looked_at: bool) -> tuple[list[Tensor], list[Any]]:
        """`program.call`, with the checks that are still open, or None, after the slots.

        They stay open unless something `is_looked_at` before the update, or nothing could take back the writes.
        """
        checks = None if is_looked_at or local.mode.undo is None else Checks(self._device)
        outputs, slots = checks.putting_off(program.call, inputs) if checks else program.call(inputs)
        slots.append(checks)
        return outputs, slots

    def update(self, run: Callable[..., Any], arguments: Sequence[Any], slots: list[Any]) -> None:
        """Launch the updates, and then raise the error of a check that has failed, in which case they did nothing."""
        checks = slots[-1] or Checks(self._device)
        checks.putting_off(run, *arguments, self._device.run(uploaded, self._numbers))
        checks.settle()
