"""The one place that imports numba-cuda."""

import numpy as np

# A fault of numba-cuda 0.30: `numba.cuda.np.arrayobj` overloads this alias, which NumPy 2.5 removed, and so fails
# to import without it. Adding a name that is missing changes nothing for other users of NumPy.
vars(np).setdefault("row_stack", np.vstack)

from numba import cuda  # noqa: E402

__all__ = ["cuda"]
