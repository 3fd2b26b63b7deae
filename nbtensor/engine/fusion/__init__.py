"""Running chains of a Program's operators as single kernels."""
