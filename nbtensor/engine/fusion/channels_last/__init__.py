"""Convolutional networks in prediction on the CPU, with the channels of their images last."""
