"""Constants: arrays that a model saves and moves with its parameters, but does not learn."""

from typing import Any

from nbtensor.core.array import Tensor
from nbtensor.core.context import current_context
from nbtensor.core.errors import WrongType
from nbtensor.gluon.initial_values import Contexts, InitLike, as_contexts, real_arrays
from nbtensor.gluon.parameter import Parameter
from nbtensor.ndarray.constructors import array as new_array


class Constant(Parameter):
    """A parameter that keeps `value` and has no gradient: `Constant(name, value)` or `Constant(value)`."""

    def __init__(self, name: Any = "const", value: Any = None) -> None:
        if value is None and not isinstance(name, str):
            name, value = "const", name
        if value is None:
            raise WrongType(f"the Constant {name!r} needs a value")
        with real_arrays():
            self.value: Tensor = value if isinstance(value, Tensor) else new_array(value)
        super().__init__(name, "null", self.value.shape, self.value.dtype, differentiable=False)

    def initialize(
        self, init: InitLike = None, ctx: Contexts = None, default_init: InitLike = None, force_reinit: bool = False
    ) -> None:
        """Put the value on `ctx`. A constant has no use for an initializer."""
        if force_reinit or not self._arrays:
            self._install(self.value, as_contexts(ctx) or list(self._arrays) or [current_context()], False)
