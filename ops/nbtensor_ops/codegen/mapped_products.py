"""The product of a CSR matrix and elementwise formulas of some tables, applied as each row is read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor_ops.codegen.source import Source
from nbtensor_ops.codegen.statements import Statement, Store, View, joint_stride
from nbtensor_ops.cpu.reductions import fold, padded
from nbtensor_ops.cpu.sparse.products import row_at
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import grain_for
from nbtensor_ops.language import Argument
from nbtensor_ops.recording import Place, Recording
from nbtensor_ops.simd import LANES
from nbtensor_ops.summation import TERMS_PER_BLOCK, settle

_ENTRIES_AHEAD = 24


def _width(view: View) -> int:
    return math.prod(view.shape[1:])


def can_apply(statements: Sequence[Statement], result: View) -> bool:
    """Whether `result` comes from formulas on whole rows or single columns, and perhaps a final sum of each row."""
    if not statements or result.store is not statements[-1].target.store or joint_stride(*result[1:3]) != 1:
        return False
    last, made = statements[-1], {statement.target.store: statement.target for statement in statements}

    def is_readable(view: View) -> bool:
        if view.store in made:  # in a register
            return _width(made[view.store]) == 1 or view == made[view.store]
        return _width(view) == 1 or view.strides[1] in (0, 1)

    return math.prod(result.shape) == last.target.store.size and all(
        len(each.target.shape) <= 2
        and _width(each.target) in (1, _width(last.target))
        and (each is last if each.sums else each.formula is not None)
        and all(map(is_readable, each.operands))
        for each in statements
    )


class _Writer:
    """Writes the kernel. `arguments` gets what each of its parameters stands for."""

    def __init__(self, statements: Sequence[Statement], places: Mapping[Store, Place], out: Place) -> None:
        self.source, self.statements = Source("mapped_dot", out.dtype), statements
        self.arguments: list[Any] = []
        self.out = self.parameter("out", Argument(None, 1, writes=True), out)
        self.buffers = {store: self.parameter("operand", Argument(None, 1), place) for store, place in places.items()}
        self.width = _width(statements[-1].target)
        self.lanes = str(LANES) if self.width % LANES == 0 else f"{self.width} - j"

    def parameter(self, stem: str, role: Argument, argument: Any) -> str:
        self.arguments.append(argument)
        return self.source.parameter(stem, role)

    def _read(self, view: View) -> str:
        source = self.source
        if view.store.constant is not None:
            return f"splat({self.out}, {self.parameter('number', Argument(None, 0), view.store.constant)})"
        buffer, is_one = self.buffers[view.store], _width(view) == 1 or not view.strides[1]
        within = f"* {view.strides[0]} + {view.start}" + " + j" * (not is_one)
        if view.strides[0]:
            source.line(f"prefetch({buffer}, ahead {within})")
            if not is_one and (view.strides[0] % LANES or view.start % LANES or self.source.dtype.itemsize > 4):
                source.line(f"prefetch({buffer}, ahead {within} + min({self.lanes}, {LANES}) - 1)")
        if is_one:
            return source.let("x", f"splat({buffer}, {buffer}[column {within}])")
        return source.let("x", f"load({buffer}, column {within}, {self.lanes})")

    def _mapped(self) -> str:
        """A variable for the lanes from `j` on of the function's row `column`, before any sum."""
        made: dict[Store, str] = {}
        loaded: dict[View, str] = {}
        for target, formula, operands, numbers, *_ in self.statements:
            loaded |= {x: self._read(x) for x in dict.fromkeys(operands) if x.store not in made and x not in loaded}
            inputs = [made.get(view.store) or loaded[view] for view in operands]
            value = ", ".join([*inputs, *[self.parameter("number", Argument(None, 0), k) for k in numbers]])
            made[target.store] = self.source.let("x", f"{self.source.use(formula)}({value})" if formula else value)
        return made[target.store]

    def write(self, indptr: str, indices: str, values: str) -> None:
        source, out, sums = self.source, self.out, self.statements[-1].sums
        find, settled = source.use(row_at), source.use(settle)
        source.line(f"zero = splat({out}, 0)")
        with source.block(f"for row in range({find}({indptr}, lo), {find}({indptr}, hi))"):
            source.line(f"start, stop = {indptr}[row], {indptr}[row + 1]")
            source.line("whole = rest = zero")
            with source.block(f"for j in range(0, {self.width}, {LANES})"):
                source.line("total = recent = zero")
                with source.block(f"for first in range(start, stop, {TERMS_PER_BLOCK})"):
                    with source.block(f"for entry in range(first, min(first + {TERMS_PER_BLOCK}, stop))"):
                        source.line(f"column = {indices}[entry]")
                        source.line(f"ahead = {indices}[min(entry + {_ENTRIES_AHEAD}, len({indices}) - 1)]")
                        source.line(f"recent = fma({values}[entry], {self._mapped()}, recent)")
                    source.line(f"total, recent = {settled}(total, recent)")
                if sums:
                    kept = f"{source.use(padded)}(total, {self.lanes}, zero)"
                    source.line(f"whole, rest = {settled}(whole, rest + {kept})")
                else:
                    source.line(f"store({out}, row * {self.width} + j, {self.lanes}, total)")
            if sums:
                source.line(f"{out}[row] = lane({source.use(fold)}({source.use(add)}, whole), 0)")


def record_mapped_product(
    recording: Recording, statements: Sequence[Statement], places: Mapping[Store, Place], matrix: Any, out: Place
) -> None:
    """Record the product of `matrix`, which has a Place for each CSR buffer, and what `statements` make of `places`."""
    writer, ids = _Writer(statements, places, out), Argument("int64", 1)
    writer.write(
        writer.parameter("indptr", ids, matrix.indptr),
        writer.parameter("indices", ids, matrix.indices),
        writer.parameter("values", Argument(None, 1), matrix.values),
    )
    grain = grain_for(len(statements) * writer.width // 4 + 4)
    recording.launch(writer.source.load(), matrix.indices.size + out.shape[0], grain, *writer.arguments)
