"""`operator`: operators written in Python, which `nd.Custom` and `sym.Custom` apply."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nbtensor.core.arguments import as_choice
from nbtensor.core.context import Context
from nbtensor.core.errors import WrongType
from nbtensor.core.spec import DENSE
from nbtensor.missing import explain_missing
from nbtensor.ndarray import NDArray
from nbtensor.operators.custom import PROPERTIES

__all__ = ["CustomOp", "CustomOpProp", "register"]

Arrays = list[NDArray]


class CustomOp:
    """The computation of a custom operator. What `forward` keeps on `self` is there for `backward`."""

    def forward(self, is_train: bool, req: list[str], in_data: Arrays, out_data: Arrays, aux: Arrays) -> None:
        """Write the outputs into `out_data`, with `assign`."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward")

    def backward(
        self, req: list[str], out_grad: Arrays, in_data: Arrays, out_data: Arrays, in_grad: Arrays, aux: Arrays
    ) -> None:
        """Write the gradient of each argument into `in_grad`, with `assign`. Those left alone are zero."""

    def assign(self, dst: NDArray, req: str, src: Any) -> None:
        """Store `src` in `dst` as `req` says: `write` or `inplace`, `add`, or `null` for not at all."""
        if as_choice(req, "req", ("write", "inplace", "add", "null")) == "add":
            dst[:] = dst + src
        elif req != "null":
            dst[:] = src


class CustomOpProp:
    """Describes a custom operator. Its constructor gets the operator's further keywords, as strings.

    Without `need_top_grad` the operator is an output layer, whose `backward` gets zeros as `out_grad`.
    """

    need_top_grad_ = True

    def __init__(self, need_top_grad: bool = True) -> None:
        self.need_top_grad_ = need_top_grad

    def list_arguments(self) -> list[str]:
        """The names of the inputs that can have a gradient."""
        return ["data"]

    def list_outputs(self) -> list[str]:
        """The names of the outputs."""
        return ["output"]

    def list_auxiliary_states(self) -> list[str]:
        """The names of the further inputs that the operator updates in place."""
        return []

    def _like(self, value: Any) -> tuple[list[Any], list[Any]]:
        return [value] * len(self.list_outputs()), [value] * len(self.list_auxiliary_states())

    def infer_shape(self, in_shape: list[Any]) -> Sequence[Any]:
        """The shapes of the arguments, the outputs and the states. An unknown one in `in_shape` is empty."""
        return in_shape, *self._like(in_shape[0])

    def infer_type(self, in_type: list[Any]) -> Sequence[Any]:
        """The dtypes of the arguments, the outputs and the states; by default those of the first argument."""
        return in_type, *self._like(in_type[0])

    def infer_storage_type(self, in_stype: list[str]) -> Sequence[Any]:
        """The storage types of the arguments, the outputs and the states.

        By default all are dense, so that sparse arguments fall back on dense copies.
        """
        return [DENSE] * len(in_stype), *self._like(DENSE)

    def infer_storage_type_backward(
        self,
        ograd_stype: list[str],
        in_stype: list[str],
        out_stype: list[str],
        igrad_stype: list[str],
        aux_stype: list[str],
    ) -> Sequence[Any]:
        """The same five lists, with the storage types wanted for `out_grad` and `in_grad`; by default dense."""
        return [DENSE] * len(ograd_stype), in_stype, out_stype, [DENSE] * len(igrad_stype), aux_stype

    def declare_backward_dependency(self, out_grad: list[int], in_data: list[int], out_data: list[int]) -> list[int]:
        """Which arrays `backward` reads. This is a hint to save memory, and unused: it gets them all."""
        return [*(out_grad if self.need_top_grad_ else ()), *in_data, *out_data]

    def create_operator(self, ctx: Context, in_shapes: list[Any], in_dtypes: list[Any]) -> CustomOp:
        """A new `CustomOp` for arguments of these shapes and dtypes."""
        raise NotImplementedError(f"{type(self).__name__} defines no create_operator")


Prop = TypeVar("Prop", bound=type[CustomOpProp])


def register(reg_name: str) -> Callable[[Prop], Prop]:
    """A class decorator that makes a `CustomOpProp` available as `Custom(..., op_type=reg_name)`."""
    if not isinstance(reg_name, str):
        raise WrongType(f"register needs the operator's name, as in @register('name'), not {reg_name!r}")

    def enter(prop: Prop) -> Prop:
        if not (isinstance(prop, type) and issubclass(prop, CustomOpProp)):
            raise WrongType(f"only a subclass of CustomOpProp can be registered, not {prop!r}")
        PROPERTIES[reg_name] = prop
        return prop

    return enter


explain_missing(__name__)
