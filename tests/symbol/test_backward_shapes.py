"""Shapes that follow from an operator's result, and those that do not."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd, sym
from operator_table import all_cases, as_list

x, w = sym.var("x"), sym.var("w")


def inferred(graph, result, **given):
    graph = graph + sym.var("result")
    shapes = dict(zip(graph.list_arguments(), graph.infer_shape_partial(result=result, **given)[0], strict=True))
    return shapes["x"]


@pytest.mark.parametrize(
    ("graph", "result", "given", "want"),
    [
        (x.transpose((1, 2, 0)), (3, 4, 5), {}, (5, 3, 4)),
        (x.swapaxes(0, 2), (3, 4, 5), {}, (5, 4, 3)),
        (x.expand_dims(-2), (3, 1, 5), {}, (3, 5)),
        (x.squeeze(1), (3, 5), {}, (3, 1, 5)),
        (x.flip(0), (3, 5), {}, (3, 5)),
        (x.split(3)[1], (2, 4), {}, (2, 12)),
        (x.split(3, squeeze_axis=True)[2], (2, 4), {}, (2, 3, 4)),
        (x.split_v2((2,), axis=1)[0], (7, 2), {}, (7, 0)),
        (sym.concat(x, w), (2, 7), {"w": (0, 3)}, (2, 4)),
        (sym.stack(x, w, axis=1), (3, 2, 5), {}, (3, 5)),
        (x.reshape((0, -4, -1, 3)), (5, 7, 3), {"x": (0, 0)}, (5, 21)),
        (x.tile((2, 3)), (4, 15), {"x": (0, 0)}, (2, 5)),
        (sym.dot(x, w), (4, 3), {"x": (0, 0), "w": (5, 0)}, (4, 5)),
        (sym.batch_dot(x, w), (2, 4, 3), {"x": (0, 0, 6), "w": (0, 6, 0)}, (2, 4, 6)),
        (sym.where(w, x, sym.var("other")), (2, 3), {}, (2, 3)),
        (sym.pick(w, x), (4,), {"w": (4, 6)}, (4,)),
        (sym.cumsum(x, axis=0), (4, 6), {}, (4, 6)),
        (sym.sgd_update(w, x, lr=0.1), (4, 6), {}, (4, 6)),
        (sym.random.normal(x, w, shape=5), (3, 5), {}, (3,)),
        # Several answers fit these.
        (sym.take(x, w), (4, 3), {"x": (0, 3), "w": (0,)}, (0, 3)),
        (sym.reshape_like(x, w), (3, 4), {"x": (0, 0), "w": (0, 0)}, (0, 0)),
        (sym.broadcast_like(x, w), (3, 4), {"x": (3, 0), "w": (3, 0)}, (3, 0)),
        (x.slice(None, None, 2), (4,), {"x": (0,)}, (0,)),
    ],
)
def test_an_input_follows_from_the_result(graph, result, given, want):
    assert inferred(graph, result, **given) == want


@pytest.mark.parametrize("case", [c for c in all_cases() if c.inputs and not c.arrays_only], ids=str)
def test_nothing_false_follows_when_all_inputs_lack_a_size(case):
    arrays = case.arrays()
    variables = [sym.var(f"in{at}") for at in range(len(arrays))]
    pairs = zip(sym.Group(as_list(case.call(sym, *variables))), as_list(case.call(nd, *arrays)), strict=True)
    graph = sym.Group([part + sym.zeros(out.shape) if out.size else part for part, out in pairs])
    truth = {f"in{at}": array.shape for at, array in enumerate(arrays) if f"in{at}" in graph.list_inputs()}
    if "_rnn_param_concat" in graph.tojson():
        return  # it takes its open parts for the equal weights of two directions
    for axis in range(max(map(len, truth.values()), default=0)):
        given = {name: tuple(size * (at != axis) for at, size in enumerate(shape)) for name, shape in truth.items()}
        for name, claimed in zip(graph.list_arguments(), graph.infer_shape_partial(**given)[0], strict=True):
            assert all(size in (0, real) for size, real in zip(claimed, truth[name], strict=True)), (name, axis)


@pytest.mark.parametrize("function", [sym.argmax, sym.argmin])
@pytest.mark.parametrize("length", [100, 5000])
def test_the_dtype_of_positions_follows_the_length_of_their_axis(function, length):
    want = function(x, axis=1).eval(x=nd.ones((2, length), dtype="float16"))[0].dtype
    assert np.finfo(want).nmant >= np.log2(length) - 1
    assert function(sym.var("x", shape=(0, length)), axis=1).infer_type(x="float16")[1] == [want]
    executor = (function(x, axis=1) + w).simple_bind(mx.cpu(), "null", {"x": "float16"}, x=(2, length))
    assert executor.arg_dict["w"].dtype == want
