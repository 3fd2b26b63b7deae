"""The meaning on a GPU of buffers, of the primitives in `maths` and `language`, and of `@inline` functions.

Functions are copied with their globals replaced rather than registered with Numba, where the CPU's
translations of the same functions would compete with these.
"""

import dis
import functools
import operator
import types as python
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from nbtensor_ops import maths
from nbtensor_ops.backend import DType
from nbtensor_ops.compiler import bfloat16
from nbtensor_ops.cuda import language
from nbtensor_ops.cuda.compiler.toolkit import cuda
from nbtensor_ops.cuda.kernel import Parameter
from nbtensor_ops.cuda.runtime.device import Device
from nbtensor_ops.dtypes import is_bfloat16
from nbtensor_ops.language import INLINE_FUNCTIONS, Number

# isort: split
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.extending import intrinsic, lower_builtin, models, register_model
from numba.cuda.typing.templates import AbstractTemplate, infer_global

_I16, _I32 = ir.IntType(16), ir.IntType(32)
_SHARED_SPACE = 3
_WARP, _BLOCK = Device.warp, Device.block


def _number_type(dtype: DType) -> Any:
    return getattr(types, {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}.get(dtype.name, dtype.name))


class Pointer(types.Type):
    """The type of a buffer."""

    def __init__(self, parameter: Parameter) -> None:
        _, self.held, self.writes, self.pack = parameter
        self.stored, self.number = _number_type(self.held), _number_type(language.computed_as(self.held))
        self.element = types.UniTuple(self.number, self.pack) if self.pack else self.number
        super().__init__(f"Pointer({self.held}, {self.pack}, {self.writes})")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, manager.lookup(kind.stored).get_value_type().as_pointer())


def type_of(parameter: Parameter) -> Any:
    """The Numba type of a kernel's parameter."""
    if parameter.form == "number":
        return _number_type(parameter.dtype)
    if parameter.form == "numbers":
        return types.UniTuple(_number_type(parameter.dtype), language.AXES)
    return Pointer(parameter)


@infer_global(operator.getitem)
class _Read(AbstractTemplate):
    def generic(self, kinds: Any, keywords: Any) -> Any:
        fits = isinstance(kinds[0], Pointer) and isinstance(kinds[1], types.Integer)
        return kinds[0].element(kinds[0], types.int64) if fits else None


@infer_global(operator.setitem)
class _Write(AbstractTemplate):
    def generic(self, kinds: Any, keywords: Any) -> Any:
        pointer, index, value = kinds
        if not (isinstance(pointer, Pointer) and pointer.writes and isinstance(index, types.Integer)):
            return None
        return types.none(pointer, types.int64, pointer.element if pointer.pack else types.unliteral(value))


def _instruction(builder: Any, text: str, constraints: str, result: Any, value: Any) -> Any:
    return builder.asm(ir.FunctionType(result, [value.type]), f"{text} $0, $1;", constraints, [value], False)


def _widen(context: Any, builder: Any, kind: Pointer, stored: Any) -> Any:
    if is_bfloat16(kind.held):
        return bfloat16.widen(builder, stored)
    if kind.held == np.float16:
        return _instruction(builder, "cvt.f32.f16", "=f,h", ir.FloatType(), stored)
    return context.cast(builder, stored, kind.stored, kind.number)


def _narrow(context: Any, builder: Any, kind: Pointer, value: Any, source: Any) -> Any:
    if is_bfloat16(kind.held):
        return bfloat16.narrow(builder, context.cast(builder, value, source, kind.number))
    if kind.held == np.float16:
        if source == types.float64:
            return _instruction(builder, "cvt.rn.f16.f64", "=h,d", _I16, value)
        return _instruction(builder, "cvt.rn.f16.f32", "=h,f", _I16, context.cast(builder, value, source, kind.number))
    if kind.held == np.bool_:
        value, source = context.cast(builder, value, source, types.boolean), types.boolean
    elif kind.number == types.int64:  # a negative float wraps around in a narrow unsigned type, as on the CPU
        value, source = context.cast(builder, value, source, types.int64), types.int64
    return context.cast(builder, value, source, kind.stored)


def _address(builder: Any, kind: Pointer, pointer: Any, index: Any) -> Any:
    if kind.pack > 1:
        pointer = builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, kind.pack).as_pointer())
    return builder.gep(pointer, [index], inbounds=True)


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _read(context: Any, builder: Any, call: Any, values: Any) -> Any:
    kind = call.args[0]
    stored = builder.load(_address(builder, kind, *values), align=kind.held.itemsize * (kind.pack or 1))
    parts = [builder.extract_element(stored, _I32(k)) for k in range(kind.pack)] if kind.pack > 1 else [stored]
    numbers = [_widen(context, builder, kind, part) for part in parts]
    return cgutils.pack_array(builder, numbers) if kind.pack else numbers[0]


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Any)
def _write(context: Any, builder: Any, call: Any, values: Any) -> Any:
    kind = call.args[0]
    numbers, source = (
        (cgutils.unpack_tuple(builder, values[2]), kind.number) if kind.pack else (values[2:], call.args[2])
    )
    parts = [_narrow(context, builder, kind, number, source) for number in numbers]
    stored = parts[0]
    if kind.pack > 1:
        stored = ir.VectorType(stored.type, kind.pack)(ir.Undefined)
        for k, part in enumerate(parts):
            stored = builder.insert_element(stored, part, _I32(k))
    builder.store(stored, _address(builder, kind, *values[:2]), align=kind.held.itemsize * (kind.pack or 1))
    return context.get_dummy_value()


def _common(*kinds: Any) -> Any:
    """The widest float among `kinds`, or without one the 64-bit integer that holds them."""
    return next((kind for kind in (types.float64, types.float32, types.uint64) if kind in kinds), types.int64)


def _libdevice(builder: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    signature = ir.FunctionType(kind, [kind] * len(values))
    name = f"__nv_{name}{'f' * isinstance(kind, ir.FloatType)}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _quotient(builder: Any, kind: Any, a: Any, b: Any) -> Any:
    by_zero = builder.icmp_signed("==", b, b.type(0))
    is_special = builder.or_(by_zero, builder.icmp_signed("==", b, b.type(-1))) if kind.signed else by_zero
    plain = (builder.sdiv if kind.signed else builder.udiv)(a, builder.select(is_special, b.type(1), b))
    return builder.select(by_zero, b.type(0), builder.select(is_special, builder.neg(a), plain))


def _on_integers(builder: Any, name: str, kind: Any, a: Any, *others: Any) -> Any:
    if name == "fabs":
        return builder.select(builder.icmp_signed("<", a, a.type(0)), builder.neg(a), a) if kind.signed else a
    if name == "fma":
        return builder.add(builder.mul(a, others[0]), others[1])
    if name not in ("divide", "fmod"):
        raise TypeError(f"{name} needs floating-point numbers, not {kind}")
    quotient = _quotient(builder, kind, a, *others)
    return quotient if name == "divide" else builder.sub(a, builder.mul(quotient, *others))


def _elementary(name: str) -> Any:
    def typed(*kinds: Any) -> Any:
        kind = _common(*kinds)

        def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
            if isinstance(kind, types.Integer):
                return _on_integers(builder, name, kind, *values)
            return builder.fdiv(*values) if name == "divide" else _libdevice(builder, name, *values)

        return kind(*[kind] * len(kinds)), lower

    if name == "fma":
        return intrinsic(lambda typing, a, b, c: typed(a, b, c))
    if name in ("divide", "pow", "fmod", "hypot"):
        return intrinsic(lambda typing, a, b: typed(a, b))
    return intrinsic(lambda typing, x: typed(x))


@intrinsic
def _like(typing: Any, model: Any, value: Any) -> Any:
    return model(model, value), lambda context, builder, call, values: context.cast(builder, values[1], value, model)


@intrinsic
def _where(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    kind = _common(if_true, if_false)
    return kind(types.boolean, kind, kind), lambda context, builder, call, values: builder.select(*values)


@intrinsic
def _split(typing: Any, number: Any, divisor: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        quotient = builder.udiv(*values)
        return cgutils.pack_array(builder, [quotient, builder.sub(values[0], builder.mul(quotient, values[1]))])

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), lower


class _Cursor(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Cursor", types.int64)


class _Steps(types.SimpleIterableType):
    def __init__(self) -> None:
        super().__init__("Steps", _Cursor())


@register_model(_Steps)
@register_model(_Cursor)
class _StepsModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        position = types.EphemeralPointer(types.int64) if isinstance(kind, _Cursor) else types.int64
        super().__init__(manager, kind, [("position", position), ("stop", types.int64), ("step", types.int64)])


@lower_builtin("getiter", _Steps)
def _start(context: Any, builder: Any, call: Any, values: Any) -> Any:
    start, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    return cgutils.make_anonymous_struct(builder, [cgutils.alloca_once_value(builder, start), stop, step])


@lower_builtin("iternext", _Cursor)
@iternext_impl(RefType.UNTRACKED)
def _advance(context: Any, builder: Any, call: Any, values: Any, result: Any) -> None:
    slot, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    position = builder.load(slot)
    builder.store(builder.add(position, step), slot)
    result.set_valid(builder.icmp_signed("<", position, stop))
    result.yield_(position)


@intrinsic
def _strided(typing: Any, start: Any, stop: Any, step: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, values)

    return _Steps()(types.int64, types.int64, types.int64), lower


@intrinsic
def _element(typing: Any, buffer: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        number = context.cast(builder, values[1], value, buffer.number)
        return cgutils.pack_array(builder, [number] * buffer.pack) if buffer.pack else number

    return buffer.element(buffer, value), lower


@intrinsic
def _replaced(typing: Any, pack: Any, position: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        old, at, new = cgutils.unpack_tuple(builder, values[0]), values[1], values[2]
        chosen = [builder.select(builder.icmp_signed("==", at, at.type(k)), new, own) for k, own in enumerate(old)]
        return cgutils.pack_array(builder, chosen)

    return pack(pack, types.int64, pack.dtype), lower


@intrinsic
def _as_bits(typing: Any, value: Any) -> Any:
    kind = types.int32 if value.bitwidth == 32 else types.int64
    return kind(value), lambda context, builder, call, values: builder.bitcast(values[0], ir.IntType(value.bitwidth))


@intrinsic
def _from_bits(typing: Any, model: Any, bits: Any) -> Any:
    kind = types.int32 if model.bitwidth == 32 else types.int64
    return model(model, kind), lambda context, builder, call, values: builder.bitcast(values[1], values[0].type)


@intrinsic
def _shared_words(typing: Any) -> Any:
    """A word for each thread of the block. Numba's shared arrays cannot be linked into a kernel twice."""

    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        kind = ir.ArrayType(ir.IntType(64), _BLOCK)
        words = cgutils.add_global_variable(builder.module, kind, "shared_words", _SHARED_SPACE)
        words.linkage, words.align, words.initializer = "internal", 8, kind(ir.Undefined)
        first = builder.bitcast(words, kind.element.as_pointer(_SHARED_SPACE))
        return builder.addrspacecast(first, kind.element.as_pointer())

    return Pointer(Parameter("buffer", np.dtype("int64"), True, 0))(), lower


@intrinsic
def _block_memory(typing: Any, model: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        kind = ir.ArrayType(values[0].type.pointee, language.BLOCK_MEMORY * (model.pack or 1))
        memory = cgutils.add_global_variable(builder.module, kind, "block_memory", _SHARED_SPACE)
        memory.linkage, memory.align, memory.initializer = "internal", 16, kind(ir.Undefined)
        return builder.addrspacecast(builder.bitcast(memory, kind.element.as_pointer(_SHARED_SPACE)), values[0].type)

    return Pointer(Parameter("buffer", model.held, True, model.pack))(model), lower


def _shuffle(value: Number, distance: int, lanes: int) -> Number:
    return _from_bits(value, cuda.shfl_xor_sync(_team_mask(lanes), _as_bits(value), np.int32(distance)))


def _swap_in_block(value: Number, distance: int) -> Number:
    shared = _shared_words()
    shared[cuda.threadIdx.x] = _as_bits(value)
    cuda.syncthreads()
    other = shared[cuda.threadIdx.x ^ distance]
    cuda.syncthreads()
    return _from_bits(value, other)


def _normpdf(x: Number) -> Number:
    return maths.exp(x * maths.like(x, -0.5) * x) * maths.like(x, maths.NORMAL_PEAK)


_device_function = cuda.jit(device=True)


@_device_function
def _team_mask(lanes: int) -> Number:
    return np.int32(((1 << lanes) - 1) << (cuda.threadIdx.x & (_WARP - lanes)))


_PRIMITIVES: dict[Callable[..., Any], Any] = {
    maths.like: _like,
    maths.where: _where,
    maths.bits_of: _device_function(lambda x: np.uint32(_as_bits(x))),
    maths.from_bits: _device_function(lambda bits: _from_bits(np.float32(0), np.int32(bits))),
    maths.lane_numbers: _device_function(lambda model: np.uint32(0)),
    language.split: _split,
    language.strided: _strided,
    language.element: _element,
    language.replaced: _replaced,
    language.shuffle: _device_function(_shuffle),
    language.sync_team: _device_function(lambda lanes: cuda.syncwarp(_team_mask(lanes))),
    language.swap_in_block: _device_function(_swap_in_block),
    language.block_memory: _block_memory,
    language.block_barrier: _device_function(lambda: cuda.syncthreads()),
    language.thread_index: _device_function(lambda: cuda.grid(1)),
    language.thread_count: _device_function(lambda: cuda.gridsize(1)),
    language.warp_size: _device_function(lambda: _WARP),
}


@functools.cache
def _translated_function(function: Callable[..., Any]) -> Any:
    if function in _PRIMITIVES:
        return _PRIMITIVES[function]
    if function is maths.normpdf:  # NVIDIA's library lacks it
        return _device_function(with_translated_names(_normpdf))
    if function.__module__ == maths.__name__:
        return _elementary(function.__name__)
    return _device_function(with_translated_names(function)) if function in INLINE_FUNCTIONS else function


@functools.cache
def _translated_module(module: python.ModuleType) -> python.ModuleType:
    copy = python.ModuleType(f"{module.__name__}_on_gpu")
    vars(copy).update(__getattr__=lambda name: translated(getattr(module, name)))
    return copy


def translated(value: Any) -> Any:
    """What a name that is bound to `value` means in device code."""
    if isinstance(value, python.ModuleType) and value.__name__.startswith("nbtensor_ops."):
        return _translated_module(value)
    return _translated_function(value) if isinstance(value, python.FunctionType) else value


def with_translated_names(function: Any) -> Any:
    """A copy of `function` that calls device functions."""
    code, known = function.__code__, function.__globals__
    used = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    names = {name: translated(known[name]) for name in ("__name__", "__builtins__", *used) if name in known}
    cells = tuple(python.CellType(translated(cell.cell_contents)) for cell in function.__closure__ or ())
    copy = python.FunctionType(code, names, function.__name__, function.__defaults__, cells)
    copy.__qualname__ = function.__qualname__
    return copy
