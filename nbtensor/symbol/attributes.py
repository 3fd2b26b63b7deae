"""Attributes as the strings that MXNet keeps them in. Text is matched against patterns, never evaluated."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from nbtensor.core.arguments import MAX_RANK, DType, DTypeLike, as_choice, as_dtype, as_ints, as_shape
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import BUILDERS, Op, PartialShape
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE

# Node attributes that programs write bare, and that are stored between double underscores.
BARE_KEYS = ("lr_mult", "wd_mult", "ctx_group", "force_mirroring", "mirror_stage", "profiler_scope")

# The position of each is its number in MXNet's files.
_STYPES = (DENSE, ROW_SPARSE, CSR)
_DTYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")
_DTYPES_BY_NUMBER = {str(n): x for n, x in enumerate((*_DTYPES, "int16", "uint16", "uint32", "uint64", "bfloat16"))}
_NUMBERS_BY_DTYPE = {dtype: number for number, dtype in _DTYPES_BY_NUMBER.items()}

# A tuple has at most two numbers for each axis, except for the places at which to split.
MAX_ITEMS = 2 * MAX_RANK
MAX_SPLIT_INDICES = 100_000
_MAX_NUMBER_LENGTH = 400

_WORDS = {"None": None, "True": True, "False": False, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?\d+L?", re.ASCII)
_REAL = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.ASCII | re.IGNORECASE)


def describes_node(key: str) -> bool:
    """Whether `key` belongs to the node rather than to its operator."""
    return key in BARE_KEYS or (len(key) > 4 and key.startswith("__") and key.endswith("__"))


def stored_keys(attrs: Mapping[str, str]) -> dict[str, str]:
    """`attrs` with double underscores around the `BARE_KEYS`."""
    return {f"__{key}__" if key in BARE_KEYS else key: value for key, value in attrs.items()}


def to_text(value: Any) -> str:
    """An attribute in a form that MXNet parses."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(to_text, value))}{',' if len(value) == 1 else ''})"
    return str(value)


def _item_from_text(text: str) -> Any:
    if len(text) > _MAX_NUMBER_LENGTH:
        return text
    if _INTEGER.fullmatch(text):
        number = int(text.rstrip("L"))
        return number if -(2**63) <= number < 2**64 else float(text.rstrip("L"))
    return float(text) if _REAL.fullmatch(text) else _WORDS.get(text, text)


def from_text(key: str, text: str) -> Any:
    """The number, flag, None or flat tuple that `text` spells; anything else stays text."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("()", "[]"):
        return _item_from_text(text)
    limit = MAX_SPLIT_INDICES if key == "indices" else MAX_ITEMS
    inside = text[1:-1].strip().removesuffix(",")
    if inside.count(",") >= limit:
        raise InvalidArgument(f"{key} has more than {limit} items")
    items = tuple([_item_from_text(item.strip()) for item in inside.split(",")]) if inside else ()
    if any(isinstance(item, str) for item in items):
        raise InvalidArgument(f"{key} must be a flat tuple of numbers, not {text[:80]!r}")
    return items


@functools.cache
def keyword_defaults(builder: Callable[..., Any]) -> dict[str, Any]:
    """The default of each parameter that an operator's function takes by keyword."""
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return {name: at.default for name, at in inspect.signature(builder).parameters.items() if at.kind in kinds}


def operator_attributes(op: Op) -> dict[str, str]:
    """The attributes of an operator as text. MXNet cannot parse every None, so one that is the default is left out."""
    defaults = keyword_defaults(BUILDERS[op.name]) if op.name in BUILDERS else {}
    return {
        key: to_text(value)
        for key, value in op.attributes().items()
        if value is not None or defaults.get(key) is not None or key == "end"  # MXNet requires the end of a slice
    }


def partial_shape(shape: Any, what: str) -> PartialShape:
    """A user's shape, in which 0 or -1 is an unknown size, and no sizes at all an unknown rank."""
    return as_shape([0 if size == -1 else size for size in as_ints(shape, what)], what) or None


def dtype_number(dtype: DTypeLike) -> str:
    """The value of `__dtype__` for a dtype."""
    return _NUMBERS_BY_DTYPE[as_dtype(dtype).name]


def stype_number(stype: str) -> str:
    """The value of `__storage_type__` for a storage type."""
    return str(_STYPES.index(as_choice(stype, "stype", _STYPES)))


def declared_shape(attrs: Mapping[str, str]) -> PartialShape:
    """The shape in a variable's attributes."""
    return partial_shape(from_text("__shape__", attrs["__shape__"]), "__shape__") if "__shape__" in attrs else None


def declared_dtype(attrs: Mapping[str, str]) -> DType | None:
    """The dtype in a variable's attributes."""
    name = _DTYPES_BY_NUMBER.get(as_choice(attrs.get("__dtype__", "-1"), "__dtype__", ("-1", *_DTYPES_BY_NUMBER)))
    return None if name is None else as_dtype(name)


def declared_stype(attrs: Mapping[str, str]) -> str:
    """The storage type in a variable's attributes, by default dense."""
    return _STYPES[max(0, int(as_choice(attrs.get("__storage_type__", "0"), "__storage_type__", ("-1", *"012"))))]
