"""Applying the compiled update rules to arrays."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT16, FLOAT32, DType
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import Op
from nbtensor.core.plan import plan_for
from nbtensor.core.spec import DENSE, ROW_SPARSE
from nbtensor.core.writes import note_write
from nbtensor.operators.elementwise.pointwise import Rule
from nbtensor.operators.updates import OptimizerStep
from nbtensor_ops import update_rules
from nbtensor_ops.dtypes import computing_dtype, is_bfloat16, working_dtype

# The numbers of `refresh_master`.
_FLOAT16_LIMITS = (0.0, 0.0, 0.0, 0.0, 2.0**-13, 2.0**-25, 65520.0, 0.0)
_BFLOAT16_LIMITS = (0.0, 0.0, 0.0, 0.0, 2.0**-16, 2.0**-134, (2 - 2.0**-8) * 2.0**127, 0.0)


@functools.cache
def step_operator(rule: Rule, lazy: bool | None, state_count: int) -> Op:
    """The step without its hyperparameters, which go straight to the plan: building an Op costs more than a step."""
    name = next(name for name, value in vars(update_rules).items() if value is rule)
    needed = 1 if rule is update_rules.row_adagrad else update_rules.STATE_COUNTS[rule]
    if state_count != needed:
        raise InvalidArgument(
            f"a step of {name} needs {needed} state arrays, but got {state_count}; "
            "the state was made by another optimizer, or with other settings"
        )
    states = ("state",) * state_count
    return OptimizerStep(name=f"the {name} step", rule=rule, state_names=states, lazy=lazy, hyper=(), options={})


def state_arrays(state: Any) -> Sequence[Tensor]:
    """A state of no, one or several arrays as a sequence."""
    return () if state is None else state if type(state) is tuple or type(state) is list else (state,)


def state_dtype(weight: Tensor) -> DType:
    """The dtype of the state of `weight`. float16 cannot hold the squares of ordinary gradients."""
    return computing_dtype(weight._spec.dtype)


def rounding_key(index: int | str, step: int) -> int:
    """The key with which one step of one weight rounds at random. It is the same in every process, and never 0."""
    return int.from_bytes(hashlib.blake2b(f"{index} {step}".encode(), digest_size=4).digest()) or 1


def widened(state: Any) -> Any:
    """`state` with float32 copies in place of its float16 arrays."""
    if type(state) in (tuple, list):
        return type(state)(map(widened, state))
    return state.astype(FLOAT32) if isinstance(state, Tensor) and state.dtype == FLOAT16 else state


def stores_every_row(array: Tensor) -> bool:
    """Whether the stored values of `array` are its dense form."""
    return array.stype == DENSE or (array.stype == ROW_SPARSE and array._data.is_full)


def refresh_master(master: Tensor, weight: Tensor, lazy_grad: Tensor | None) -> None:
    """Where the float32 `master` no longer rounds to `weight`, someone has set the weight: take that value.

    Only the rows of `lazy_grad` are looked at, if it is given. Comparing values also finds the writes of other
    libraries, and keeps the extra digits when the weights of a checkpoint are loaded after its states.
    """
    dtype = weight._spec.dtype
    pattern = lazy_grad if lazy_grad is not None else master if is_bfloat16(dtype) else weight
    if lazy_grad is None and weight.stype == ROW_SPARSE and not weight._data.is_full:
        own = working_dtype(dtype)
        pattern = weight.astype(own) + master.astype(own).tostype(ROW_SPARSE)  # has the rows that either stores
    arrays = weight, pattern, master
    note_write(master, None if lazy_grad is None else lazy_grad._data.indices)
    plan = plan_for(step_operator(update_rules.refresh_master, True, 1), [array._spec for array in arrays])
    plan.run(*[array._data for array in arrays], _BFLOAT16_LIMITS if is_bfloat16(dtype) else _FLOAT16_LIMITS)
