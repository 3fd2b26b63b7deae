import numpy as np
from scipy import special

from nbtensor.gluon.loss import L2Loss, SoftmaxCELoss
from nbtensor.operators.nn.multicast import multicast
from operator_table import C, Case, D, Fixed, Floats, R

ROWS, CUBE = (4, 3), (2, 3, 2)
CLASSES, GRID = Fixed([2, 0, 1, 2]), Fixed([[2, 0], [1, 2]])
TARGETS = Fixed([[0.25, 0, 0.75], [1, 0, 0], [0, 0.5, 0.5], [0, 0, 1]])


def one_hot(labels):
    """With the classes on axis 1."""
    return np.moveaxis(np.eye(3)[labels.astype(int)], -1, 1)


def softmax_case(name, options, gradient, inputs=(ROWS, CLASSES), axis=1):
    """`gradient(error, labels, head)` gets the prediction less the target."""

    def expected(heads, x, labels):
        target = np.eye(3)[labels.astype(int)] if axis == -1 else one_hot(labels)
        return [gradient(special.softmax(x, axis) - target, labels, heads[0])]

    return Case(
        f"SoftmaxOutput_{name}",
        lambda F, x, y: F.SoftmaxOutput(x, y, **options),
        inputs,
        lambda x, y: special.softmax(x, axis),
        expected,
    )


def regression_case(name, predict, slope):
    return Case(
        name,
        lambda F, x, y: getattr(F, name)(x, y, grad_scale=2),
        (ROWS, TARGETS),
        lambda x, y: predict(x),
        lambda heads, x, y: [slope(predict(x) - y) * 2 / 3],
        sparse={(D, C): D},
    )


def svm_case(use_linear):
    def expected(heads, x, labels):
        signs = 2 * one_hot(labels) - 1
        shortfall = np.maximum(0, 0.5 - signs * x)
        return [-0.25 * signs * ((shortfall > 0) if use_linear else 2 * shortfall)]

    return Case(
        f"SVMOutput_{use_linear}",
        lambda F, x, y: F.SVMOutput(x, y, 0.5, 0.25, use_linear),
        (ROWS, CLASSES),
        lambda x, y: x,
        expected,
    )


def loss_case(normalization, divisor):
    return Case(
        f"MakeLoss_{normalization}",
        lambda F, x: F.MakeLoss(x, 3, 0.5, normalization),
        (ROWS,),
        lambda x: x,
        lambda heads, x: [np.full(x.shape, 3 / divisor(x))],
    )


def leaky_case(act_type, below_zero, scale=1, **options):
    return Case(
        f"LeakyReLU_{act_type}",
        lambda F, x: F.LeakyReLU(x, act_type=act_type, **options),
        (ROWS,),
        lambda x: scale * np.where(x > 0, x, below_zero(x)),
    )


def has_random_slopes(out, x):
    slopes = out / x
    return np.all((slopes > 0.099) & (slopes < 0.301)) and slopes.std() > 0.03


IGNORING = {"use_ignore": True, "ignore_label": 2}

CASES = [
    softmax_case("plain", {}, lambda error, y, head: error),
    softmax_case("batch", {"grad_scale": 3, "normalization": "batch"}, lambda error, y, head: error * 3 / 4),
    softmax_case("valid", {**IGNORING, "normalization": "valid"}, lambda error, y, head: error * (y != 2)[:, None] / 2),
    softmax_case("smooth", {"smooth_alpha": 0.5}, lambda error, y, head: error + 0.75 * one_hot(y) - 0.25),
    softmax_case("out_grad", {"out_grad": True}, lambda error, y, head: error * head),
    softmax_case(
        "multi", {"multi_output": True, **IGNORING}, lambda error, y, head: error * (y != 2)[:, None] / 2, (CUBE, GRID)
    ),
    softmax_case(
        "last_axis",
        {"preserve_shape": True, "normalization": "batch"},
        lambda error, y, head: error / 4,
        ((2, 2, 3), GRID),
        -1,
    ),
    regression_case("LinearRegressionOutput", lambda x: x, lambda error: error),
    regression_case("LogisticRegressionOutput", special.expit, lambda error: error),
    regression_case("MAERegressionOutput", lambda x: x, np.sign),
    svm_case(False),
    svm_case(True),
    loss_case("null", lambda x: 1),
    loss_case("batch", len),
    loss_case("valid", lambda x: np.sum(x > 0.5)),
    Case(
        "make_loss",
        lambda F, x: F.make_loss(x),
        (ROWS,),
        lambda x: x,
        lambda heads, x: [np.ones(x.shape)],
        sparse={(C,): C, (R,): R},
    ),
    Case(
        "softmax_cross_entropy",
        lambda F, x, y: F.softmax_cross_entropy(x, y),
        (ROWS, CLASSES),
        lambda x, y: -np.sum(special.log_softmax(x, 1) * one_hot(y)).reshape(1),
    ),
    Case(
        "class_loss",
        lambda F, x, y: SoftmaxCELoss()(x, y),
        (ROWS, CLASSES),
        lambda x, y: -np.sum(special.log_softmax(x, 1) * one_hot(y), 1),
    ),
    Case(
        "weighted_loss",
        lambda F, *x: L2Loss()(*x),
        (ROWS, ROWS, (4, 1)),
        lambda x, y, weight: np.mean((x - y) ** 2 * weight, 1) / 2,
    ),
    Case("amp_multicast", lambda F, *x: multicast(*x), (ROWS, Fixed([3, 1], "int32")), lambda x, y: [x, y]),
    Case(
        "SoftmaxActivation",
        lambda F, x: [F.SoftmaxActivation(x), F.SoftmaxActivation(x, "channel")],
        (CUBE,),
        lambda x: [special.softmax(x, (1, 2)), special.softmax(x, 1)],
    ),
    Case("smooth_l1", lambda F, x: F.smooth_l1(x, 1.25), (ROWS,), lambda x: special.huber(1 / 1.25**2, x) * 1.25**2),
    Case("hard_sigmoid", lambda F, x: F.hard_sigmoid(x, 0.5, 0.5), (ROWS,), lambda x: (x / 2 + 0.5).clip(0, 1)),
    leaky_case("leaky", lambda x: x / 4),
    leaky_case("elu", lambda x: 1.5 * np.expm1(x), slope=1.5),
    leaky_case("selu", lambda x: 1.6732632423543772 * np.expm1(x), 1.0507009873554805),
    leaky_case("rrelu", lambda x: 0.2 * x, lower_bound=0.1, upper_bound=0.3),
    Case("LeakyReLU_gelu", lambda F, x: F.LeakyReLU(x, act_type="gelu"), (ROWS,), lambda x: x * special.ndtr(x)),
    Case(
        "LeakyReLU_prelu",
        lambda F, x, gamma: F.LeakyReLU(x, gamma, "prelu"),
        (CUBE, (3,)),
        lambda x, gamma: np.where(x > 0, x, x * gamma[:, None]),
    ),
    Case(
        "LeakyReLU_rrelu_training",
        lambda F, x: F.LeakyReLU(x, act_type="rrelu", lower_bound=0.1, upper_bound=0.3),
        (Floats((8, 8), -2, -1),),
        has_random_slopes,
        random=True,
        training=True,
    ),
]
