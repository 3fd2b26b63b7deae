"""Recording parts for a GPU, and sorting them into as few launches as their dependences allow."""

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cuda.generated.parts import MOST_WORDS, Part
from nbtensor_ops.cuda.generated.replay import CONSTANT, STATUS, DeviceReplay, Script
from nbtensor_ops.cuda.runtime.device import Device
from nbtensor_ops.kernel import INT64
from nbtensor_ops.recording import Count, Late, Place, Recording

# The time to compile a kernel grows with their number.
_MOST_PARTS = 32


def _in_launches(parts: Sequence[Part]) -> list[list[int]]:
    """The numbers of the parts of each launch.

    Blocks cannot wait for each other, so a part goes into the first launch with room after all those that write what
    it uses, or use what it writes.
    """
    launches: list[list[int]] = []
    words: list[int] = []
    last_use: dict[Any, int] = {}
    last_write: dict[Any, int] = {}
    for number, part in enumerate(parts):
        # Checks only ever set the status, and no replay both checks and reads it.
        used, written = part.buffers() - {(STATUS, 0)}, part.buffers(True) - {(STATUS, 0)}
        at = 1 + max([-1, *[last_write.get(x, -1) for x in used], *[last_use.get(x, -1) for x in written]])
        own = len(part.arguments) + 2
        while at < len(launches) and (words[at] + own > MOST_WORDS or len(launches[at]) == _MOST_PARTS):
            at += 1
        if at == len(launches):
            launches.append([])
            words.append(0)
        launches[at].append(number)
        words[at] += own
        last_use.update({x: max(at, last_use.get(x, 0)) for x in used})
        last_write.update(dict.fromkeys(written, at))
    return launches


class DeviceRecording(Recording):
    """A `Recording` that takes parts in place of launches. `status` is the cell of `status.Checks`."""

    status = Place(Late(0, {(STATUS, 0): 1}), (1,), INT64)

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self._parts: list[Part] = []
        self._input_dtypes: list[DType] = []
        self._shares: dict[int, int] = {}

    @property
    def kernel_names(self) -> list[str]:
        """The name of each part."""
        return [part.code.name for part in self._parts]

    @property
    def may_fail(self) -> bool:
        """Whether any part sets the status."""
        return any((STATUS, 0) in part.buffers(True) for part in self._parts)

    def input(self, argument: int, attribute: str | None, shape: Sequence[int] | None, dtype: DType) -> Place:
        self._input_dtypes.append(dtype)
        return super().input(argument, attribute, shape, dtype)

    def constant(self, values: HostArray) -> Place:
        """A buffer that is uploaded once."""
        self._constants.append(values)
        return Place(Late(0, {(CONSTANT, len(self._constants) - 1): 1}), values.shape, values.dtype)

    def row_for_each(self, span: int, count: Count, width: int, dtype: DType) -> Place:
        """A temporary with `count // span` rows, which a `Late` cannot express."""
        self._shares[len(self._temporaries)] = span
        return self.temporary((count, width), dtype)

    def release(self, *places: Place) -> None:
        """Temporaries keep their memory, since parts that shared it could not share a launch."""

    def add(self, part: Part) -> None:
        """Record a part, unless it is certain to have no task."""
        if part.tasks != 0:
            self._parts.append(part)

    def finish(self, on_failure: Callable[..., Any] | None = None) -> DeviceReplay:
        """The replay. If a check fails, `on_failure` of its arguments must raise."""
        script = Script(self.device)
        for (argument, *_, size), attribute, dtype in zip(
            self._inputs, self._attributes, self._input_dtypes, strict=True
        ):
            script.take_input(argument, attribute, size, dtype)
        for values in self._constants:
            script.upload(values)
        for shape, dtype in zip(self._outputs[::2], self._outputs[1::2], strict=True):
            script.make_output(shape, dtype)
        script.lay_out([(size, self._shares.get(at, 1)) for at, size in enumerate(self._temporaries)])
        launches = _in_launches(self._parts)
        for launch in launches:
            script.launch([self._parts[number] for number in launch])
        return DeviceReplay(script, launches, self.may_fail, on_failure)
