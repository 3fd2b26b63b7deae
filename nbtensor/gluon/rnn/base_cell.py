"""The base classes of Gluon's recurrent cells."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, cast

from nbtensor import ndarray as nd
from nbtensor.core.array import Array, T, Value
from nbtensor.core.modes import local
from nbtensor.gluon.block import Block, HybridBlock
from nbtensor.gluon.parameter import Parameter
from nbtensor.operators.sequence.unrolling import Timeline, Unrolled, make_state, step_by_step, timeline_of


def zeros_for_batch(x: Any, batch_axis: int, shape: tuple[int, ...], **_: object) -> Any:
    """Zeros of `shape`, whose `batch_axis` has the size of that in `x`.

    In a graph they are derived from `x`, so that an exported model takes any batch size.
    """
    if isinstance(x, Array) and (local.mode.builder is None or x.ndim != len(shape) or x.stype != "default"):
        return nd.zeros(shape, x.ctx, x.dtype)
    x = nd.flatten(x) if len(shape) == 2 else x
    others = [axis for axis in range(len(shape)) if axis != batch_axis]
    for axis in others:
        x = nd.slice_axis(x, axis, 0, 1)
    return nd.broadcast_axis(nd.zeros_like(x), others, [shape[axis] for axis in others])


class RecurrentCell(Block):
    """A block that takes an input and a list of states, and gives an output and the next states."""

    _modified = False  # MXNet's modifier cells set this on their base cells

    def __init__(self, prefix: str | None = None, params: Mapping[str, Parameter] | None = None) -> None:
        super().__init__(prefix, params)
        self._init_counter = self._counter = -1

    def _remember(self, **attributes: object) -> None:
        """Set attributes that change from step to step, without putting cached graphs out of date."""
        vars(self).update(attributes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._remember(_counter=self._counter + 1)
        return super().__call__(*args, **kwargs)

    def _get_activation(self, F: ModuleType, inputs: T, activation: str | Callable[[T], T], **kwargs: Any) -> T:
        """Apply an activation that is given by name or as a function. Cells written for MXNet call it."""
        return (
            F.Activation(inputs, act_type=activation, **kwargs) if isinstance(activation, str) else activation(inputs)
        )

    def reset(self) -> None:
        """Forget the sequence so far, before starting another by single steps."""
        self._remember(_init_counter=-1, _counter=-1)
        for child in self._children.values():
            if isinstance(child, RecurrentCell):
                child.reset()

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        """The `shape` and `__layout__` of each state."""
        raise NotImplementedError(f"{type(self).__name__} does not define state_info")

    def begin_state(self, batch_size: int = 0, func: Callable[..., Value] = nd.zeros, **kwargs: object) -> list[Any]:
        """The initial states, each made by `func(name=..., shape=..., **kwargs)`."""
        states = []
        for info in self.state_info(batch_size):
            self._remember(_init_counter=self._init_counter + 1)
            states.append(make_state(func, f"{self.prefix}begin_state_{self._init_counter}", info, kwargs))
        return states

    def unroll(
        self,
        length: int,
        inputs: T | Sequence[T],
        begin_state: list[T] | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: T | None = None,
    ) -> Unrolled[T]:
        """The outputs for `length` steps, and the final states. The states start from zeros unless given.

        `inputs` is a list of steps, or is merged in `layout`; `merge_outputs` chooses the same for the outputs. With a
        `valid_length` for each sample, its later outputs are zero and its states are those of its last valid step.
        """
        timeline = timeline_of(length, inputs, layout, valid_length)
        self.reset()
        return self._unroll(timeline, inputs, begin_state, merge_outputs)

    def _unroll(
        self, timeline: Timeline, inputs: T | Sequence[T], states: list[T] | None, merged: bool | None
    ) -> Unrolled[T]:
        steps = timeline.arranged(inputs, False)
        if states is None:
            batch = steps[0].shape[0] if isinstance(steps[0], Array) else 0
            states = self.begin_state(batch_size=batch, func=functools.partial(zeros_for_batch, steps[0], 0))
        listed = [cast(T, states)] if isinstance(states, Value) else states  # a lone state is tolerated
        return step_by_step(self, timeline, steps, listed, merged)


class HybridRecurrentCell(RecurrentCell, HybridBlock):
    """A cell that can be hybridized. Define `state_info` and `hybrid_forward(F, inputs, states, **parameters)`."""
