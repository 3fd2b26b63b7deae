import numpy as np

from operator_table import Case, Fixed

NUMBERS = Fixed([[0.25, 1, 1.75], [3, -2, 2.5]])

CASES = [
    Case("histogram", lambda F, x: F.histogram(x, 4, (0.5, 4.5)), (NUMBERS,), lambda x: np.histogram(x, 4, (0.5, 4.5))),
    Case("histogram_edges", lambda F, x, e: F.histogram(x, e), (NUMBERS, Fixed([0, 2, 4], "int32")), np.histogram),
    Case("histogram_listed", lambda F, x: F.histogram(x, [0, 2, 8]), (NUMBERS,), lambda x: np.histogram(x, [0, 2, 8])),
    *(
        Case(
            f"allclose_{atol}",
            lambda F, a, b, atol=atol: F.contrib.allclose(a, b, atol=atol),
            (Fixed([1, 2]), Fixed([1, 2.5])),
            lambda a, b, atol=atol: [[np.allclose(a, b, atol=atol)]],
        )
        for atol in (0.25, 1)
    ),
]
