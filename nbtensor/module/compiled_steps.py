"""A module's forward pass, backward pass and update as one compiled step, where `fit` can use one."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbtensor.core.array import Tensor
from nbtensor.core.observation import OBSERVER
from nbtensor.module.updates import Updates
from nbtensor.training.switching import GRADIENT_NAMES, Switch

if TYPE_CHECKING:
    from nbtensor.module.executor_group import ExecutorGroup

_STEP_METHODS = ("forward", "backward", "forward_backward", "update")


def _obstacle(module: Any, observers: Sequence[object]) -> str | None:
    from nbtensor.training.reading.reach import Reach  # short runs do without it

    if not all(getattr(getattr(module, name), "__module__", "").startswith("nbtensor.") for name in _STEP_METHODS):
        return f"this {type(module).__name__} has steps of its own"
    binding = module._current._exec_group.binding
    if len(module._context) > 1 or any(binding.group2ctxs) or type(module._updates) is not Updates:
        return "there are several contexts, or a KVStore holds the weights"
    if module.inputs_need_grad or "add" in binding.grad_req.values():
        return "the module keeps gradients of the inputs, or adds gradients up"
    if module._monitors:
        return "a Monitor is installed"
    if Reach([(item, "") for item in (*observers, module)], wants_code_only=True).mentions(GRADIENT_NAMES):
        return "a callback or a metric may read gradients"
    return None


class CompiledSteps:
    """The steps of one call of `fit`. `observers` are its callbacks and metrics."""

    def __init__(self, module: Any, jit: bool | None, observers: Sequence[object]) -> None:
        self._module, self._updates = module, module._updates
        self._switch = Switch(jit, functools.partial(_obstacle, module, observers))
        self._has_gradients = self._has_updated = False

    def take(self, batch: Any) -> bool:
        """Make a whole step on `batch`, unless this is left to the plain loop. Returns whether it has."""
        module, updates = self._module, self._updates
        first = getattr(batch, "data", None) or [None]
        examples = (getattr(first[0], "shape", None) or [0])[0] if isinstance(first, list | tuple) else 0
        if module._updates is not updates or OBSERVER or module._buffers.fresh:
            return False
        if not self._switch.is_on(updates.optimizer.num_update, examples, module._context[0]):
            return False
        self._has_gradients = self._has_updated = False
        module._forward(batch, True, self._run)
        if not self._has_gradients:
            module.backward()
        if not self._has_updated:
            module.update()
        return True

    def _run(self, group: ExecutorGroup, inputs: Mapping[str, Tensor]) -> bool:
        """Stands in for the executor's forward pass, if its graph can be compiled."""
        from nbtensor.module.executor_step import ExecutorStep  # brings in the code generators

        executor, updates = group.execs[0], self._updates
        if executor._monitors:
            return False
        updates.include(group.trained)
        if group.step is None or not group.step.is_current(updates):
            group.step = ExecutorStep(group, updates)
        if group.step.program is None:
            return False
        self._has_updated, self._has_gradients = group.step.run(inputs), True
        if not self._has_updated:
            group.binding.buffers.fresh.update(group.trained)
        return True
