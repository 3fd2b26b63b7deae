"""Replaying launches on a GPU, by a Python function that is written for them: a loop would outlast the kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cuda.generated.parts import Derived, Part, kernel_of
from nbtensor_ops.cuda.generated.status import Checks, joined
from nbtensor_ops.cuda.kernel import Variant
from nbtensor_ops.cuda.memory import from_host
from nbtensor_ops.cuda.runtime.buffer import Buffer, byte_count
from nbtensor_ops.cuda.runtime.device import Device, Launcher
from nbtensor_ops.cuda.workspace import Workspace, workspace
from nbtensor_ops.layout import power_of_two_from
from nbtensor_ops.recording import _ADDRESS, _OUTPUT, _TEMPORARY, Count, Late, Place

# The roles of registers that only a GPU's recording has.
CONSTANT, STATUS = "constant", "status"
_ALIGNMENT = 256


@functools.cache
def _loaded(device: Device, variant: Variant) -> Launcher:
    launcher: Launcher = device.run(device.load, variant)
    return launcher


def _view(x: Buffer, start: int, dtype: DType) -> Buffer:
    return Buffer(None, x.address + start, ((byte_count(x) - start) // dtype.itemsize,), dtype)


def _sum_of(late: Late) -> str:
    return " + ".join([str(late.constant), *[f"{factor} * {role}{at}" for (role, at), factor in late.terms.items()]])


class _Layout:
    """Where a replay's temporaries lie in the arena. Each has a size in bytes, and a number to divide that by.

    They are sized for a bound on each input's length, so that they keep their places from one batch to the next.
    """

    def __init__(self, sizes: Sequence[tuple[Late, int]]) -> None:
        self._sizes, self.dtypes = sizes, dict[int, DType]()
        self.registers = [*dict.fromkeys(register for size, _ in sizes for register in size.terms)]
        self._latest: tuple[Any, list[Buffer]] = None, []

    def __call__(self, space: Workspace, *lengths: int) -> list[Buffer]:
        bounds, (key, buffers) = [*map(power_of_two_from, lengths)], self._latest
        if key is not None and key[0] == bounds and space.arena(key[1]).address == key[2]:
            return buffers
        bound_of = dict(zip(self.registers, bounds, strict=True))
        sizes = [(x.constant + sum(bound_of[y] * x.terms[y] for y in x.terms)) // share for x, share in self._sizes]
        rooms = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        first = address = space.arena(sum(rooms)).address
        buffers = []
        for at, (size, room) in enumerate(zip(sizes, rooms, strict=True)):
            if dtype := self.dtypes.get(at):  # they own nothing, so that an idle replay holds no memory
                buffers.append(Buffer(None, address, (size // dtype.itemsize,), dtype))
            address += room
        self._latest = (bounds, sum(rooms), first), buffers
        return buffers


class Script:
    """Writes the function. Its variables are named after the registers of a recording."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._names: dict[str, Any] = {}
        self._opening: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, str] = {}
        self._dtypes: dict[tuple[str, int], DType] = {}
        self._counts = dict.fromkeys((_ADDRESS, CONSTANT, _OUTPUT), 0)
        self._totals: list[str] = []

    def _named(self, value: Any) -> str:
        name = next((name for name, known in self._names.items() if known is value), f"given{len(self._names)}")
        self._names[name] = value
        return name

    def _variable(self, expression: str) -> str:
        if expression not in self._known:
            self._known[expression] = f"value{len(self._known)}"
            self._lines.append(f"{self._known[expression]} = {expression}")
        return self._known[expression]

    def _register(self, role: str, dtype: DType, expression: str) -> str:
        number = self._counts[role]
        self._counts[role], self._dtypes[role, number] = number + 1, dtype
        self._opening.append(f"{role}{number} = {expression}")
        return f"{role}{number}"

    def take_input(self, argument: int, attribute: str | None, size: int, dtype: DType) -> None:
        """The next input, of any length if `size` is -1."""
        name = self._register(_ADDRESS, dtype, f"arguments[{argument}]" + (f".{attribute}" if attribute else ""))
        if size < 0:
            self._opening.append(f"size{self._counts[_ADDRESS] - 1} = {name}.size")
        wrong = f"{name}.dtype != {self._named(dtype)}" + f" or {name}.size != {size}" * (size >= 0)
        self._opening.append(f"if {wrong}: raise TypeError('replay argument {argument} has the wrong dtype or size')")

    def upload(self, values: HostArray) -> None:
        """The next constant."""
        self._register(CONSTANT, values.dtype, self._named(self.device.run(from_host, values, values.dtype)))

    def make_output(self, shape: Sequence[Count], dtype: DType) -> None:
        """The next output."""
        sizes = "".join(f"{_sum_of(size) if isinstance(size, Late) else size}, " for size in shape)
        self._register(_OUTPUT, dtype, f"space.result(({sizes}), {self._named(dtype)})")

    def lay_out(self, sizes: Sequence[tuple[Late, int]]) -> None:
        """The temporaries. See `_Layout`."""
        self._layout = _Layout(sizes)

    def _text(self, value: Any) -> str:
        if isinstance(value, Place):
            (((role, number), _),) = value.address.terms.items()
            dtypes: Any = self._layout.dtypes if role == _TEMPORARY else self._dtypes
            own = dtypes.setdefault(number if role == _TEMPORARY else (role, number), value.dtype)
            if own == value.dtype and not value.address.constant:
                return f"{role}{number}"
            start, dtype = value.address.constant, self._named(value.dtype)
            return self._variable(f"{self._named(_view)}({role}{number}, {start}, {dtype})")
        if isinstance(value, Late):
            return self._variable(_sum_of(value))
        if isinstance(value, Derived):
            call = f"{self._named(value.function)}({', '.join(map(self._text, value.counts))})"
            return f"{self._variable(call)}[{value.at}]"
        return self._named(value) if isinstance(value, float) else str(int(value))

    def launch(self, parts: Sequence[Part]) -> None:
        """The next launch, which is left out of a replay in which no part has a task."""
        block, words, first, tasks = self.device.block, [], "0", []
        for part in parts:
            tasks.append(self._text(part.tasks))
            stop = self._variable(f"{first} + {tasks[-1]} * {part.lanes}")
            words += [first, stop, *map(self._text, part.arguments)]
            first = self._variable(f"-(-{stop} // {block}) * {block}")
        launcher = self._named(_loaded(self.device, kernel_of(tuple(part.code for part in parts))))
        grid = f"min({first} // {block}, {self.device.max_blocks}), {block}"
        self._lines.append(f"if {first}: {launcher}({grid}, {first}, {', '.join(words)})")
        self._totals += tasks

    def function(self) -> Callable[..., Any]:
        """It takes a workspace, the status cell and the arguments, and gives the outputs and each part's tasks."""
        temporaries = "".join(f"{_TEMPORARY}{at}, " for at in sorted(self._layout.dtypes))
        lengths = "".join(f", {role}{number}" for role, number in self._layout.registers)
        layout = [f"{temporaries} = {self._named(self._layout)}(space{lengths})"] if temporaries else []
        outputs = "".join(f"{_OUTPUT}{at}, " for at in range(self._counts[_OUTPUT]))
        ending = f"return ({outputs}), [{', '.join(self._totals)}]"
        lines = [f"def replay(space, {STATUS}0, arguments):", *self._opening, *layout, *self._lines, ending]
        exec(compile("\n    ".join(lines), "<generated replay>", "exec"), self._names)
        function: Callable[..., Any] = self._names.pop("replay")
        return function


class DeviceReplay:
    """A function of a recording's inputs that returns its outputs."""

    def __init__(
        self, script: Script, launches: list[list[int]], may_fail: bool, on_failure: Callable[..., Any] | None
    ) -> None:
        self._device, self._function, self._launches = script.device, script.function(), launches
        self._may_fail, self._on_failure = may_fail, on_failure
        self._tasks = [1] * sum(map(len, launches))

    def latest_launches(self) -> list[list[int]]:
        """The numbers of the parts that had work in each launch of the latest call."""
        tasks = iter(self._tasks)
        busy = [[number for number in launch if next(tasks)] for launch in self._launches]
        return [launch for launch in busy if launch]

    def _run(self, checks: Checks, arguments: tuple[Any, ...]) -> Any:
        if self._may_fail:  # noted first, so that a cell that may be set is never taken for clear
            checks.pending.append(functools.partial(self._on_failure or _unexplained, *arguments))
        outputs, self._tasks = self._function(workspace(), checks.cell, arguments)
        return outputs

    def __call__(self, *arguments: Any) -> Any:
        if (checks := joined.checks) is not None and checks.device is self._device:
            return self._device.run(self._run, checks, arguments)
        checks = Checks(self._device)
        outputs = self._device.run(self._run, checks, arguments)
        checks.settle()
        return outputs


def _unexplained(*arguments: Any) -> None:
    """Leaves it to `Checks.settle` to raise."""
