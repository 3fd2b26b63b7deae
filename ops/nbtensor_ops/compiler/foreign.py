"""Numba's typing and translation of `foreign.call_with_pointers`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin

from nbtensor_ops.compiler.buffers import I64, Buffer, address, typed_by
from nbtensor_ops.foreign import POINTERS, call_with_pointers

typed_by(call_with_pointers)(lambda function, addresses, at: types.none if isinstance(addresses, Buffer) else None)


@lower_builtin(call_with_pointers, types.VarArg(types.Any))
def _call_with_pointers(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    function, addresses, at = values
    pointer, first = I64.as_pointer(), address(context, builder, addresses, signature.args[2], at, I64(POINTERS))
    arguments = [builder.inttoptr(builder.load(builder.gep(first, [I64(k)])), pointer) for k in range(POINTERS)]
    builder.call(
        builder.inttoptr(function, ir.FunctionType(ir.VoidType(), [pointer] * POINTERS).as_pointer()), arguments
    )
    return context.get_dummy_value()
