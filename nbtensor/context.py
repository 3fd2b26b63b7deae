"""Devices."""

from nbtensor.core.context import Context, cpu, cpu_pinned, current_context, gpu, num_gpus
from nbtensor.missing import explain_missing

__all__ = ["Context", "cpu", "cpu_pinned", "current_context", "gpu", "num_gpus"]

explain_missing(__name__)
