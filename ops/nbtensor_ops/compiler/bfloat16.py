"""LLVM's instructions between float32 and the bits of bfloat16. They are integer ones, which every device has."""

from typing import Any

from llvmlite import ir


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def widen(builder: Any, stored: Any) -> Any:
    """The float32 of a scalar or a vector of 16-bit words."""
    word = _like(stored, ir.IntType(32))
    return builder.bitcast(builder.shl(builder.zext(stored, word), word(16)), _like(stored, ir.FloatType()))


def narrow(builder: Any, value: Any) -> Any:
    """The inverse of `widen`: it drops the last bits, since a step or a cast has done its own `rounding`."""
    word = _like(value, ir.IntType(32))
    return builder.trunc(builder.lshr(builder.bitcast(value, word), word(16)), _like(value, ir.IntType(16)))
