"""Making symbols: variables, groups, and a node for any operator."""

import functools
import inspect
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from nbtensor import attribute
from nbtensor import name as naming
from nbtensor.core.arguments import DTypeLike, ShapeLike, as_float
from nbtensor.core.dispatch import SYMBOL_BUILDER, Keywords, report_stray_keyword
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.modes import local
from nbtensor.core.op import Function, Op
from nbtensor.core.spec import DENSE
from nbtensor.operators.custom import custom
from nbtensor.symbol import attributes
from nbtensor.symbol.attributes import describes_node, from_text, stored_keys, to_text
from nbtensor.symbol.nodes import Output, SymbolNode
from nbtensor.symbol.symbol import Symbol

# The automatic names that MXNet gives to Python's operators and to methods, where they are not the operator's.
_HINTS = {
    **{"elemwise_add": "_plus", "elemwise_sub": "_minus", "elemwise_mul": "_mul", "elemwise_div": "_div"},
    **{f"_{short}_scalar": f"_{short}scalar" for short in ("plus", "minus", "rminus", "mul", "div", "rdiv", "mod")},
    **{f"_{short}_scalar": f"_{short}scalar" for short in ("rmod", "power", "rpower", "maximum", "minimum", "hypot")},
    **{"SliceChannel": "split", "SwapAxis": "swapaxes", "reverse": "flip"},
}

# How a variable at an operator's input is initialized, unless it says otherwise.
_INITIALIZERS = {
    ("BatchNorm", 3): '["zero", {}]',
    ("BatchNorm", 4): '["one", {}]',
    ("BatchNorm_v1", 3): '["zero", {}]',
    ("BatchNorm_v1", 4): '["one", {}]',
    ("IdentityAttachKLSparseReg", 1): '["zero", {}]',
    ("LeakyReLU", 1): '["Constant", {"value": 0.25}]',
    ("UpSampling", 1): '["bilinear", {}]',
    ("_contrib_BatchNormWithReLU", 3): '["zero", {}]',
    ("_contrib_BatchNormWithReLU", 4): '["one", {}]',
    ("_contrib_SyncBatchNorm", 3): '["zero", {}]',
    ("_contrib_SyncBatchNorm", 4): '["one", {}]',
}


class SymbolMaker:
    """As the thread's builder, it makes every operator add a symbol node, even one that has no inputs."""

    makes_symbols = True

    def __init__(self, hint: str | None = None) -> None:
        self.hint = hint

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call an operator's function with this builder in charge."""
        mode = local.mode
        outer, mode.builder = mode.builder, self
        try:
            return function(*args, **kwargs)
        finally:
            mode.builder = outer

    def describe(self, op: Op, common: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        """The name and attributes of a new node."""
        extra = {key: value for key, value in common.items() if key not in ("name", "attr") and value is not None}
        for key in [key for key in extra if not describes_node(key)]:
            report_stray_keyword(op, key)
            del extra[key]
        # Unlike a variable's, an operator's attributes need not be text.
        given = {key: x.dumps() if hasattr(x, "dumps") else str(x) for key, x in (common.get("attr") or {}).items()}
        attrs, name = _node_attributes(given, extra), common.get("name")
        if attrs and (own := attrs.keys() & op.attributes().keys()):
            raise InvalidArgument(f"{op.name}: pass {min(own)} as an argument, not as an attribute")
        if name is not None and not isinstance(name, str):
            raise WrongType(f"{op.name}: name must be a string, not {name!r}")
        return naming.current().get(name, self.hint or _HINTS.get(op.name) or op.name.lower()), attrs


_PLAIN = SymbolMaker()


def _node_attributes(attr: Mapping[str, str] | None, extra: Mapping[str, Any]) -> dict[str, str]:
    for key, value in (attr or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise InvalidArgument(f"attributes must be strings, but got {key!r}: {value!r}")
    given = {**(attr or {}), **{key: to_text(value) for key, value in extra.items()}}
    return stored_keys(attribute.current().get(None)) | stored_keys(given)


def add_node(op: Op, inputs: Sequence[Any], common: Keywords) -> Symbol:
    """The symbol for `op` applied to symbols. Each input that is None becomes a variable named after the node."""
    entries: list[Output | None] = []
    for position, value in enumerate(inputs):
        if value is not None and not (isinstance(value, Symbol) and len(value._heads) == 1):
            what = f"{op.name}: the input {op.input_names[position] if position < len(op.input_names) else position!r}"
            if not isinstance(value, Symbol):
                raise WrongType(f"{what} must be a Symbol, not {type(value).__name__}")
            value._only_output(what)
        entries.append(None if value is None else value._heads[0])
    maker = local.mode.builder
    name, attrs = (maker if isinstance(maker, SymbolMaker) else _PLAIN).describe(op, common or {})
    node = SymbolNode(op, (), name, attrs)
    sources = []
    for position, entry in enumerate(entries):
        if entry is None:
            role, inherited = node.input_name(position), dict(attrs)
            if role != "weight" and hasattr(((common or {}).get("attr") or {}).get("__init__"), "dumps"):
                del inherited["__init__"]  # an initializer such as Xavier is meant for the weight, and refuses a bias
            if role == "weight" and getattr(op, "weight_stype", DENSE) != DENSE:
                inherited["__storage_type__"] = attributes.stype_number(op.weight_stype)  # type: ignore[attr-defined]
            entry = SymbolNode(None, (), f"{name}_{role}", inherited), 0
        if entry[0].op is None and (op.name, position) in _INITIALIZERS:
            entry[0].attrs.setdefault("__init__", _INITIALIZERS[op.name, position])
        sources.append(entry)
    node.inputs = sources
    return Symbol(node.outputs())


SYMBOL_BUILDER[:] = [add_node]


def _numbered_inputs(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The inputs of an operator that takes any number, with those called `arg0`, `arg1`... taken out of `kwargs`."""
    inputs = list(args)
    while f"arg{len(inputs)}" in kwargs:
        inputs.append(kwargs.pop(f"arg{len(inputs)}"))
    return inputs


def symbolic(function: Function, hint: str | None = None) -> Function:
    """An operator's function for `sym`: it always gives a symbol, and takes attributes as text too."""
    maker = SymbolMaker(hint)
    keeps_text = function is custom  # its keywords reach the user as they were written
    is_variadic = bool(function.__code__.co_flags & inspect.CO_VARARGS) and not keeps_text

    @functools.wraps(function)
    def make_symbol(*args: Any, **kwargs: Any) -> Any:
        for key, value in kwargs.items():
            if type(value) is str and not (keeps_text or key == "name" or describes_node(key)):
                kwargs[key] = from_text(key, value)
        return maker.call(function, _numbered_inputs(args, kwargs) if is_variadic else args, kwargs)

    return make_symbol  # type: ignore[return-value]


def symbolic_version(name: str, function: Function) -> Function:
    """`symbolic` for the function that is exported as `name`. As in MXNet, most automatic names follow that."""
    return symbolic(function, name.lower() if "common" in function.__annotations__ else None)


def symbolic_versions(module: ModuleType, named_after_operator: Container[str] = ()) -> dict[str, Any]:
    """`symbolic_version` of each function that `module` exports."""
    functions = {name: getattr(module, name) for name in module.__all__}
    return {
        name: symbolic(function) if name in named_after_operator else symbolic_version(name, function)
        for name, function in functions.items()
    }


def with_left_and_right(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """A function of two operands, which MXNet calls `lhs` and `rhs` in `nd`, but `left` and `right` in `sym`."""

    def combine(left: Any = None, right: Any = None, *, lhs: Any = None, rhs: Any = None) -> Any:
        if (left is None) == (lhs is None) or (right is None) == (rhs is None):
            raise WrongType(f"{function.__name__} needs each of its operands, left and right, once")
        return function(lhs if left is None else left, rhs if right is None else right)

    combine.__name__, combine.__qualname__, combine.__doc__ = function.__name__, function.__name__, function.__doc__
    return combine


def var(
    name: str,
    attr: Mapping[str, str] | None = None,
    shape: ShapeLike | None = None,
    lr_mult: float | None = None,
    wd_mult: float | None = None,
    dtype: DTypeLike = None,
    init: Any = None,
    stype: str | None = None,
    **kwargs: Any,
) -> Symbol:
    """A named input of a graph. In `shape`, 0 is an unknown size.

    `init` is an initializer or its `dumps()`. Further attributes need double underscores around their names.
    """
    if not isinstance(name, str):
        raise WrongType(f"the name of a variable must be a string, not {name!r}")
    for key in kwargs:
        if not describes_node(key):
            raise InvalidArgument(f"the attribute {key!r} of a variable must be written as __{key}__")
    if shape is not None:
        kwargs["__shape__"] = attributes.partial_shape(shape, "shape") or ()
    for key, multiplier in (("lr_mult", lr_mult), ("wd_mult", wd_mult)):
        if multiplier is not None:
            as_float(from_text(key, multiplier) if isinstance(multiplier, str) else multiplier, key)
            kwargs[key] = multiplier
    if dtype is not None:
        kwargs["__dtype__"] = attributes.dtype_number(dtype)
    if stype is not None:
        kwargs["__storage_type__"] = attributes.stype_number(stype)
    if init is not None:
        if not isinstance(init, str) and not hasattr(init, "dumps"):
            raise WrongType(f"init must be an initializer or a string, not {init!r}")
        kwargs["__init__"] = init if isinstance(init, str) else init.dumps()
    return Symbol([(SymbolNode(None, (), name, _node_attributes(attr, kwargs)), 0)])


def Group(symbols: Iterable[Symbol]) -> Symbol:
    """One symbol with the outputs of all `symbols`."""
    members = list(symbols)
    if not members or not all(isinstance(member, Symbol) for member in members):
        raise WrongType("Group needs a list of one or more symbols")
    return Symbol([entry for member in members for entry in member._heads])
