import shutil
from xml.etree import ElementTree

import pytest

import nbtensor as mx
from nbtensor import sym


def network():
    weight = sym.var("tied")
    net = sym.BatchNorm(sym.Convolution(sym.var("data"), kernel=(3, 3), num_filter=2, name="conv"), name="bn")
    net = sym.FullyConnected(net.flatten(name="flat"), weight, num_hidden=8, no_bias=True, name="first")
    return sym.FullyConnected(net, weight, num_hidden=8, no_bias=True, name="second")


def test_summary_counts_each_parameter_once(capsys):
    mx.viz.print_summary(network(), {"data": (1, 3, 4, 4)})
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["conv(Convolution)", "2x2x2", "56", "data"] in rows
    assert ["bn(BatchNorm)", "2x2x2", "4", "conv"] in rows
    assert ["second(FullyConnected)", "8", "0", "first"] in rows
    assert ["Total", "params:", "124"] in rows


def test_summary_without_shapes_claims_no_count(capsys):
    mx.viz.print_summary(network())
    assert "Total params: unknown" in capsys.readouterr().out
    with pytest.raises(mx.MXNetError, match="cannot infer"):
        mx.viz.print_summary(network(), {})


@pytest.mark.parametrize(
    "options", [{"line_length": 80, "positions": (0.5, 0.7, 0.8, 1)}, {"positions": (40, 56, 64, 80)}]
)
def test_summary_columns_end_at_their_positions(capsys, options):
    mx.viz.print_summary(network(), {"data": (1, 3, 4, 4)}, **options)
    rule, header, _, _, conv, *_ = capsys.readouterr().out.splitlines()
    assert len(rule) == options.get("line_length", 120)
    assert [header.index(title) for title in ("Output", "Param", "Previous")] == [40, 56, 64]
    assert [conv.index(cell) for cell in ("2x2x2", "56", "data")] == [40, 56, 64]


@pytest.mark.parametrize("name", ["1e5", "007", "long" * 30])
def test_summary_prints_names_as_they_are(capsys, name):
    mx.viz.print_summary(sym.exp(sym.var(name), name="grow"))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[3:5] == [[f"{name}(null)"], ["grow(exp)", name]]


def test_plot_labels_edges_and_hides_weights():
    pytest.importorskip("graphviz")
    shape, dtype = {"data": (1, 3, 4, 4)}, {"data": "float64"}
    source = mx.viz.plot_network(network(), shape=shape, dtype=dtype, node_attrs={"fontsize": "9"}).source
    assert source.count("->") == 5
    assert all(text in source for text in ("2x2x2 float64", "kernel=(3, 3)", "fontsize=9"))
    assert "conv_weight" not in source
    assert mx.viz.plot_network(network(), hide_weights=False).source.count("->") == 13


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *[(text, text) for text in ("R&amp;D &#65;", "<b>bold</b>", 'a\\"b\\', "\\N\\l", "größe 名", "node")],
        ("bell\a\0\n\ud800", r"bell\x07\x00\n\ud800"),
        ("&" * 20_000, "&" * 500 + "..."),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_graphviz_shows_names_as_they_are(name, shown):
    pytest.importorskip("graphviz")
    drawing = mx.viz.plot_network(mx.sym.relu(mx.sym.var(name), name=name), title=name)
    texts = ElementTree.fromstring(drawing.pipe("svg")).iter("{http://www.w3.org/2000/svg}text")
    assert [text.text for text in texts] == [shown, shown, "relu"]
