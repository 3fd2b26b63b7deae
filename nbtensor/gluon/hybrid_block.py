"""HybridBlock: a block whose forward can be traced into a graph, or run on symbols."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from nbtensor import ndarray as nd
from nbtensor.core.arguments import DTypeLike, as_bool
from nbtensor.core.array import Array, Value
from nbtensor.core.context import Context, current_context
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.modes import local
from nbtensor.core.spec import Spec
from nbtensor.gluon.base_block import Block, OperatorHook
from nbtensor.gluon.nesting import Layout, flatten, values_in
from nbtensor.gluon.parameter import DeferredInitializationError, Parameter, symbolic_call
from nbtensor.gluon.tracing.graph_cache import BlockTrace, GraphCache
from nbtensor.gluon.v1.formats import Format, format_of
from nbtensor.gluon.v1.private_names import view
from nbtensor.missing import explain_missing_members

_TUNING_HINTS = ("static_alloc", "static_shape", "inline_limit", "forward_bulk_size", "backward_bulk_size", "clear")


class HybridBlock(Block):
    """A block that `hybridize` can turn into a graph, and `export` can save as one.

    Define `forward(self, x)`, or `hybrid_forward(self, F, x, **parameters)`, which gets `nd` or `sym`
    as `F` and the block's own parameters by their attribute names.
    """

    _in_format = view(lambda self: self._formats()[0])
    _out_format = view(lambda self: self._formats()[1])

    def __init__(self, prefix: str | None = None, params: Mapping[str, Parameter] | None = None) -> None:
        super().__init__(prefix, params)
        self._graphs: GraphCache | None = None
        self._last_call = LastCall()

    def hybridize(self, active: bool = True, backend: None = None, *, jit: bool = False, **hints: Any) -> None:
        """Run calls through cached graphs, or with `active=False` stop doing so.

        With `jit`, chains of operators become kernels that are compiled at the first call and then kept on disk.
        MXNet's tuning hints, such as `static_alloc`, are accepted and have no effect.
        """
        if backend is not None:
            raise InvalidArgument(f"hybridize has no backend {backend!r}")
        unknown = hints.keys() - _TUNING_HINTS
        if unknown:
            raise WrongType(f"hybridize got an unexpected keyword argument {min(unknown)!r}")
        jit = as_bool(jit, "jit")
        self._graphs = GraphCache(jit) if as_bool(active, "active") else None
        super().hybridize(active, **hints, **({"jit": True} if jit else {}))  # a child's override may not take it

    def cast(self, dtype: DTypeLike) -> None:
        """Convert all parameters to `dtype`."""
        super().cast(dtype)
        if self._graphs is not None:
            self._graphs = GraphCache(self._graphs.jit)  # lets go of the old arrays at once

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = local.mode
        if type(mode.builder) is BlockTrace:
            return mode.builder.run_block(self, args, kwargs)
        inputs, layout, specs, is_flat = [*args], None, [], not kwargs
        try:
            for array in args:  # quicker than a comprehension, for a few items
                specs.append(array._spec)
        except AttributeError:
            is_flat = False
        if not is_flat:
            layout = flatten((args, kwargs), inputs := [])
            if not all(isinstance(value, Array) for value in inputs):
                return self._on_symbols(args, kwargs, inputs)
            specs = [array._spec for array in inputs]
        if mode.builder is not None:
            return self._forward_on_arrays(args, kwargs)
        ctx = current_context()
        if specs and specs[0].ctx is not ctx:
            with specs[0].ctx:  # new arrays, and `Parameter.data()`, follow the input
                return HybridBlock._run(self, args, kwargs)
        if self._graphs is None:
            result = self._forward_on_arrays(args, kwargs)
        elif self._op_hook is not None:
            result = self._forward_through_symbols(args, kwargs, self._op_hook)
        else:
            result = self._graphs.run(self, args, kwargs, layout, specs, inputs, mode, ctx)
        self._last_call.signature = layout, specs
        return result

    def _on_symbols(self, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: Sequence[Value]) -> Any:
        from nbtensor.gluon.v1.symbolic import symbol_scope  # training on arrays does without symbols

        if any(isinstance(value, Array) for value in inputs):
            raise WrongType(f"{type(self).__name__} takes either NDArrays or Symbols, but got both")
        with symbol_scope(self):
            return self.forward(*args, **kwargs)

    def _forward_through_symbols(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], hook: OperatorHook | None = None
    ) -> Any:
        """The result for arrays, from the graph that `forward` builds when it is given symbols."""
        from nbtensor.gluon.v1.symbolic import run_through_symbols

        return run_through_symbols(self, args, kwargs, hook)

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
        ctx = args[0]._spec.ctx if args and isinstance(args[0], Array) else self._context_of(args, kwargs)
        if ctx is None:
            from nbtensor import symbol

            variables = {name: item.var() for name, item in self._reg_params.items()}
            return self.hybrid_forward(symbol, *args, **kwargs, **variables)
        if not self._reg_params:
            return self.hybrid_forward(nd, *args, **kwargs)
        try:
            parameters = {
                name: item.data(ctx) if item._overrides_data else item._arrays[ctx]
                for name, item in self._reg_params.items()
            }
        except (KeyError, DeferredInitializationError):
            if self._is_deferred():
                self._settle_shapes(args, kwargs)
            parameters = {name: item.data(ctx) for name, item in self._reg_params.items()}
        return self.hybrid_forward(nd, *args, **kwargs, **parameters)

    def _context_of(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Context | None:
        """Where a call with these arguments computes. None for a call on symbols."""
        values = values_in((args, kwargs))
        if values:
            return values[0].ctx if isinstance(values[0], Array) else None
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, list) or getattr(arg, "ndim", 0) > 0:
                found = type(arg).__name__
                raise WrongType(f"{type(self).__name__} needs an NDArray or a Symbol, not a {found}; see nd.array")
        return current_context() if symbolic_call.variables is None else None

    # Here and in the layers, arrays are Any: it is the only type that an override may narrow to NDArray or Symbol.
    def hybrid_forward(self, F: ModuleType, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs with the operators of `F`. Subclasses define this or `forward`."""
        raise NotImplementedError(f"{type(self).__name__} defines neither forward nor hybrid_forward")

    def infer_shape(self, *args: Any, **kwargs: Any) -> None:
        """Complete the parameters' shapes for these inputs. By default, by running the block on symbols."""
        from nbtensor.gluon.v1.symbolic import infer_parameter_shapes

        infer_parameter_shapes(self, args, kwargs)

    def infer_type(self, *args: Any) -> None:
        """Convert the parameters to the dtypes that these inputs call for."""
        from nbtensor.gluon.v1.symbolic import infer_parameter_dtypes

        infer_parameter_dtypes(self, args)

    def _formats(self) -> tuple[Format | None, Format | None]:
        """How the arguments and the result of the latest call were nested."""
        from nbtensor.gluon.tracing.export import output_layout

        if self._last_call.signature is None:
            return None, None
        layout, specs = self._last_call.signature
        inputs: Any = [0] * len(specs) if layout is None else format_of(layout)
        return inputs if layout is None else inputs[0] + inputs[1], format_of(output_layout(self, layout, specs))

    def export(self, path: FilePath, epoch: int = 0, remove_amp_cast: bool = True) -> tuple[str, str]:
        """Save the graph of the latest call as `PATH-symbol.json`, and the parameters as `PATH-EPOCH.params`.

        Returns both file names. The inputs are called `data`, or `data0`, `data1`... if there are
        several. The graph keeps its casts, on which its parameters may depend, whatever `remove_amp_cast` says.
        """
        from nbtensor.gluon.tracing.export import export

        if self._last_call.signature is None:
            raise MXNetError(f"export needs to know the inputs; call this {type(self).__name__} on a batch first")
        return export(self, *self._last_call.signature, path, epoch)


class LastCall:
    """The layout (None if flat) and specs of a block's latest arguments, for `export`."""

    __slots__ = ("signature",)

    def __init__(self) -> None:
        self.signature: tuple[Layout, list[Spec]] | None = None

    def __reduce__(self) -> tuple[type[LastCall], tuple[()]]:
        return LastCall, ()  # a constant among the arguments may not be copyable


explain_missing_members(HybridBlock)
