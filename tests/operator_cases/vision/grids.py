"""Sampling at points, windows as columns, correlation, and the variants of BatchNorm."""

import numpy as np

import grid_reference as reference
from network_reference import batch_norm
from operator_table import Case, Fixed, Floats

IMAGES = (2, 2, 3, 4)
NORMALISED = (IMAGES, (2,), (2,), Fixed([0.5, -0.25]), Fixed([2.0, 0.5]))
WINDOW = {"kernel": (2, 3), "stride": (1, 2), "dilate": (2, 1), "pad": (1, 1)}
MOVED = {"kernel": (1, 2), "num_filter": 2, "num_deformable_group": 2}
POOLING = {"spatial_scale": 0.5, "output_dim": 2, "group_size": 1, "pooled_size": 2, "sample_per_part": 2}
ROIS = Fixed([[1, 1, 0, 5, 3], [0, 3, 2, 9, 4]])


def case(label, name, inputs, expected, options=(), **attributes):
    def call(F, *arrays):
        return getattr(F if hasattr(F, name) else F.contrib, name)(*arrays, **attributes)

    return Case(f"{name}-{label}", call, inputs, expected, **dict(options))


def first_order(label, name, inputs, expected, **attributes):
    return case(label, name, inputs, expected, {"second_order": False}, **attributes)


def correlation(label, **settings):
    inputs = (1, 2, 3, 4), (1, 2, 3, 4)
    return first_order(label, "Correlation", inputs, lambda *x: reference.correlation(*x, **settings), **settings)


def penalised(heads, x, moving):
    average = 0.9 * moving + 0.1 * x.mean(0)
    return [heads[0] + 0.5 * (0.8 / (1 - average) - 0.2 / average)]


CASES = [
    first_order("borders", "BilinearSampler", (IMAGES, Floats((2, 2, 2, 3), -1.6, 1.6)), reference.bilinear_sampler),
    case("affine", "GridGenerator", ((2, 6),), lambda x: reference.affine_grid(x, (2, 3)), transform_type="affine",
         target_shape=(2, 3)),
    case("warp", "GridGenerator", (IMAGES,), reference.warped_grid, transform_type="warp"),
    first_order("affine", "SpatialTransformer", (IMAGES, Floats((2, 6), -0.8, 0.8)),
                lambda x, theta: reference.bilinear_sampler(x, reference.affine_grid(theta, (2, 3))),
                target_shape=(2, 3), transform_type="affine", sampler_type="bilinear"),
    case("2d", "im2col", ((1, 2, 3, 4),), lambda x: reference.im2col(x, **WINDOW), **WINDOW),
    case("2d", "col2im", ((1, 6, 6),), lambda x: reference.col2im(x, (3, 4), **WINDOW), output_size=(3, 4), **WINDOW),
    correlation("products"),
    correlation("differences", kernel_size=3, stride1=2, pad_size=1, is_multiply=False),
    first_order("groups", "DeformableConvolution", ((1, 2, 2, 3), Floats((1, 8, 2, 2), -1, 1), (2, 1, 1, 2), (2,)),
                lambda x, offset, *rest: reference.deformable_convolution(x, offset, None, *rest),
                num_group=2, **MOVED),
    first_order("masked", "ModulatedDeformableConvolution",
                ((1, 2, 2, 3), Floats((1, 8, 2, 2), -1, 1), (1, 4, 2, 2), (2, 2, 1, 2)),
                lambda *x: reference.deformable_convolution(*x, 0), no_bias=True, **MOVED),
    first_order("moved", "DeformablePSROIPooling", (IMAGES, ROIS, (2, 2, 1, 1)),
                lambda *x: reference.deformable_pooling(*x, trans_std=0.1, **POOLING), trans_std=0.1, part_size=1,
                **POOLING),
    case("train", "SyncBatchNorm", NORMALISED,
         lambda x, g, b, *_: [batch_norm(x, g, b), x.mean((0, 2, 3)), x.var((0, 2, 3))], {"training": True},
         fix_gamma=False, output_mean_var=True, key="layer"),
    case("predict", "BatchNormWithReLU", NORMALISED, lambda *x: np.maximum(batch_norm(*x), 0), fix_gamma=False),
    Case("IdentityAttachKLSparseReg", lambda F, x, moving: F.IdentityAttachKLSparseReg(x, 0.2, 0.5, moving_avg=moving),
         (Floats((3, 2), 0.1, 0.9), Fixed([0.25, 0.5])), lambda x, _: x, penalised, training=True),
]  # fmt: skip
