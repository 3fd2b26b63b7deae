"""The text of a generated kernel, and its machine code."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtensor_ops import maths, simd
from nbtensor_ops.kernel import EntryPoint, Variant, module_digest
from nbtensor_ops.language import Argument

# Every kernel may use these without `Source.use`.
_VOCABULARY: dict[str, Any] = {
    **{
        name: getattr(simd, name) for name in ("load", "store", "splat", "scalar", "prefetch", "claim", "stack", "lane")
    },
    **{name: getattr(maths, name) for name in ("like", "where", "fma")},
    "first_lanes": simd.first_lanes,
}


@functools.cache
def _load(name: str, text: str, dtype: np.dtype[Any], roles: tuple[Argument, ...], used: tuple[Any, ...]) -> EntryPoint:
    namespace = {"__name__": __name__, **_VOCABULARY, **dict(used)}
    exec(compile(text, f"<generated {name}>", "exec"), namespace)
    modules = sorted({simd.__name__, maths.__name__, *[function.__module__ for _, function in used]})
    digest = hashlib.sha256(b"".join([text.encode(), repr(roles).encode(), *map(module_digest, modules)]))
    symbol = f"nbt_generated_{name}_{dtype.name}_{digest.hexdigest()[:24]}"
    return Variant.generated(namespace[name], dtype, roles, symbol).entry_point(name)


class Source:
    """A kernel `name(lo, hi, *parameters)` under construction, in the language of `simd` and `maths`.

    Equal texts share their machine code, so a text may hold widths, but no batch size, rate or name of a user's.
    """

    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        self.name, self.dtype = name, dtype
        self._parameters: dict[str, Argument] = {}
        self._used: dict[str, Any] = {}
        self._lines: list[str] = []
        self._indent, self._names = "    ", 0

    def fresh(self, stem: str) -> str:
        """A name that nothing else has."""
        self._names += 1
        return f"{stem}{self._names}"

    def parameter(self, stem: str, role: Argument) -> str:
        """The name of a new last parameter."""
        self._parameters[name := self.fresh(stem)] = role
        return name

    def use(self, function: Any) -> str:
        """The name by which the kernel calls a formula, a primitive or another `inline` function."""
        name = f"{function.__module__.rpartition('.')[2]}_{function.__name__}"
        assert self._used.setdefault(name, function) is function
        return name

    def line(self, statement: str) -> None:
        """Append a statement."""
        self._lines.append(self._indent + statement)

    def let(self, stem: str, expression: str) -> str:
        """Append an assignment to a new variable, and return its name."""
        self.line(f"{(name := self.fresh(stem))} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """A loop or a condition, without its colon, whose body is what the `with` block appends."""
        self.line(f"{header}:")
        self._indent += "    "
        yield
        self._indent = self._indent[4:]

    @property
    def text(self) -> str:
        """The Python source."""
        return "\n".join([f"def {self.name}({', '.join(['lo', 'hi', *self._parameters])}):", *self._lines, ""])

    def load(self) -> EntryPoint:
        """The kernel, for `Recording.launch`. Numba is imported only if the disk cache does not have it."""
        return _load(self.name, self.text, self.dtype, (*self._parameters.values(),), (*self._used.items(),))
