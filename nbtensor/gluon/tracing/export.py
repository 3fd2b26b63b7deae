"""Saving a block as a symbol and its parameters."""

import contextlib
import os
from collections.abc import Sequence

from nbtensor import ndarray as nd
from nbtensor import symbol
from nbtensor.core.arguments import as_int
from nbtensor.core.errors import MXNetError, NeedsValues
from nbtensor.core.files import FilePath
from nbtensor.core.modes import is_aliased
from nbtensor.core.spec import Spec, spec_of
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.nesting import Layout, flatten
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.open_sizes import Graph, graph_of
from nbtensor.gluon.tracing.traced_symbols import Traced
from nbtensor.gluon.v1.symbolic import result_on_symbols, run_on_symbols
from nbtensor.ndarray.files import save_on_one_rank
from nbtensor.symbol.nodes import needs_values


def _variable_names(block: Block) -> dict[Parameter, str]:
    """Names by which a fresh block finds its parameters: the 1.x ones if it has named them all, else the paths.

    Under the alias, programs look for the 1.x names whatever their prefixes.
    """
    paths: dict[Parameter, str] = {}
    for path, parameter in block._collected().items():
        paths.setdefault(parameter, path)
    prefix = "" if is_aliased() else block.params.prefix
    legacy = {parameter: parameter.name for parameter in paths if parameter.name.startswith(prefix)}
    return legacy if (prefix or is_aliased()) and len(set(legacy.values())) == len(paths) else paths


def _traced(block: Block, layout: Layout, specs: Sequence[Spec]) -> Traced:
    """The trace of the latest call. If the block has been cast since, its inputs are taken to follow."""
    try:
        return Traced(block, layout, specs)
    except NeedsValues:
        raise
    except MXNetError:
        dtype = next((parameter.dtype for parameter in block.collect_params().values()), None)
        if dtype is None:
            raise
    cast = [spec_of(x.shape, dtype, x.stype, x.ctx) if x.dtype.kind == "f" else x for x in specs]
    return Traced(block, layout, cast)


def _inputs(specs: Sequence[Spec]) -> list[symbol.Symbol]:
    return [symbol.var("data" if len(specs) == 1 else f"data{position}") for position in range(len(specs))]


def output_layout(block: Block, layout: Layout, specs: Sequence[Spec]) -> Layout:
    """How the result of a call with these arguments is nested."""
    try:
        return _traced(block, layout, specs).trace.output_layout
    except NeedsValues:
        return flatten(result_on_symbols(block, layout, _inputs(specs), {}), [])


def _graph(block: Block, layout: Layout, specs: Sequence[Spec], names: dict[Parameter, str]) -> Graph:
    try:
        traced = _traced(block, layout, specs)
    except NeedsValues:  # no trace can follow a branch, which only a symbol can hold
        with contextlib.suppress(Exception):  # whatever user code raises when it is given symbols
            graph = run_on_symbols(block, layout, _inputs(specs), names)
            if needs_values(graph._nodes()):
                return graph, {}
        raise
    return graph_of(traced, _inputs(specs), names)


def export(block: Block, layout: Layout, specs: Sequence[Spec], path: FilePath, epoch: int) -> tuple[str, str]:
    """See `HybridBlock.export`."""
    files = f"{os.fspath(path)}-symbol.json", f"{os.fspath(path)}-{as_int(epoch, 'epoch'):04d}.params"
    names = _variable_names(block)
    graph, values = _graph(block, layout, specs, names)
    used, states = set(graph.list_inputs()), set(graph.list_auxiliary_states())
    values |= {name: parameter._average() for parameter, name in names.items() if name in used}

    def write() -> None:
        nd.save(files[1], {f"{'aux' if name in states else 'arg'}:{name}": x for name, x in values.items()})
        graph.save(files[0])

    save_on_one_rank(files[1], write, None, values.values())
    return files
