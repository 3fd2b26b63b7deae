"""Generated device functions, called *parts*, and the kernel that runs several independent ones side by side."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor_ops import formulas, maths
from nbtensor_ops.backend import DType
from nbtensor_ops.codegen.bound import BoundSource
from nbtensor_ops.cuda import language
from nbtensor_ops.cuda.kernel import Parameter, Variant
from nbtensor_ops.dtypes import dtype_named
from nbtensor_ops.kernel import INT64
from nbtensor_ops.language import inline
from nbtensor_ops.recording import Count, Place
from nbtensor_ops.summation import settle

# A launch may have 512 words of arguments. The kernel takes one, and two for each part.
MOST_WORDS = 500
_NUMBER = Parameter("number", INT64, False, 0)
# Every part may use these without `Source.use`.
_VOCABULARY: dict[str, Any] = {
    **{name: getattr(language, name) for name in ("element", "fold", "own_tasks", "split", "strided", "sync_team")},
    **{name: getattr(maths, name) for name in ("like", "where", "fma")},
    "add": formulas.add,
    "settle": settle,
}


class Derived(NamedTuple):
    """A number that the host works out at each replay: the element `at` of `function(*counts)`."""

    function: Callable[..., Sequence[int]]
    counts: tuple[Count, ...]
    at: int


def derived(function: Callable[..., Sequence[int]], *counts: Count) -> list[Any]:
    """Each number that `function` gives for `counts`, which is `Derived` if one of those is `Late`."""
    if all(isinstance(count, int) for count in counts):
        return [*function(*counts)]
    example = function(*[count if isinstance(count, int) else 0 for count in counts])
    return [Derived(function, counts, at) for at in range(len(example))]


class Code(NamedTuple):
    """A function `name(task, *parameters)`, with the functions that it calls by the names that it has for them."""

    name: str
    text: str
    parameters: tuple[Parameter, ...]
    used: tuple[tuple[str, Any], ...]


class Part(NamedTuple):
    """`code` with its arguments, to be run by `lanes` neighbouring threads for each of `tasks`."""

    code: Code
    arguments: list[Any]
    tasks: Count | Derived
    lanes: int

    def buffers(self, only_written: bool = False) -> set[Any]:
        """What identifies each buffer that it uses, whichever piece of that."""
        pairs = zip(self.arguments, self.code.parameters, strict=True)
        places = [x for x, role in pairs if isinstance(x, Place) and (role.writes or not only_written)]
        return {register for place in places for register in place.address.terms}


class PartSource(BoundSource):
    """A part under construction, in the language of `cuda.language`. `task` numbers its threads from 0.

    A part starts at the first thread of a block, so teams are aligned as in a kernel of its own.
    """

    def call(self, function: Any, *arguments: Any) -> None:
        """Append `function(task, *arguments)`. Its annotations say which buffers it writes; a str is taken as text."""
        roles = [getattr(hint, "__metadata__", [None])[0] for hint in function.__annotations__.values()]
        names = [
            self.buffer("buffer", x, role.writes) if isinstance(x, Place) else self._named(x)
            for x, role in zip(arguments, roles[1:-1], strict=True)
        ]
        self.line(f"{self.use(function)}(task, {', '.join(names)})")

    def _named(self, value: Any) -> str:
        return value if isinstance(value, str) else self.number("number", value)

    def part(self, tasks: Count | Derived, lanes: int = 1) -> Part:
        """The finished part."""
        parameters = tuple(
            Parameter("buffer" if rank else "number", dtype_named(dtype or self.dtype), writes, 0)
            for dtype, rank, writes in self._parameters.values()
        )
        text = "\n".join([f"def {self.name}({', '.join(['task', *self._parameters])}):", *self._lines, ""])
        return Part(Code(self.name, text, parameters, (*self._used.items(),)), self._arguments, tasks, lanes)


def part_of(function: Any, tasks: Count | Derived, *arguments: Any, lanes: int = 1, dtype: DType = INT64) -> Part:
    """The part that is one call of an `inline` function. Floats among the arguments arrive in `dtype`."""
    source = PartSource(function.__name__.lstrip("_"), dtype)
    source.call(function, *arguments)
    return source.part(tasks, lanes)


def _defined(name: str, text: str, used: Any) -> Callable[..., Any]:
    namespace: dict[str, Any] = {"__name__": __name__, **_VOCABULARY, **dict(used)}
    exec(compile(text, f"<generated {name}>", "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function


@functools.cache
def _function(code: Code) -> Callable[..., Any]:
    return inline(_defined(code.name, code.text, code.used))


@functools.cache
def kernel_of(codes: tuple[Code, ...]) -> Variant:
    """It takes the number of threads, and for each part its first thread, the one after its last, and its arguments."""
    names, parameters, branches = ["tasks"], [_NUMBER], []
    for at, code in enumerate(codes):
        own = [f"x{at}_{number}" for number in range(len(code.parameters))]
        names += [f"first{at}", f"stop{at}", *own]
        parameters += [_NUMBER, _NUMBER, *code.parameters]
        branches.append(f"        {'elif' if at else 'if'} first{at} <= task < stop{at}:")
        branches.append(f"            part{at}(task - first{at}, {', '.join(own)})")
    text = "\n".join([f"def parts({', '.join(names)}):", "    for task in own_tasks(tasks):", *branches, ""])
    function = _defined("parts", text, [(f"part{at}", _function(code)) for at, code in enumerate(codes)])
    digest = hashlib.sha256(repr([(code.text, code.parameters) for code in codes]).encode()).hexdigest()[:24]
    return Variant.generated(function, parameters, f"generated-{codes[0].name}-{digest}")
