"""Parameters as named arrays: saving them, and setting all of them or none."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

import numpy as np

from nbtensor.core.arguments import as_choice
from nbtensor.core.array import Tensor
from nbtensor.core.completion import run_to_end
from nbtensor.core.context import Context
from nbtensor.core.errors import FormatError, InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.writes import last_write, memory_id
from nbtensor.gluon.initial_values import Contexts, as_contexts
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.changes import changes
from nbtensor.ndarray.file_rows import file_source_of, holds_bfloat16
from nbtensor.ndarray.files import read_file, save
from nbtensor.ndarray.streamed import RowSource, row_spans, stream_into
from nbtensor_ops.backend import HostArray
from nbtensor_ops.dtypes import is_bfloat16

_MAX_NAMES_SHOWN = 8
# In an exported graph, the variables for arrays that forward used but that are not parameters.
CONSTANT_PREFIX = "_constant"


class ParameterMismatch(InvalidArgument, AssertionError):
    """Saved values do not fit the parameters. MXNet programs catch this as an AssertionError."""


def read_named(filename: FilePath) -> dict[str, Tensor]:
    """The arrays in a parameter file, checked. Large ones are read only as they are written to their parameters."""
    values = read_file(filename, is_for_refill=True)
    if not isinstance(values, dict) and values:
        raise FormatError(f"{filename} holds a list of arrays without names, so it is not a parameter file")
    return dict(values)


def save_named(filename: FilePath, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Write a parameter file, given what `Parameter._saved` returns under each name."""
    save(filename, {name + ending: x for name, arrays in saved.items() for ending, x in arrays.items()})


def _listed(names: list[str]) -> str:
    more = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(map(repr, names[:_MAX_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")


def _match(
    parameters: Mapping[str, Parameter], names: list[str], prefix: str, aliases: Mapping[str, Parameter]
) -> dict[str, Parameter]:
    """The parameter for each saved name that has one: by structural name, else by a 1.x name."""
    structural = {**aliases, **parameters}
    legacy = {parameter.name: parameter for parameter in parameters.values()}
    # The number in an automatic prefix only tells how many such blocks the saving process had made.
    numbered = re.fullmatch(r"(.*\D)\d+_", prefix)
    bare = {name: re.sub(r"^(arg|aux):", "", name) for name in names}
    matches = {name: structural[bare[name]] for name in names if bare[name] in structural}
    taken = set(matches.values())
    rest = [name for name in names if name not in matches]
    pattern = re.compile(rf"{re.escape(numbered[1])}\d+_" if numbered else "(?!)")
    saved_prefixes = {found[0] for name in rest if (found := pattern.match(bare[name]))}
    saved_prefix = saved_prefixes.pop() if len(saved_prefixes) == 1 else ""
    for name in rest:
        key = bare[name]
        candidates = structural.get(prefix + key), legacy.get(prefix + key), legacy.get(key)
        found_parameter = next(filter(None, candidates), legacy.get(prefix + key.removeprefix(saved_prefix)))
        if found_parameter is not None and found_parameter not in taken:
            matches[name] = found_parameter
    return matches


def load_values(
    parameters: Mapping[str, Parameter],
    values: Mapping[str, Tensor],
    ctx: Contexts,
    allow_missing: bool,
    ignore_extra: bool,
    cast_dtype: bool,
    dtype_source: str,
    *,
    prefix: str,
    aliases: Mapping[str, Parameter] | None = None,
    file: FilePath | None = None,
    is_disposable: bool = False,
) -> None:
    """Check everything, then set the parameters. Disposable values may be taken over instead of copied."""
    as_choice(dtype_source, "dtype_source", ("current", "saved"))
    if not isinstance(values, Mapping):
        raise WrongType(f"the values must be a dict of NDArrays, not {type(values).__name__}")
    contexts, source = as_contexts(ctx), "the dict" if file is None else str(file)
    matches = _match(parameters, list(values), prefix, aliases or {})
    matched = set(matches.values())
    missing = [key for key, parameter in parameters.items() if parameter not in matched]
    known = {name + ending for name, parameter in matches.items() for ending in ("", *parameter._saved_beside)}
    extra = [name for name in values if name not in known and not name.startswith(f"arg:{CONSTANT_PREFIX}")]
    if missing and not allow_missing:
        others = f" It has {_listed(extra)}, which match no parameter." if extra else ""
        raise ParameterMismatch(
            f"parameter {_listed(missing)} is missing from {source}.{others} Pass allow_missing=True to load the rest"
        )
    if extra and not ignore_extra:
        raise ParameterMismatch(
            f"{source} has the extra parameter {_listed(extra)}, which is not present in the block; "
            "pass ignore_extra=True to skip it"
        )
    chosen: dict[Parameter, tuple[str, Tensor]] = {}
    loaders: dict[Parameter, Callable[..., None]] = {}
    for name, parameter in matches.items():
        value = values[name]
        try:
            loaders[parameter] = _checked_loader(parameter, name, values, cast_dtype)
        except InvalidArgument as error:
            raise ParameterMismatch(f"cannot load {source}: {error}") from None
        is_cast = cast_dtype and dtype_source == "saved" and not _has_dtype_of(parameter, value)
        parameter._check_change(value._spec.dtype if is_cast else None, contexts)
        parameter._check_assignable()
        earlier_name, earlier = chosen.setdefault(parameter, (name, value))
        if earlier is not value and not _are_equal(earlier, value):
            raise ParameterMismatch(f"{earlier_name!r} and {name!r} are one tied parameter, but differ in {source}")
    # A value that is another parameter's array must be read before that is written.
    held = {memory_id(array) for parameter in chosen for array in parameter._arrays.values()}
    safe = {parameter: x.copy() if memory_id(x) in held else x for parameter, (_, x) in chosen.items()}
    _set_all(safe, loaders, contexts, cast_dtype and dtype_source == "saved", is_disposable)


class _HalfLoaded(RowSource):
    """Stands in for the values of parameters that a failed load has left partly old and partly new."""

    def check_whole(self) -> NoReturn:
        raise MXNetError("a load stopped with only some of these parameters set; load them again before using them")

    def block(self, start: int, stop: int) -> HostArray:
        self.check_whole()


def _versions(parameters: Iterable[Parameter]) -> list[tuple[int, int]]:
    return [(memory_id(array), last_write(array)) for item in parameters for array in item._arrays.values()]


def _set_all(
    values: Mapping[Parameter, Tensor],
    loaders: Mapping[Parameter, Callable[..., None]],
    contexts: list[Context] | None,
    takes_dtype: bool,
    is_disposable: bool,
) -> None:
    """Write in place, where there is no way back: an interrupted load is finished, or else its arrays are barred."""
    before, attempted = _versions(values), set()

    def set_one(parameter: Parameter, value: Tensor) -> None:
        if parameter in attempted:
            changes.note_replaced_arrays()  # the first attempt may have stopped just short of that
        attempted.add(parameter)
        if takes_dtype and not _has_dtype_of(parameter, value):
            parameter.cast(value.dtype)
        loaders[parameter](value, contexts, is_disposable)

    def bar_all() -> None:
        if _versions(values) != before:
            for array in [x for item in values if item._table is None for x in item._arrays.values()]:
                stream_into(array, _HalfLoaded())

    run_to_end([functools.partial(set_one, *item) for item in values.items()], bar_all)


def _has_dtype_of(parameter: Parameter, value: Tensor) -> bool:
    """bfloat16 comes out of a file as float32."""
    return value.dtype == parameter.dtype or (is_bfloat16(parameter.dtype) and holds_bfloat16(value))


def _checked_loader(
    parameter: Parameter, name: str, values: Mapping[str, Tensor], cast_dtype: bool
) -> Callable[..., None]:
    value, beside = values[name], {end: values[name + end] for end in parameter._saved_beside if name + end in values}
    for given in (value, *beside.values()):
        if not isinstance(given, Tensor):
            raise WrongType(f"the value of parameter {name!r} must be an NDArray, not {type(given).__name__}")
    loader = parameter._loader(name, value, beside)
    if not cast_dtype and not _has_dtype_of(parameter, value):
        raise InvalidArgument(
            f"parameter {name!r} has dtype {parameter.dtype}, but got dtype {value._spec.dtype}; "
            "pass cast_dtype=True to convert it"
        )
    return loader


def _are_equal(a: Tensor, b: Tensor) -> bool:
    first, second = file_source_of(a), file_source_of(b)
    if first is not None and second is not None and a.shape == b.shape:
        return all(np.array_equal(first.block(*at), second.block(*at), equal_nan=True) for at in row_spans(a.shape))
    return np.array_equal(np.asarray(a), np.asarray(b), equal_nan=True)
