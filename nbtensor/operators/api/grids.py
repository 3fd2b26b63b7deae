"""The operators that sample images at points or gather their windows. They load on first use."""

from nbtensor.operators.vision.columns import col2im, im2col
from nbtensor.operators.vision.correlation import correlation as Correlation
from nbtensor.operators.vision.deformable import deformable_convolution as DeformableConvolution
from nbtensor.operators.vision.deformable import modulated_deformable_convolution as ModulatedDeformableConvolution
from nbtensor.operators.vision.deformable_pooling import deformable_psroi_pooling as DeformablePSROIPooling
from nbtensor.operators.vision.grids import bilinear_sampler as BilinearSampler
from nbtensor.operators.vision.grids import grid_generator as GridGenerator
from nbtensor.operators.vision.grids import spatial_transformer as SpatialTransformer

__all__ = [
    "BilinearSampler", "Correlation", "DeformableConvolution", "DeformablePSROIPooling", "GridGenerator",
    "ModulatedDeformableConvolution", "SpatialTransformer", "col2im", "im2col",
]  # fmt: skip
