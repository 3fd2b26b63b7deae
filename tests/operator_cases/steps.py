"""The steps that are imported on first use. `operators/test_steps.py` checks their states and their masters."""

import numpy as np

from operator_table import Case, D, Fixed, R
from step_reference import STEPS

# Squares of these are exact in every dtype.
EXACT = Fixed([[1, -2], [0.5, 3], [0, 0.25]])

CASES = [
    *[
        Case(
            f"update_{step.name}",
            step.call,
            tuple(Fixed(value, "float32" if is_wide else None) for value, is_wide in step.inputs()),
            lambda *inputs, step=step: step.expected(*inputs)[0],
            gradient=False,
            arrays_only=step.takes_lists,
        )
        for step in STEPS
        if not step.has_master
    ],
    *[
        # A master copy is float32 whatever the weight is, so the results are rounded to what both hold.
        Case(
            f"update_{step.name}",
            lambda F, *x, step=step: [F.round(out * 8) for out in step.call(F, *x)],
            tuple(Fixed(value, "float32" if is_wide else None) for value, is_wide in step.inputs()),
            lambda *inputs, step=step: [np.round(out * 8) for out in step.expected(*inputs)[0]],
            gradient=False,
            arrays_only=step.takes_lists,
        )
        for step in STEPS
        if step.has_master
    ],
    Case(
        "multi_sum_sq",
        lambda F, *x: F.multi_sum_sq(*x, num_arrays=2),
        (EXACT, Fixed([3])),
        lambda *x: np.array([np.sum(each**2) for each in x]),
        sparse={(R, D): D},
    ),
    Case(
        "update_multi_lars",
        lambda F, *x: F.multi_lars(*x, eta=0.5, eps=0.25, rescale_grad=2),
        (Fixed([1, 2, 3]), Fixed([4, 0, 4]), Fixed([9, 9, 0]), Fixed([0.5, 0.5, 0.5])),
        lambda lrs, w, g, wds: np.where(w * g, lrs * 0.5 * w**0.5 / (2 * g**0.5 + wds * w**0.5 + 0.25), lrs),
    ),
    Case("all_finite", lambda F, x: F.all_finite(x), (EXACT,), lambda x: np.ones(1), sparse={(R,): D}),
    Case(
        "multi_all_finite",
        lambda F, x, y: F.multi_all_finite(x, F.log(y), num_arrays=2),
        (EXACT, Fixed([1, 0])),
        lambda x, y: np.zeros(1),
    ),
    Case("amp_cast", lambda F, x: F.amp_cast(x, dtype="float64"), ((3, 2),), lambda x: x, sparse={(R,): R}),
]
