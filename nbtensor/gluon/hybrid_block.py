"""HybridBlock: a block whose forward can be traced into a graph, or run on symbols."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from nbtensor import ndarray as nd
from nbtensor.core.arguments import DTypeLike, as_bool
from nbtensor.core.array import Array, Value
from nbtensor.core.context import current_context
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.modes import local
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.graph_cache import BlockTrace, GraphCache
from nbtensor.gluon.nesting import flatten, values_in
from nbtensor.gluon.parameter import DeferredInitializationError, Parameter, symbolic_call

_TUNING_HINTS = ("static_alloc", "static_shape", "inline_limit", "forward_bulk_size", "backward_bulk_size", "clear")


class HybridBlock(Block):
    """A block that `hybridize` can turn into a graph, and `export` can save as one.

    Define `forward(self, x)`, or `hybrid_forward(self, F, x, **parameters)`, which gets `nd` or `sym`
    as `F` and the block's own parameters by their attribute names.
    """

    def __init__(self, prefix: str | None = None, params: Mapping[str, Parameter] | None = None) -> None:
        super().__init__(prefix, params)
        self._graphs: GraphCache | None = None
        self._last_call = LastCall()

    def hybridize(self, active: bool = True, backend: None = None, **hints: Any) -> None:
        """Run calls through cached graphs, or with `active=False` stop doing so.

        MXNet's tuning hints, such as `static_alloc`, are accepted and have no effect.
        """
        if backend is not None:
            raise InvalidArgument(f"hybridize has no backend {backend!r}")
        unknown = hints.keys() - _TUNING_HINTS
        if unknown:
            raise WrongType(f"hybridize got an unexpected keyword argument {min(unknown)!r}")
        self._graphs = GraphCache() if as_bool(active, "active") else None
        super().hybridize(active, **hints)

    def cast(self, dtype: DTypeLike) -> None:
        """Convert all parameters to `dtype`."""
        super().cast(dtype)
        if self._graphs is not None:
            self._graphs = GraphCache()  # lets go of the old arrays at once

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = local.mode
        if type(mode.builder) is BlockTrace:
            return mode.builder.run_block(self, args, kwargs)
        inputs = [arg for arg in args if isinstance(arg, Array)]
        layout = None
        if kwargs or len(inputs) != len(args):
            inputs = []
            layout = flatten((args, kwargs), inputs)
            if not all(isinstance(value, Array) for value in inputs):
                return self._on_symbols(args, kwargs, inputs)
        if mode.builder is not None:
            return self._forward_on_arrays(args, kwargs)
        specs = [array._spec for array in inputs]
        if specs and specs[0].ctx is not current_context():
            with specs[0].ctx:  # new arrays, and `Parameter.data()`, follow the input
                return HybridBlock._run(self, args, kwargs)
        if self._graphs is None:
            result = self._forward_on_arrays(args, kwargs)
        else:
            result = self._graphs.run(self, args, kwargs, layout, specs, inputs, mode)
        self._last_call.signature = layout, specs
        return result

    def _on_symbols(self, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Any]) -> Any:
        from nbtensor.gluon.symbolic import symbol_scope  # training on arrays does without symbols

        if any(isinstance(value, Array) for value in inputs):
            raise WrongType(f"{type(self).__name__} takes either NDArrays or Symbols, but got both")
        with symbol_scope(self):
            return self.forward(*args, **kwargs)

    def _forward_on_arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`forward` on real or traced arrays."""
        if self._reg_params and type(self).hybrid_forward is HybridBlock.hybrid_forward and self._is_deferred():
            # A forward that cannot run on symbols may settle the shapes itself; if not, `data` says so.
            with contextlib.suppress(DeferredInitializationError):
                self._settle_shapes(args, kwargs)
        return self.forward(*args, **kwargs)

    def _settle_shapes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if type(self).infer_shape is HybridBlock.infer_shape:
            self.infer_shape(*args, **kwargs)
        else:
            self.infer_shape(*(args or kwargs.values()))

    def _is_deferred(self) -> bool:
        return any(item._deferred is not None and not item._has_shape for item in self._reg_params.values())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call `hybrid_forward` with the module and the parameters that suit the arguments."""
        first = args[0] if args and isinstance(args[0], Value) else next(iter(values_in((args, kwargs))), None)
        if not isinstance(first, Array):
            return self._forward_without_arrays(first, args, kwargs)
        if not self._reg_params:
            return self.hybrid_forward(nd, *args, **kwargs)
        ctx = first._spec.ctx
        try:
            parameters = {name: item._arrays[ctx] for name, item in self._reg_params.items()}
        except KeyError:
            if self._is_deferred():
                self._settle_shapes(args, kwargs)
            parameters = {name: item._on(ctx) for name, item in self._reg_params.items()}
        return self.hybrid_forward(nd, *args, **kwargs, **parameters)

    def _forward_without_arrays(self, first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if first is None and symbolic_call.variables is None:
            kinds = ", ".join(type(arg).__name__ for arg in (*args, *kwargs.values())) or "nothing"
            raise WrongType(f"{type(self).__name__} needs an NDArray or a Symbol, but got {kinds}; see nd.array")
        from nbtensor import symbol

        return self.hybrid_forward(
            symbol, *args, **kwargs, **{key: item.var() for key, item in self._reg_params.items()}
        )

    def hybrid_forward(self, F: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs with the operators of `F`. Subclasses define this or `forward`."""
        raise NotImplementedError(f"{type(self).__name__} defines neither forward nor hybrid_forward")

    def infer_shape(self, *args: Any, **kwargs: Any) -> None:
        """Complete the parameters' shapes for these inputs. By default, by running the block on symbols."""
        from nbtensor.gluon.symbolic import infer_parameter_shapes

        infer_parameter_shapes(self, args, kwargs)

    def export(self, path: FilePath, epoch: int = 0, remove_amp_cast: bool = True) -> tuple[str, str]:
        """Save the graph of the latest call as `PATH-symbol.json`, and the parameters as `PATH-EPOCH.params`.

        Returns both file names. The inputs are called `data`, or `data0`, `data1`... if there are
        several. No graph has automatic casts, so `remove_amp_cast` has nothing to remove.
        """
        from nbtensor.gluon.export import export

        if self._last_call.signature is None:
            raise MXNetError(f"export needs to know the inputs; call this {type(self).__name__} on a batch first")
        return export(self, *self._last_call.signature, path, epoch)


class LastCall:
    """The layout (None if flat) and specs of a block's latest arguments, for `export`."""

    __slots__ = ("signature",)

    def __init__(self) -> None:
        self.signature: tuple[Any, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LastCall, ()  # a constant among the arguments may not be copyable
