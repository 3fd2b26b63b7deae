"""Kernels whose source is written for one model, compiled on first use and cached on disk."""
