"""The prefixes of MXNet 1.x, which blocks keep as aliases of their structural names."""

from __future__ import annotations

import collections
import itertools
import re
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType

from nbtensor import name
from nbtensor import ndarray as nd
from nbtensor.core.errors import WrongType
from nbtensor.core.modes import is_aliased
from nbtensor.core.op import Common
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.parameter_dict import OwnParameters, ParameterDict, as_parameters


class NameScope:
    """A `with` block in which new blocks take their prefixes, and shared parameters, from one parent."""

    def __init__(self, prefix: str, params: OwnParameters, is_transparent: bool) -> None:
        self.prefix, self.params, self._is_transparent = prefix, params, is_transparent
        self.counts: collections.Counter[str] = collections.Counter()

    def __enter__(self) -> NameScope:
        if not self._is_transparent:
            symbols = name.Prefix(self.prefix).__enter__() if is_aliased() else None
            _open.scopes.append((self, symbols))
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_transparent and (symbols := _open.scopes.pop()[1]) is not None:
            symbols.__exit__()


class _Open(threading.local):
    def __init__(self) -> None:
        self.scopes: list[tuple[NameScope, name.Prefix | None]] = []


_open = _Open()
_top_level_counts: dict[str, Iterator[int]] = {}


def new_scope(hint: str, prefix: str | None, shared: Mapping[str, Parameter] | None) -> NameScope:
    """The prefix and the empty parameter dict of a new block, given its `prefix` and `params` arguments."""
    if prefix is not None and not isinstance(prefix, str):
        raise WrongType(f"prefix must be a string, not {prefix!r}")
    parent, own = _open.scopes[-1][0] if _open.scopes else None, prefix
    if own is None and parent is None:
        own = f"{hint}{next(_top_level_counts.setdefault(hint, itertools.count()))}_"
    elif own is None and parent is not None:
        own = f"{hint}{parent.counts[hint]}_"
        parent.counts[hint] += 1
    assert own is not None
    if shared is not None:
        params = OwnParameters(getattr(shared, "prefix", ""), as_parameters(shared, "params"))
    elif parent is not None:
        params = OwnParameters(parent.params.prefix + own, parent.params._shared)
    else:
        params = OwnParameters(own)
    return NameScope(own if parent is None else parent.prefix + own, params, prefix == "")


def by_name(parameters: ParameterDict, select: str | None) -> ParameterDict:
    """Parameters by path, as MXNet 1.x keys and selects them. One whose name is taken keeps its first path."""
    paths: dict[Parameter, tuple[str, ...]] = {}
    for path, parameter in parameters.items():
        paths[parameter] = (*paths.get(parameter, ()), path)
    found = type(parameters)(parameters.prefix)
    for parameter, own in paths.items():
        if not select or re.match(select, parameter.name):
            found[own[0] if parameter.name in found.keys() else parameter.name] = parameter  # noqa: SIM118
            parameter._collected_at = own
    found._paths = {key: paths[parameter] for key, parameter in found.items()}
    return found


def named(F: ModuleType) -> Common:
    """The keyword that gives a layer's symbol its 1.x name, such as `dense0_fwd`. Arrays run faster without."""
    return {} if F is nd else {"name": "fwd"}


# A character class, an escaped character or any other: the units within which `|` and brackets mean nothing.
_TOKEN = re.compile(r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\.|.", re.DOTALL)


def _alternatives(pattern: re.Pattern[str]) -> list[re.Pattern[str]]:
    """The parts of a regular expression between the `|` outside its groups."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(pattern.pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            parts.append("")
        else:
            parts[-1] += token
    try:
        return [re.compile(part, pattern.flags) for part in parts]
    except re.error:  # one refers to a group in another
        return [pattern]


def selected(select: str, names: Mapping[str, str]) -> set[str]:
    """The paths that a regular expression selects, given the 1.x name for each. See `Block.collect_params`."""
    chosen: set[str] = set()
    for part in _alternatives(re.compile(select)):
        chosen |= set(filter(part.match, names)) or {path for path, own in names.items() if part.match(own)}
    return chosen
