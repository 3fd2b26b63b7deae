"""SymbolBlock: a saved or hand-built symbol as a block."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbtensor.core.arguments import Shape, as_float
from nbtensor.core.array import Array, Tensor, Value
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.files import FilePath, read_together
from nbtensor.core.modes import is_aliased, local
from nbtensor.gluon.hybrid_block import HybridBlock
from nbtensor.gluon.initial_values import Contexts, real_arrays
from nbtensor.gluon.loading import CONSTANT_PREFIX
from nbtensor.gluon.nesting import values_in
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.parameter_dict import as_parameters
from nbtensor.gluon.v1.formats import flattened, regrouped
from nbtensor.operators.shape.creation import zeros

if TYPE_CHECKING:
    from nbtensor.symbol import Symbol

    Symbols = Symbol | Sequence["Symbols"] | Mapping[str, "Symbols"]


def _symbols_in(nest: object, what: str) -> list[Symbol]:
    """The single symbols in a symbol, a group, or a list of them."""
    items = values_in(nest)
    if not items or any(isinstance(item, Array) for item in items):
        raise WrongType(f"{what} must be a Symbol or a list of Symbols, not {type(nest).__name__}")
    return [single for item in items for single in item]


def _parameter_for(name: str, attrs: Mapping[str, str], is_fixed: bool) -> Parameter:
    """A parameter as a variable's attributes describe it."""
    from nbtensor.symbol import attributes

    stype = attributes.declared_stype(attrs)
    return Parameter(
        name,
        shape=attributes.declared_shape(attrs),
        dtype=attributes.declared_dtype(attrs),
        lr_mult=as_float(attributes.from_text("lr_mult", attrs.get("__lr_mult__", "1")), "lr_mult"),
        wd_mult=as_float(attributes.from_text("wd_mult", attrs.get("__wd_mult__", "1")), "wd_mult"),
        init=attrs.get("__init__"),
        allow_deferred_init=True,
        differentiable=not is_fixed,
        stype=stype,
        grad_stype=attrs.get("__grad_stype__", stype),
    )


def _labels_of(graph: Symbol) -> set[str]:
    """The variables that only output layers use, as labels. They affect gradients, but no output."""
    uses = [
        (source.name, node.op.name.endswith("Output") and node.input_name(position) == "label")
        for node in graph._nodes()
        for position, (source, _) in enumerate(node.inputs)
        if source.op is None
    ]
    return {name for name, is_label in uses if is_label} - {name for name, is_label in uses if not is_label}


class SymbolBlock(HybridBlock):
    """Computes the symbols `outputs` from the variables `inputs`.

    Their other variables are its parameters, under the same names, taken from `params` where it has them.
    The label of an output layer such as `SoftmaxOutput` need be among the inputs only for training.
    """

    def __init__(self, outputs: Symbols, inputs: Symbols, params: Mapping[str, Parameter] | None = None) -> None:
        from nbtensor import symbol  # training on arrays does without it

        super().__init__(prefix="", params={})
        self._symbol = symbol.Group(_symbols_in(outputs, "outputs"))
        variables = _symbols_in(inputs, "inputs")
        self._input_names = [variable.name for variable in variables]
        if any(variable.list_outputs() != variable.list_inputs() for variable in variables):
            raise InvalidArgument(f"inputs must be variables, but are {', '.join(self._input_names)}")
        self._used = set(self._symbol.list_inputs())
        offered = {} if params is None else as_parameters(params, "params")
        shared = {parameter.name: parameter for parameter in offered.values()} | dict(offered)
        states, attributes = set(self._symbol.list_auxiliary_states()), self._symbol.attr_dict()
        self._absent_labels = _labels_of(self._symbol) - {*self._input_names}
        given = {*self._input_names, *self._absent_labels}
        names = self._symbol.list_inputs()
        for name in sorted(names, key=states.__contains__) if is_aliased() else names:  # MXNet lists the states last
            if name not in given:
                is_fixed = name in states or name.startswith(CONSTANT_PREFIX)
                self.params[name] = shared.get(name) or _parameter_for(name, attributes.get(name, {}), is_fixed)
                self.params[name]._is_prefixed = True
        if len(self._symbol) > 1 and isinstance(outputs, list | tuple):
            self._out_format = flattened(outputs[0] if len(outputs) == 1 else outputs, "outputs")[1]
        self.hybridize()

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        """MXNet leaves out what all the names begin with, such as the automatic prefix of the network that was cut."""
        path, common = prefix and f"{prefix}.", os.path.commonprefix(list(self.params))  # noqa: RUF071 (no paths)
        short = {path + name: path + name.removeprefix(common) for name in self.params}
        return {short.get(key, key): item for key, item in super()._collect_params_with_prefix(prefix).items()}

    def _by_saved_name(self) -> dict[str, Parameter]:
        return super()._by_saved_name() if is_aliased() else self._collected()

    @staticmethod
    def imports(
        symbol_file: FilePath,
        input_names: str | Sequence[str],
        param_file: FilePath | None = None,
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
    ) -> SymbolBlock:
        """The model in the files of `export` or of a Module checkpoint. Parameters keep their saved dtypes."""
        from nbtensor import symbol

        names = [input_names] if isinstance(input_names, str) else input_names
        with read_together(symbol_file, param_file or symbol_file):
            block = SymbolBlock(symbol.load(symbol_file), [symbol.var(name) for name in names])
            if param_file is not None:
                block.load_parameters(param_file, ctx, allow_missing, ignore_extra, True, "saved")
            elif ctx is not None and block.params:
                raise InvalidArgument("without a param_file there is nothing to put on ctx; pass it to initialize")
        return block

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._input_names)} -> {', '.join(self._symbol.list_outputs())})"

    def _named_inputs(self, args: tuple[object, ...]) -> dict[str, Any]:
        values = values_in(args)
        if len(values) != len(self._input_names):
            kinds = ", ".join(type(arg).__name__ for arg in args)
            raise WrongType(f"this SymbolBlock takes an NDArray for each of {self._input_names}, but got ({kinds})")
        return {name: value for name, value in zip(self._input_names, values, strict=True) if name in self._used}

    def _inferred_shapes(self, inputs: Mapping[str, Tensor]) -> dict[str, Shape]:
        shapes = {name: array.shape for name, array in inputs.items()}
        shapes |= {name: parameter.shape for name, parameter in self.params.items() if parameter._has_shape}
        with real_arrays():
            arguments, _, states = self._symbol.infer_shape_partial(**shapes)
        names = self._symbol.list_arguments() + self._symbol.list_auxiliary_states()
        return dict(zip(names, arguments + states, strict=True))

    def infer_shape(self, *args: Any, **kwargs: Any) -> None:
        """Complete the parameters' shapes for these inputs."""
        shapes = self._inferred_shapes(self._named_inputs((*args, *kwargs.values())))
        for name, parameter in self.params.items():
            parameter.shape = shapes[name] or None

    def _placeholder_labels(self, inputs: Mapping[str, Tensor], ctx: Context) -> dict[str, Tensor]:
        if not self._absent_labels:
            return {}
        if local.mode.recording:
            raise InvalidArgument(f"to be recorded, this SymbolBlock needs {sorted(self._absent_labels)} as inputs")
        shapes, dtype = self._inferred_shapes(inputs), next((item.dtype for item in self.params.values()), None)
        return {name: zeros(shapes[name], ctx, dtype) for name in self._absent_labels}

    def forward(self, *args: Any) -> Any:
        """The output, or a list if there are several, nested as `outputs` was."""
        from nbtensor.symbol.evaluation import evaluate

        inputs, first = self._named_inputs(args), values_in(args)[0]
        outputs: Sequence[Value]
        if isinstance(first, Array):
            if not all(parameter._has_shape for parameter in self.params.values()):
                self.infer_shape(*args)
            parameters = {name: parameter.data(first.ctx) for name, parameter in self.params.items()}
            outputs = evaluate(self._symbol, inputs | parameters | self._placeholder_labels(inputs, first.ctx))
        else:
            variables: dict[str, Any] = {name: item.var() for name, item in self.params.items()}
            outputs = list(self._symbol(**inputs, **variables))
        if (nesting := vars(self).get("_out_format")) is not None:
            return regrouped(outputs, nesting, holds_none=False)
        return outputs[0] if len(outputs) == 1 else outputs
