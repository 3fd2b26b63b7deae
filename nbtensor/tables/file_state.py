"""Keeping the optimizer state of a table in files too, whoever has made or loaded it."""

from collections.abc import Callable
from typing import Any

from nbtensor.core.array import Tensor
from nbtensor.core.spec import DENSE
from nbtensor.tables.mapped import copy_beside, mapping_of, read_in_order


def _with_each_array(state: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if type(state) in (tuple, list):
        return type(state)(_with_each_array(item, change) for item in state)
    if type(state) is dict:
        return {key: _with_each_array(item, change) for key, item in state.items()}
    return change(state) if isinstance(state, Tensor) else state


def in_files(state: Any, path: str | None) -> Any:
    """`state` with its dense matrices in unnamed files beside the table at `path`, if there is one."""
    if path is None:
        return state

    def moved(array: Tensor) -> Tensor:
        stays = array.stype != DENSE or array.ndim < 2 or not array.size or mapping_of(array) is not None
        return array if stays else copy_beside(path, array, array._spec.dtype, array.ctx)

    return _with_each_array(state, moved)


def to_save(state: Any) -> Any:
    """`state`, with `read_in_order` of each array."""
    return _with_each_array(state, read_in_order)
