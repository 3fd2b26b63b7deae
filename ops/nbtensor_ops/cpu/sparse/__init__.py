"""Kernels on the three buffers of a CSR matrix."""
