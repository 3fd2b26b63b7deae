"""Checkpoints of a symbol and its parameters, in MXNet's files."""

import importlib
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nbtensor import ndarray as nd
from nbtensor import symbol as sym
from nbtensor.core.arguments import as_int
from nbtensor.core.errors import FormatError, WrongType
from nbtensor.core.files import FilePath, read_together
from nbtensor.ndarray.files import read_file, save_on_one_rank

__all__ = ["BatchEndParam", "FeedForward", "load_checkpoint", "load_params", "save_checkpoint"]  # noqa: F822

Params = dict[str, nd.NDArray]


class BatchEndParam(NamedTuple):
    """What a batch-end callback is given. `locals` has the variables of the loop, such as `data_batch`."""

    epoch: int
    nbatch: int
    eval_metric: Any
    locals: Any


def only_saves(callback: Callable[..., None]) -> Callable[..., None]:
    """Mark an epoch-end callback that neither keeps nor changes its arrays, so that `fit` need not copy them."""
    vars(callback)["_only_saves"] = True
    return callback


def checkpoint_file(prefix: FilePath, epoch: int, extension: str) -> str:
    """The name of one of an epoch's files."""
    return f"{os.fspath(prefix)}-{as_int(epoch, 'epoch'):04d}.{extension}"


def symbol_file(prefix: FilePath) -> str:
    """The name of the graph that all epochs share."""
    return f"{os.fspath(prefix)}-symbol.json"


def write_params(
    path: FilePath, arg_params: Mapping[str, nd.NDArray], aux_params: Mapping[str, nd.NDArray] | None
) -> None:
    """Save arguments and auxiliary states in one file, with `arg:` and `aux:` before their names."""
    groups = {"arg": arg_params, "aux": aux_params or {}}
    nd.save(path, {f"{kind}:{name}": value for kind, group in groups.items() for name, value in group.items()})


def read_params(path: FilePath, is_for_refill: bool = False) -> tuple[Params, Params]:
    """The arguments and auxiliary states that `write_params` saved. For a refill, large ones stay in the file."""
    saved = read_file(path, is_for_refill) or {}
    if not isinstance(saved, dict):
        raise FormatError(f"{os.fspath(path)}: the file holds a list of arrays, not named parameters")
    groups: dict[str, Params] = {"arg": {}, "aux": {}}
    for key, value in saved.items():
        kind, colon, name = key.partition(":")
        if kind not in groups or not colon:
            raise FormatError(
                f"{os.fspath(path)}: the name {key!r} starts with neither 'arg:' nor 'aux:'; "
                "a file from Gluon's save_parameters is read with load_parameters"
            )
        groups[kind][name] = value
    return groups["arg"], groups["aux"]


def save_checkpoint(
    prefix: FilePath,
    epoch: int,
    symbol: sym.Symbol | None,
    arg_params: Mapping[str, nd.NDArray],
    aux_params: Mapping[str, nd.NDArray] | None,
    remove_amp_cast: bool = True,
) -> None:
    """Write `PREFIX-EPOCH.params`, and `PREFIX-symbol.json` unless `symbol` is None: both, or neither."""
    if not isinstance(symbol, sym.Symbol | None):
        raise WrongType(f"symbol must be a Symbol or None, not {type(symbol).__name__}")

    def write_symbol() -> None:
        if symbol is not None:
            symbol.save(symbol_file(prefix), remove_amp_cast)

    write_checkpoint(checkpoint_file(prefix, epoch, "params"), arg_params, aux_params, write_symbol)


def write_checkpoint(
    path: str,
    arg_params: Mapping[str, nd.NDArray],
    aux_params: Mapping[str, nd.NDArray] | None,
    write_others: Callable[[], None],
    store: Any = None,
) -> None:
    """Replace the parameters in `path` together with the files of `write_others`, which may save from `store`."""

    def write() -> None:
        write_params(path, arg_params, aux_params)
        write_others()

    save_on_one_rank(path, write, store, [*arg_params.values(), *(aux_params or {}).values()])
    logging.info('Saved checkpoint to "%s"', path)


def load_params(prefix: FilePath, epoch: int) -> tuple[Params, Params]:
    """The arguments and auxiliary states in `PREFIX-EPOCH.params`."""
    return read_params(checkpoint_file(prefix, epoch, "params"))


def load_checkpoint(prefix: FilePath, epoch: int) -> tuple[sym.Symbol, Params, Params]:
    """The symbol, arguments and auxiliary states that `save_checkpoint` wrote."""
    with read_together(checkpoint_file(prefix, epoch, "params")):
        return sym.load(symbol_file(prefix)), *load_params(prefix, epoch)


def __getattr__(name: str) -> Any:
    if name != "FeedForward":
        raise AttributeError(f"module 'nbtensor.model' has no attribute {name!r}")
    return importlib.import_module("nbtensor.module.feed_forward").FeedForward  # MXNet has it here, below Module
