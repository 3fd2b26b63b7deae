"""The one place that imports numba-cuda."""

import numpy as np

# numba-cuda 0.30 refers to this alias, which NumPy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)

from numba import cuda  # noqa: E402

__all__ = ["cuda"]
