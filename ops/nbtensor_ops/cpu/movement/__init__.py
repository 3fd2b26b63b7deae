"""Kernels that move or convert data. `cpu.memory` chooses between them and NumPy."""
