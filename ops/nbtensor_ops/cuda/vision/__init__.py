"""Kernels that slide a window over an image."""
