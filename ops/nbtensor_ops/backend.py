from typing import Any

import numpy as np

HostArray = np.ndarray[Any, np.dtype[Any]]
