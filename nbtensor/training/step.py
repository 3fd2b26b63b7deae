"""One step: sum each weight's gradients, update it, and bring its replicas up to date."""

from collections.abc import Callable, Mapping, Sequence

from nbtensor.core.array import Tensor
from nbtensor.core.held_signals import uninterrupted
from nbtensor.core.modes import Scope, local
from nbtensor.core.writes import shares_memory
from nbtensor.operators.api import add_n
from nbtensor.optimizer.base import Index
from nbtensor.optimizer.updater import Updater

# The terms of each weight's gradient: one from each context that computed any.
Gradients = Mapping[Index, Sequence[Tensor]]
# Changes a weight in place, given `(key, gradient, weight)`. An Updater is one.
UpdateRule = Callable[[Index, Tensor, Tensor], object]


def total(arrays: Sequence[Tensor]) -> Tensor:
    """The sum, on the context of the first array; one array is returned as it is."""
    first = arrays[0]
    return first if len(arrays) == 1 else add_n(*[array.as_in_context(first.ctx) for array in arrays])


def sum_over_contexts(gradients: Gradients) -> dict[Index, Tensor]:
    """The sum of each weight's terms within this process."""
    return {key: terms[0] if len(terms) == 1 else total(terms) for key, terms in gradients.items()}


def take_step(
    update: UpdateRule,
    gradients: Gradients,
    arrays_of: Callable[[Index], Sequence[Tensor]],
    summed: Callable[[Gradients], Mapping[Index, Tensor]] = sum_over_contexts,
    finish: Callable[[], None] | None = None,
) -> None:
    """Update every weight for which `summed(gradients)` has a sum. The step is never recorded.

    `arrays_of(key)` gives the weight, and then its replicas on other contexts. Only the first is updated, so
    there is one optimizer state; the replicas get the rows that changed. An Updater checks every weight and
    the memory before it changes any, and then puts off Ctrl-C until it has called `finish`. Nothing is rolled back
    should a user's rule raise.
    """
    if local.mode.recording:
        with Scope(False, None):
            return take_step(update, gradients, arrays_of, summed, finish)
    steps, replicated = [], []
    for key, grad in summed(gradients).items():
        weight, *replicas = arrays_of(key)
        if grad._spec.ctx is not weight._spec.ctx:
            grad = grad.as_in_context(weight.ctx)
        steps.append((key, grad, weight))
        for replica in replicas:
            if not shares_memory(replica, weight):
                replicated.append((weight, replica, grad))
    if isinstance(update, Updater):
        return update._step_all(steps, replicated, finish)

    def apply() -> None:
        for step in steps:
            update(*step)
        for weight, replica, _ in replicated:
            weight.copyto(replica)
        if finish is not None:
            finish()

    uninterrupted(apply)
