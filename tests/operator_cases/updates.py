from operator_table import Case, D, Fixed, R
from update_reference import STEPS, initial_states, step

SHAPE = (4, 3)

CASES = [
    Case(
        f"update_{rule.__name__}",
        lambda F, *inputs, rule=rule: step(rule, F, *inputs, lazy_update=False),
        (SHAPE, SHAPE, *map(Fixed, initial_states(rule, SHAPE))),
        lambda *inputs, rule=rule: rule(*inputs)[0],
        gradient=False,
        sparse={(weight, R, *[D] * states): weight for weight in (D, R)},
    )
    for rule, (_, _, states) in STEPS.items()
]
