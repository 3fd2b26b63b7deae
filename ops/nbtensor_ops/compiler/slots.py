"""Kernels are compiled with a slot in place of each formula, so that Numba's work on one serves all its variants.

A call of a slot is a call of an undefined function. A variant's formula is linked in under that name.
"""

import functools
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import signature
from numba.extending import lower_builtin, models, register_model

# For the name of each undefined function: its slot, and the types that it takes and gives.
_CALLS: dict[str, tuple["Slot", tuple[Any, ...], Any]] = {}
_NAMES: dict[tuple["Slot", tuple[Any, ...]], str] = {}


class Slot(types.Callable, types.Opaque):
    """The formula at a `position` among a kernel's parameters. It gives the types that the dispatcher `model` does."""

    def __init__(self, position: int, model: Any) -> None:
        self.position, self.model = position, model
        super().__init__(f"Slot({position}, {id(model)})")

    def get_call_type(self, context: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        arguments = tuple(map(types.unliteral, arguments))
        return signature(compiled_for(self.model, arguments).signature.return_type, *arguments)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, call: Any) -> Any:
        return self


register_model(Slot)(models.OpaqueModel)


def compiled_for(dispatcher: Any, kinds: tuple[Any, ...]) -> Any:
    """Numba's result for a function and the types of its arguments."""
    dispatcher.compile(kinds)
    return dispatcher.overloads[kinds]


def module_of(compiled: Any) -> Any:
    """A copy of the LLVM module in one of Numba's results."""
    return llvm.parse_assembly(compiled.library.get_llvm_str())


def _call(slot: Slot, context: Any, builder: Any, call: Any, values: Any) -> Any:
    name = _NAMES.setdefault((slot, call.args), f"slot.{len(_NAMES)}")
    _CALLS[name] = slot, call.args, call.return_type
    kind = context.call_conv.get_function_type(call.return_type, call.args)
    callee = cgutils.get_or_insert_function(builder.module, kind, name)
    status, result = context.call_conv.call_function(builder, callee, call.return_type, call.args, values)
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    return result


@functools.cache
def slot_for(position: int, model: Any) -> Slot:
    """The `Slot` with these fields, which kernels can call."""
    slot = Slot(position, model)
    lower_builtin(slot, types.VarArg(types.Any))(functools.partial(_call, slot))
    return slot


def fill_slots(module: Any, formulas: Mapping[int, Any]) -> bool:
    """Link in the dispatcher at each position. False if one does not give the types that its slot does."""
    while names := [f.name for f in module.functions if f.is_declaration and f.name in _CALLS]:
        slot, kinds, result = _CALLS[names[0]]  # a formula may call the slots that it is given
        compiled = compiled_for(formulas[slot.position], kinds)
        if compiled.signature.return_type != result:
            return False
        part = module_of(compiled)
        part.get_function(compiled.fndesc.mangled_name).name = names[0]
        module.link_in(part)
    return True
