"""Saving a block as a symbol and its parameters."""

import os
from collections.abc import Sequence

from nbtensor import ndarray as nd
from nbtensor import symbol
from nbtensor.core.arguments import as_int
from nbtensor.core.errors import MXNetError
from nbtensor.core.files import FilePath
from nbtensor.core.spec import Spec, spec_of
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.nesting import Layout
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.open_sizes import graph_of
from nbtensor.gluon.tracing.traced_symbols import Traced
from nbtensor.ndarray.files import save_on_one_rank


def _variable_names(block: Block) -> dict[Parameter, str]:
    """Names by which a fresh block finds its parameters: the 1.x ones if it has named them all, else the paths."""
    paths: dict[Parameter, str] = {}
    for path, parameter in block.collect_params().items():
        paths.setdefault(parameter, path)
    legacy = {parameter: parameter.name for parameter in paths if parameter.name.startswith(block.params.prefix)}
    return legacy if block.params.prefix and len(set(legacy.values())) == len(paths) else paths


def _traced(block: Block, layout: Layout, specs: Sequence[Spec]) -> Traced:
    """The trace of the latest call. If the block has been cast since, its inputs are taken to follow."""
    try:
        return Traced(block, layout, specs)
    except MXNetError:
        dtype = next((parameter.dtype for parameter in block.collect_params().values()), None)
        if dtype is None:
            raise
    cast = [spec_of(x.shape, dtype, x.stype, x.ctx) if x.dtype.kind == "f" else x for x in specs]
    return Traced(block, layout, cast)


def export(block: Block, layout: Layout, specs: Sequence[Spec], path: FilePath, epoch: int) -> tuple[str, str]:
    """See `HybridBlock.export`."""
    files = f"{os.fspath(path)}-symbol.json", f"{os.fspath(path)}-{as_int(epoch, 'epoch'):04d}.params"
    names, traced = _variable_names(block), _traced(block, layout, specs)
    inputs = [symbol.var("data" if len(specs) == 1 else f"data{position}") for position in range(len(specs))]
    graph, values = graph_of(traced, inputs, names)
    used, states = set(graph.list_inputs()), set(graph.list_auxiliary_states())
    values |= {name: parameter._average() for parameter, name in names.items() if name in used}

    def write() -> None:
        nd.save(files[1], {f"{'aux' if name in states else 'arg'}:{name}": x for name, x in values.items()})
        graph.save(files[0])

    save_on_one_rank(files[1], write, None, values.values())
    return files
