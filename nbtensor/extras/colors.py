"""Published constants of colour, in the order red, green, blue."""

import numpy as np

# Each channel's share of the luminance, by ITU-R BT.601.
LUMINANCE = (0.299, 0.587, 0.114)

# The statistics of ImageNet's pixels, from 0 to 255. The columns of EIGENVECTORS are the principal components.
MEAN = (123.68, 116.28, 103.53)
DEVIATION = (58.395, 57.12, 57.375)
EIGENVALUES = np.array([55.46, 4.794, 1.148])
EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.814], [-0.5836, -0.6948, 0.4203]])
COMPONENTS = EIGENVECTORS * EIGENVALUES
