"""The arrays within an optimizer's nested states: their names, and the memory that a load writes them to."""

from collections.abc import Callable, Mapping
from typing import Any

from nbtensor.core.array import Tensor
from nbtensor.core.writes import memory_id
from nbtensor.operators.shape.creation import zeros
from nbtensor.optimizer.base import Index
from nbtensor.optimizer.updater import Updater
from nbtensor.tables.file_state import in_files
from nbtensor.training.checkpoints.arrays import Form


def _map_leaves(tree: Any, name: str, change: Callable[[str, Any], object]) -> Any:
    if isinstance(tree, dict):
        return {key: _map_leaves(item, f"{name}/{key!r}", change) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_map_leaves(item, f"{name}/{at}", change) for at, item in enumerate(tree)]
        return items if isinstance(tree, list) else tuple(items)
    return change(name, tree)


def split_state(index: Index, state: object) -> tuple[Any, dict[str, Tensor]]:
    """`state` with None in place of its arrays, and those by their names."""
    arrays: dict[str, Tensor] = {}

    def taken_out(name: str, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        arrays[name] = leaf
        return None

    return _map_leaves(state, f"state/{index}", taken_out), arrays


def join_state(index: Index, outline: object, arrays: Mapping[str, Tensor]) -> Any:
    """Undoes `split_state`."""
    return _map_leaves(outline, f"state/{index}", arrays.get)


def _fitting(index: Index, state: object, weight: Tensor, forms: Mapping[str, Form]) -> dict[str, Tensor]:
    """The arrays of `state` that can take saved ones. No two share memory, with each other or with `weight`."""
    fitting, taken = {}, {memory_id(weight)}
    for name, array in split_state(index, state)[1].items():
        fits = name in forms and forms[name][:3] == (array.stype, array._spec.dtype, array.shape)
        if fits and array.ctx is weight.ctx and memory_id(array) not in taken:
            fitting[name] = array
            taken.add(memory_id(array))
    return fitting


def arrays_to_fill(updater: Updater, index: Index, weight: Tensor, forms: Mapping[str, Form]) -> dict[str, Tensor]:
    """An array for each of `forms`: the present state's, or else a new state's, since that may belong in a file."""
    arrays = _fitting(index, updater.states.get(index), weight, forms)
    if len(arrays) < len(forms):
        arrays.clear()
        updater.states.pop(index, None)  # makes room
        arrays = _fitting(index, updater._own_optimizer().create_state_multi_precision(index, weight), weight, forms)
    missing = {name: form for name, form in forms.items() if name not in arrays}
    arrays |= {name: zeros(form.shape, weight.ctx, form.dtype, form.stype) for name, form in missing.items()}
    return in_files(arrays, updater._path_of(index))
