"""Kernels for prediction, on float32 images of shape (batch, *spatial, channels) with one or two spatial axes."""
