"""The Numba type of a kernel's buffers.

Numba's own arrays have no float16, test every index for a negative value and compile slowly.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, signature
from numba.core.typing.templates import infer_getattr as type_attributes
from numba.core.typing.templates import infer_global as type_global
from numba.extending import lower_builtin, lower_getattr, models, register_model

from nbtensor_ops.compiler import bfloat16
from nbtensor_ops.dtypes import computing_dtype, is_bfloat16, is_half
from nbtensor_ops.kernel import CHECK_BOUNDS

I64 = ir.IntType(64)


class Half(ir.Type):
    """LLVM's 16-bit float."""

    intrinsic_name = "f16"

    def _to_string(self) -> str:
        return "half"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Half)

    def __hash__(self) -> int:
        return hash(Half)


def computed_as(dtype: np.dtype[Any]) -> Any:
    """The Numba type that elements of `dtype` are read as."""
    return from_dtype(np.dtype("uint8") if dtype.kind == "b" else computing_dtype(dtype))


class Buffer(types.Type):
    """A pointer and a shape."""

    def __init__(self, dtype: np.dtype[Any], rank: int, writes: bool) -> None:
        self.is_half, self.is_bfloat16 = is_half(dtype), is_bfloat16(dtype)
        self.element = computed_as(dtype)
        self.stored = types.uint16 if self.is_half else self.element
        self.rank, self.writes = rank, writes
        super().__init__(f"Buffer({dtype.name}, {rank}, {writes})")


@register_model(Buffer)
class _BufferModel(models.StructModel):
    def __init__(self, manager: Any, kind: Buffer) -> None:
        members = [("data", types.CPointer(kind.stored)), ("shape", types.UniTuple(types.int64, kind.rank))]
        super().__init__(manager, kind, members)


def typed_by(*functions: Any, literals: bool = False) -> Any:
    """Register a rule that maps argument types to a result type, or to None if they do not fit."""

    def register(rule: Any) -> Any:
        def generic(self: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
            arguments = arguments if literals else tuple(map(types.unliteral, arguments))
            result = rule(*arguments)
            return None if result is None else signature(result, *arguments)

        for function in functions:
            members = {"key": function, "generic": generic, "prefer_literal": literals}
            type_global(function)(type("Template", (AbstractTemplate,), members))
        return rule

    return register


def _sizes(builder: Any, buffer: Any) -> list[Any]:
    sizes: list[Any] = cgutils.unpack_tuple(builder, builder.extract_value(buffer, 1))
    return sizes


def _size(builder: Any, buffer: Any) -> Any:
    size, *others = _sizes(builder, buffer)
    for other in others:
        size = builder.mul(size, other)
    return size


def is_index(kind: Any, index: Any) -> bool:
    """Whether `index` is a flat index, or one integer per axis, of a buffer."""
    if not isinstance(kind, Buffer):
        return False
    if isinstance(index, types.BaseTuple):
        return len(index) == kind.rank and all(isinstance(part, types.Integer) for part in index)
    return isinstance(index, types.Integer)


def address(context: Any, builder: Any, buffer: Any, index_type: Any, index: Any, count: Any = None) -> Any:
    """The pointer to an element. With bounds checks on, `count` elements from there must exist."""
    if isinstance(index_type, types.BaseTuple):
        parts = zip(cgutils.unpack_tuple(builder, index), index_type, _sizes(builder, buffer), strict=True)
        flat = I64(0)
        for part, part_type, size in parts:
            flat = builder.add(builder.mul(flat, size), context.cast(builder, part, part_type, types.int64))
    else:
        flat = context.cast(builder, index, index_type, types.int64)
    if CHECK_BOUNDS and count is not None:
        with builder.if_then(builder.icmp_signed(">", count, I64(0))):
            for end in (flat, builder.add(flat, builder.sub(count, I64(1)))):
                cgutils.do_boundscheck(context, builder, end, _size(builder, buffer))
    return builder.gep(builder.extract_value(buffer, 0), [flat])


def shaped_like(model: Any, element: Any) -> Any:
    """The LLVM type `element`, as a vector if the type `model` is one."""
    return ir.VectorType(element, model.count) if isinstance(model, ir.VectorType) else element


def widen(builder: Any, kind: Buffer, stored: Any) -> Any:
    """Turn stored elements into the type that kernels compute in."""
    if not kind.is_half:
        return stored
    if kind.is_bfloat16:
        return bfloat16.widen(builder, stored)
    half = builder.bitcast(stored, shaped_like(stored.type, Half()))
    return builder.fpext(half, shaped_like(stored.type, ir.FloatType()))


def narrow(builder: Any, kind: Buffer, value: Any) -> Any:
    """The inverse of `widen`."""
    if not kind.is_half:
        return value
    if kind.is_bfloat16:
        return bfloat16.narrow(builder, value)
    half = builder.fptrunc(value, shaped_like(value.type, Half()))
    return builder.bitcast(half, shaped_like(value.type, ir.IntType(16)))


typed_by(operator.getitem)(lambda kind, index: kind.element if is_index(kind, index) else None)
typed_by(operator.setitem)(lambda kind, index, _: types.none if is_index(kind, index) and kind.writes else None)
typed_by(len)(lambda kind: types.int64 if isinstance(kind, Buffer) else None)


@lower_builtin(operator.getitem, Buffer, types.Any)
def _read(context: Any, builder: Any, call: Any, values: Any) -> Any:
    pointer = address(context, builder, values[0], call.args[1], values[1], I64(1))
    return widen(builder, call.args[0], builder.load(pointer))


@lower_builtin(operator.setitem, Buffer, types.Any, types.Any)
def _write(context: Any, builder: Any, call: Any, values: Any) -> Any:
    kind = call.args[0]
    value = narrow(builder, kind, context.cast(builder, values[2], call.args[2], kind.element))
    builder.store(value, address(context, builder, values[0], call.args[1], values[1], I64(1)))
    return context.get_dummy_value()


lower_builtin(len, Buffer)(lambda context, builder, call, values: _sizes(builder, values[0])[0])
lower_getattr(Buffer, "shape")(lambda context, builder, kind, value: builder.extract_value(value, 1))
lower_getattr(Buffer, "size")(lambda context, builder, kind, value: _size(builder, value))


@type_attributes
class _BufferAttributes(AttributeTemplate):
    key = Buffer

    def resolve_shape(self, kind: Buffer) -> Any:
        return types.UniTuple(types.int64, kind.rank)

    def resolve_size(self, kind: Buffer) -> Any:
        return types.int64
