"""Saving a block as a symbol and its parameters."""

import os
from collections.abc import Sequence

from nbtensor import ndarray as nd
from nbtensor import symbol
from nbtensor.core.arguments import as_int
from nbtensor.core.array import Tensor
from nbtensor.core.errors import MXNetError
from nbtensor.core.files import FilePath, atomic_write
from nbtensor.core.modes import Scope
from nbtensor.core.spec import Spec, spec_of
from nbtensor.engine.tracing import Trace
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.nesting import Layout
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.traced_symbols import Traced
from nbtensor.gluon.v1.symbolic import run_on_symbols
from nbtensor.symbol import Symbol
from nbtensor.symbol.evaluation import evaluate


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


def _from_symbols(traced: Traced, inputs: list[Symbol], names: dict[Parameter, str]) -> Symbol | None:
    """The result of running the block on symbols, which leaves every size open. None if that does not work.

    A forward may use what only arrays have, such as a shape, or a `+` that broadcasts.
    """
    trace = Trace()
    arrays = {x.name: trace.variable(spec) for x, spec in zip(inputs, traced.specs, strict=True)}
    arrays |= {name: next(iter(parameter._arrays.values())) for parameter, name in names.items() if parameter._arrays}
    try:
        graph = run_on_symbols(traced.block, traced.layout, inputs, names)
        with Scope(False, False), trace.active():
            outputs = evaluate(graph, arrays)
    except Exception:  # whatever user code raises when it is given symbols
        return None
    return graph if [x.shape for x in outputs] == [x.shape for x in traced.trace.outputs] else None


def export(block: Block, layout: Layout, specs: Sequence[Spec], path: FilePath, epoch: int) -> tuple[str, str]:
    """See `HybridBlock.export`."""
    files = f"{os.fspath(path)}-symbol.json", f"{os.fspath(path)}-{as_int(epoch, 'epoch'):04d}.params"
    names, traced = _variable_names(block), _traced(block, layout, specs)
    inputs = [symbol.var("data" if len(specs) == 1 else f"data{position}") for position in range(len(specs))]
    graph = _from_symbols(traced, inputs, names)
    values: dict[str, Tensor] = {}
    if graph is None:
        graph, values = traced.as_symbol(inputs, names)
    used, states = set(graph.list_inputs()), set(graph.list_auxiliary_states())
    values |= {name: parameter._average() for parameter, name in names.items() if name in used}
    with atomic_write(files[0]) as file:  # kept only if the parameters are saved too
        file.write(graph.tojson().encode())
        nd.save(files[1], {f"{'aux' if name in states else 'arg'}:{name}": x for name, x in values.items()})
    return files
