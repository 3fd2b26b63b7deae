"""When a `fit`, which was not asked to compile, changes from plain steps to compiled ones."""

import functools
from collections.abc import Callable

from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument

# A plain step costs about what its examples and this many more would. The total stands for the few seconds that
# compiling takes. A clock would be more exact, but a seeded run would then not repeat to the bit.
_EXAMPLES_PER_CALL, _EXAMPLES_TO_REPAY = 1000, 10**7

# Code that names one of these needs the gradient buffers, which a compiled step does not fill.
GRADIENT_NAMES = frozenset({"grad", "list_grad", "_grad", "grad_arrays", "grad_dict", "allreduce_grads", "backward"})


class Switch:
    """Follows the `jit` argument of a `fit`: True, False, or None to compile once that has been earned.

    `obstacle()` says what would behave differently with compiled steps, if anything. It is asked once, and with None
    only when the time has come.
    """

    def __init__(self, jit: bool | None, obstacle: Callable[[], str | None]) -> None:
        self._jit, self._obstacle = jit, functools.cache(obstacle)
        if self._jit and (reason := self._obstacle()):
            raise InvalidArgument(f"fit cannot honour jit=True, because {reason}")

    def is_on(self, updates: int, examples: int, ctx: Context) -> bool:
        """Whether to compile the step for a batch of `examples`, after the optimizer has made so many `updates`."""
        if self._jit is not None:
            return self._jit
        is_earned = updates * (examples + _EXAMPLES_PER_CALL) >= _EXAMPLES_TO_REPAY
        return is_earned and ctx.device_type != "gpu" and not self._obstacle()
