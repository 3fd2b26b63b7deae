"""What initializing a parameter needs: its contexts, its initializer and its first value."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from nbtensor.core.array import Tensor
from nbtensor.core.context import Context, as_context, backend_of
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.modes import Scope, building
from nbtensor.core.spec import Spec
from nbtensor.operators.shape.creation import zeros

if TYPE_CHECKING:
    from nbtensor.initializer.base import Filler
else:
    Filler = Callable  # inference does without the initializers

Contexts = Context | Sequence[Context] | None
# An initializer or its name. None leaves the choice to the default.
InitLike = str | Filler | None


@contextlib.contextmanager
def real_arrays() -> Iterator[None]:
    """A `with` block in which operators run at once and unrecorded, even inside a trace."""
    with building(None), Scope(False, None):
        yield


def as_contexts(ctx: Contexts) -> list[Context] | None:
    """A list of usable, distinct contexts, or None if none is given."""
    if ctx is None:
        return None
    contexts = [as_context(item) for item in ctx] if isinstance(ctx, Sequence) else [as_context(ctx)]
    if not contexts or len(set(contexts)) < len(contexts):
        raise InvalidArgument(f"ctx must name one or more different contexts, not {ctx!r}")
    for context in contexts:
        backend_of(context)
    return contexts


def as_initializer(init: InitLike) -> Filler:
    """An initializer, from itself or its name."""
    from nbtensor import initializer  # inference does without it

    init = initializer.create(init) if isinstance(init, str) else init
    if isinstance(init, type) or not callable(init):
        raise WrongType(f"init must be an initializer such as init.Xavier(), or the name of one, not {init!r}")
    return init


def fill_weight(init: Filler, name: str, zeros: Tensor) -> None:
    """`initial_value`, written into a dense array of zeros."""
    from nbtensor.initializer.deferred import as_weight

    init(as_weight(init, name), zeros)


def initial_value(init: Filler, name: str, spec: Spec) -> Tensor:
    """A new dense or streamed array filled by `init`, which treats it as a weight whatever its name ends in."""
    from nbtensor.initializer.deferred import as_weight, deferred_table

    description = as_weight(init, name)
    value = deferred_table(init, description, spec)
    if value is None:
        value = zeros(spec.shape, spec.ctx, spec.dtype)
        init(description, value)
    return value
