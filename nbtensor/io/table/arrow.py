"""pyarrow, which is an extra. Only the modules that read tables import this one."""

from nbtensor.core.errors import MXNetError

try:
    import pyarrow
    from pyarrow import compute, csv
except ModuleNotFoundError as error:
    raise MXNetError("tables need pyarrow: run `pip install pyarrow`, or install the extra `tables`") from error

__all__ = ["compute", "csv", "pyarrow"]
