"""Tables whose first values are decided now but made later, by when the ranks may have shared them out."""

from typing import Any

from nbtensor.core.array import Tensor
from nbtensor.core.launch import launched_ranks
from nbtensor.core.spec import ROW_SPARSE, Spec
from nbtensor.initializer.base import Filler, InitDesc, Initializer, Load, Mixed, create
from nbtensor.initializer.filling import Recipe
from nbtensor.initializer.standard import Constant, MSRAPrelu, Normal, One, Uniform, Xavier, Zero
from nbtensor.ndarray.streamed import streamed
from nbtensor.operators.shape.creation import zeros_of

# These can fill a Recipe in place of an array. Any other initializer may need to see the array.
_BLOCKWISE = (Zero, One, Constant, Uniform, Normal, Xavier, MSRAPrelu)


def deferred_table(init: Any, desc: InitDesc, spec: Spec) -> Tensor | None:
    """A streamed array with the values that `init(desc, array)` would write, if `spec` may come to be sharded."""
    if spec.stype != ROW_SPARSE or launched_ranks() == 1:
        return None
    while type(init) is Mixed:
        init = next((chosen for pattern, chosen in init.map if pattern.match(desc)), None)
    own = desc.attrs.get("__init__")
    if type(init) not in _BLOCKWISE or (own and type(create(own)) not in _BLOCKWISE):
        return None
    recipe = Recipe(spec.shape, spec.dtype, spec.ctx)
    init(desc, recipe)
    return streamed(spec, recipe)


def as_weight(init: Filler, name: str) -> InitDesc:
    """The description under which `init` takes `name` for a weight, whatever it ends in."""
    return InitDesc(name, {"__init__": init} if hasattr(init, "_init_weight") else {})


def drawn(init: Filler, desc: InitDesc, spec: Spec) -> Tensor:
    """A new array that `init` has filled, or will."""
    array = deferred_table(init, desc, spec)
    if array is None:
        array = zeros_of(spec)
        init(desc, array)
    return array


def drawn_weight(init: str | Initializer | Mixed | Load, name: str, spec: Spec) -> Tensor:
    """`drawn` for a weight, with an initializer or the name of one."""
    chosen = create(init)
    return drawn(chosen, as_weight(chosen, name), spec)
