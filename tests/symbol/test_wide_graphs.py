"""Work and text grow in proportion to the size of a graph or a block. Work is counted in lines of Python."""

import sys

import pytest

import nbtensor as mx
from nbtensor import gluon, nd, sym
from nbtensor.gluon import nn


def lines_run(action):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1
        return note

    outer = sys.gettrace()
    sys.settrace(note)
    try:
        action()
    finally:
        sys.settrace(outer)
    return count


def wide(n):
    return sym.concat(*[sym.tanh(sym.var(f"x{at}", shape=(2, 1))) for at in range(n)], name="all")


def stack_of_layers(n, **options):
    net = nn.HybridSequential(**options)
    with net.name_scope():
        net.add(*[nn.Dense(1, in_units=1) for _ in range(n)])
    return net


def outputs_by_name(n):
    internals = wide(n).get_internals()
    return lambda: [internals[name] for name in internals.list_outputs()]


def parameters_by_name(n):
    parameters = stack_of_layers(n).collect_params()
    return lambda: [(parameters[item.name], item.name + "?" in parameters) for item in parameters.values()]


def sharing_parameters(n):
    parameters = stack_of_layers(n).collect_params()
    return lambda: stack_of_layers(n, params=parameters)


def adding_parameters(n):
    block = gluon.Block()
    return lambda: [setattr(block, f"w{at}", block.params.get(f"weight{at}")) for at in range(n)]


def merging_dicts(n):
    merged, layers = gluon.ParameterDict(), list(stack_of_layers(n))
    return lambda: [merged.update(layer.collect_params()) for layer in layers]


def inferring_backwards(n):
    graph = sym.Group([part + sym.var(f"y{at}") for at, part in enumerate(sym.split(sym.var("x"), n))])
    return lambda: (graph.infer_shape(y0=(2, 3)), graph.infer_type(y0="float64"))


def inferring_a_stack(n):
    graph = sym.stack(*[sym.tanh(sym.var(f"x{at}")) for at in range(n)])
    return lambda: graph.infer_shape_partial(**{f"x{n - 1}": (0, 3)})


def binding(n):
    return lambda: wide(n).simple_bind(mx.cpu()).debug_str()


def head_gradients_by_name(n):
    graph = wide(n).get_children()
    executor, heads = graph.simple_bind(mx.cpu()), dict.fromkeys(graph.list_outputs(), nd.ones((2, 1)))
    return lambda: (executor.forward(True), executor.backward(heads))


def exporting(n):
    def action():
        block = gluon.SymbolBlock(wide(n), [sym.var(f"x{at}") for at in range(n)])
        block(*[nd.ones((2, 1))] * n)
        block.export("wide")

    return action


@pytest.mark.parametrize(
    "prepare",
    [
        *(outputs_by_name, parameters_by_name, sharing_parameters, adding_parameters, merging_dicts),
        *(inferring_backwards, inferring_a_stack, binding, head_gradients_by_name, exporting),
    ],
)
def test_work_is_linear(prepare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(3)()  # imports
    assert lines_run(prepare(160)) < 4.8 * lines_run(prepare(40))


def test_tables_have_short_lines(capsys):
    graph = wide(300)
    print(graph.simple_bind(mx.cpu()).explain())
    mx.viz.print_summary(graph)
    nn.HybridLambda(lambda F, *parts: F.concat(*parts)).summary(*[nd.ones((2, 1))] * 300)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) < 400
    assert "and 294 more" in text and "and 292 more" in text


def test_a_search_by_name_follows_changes():
    parameters = stack_of_layers(2, prefix="n_").collect_params()
    first, second = parameters["n_dense0_weight"], parameters["n_dense1_weight"]
    first.name = "renamed"
    assert parameters["renamed"] is first and "n_dense0_weight" not in parameters
    del parameters["1.weight"]
    assert "n_dense1_weight" not in parameters
    parameters.setdefault("again", second)
    assert parameters["n_dense1_weight"] is second
    parameters["again"] = other = gluon.Parameter("other")
    assert parameters["other"] is other and "n_dense1_weight" not in parameters
    parameters |= {"last": second}
    assert parameters["n_dense1_weight"] is second
