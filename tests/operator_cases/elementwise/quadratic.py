from operator_table import C, Case, R

CASES = [
    Case("quadratic", lambda F, x: F.contrib.quadratic(x, 2, -1, 3), ((2, 3),), lambda x: 2 * x**2 - x + 3),
    Case(
        "quadratic_through_zero",
        lambda F, x: F.contrib.quadratic(x, a=0.5, b=3),
        ((3, 4),),
        lambda x: 0.5 * x**2 + 3 * x,
        sparse={(C,): C, (R,): R},
    ),
]
