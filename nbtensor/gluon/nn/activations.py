"""Activation functions as blocks."""

from types import ModuleType
from typing import Any, Unpack

from nbtensor.core.arguments import as_choice, as_float, as_int
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.initial_values import InitLike, as_initializer
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.v1.naming import named


class Activation(HybridBlock):
    """Applies `relu`, `sigmoid`, `tanh`, `softrelu` or `softsign`."""

    def __init__(self, activation: str, **kwargs: Unpack[Naming]) -> None:
        self._act_type = as_choice(activation, "activation", ("relu", "sigmoid", "tanh", "softrelu", "softsign"))
        super().__init__(**kwargs)

    def _alias(self) -> str:
        return self._act_type

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The activation of each element."""
        return F.Activation(x, act_type=self._act_type, **named(F))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._act_type})"


class LeakyReLU(HybridBlock):
    """`x` where it is positive, else `alpha * x`."""

    def __init__(self, alpha: float, **kwargs: Unpack[Naming]) -> None:
        if not as_float(alpha, "alpha") >= 0:
            raise InvalidArgument(f"alpha must be 0 or more, not {alpha}")
        super().__init__(**kwargs)
        self._alpha = alpha

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The activation of each element."""
        return F.LeakyReLU(x, act_type="leaky", slope=self._alpha, **named(F))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._alpha})"


class PReLU(HybridBlock):
    """`LeakyReLU` with a learned slope, 0.25 at first: one in all, or one for each of `in_channels` on axis 1."""

    def __init__(self, alpha_initializer: InitLike = None, in_channels: int = 1, **kwargs: Unpack[Naming]) -> None:
        super().__init__(**kwargs)
        init = as_initializer('["constant", {"value": 0.25}]') if alpha_initializer is None else alpha_initializer
        self.alpha = Parameter("alpha", shape=(as_int(in_channels, "in_channels"),), init=init)

    def hybrid_forward(self, F: ModuleType, x: Any, alpha: Any) -> Any:
        """The activation of each element."""
        return F.LeakyReLU(x, gamma=alpha, act_type="prelu", **named(F))


class ELU(HybridBlock):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""

    def __init__(self, alpha: float = 1.0, **kwargs: Unpack[Naming]) -> None:
        super().__init__(**kwargs)
        self._alpha = as_float(alpha, "alpha")

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The activation of each element."""
        return F.LeakyReLU(x, act_type="elu", slope=self._alpha)


class SELU(HybridBlock):
    """The scaled `ELU` of self-normalizing networks."""

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The activation of each element."""
        return F.LeakyReLU(x, act_type="selu", **named(F))


class GELU(HybridBlock):
    """`x` times the standard normal distribution function at `x`."""

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The activation of each element."""
        return F.LeakyReLU(x, act_type="gelu", **named(F))


class Swish(HybridBlock):
    """`x * sigmoid(beta * x)`."""

    def __init__(self, beta: float = 1.0, **kwargs: Unpack[Naming]) -> None:
        super().__init__(**kwargs)
        self._beta = as_float(beta, "beta")

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The activation of each element."""
        return x * F.sigmoid(x if self._beta == 1 else self._beta * x)
