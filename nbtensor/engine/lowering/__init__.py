"""Turning the nodes of a Program into generated kernels and recorded launches, which the CPU replays natively."""
