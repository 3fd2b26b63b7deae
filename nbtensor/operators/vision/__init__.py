"""Operators on images: convolution, pooling, padding and resizing."""
