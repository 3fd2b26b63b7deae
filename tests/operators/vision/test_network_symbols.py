"""The network operators in graphs: the shapes that they complete, and the names and attributes of old files."""

import json

import pytest

import nbtensor as mx
from nbtensor import sym


@pytest.mark.parametrize(
    "name,attributes,parameters,output",
    [
        ("Convolution", {"kernel": (3, 2), "num_filter": 4, "num_group": 2}, [(4, 3, 3, 2), (4,)], (2, 4, 6, 8)),
        ("Convolution", {"kernel": (3, 2), "num_filter": 4, "layout": "NHWC"}, [(4, 3, 2, 9), (4,)], (2, 4, 7, 4)),
        ("Deconvolution", {"kernel": (3, 2), "num_filter": 4, "num_group": 2}, [(6, 2, 3, 2)], (2, 4, 10, 10)),
        ("Pooling", {"kernel": (2, 2), "stride": (2, 2), "pooling_convention": "full"}, [], (2, 6, 4, 5)),
        ("BatchNorm", {"axis": 2}, [(8,)] * 4, (2, 6, 8, 9)),
        ("LayerNorm", {}, [(9,)] * 2, (2, 6, 8, 9)),
        ("InstanceNorm", {}, [(6,)] * 2, (2, 6, 8, 9)),
        ("GroupNorm", {"num_groups": 3}, [(3,)] * 2, (2, 6, 8, 9)),
        ("UpSampling", {"scale": 3, "sample_type": "bilinear"}, [(6, 1, 5, 5)], (2, 6, 24, 27)),
    ],
)
def test_parameter_shapes_follow_from_the_data(name, attributes, parameters, output):
    graph = sym.load_json(getattr(sym, name)(sym.var("data"), **attributes).tojson())
    arguments, outputs, states = graph.infer_shape(data=(2, 6, 8, 9))
    assert (arguments[1:] + states, outputs) == (parameters, [output])
    assert graph.infer_shape_partial(data=(0, 6, 8, 9))[0][1:] == arguments[1:]


@pytest.mark.parametrize(
    "attributes,given,output,found",
    [
        ({"kernel": (3, 2), "dilate": (2, 1), "pad": (1, 2)}, (0, 3, 0, 0), (2, 4, 6, 9), (2, 3, 8, 6)),
        ({"kernel": (3, 2), "stride": (2, 1)}, (0, 3, 0, 0), (2, 4, 6, 9), (2, 3, 0, 10)),
        ({"kernel": (3, 2), "stride": (2, 1)}, (0, 3, 14, 0), (2, 4, 6, 9), (2, 3, 14, 10)),
        ({"kernel": (4,), "layout": "NWC"}, (0, 0, 3), (5, 7, 4), (5, 10, 3)),
        ({"kernel": (1, 2, 3)}, (1, 2, 0, 6, 0), (1, 4, 5, 5, 5), (1, 2, 5, 6, 7)),
    ],
)
def test_the_size_of_the_data_follows_from_the_output_along_axes_without_stride(attributes, given, output, found):
    graph = sym.Convolution(sym.var("data"), num_filter=4, **attributes) + sym.var("other")
    assert graph.infer_shape_partial(data=given, other=output)[0][0] == found


def test_an_output_that_no_data_gives_is_refused():
    graph = sym.Convolution(sym.var("data"), num_filter=4, kernel=(1,), pad=(3,)) + sym.var("other")
    with pytest.raises(mx.MXNetError, match="no data gives an output as small"):
        graph.infer_shape(data=(1, 1, 0), other=(1, 4, 6))


def test_a_bilinear_weight_starts_as_an_interpolation():
    graph = sym.UpSampling(sym.var("data"), scale=2, sample_type="bilinear", name="up")
    weight = mx.nd.zeros((1, 1, 4, 4))
    mx.init.Zero()(mx.init.InitDesc("up_weight", graph.attr_dict()["up_weight"]), weight)
    assert (weight.asnumpy()[0, 0, 1] * 16).tolist() == [3, 9, 9, 3]


@pytest.mark.parametrize(
    "name,old_name,attributes,extra",
    [
        ("Convolution", "Convolution_v1", {"kernel": (1, 1), "num_filter": 2}, {"cudnn_tune": "off", "layout": "None"}),
        ("Deconvolution", "Deconvolution", {"kernel": (2, 2), "num_filter": 2}, {"target_shape": "(0,0)"}),
        ("Pooling", "Pooling", {"global_pool": True}, {"kernel": "(7,7)", "stride": "(1,1)"}),
        ("BatchNorm", "CuDNNBatchNorm", {}, {"cudnn_off": "False"}),
    ],
)
def test_old_graphs_load(name, old_name, attributes, extra):
    text = getattr(sym, name)(sym.var("data"), **attributes).tojson()
    old = json.loads(text)
    old["nodes"][-1]["op"] = old_name
    old["nodes"][-1]["attrs"] |= extra
    assert sym.load_json(json.dumps(old)).tojson() == text
