import subprocess
import sys
import zlib

import numpy as np
import pytest
from nbtensor.gluon.model_zoo import vision

import nbtensor as mx

# The CRC-32 of each network's `outline` in MXNet 1.9.1.
OUTLINES = {
    "alexnet": 0xB78843CD, "densenet121": 0x89AEE5F0, "densenet161": 0xB02336BE, "densenet169": 0x25A2D263,
    "densenet201": 0x4766A87E, "inceptionv3": 0x279349D7, "mobilenet0.25": 0x24C99A14, "mobilenet0.5": 0xE375EAEE,
    "mobilenet0.75": 0x8EA24178, "mobilenet1.0": 0x7178F32E, "mobilenetv2_0.25": 0xCDABAF97,
    "mobilenetv2_0.5": 0x40C78E57, "mobilenetv2_0.75": 0x5645BE5D, "mobilenetv2_1.0": 0xFC62C321,
    "resnet101_v1": 0xC591AD72, "resnet101_v2": 0x003E861A, "resnet152_v1": 0x925C29C1, "resnet152_v2": 0x5DCB6C21,
    "resnet18_v1": 0xD359AAE1, "resnet18_v2": 0x60640A70, "resnet34_v1": 0x20543C8F, "resnet34_v2": 0xDCC41791,
    "resnet50_v1": 0x2583E228, "resnet50_v2": 0x86D3F462, "squeezenet1.0": 0x810EA94E, "squeezenet1.1": 0xD18E397A,
    "vgg11": 0xCC1D5D6F, "vgg11_bn": 0xF5F68751, "vgg13": 0xF0AD9E52, "vgg13_bn": 0xD42DFF28, "vgg16": 0x9EBC33E5,
    "vgg16_bn": 0x17083E35, "vgg19": 0x7CF03D80, "vgg19_bn": 0x747116C8,
}  # fmt: skip
# Each network's size of image, and its `scores` for two classes in MXNet 1.9.1.
SCORES = {
    "alexnet": (63, [-1.44739, -0.26901]),
    "vgg11_bn": (32, [-0.464784, -1.1378]),
    "resnet18_v1": (32, [2.02268, 2.08776]),
    "resnet50_v1": (32, [16.6708, -10.3121]),
    "resnet18_v2": (32, [-1.53943, 5.4512]),
    "resnet50_v2": (32, [2.55926, 0.167243]),
    "densenet121": (224, [0.0366822, 0.796735]),
    "inceptionv3": (299, [0.15395, -0.178227]),
    "squeezenet1.1": (224, [0.231909, 0.0583953]),
    "mobilenet0.25": (32, [0.0809615, 0.115956]),
    "mobilenetv2_0.25": (32, [0.010034, 0.545149]),
}
QUICK = {"alexnet", "vgg11_bn", "resnet18_v1", "resnet50_v2", "squeezenet1.0", "mobilenet0.75", "mobilenetv2_0.75"}


def outline(net, size):
    """The names and shapes of the parameters, in both kinds of file, and the names of the symbols."""
    graph = net(mx.sym.var("data"))
    arguments, _, states = graph.infer_shape(data=(1, 3, size, size))
    shapes = dict(zip(graph.list_arguments() + graph.list_auxiliary_states(), arguments + states, strict=True))
    named = sorted(net._collect_params_with_prefix().items())
    parameters = [f"{path} {item.name} {tuple(map(int, shapes[item.name]))}" for path, item in named]
    return "\n".join(parameters + graph.get_internals().list_outputs())


def scores(net, size):
    """The output for seeded weights and a seeded image."""
    rng = np.random.RandomState(0)
    x = mx.nd.array(rng.randn(1, 3, size, size))
    net.initialize(mx.init.Zero())
    net(x)
    for _, item in sorted(net._collect_params_with_prefix().items()):
        fan_in = np.prod(item.shape[1:])
        centre = 1 if item.name.endswith(("gamma", "var")) else 0
        spread = (4.5 / fan_in) ** 0.5 if len(item.shape) > 1 else 0.1
        item.set_data(mx.nd.array(centre + rng.uniform(-spread, spread, item.shape)))
    return net(x).asnumpy()[0]


def tiers(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", tiers(OUTLINES, QUICK))
def test_names_and_shapes_are_mxnets(name):
    net = vision.get_model(name, prefix="net_")
    assert zlib.crc32(outline(net, 299 if name == "inceptionv3" else 224).encode()) == OUTLINES[name]


@pytest.mark.parametrize("name", tiers(SCORES, {"resnet18_v2", "mobilenetv2_0.25"}))
def test_scores_are_mxnets(name):
    size, expected = SCORES[name]
    np.testing.assert_allclose(scores(vision.get_model(name, classes=2), size), expected, rtol=1e-3)


def test_get_model_knows_mxnets_names_and_no_others():
    assert isinstance(vision.get_model("SqueezeNet1.1"), vision.SqueezeNet)
    with pytest.raises(ValueError, match="name") as caught:
        vision.get_model("mobilenet0_5")
    assert all(name in str(caught.value) for name in OUTLINES) and len(vision._MODELS) == len(OUTLINES)


@pytest.mark.parametrize("is_structural", [True, False])
def test_pretrained_reads_both_kinds_of_file(tmp_path, monkeypatch, is_structural):
    monkeypatch.setenv("MXNET_HOME", str(tmp_path))
    (tmp_path / "models").mkdir()
    net, x = vision.mobilenet0_25(classes=3), mx.nd.ones((1, 3, 32, 32))
    scores(net, 32)
    named = net._collect_params_with_prefix().items()
    arrays = {path if is_structural else item.name.removeprefix(net.prefix): item.data() for path, item in named}
    mx.nd.save(tmp_path / "models" / "mobilenet0.25.params", arrays)
    loaded = vision.get_mobilenet(0.25, pretrained=True, ctx=mx.cpu(1), classes=3)
    assert loaded.output.weight.list_ctx() == [mx.cpu(1)]
    np.testing.assert_array_equal(loaded(x.as_in_context(mx.cpu(1))), net(x))
    with pytest.raises(FileNotFoundError, match=r"Put mobilenet1\.0-6b8c5106\.params there"):
        vision.get_mobilenet(1, pretrained=True)


@pytest.mark.parametrize(
    ("net", "block"), [(vision.ResNetV1, vision.BottleneckV1), (vision.ResNetV2, vision.BasicBlockV2)]
)
def test_a_resnet_of_ones_own_may_keep_its_width_between_stages(net, block):
    graph = net(block, [1, 2], [8, 8, 8], classes=5, thumbnail=True)(mx.sym.var("data"))
    assert graph.infer_shape(data=(2, 3, 8, 8))[1] == [(2, 5)]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: vision.get_resnet(3, 18), "version"),
        (lambda: vision.get_resnet(1, 19), "num_layers"),
        (lambda: vision.SqueezeNet("1.2"), "version"),
        (lambda: vision.VGG([1], [4, 8]), "one length"),
        (lambda: vision.ResNetV1(vision.BasicBlockV1, [1], [4]), "one more entry"),
        (lambda: vision.get_mobilenet(0.3, pretrained=True), "no pretrained model"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_importing_the_module_alexnet_leaves_the_function():
    program = """
import nbtensor
nbtensor.install_as_mxnet()
from mxnet.gluon.model_zoo.vision.alexnet import AlexNet
from mxnet.gluon.model_zoo.vision.resnet import BasicBlockV1
from mxnet.gluon.model_zoo import vision
assert isinstance(vision.alexnet(), AlexNet) and vision.BasicBlockV1 is BasicBlockV1
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
