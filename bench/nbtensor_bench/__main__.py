"""`python -m nbtensor_bench`, for when the command is not on the path."""

import sys

from nbtensor_bench.cli import main

sys.exit(main())
