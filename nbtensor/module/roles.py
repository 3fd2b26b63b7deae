"""Which of a symbol's arguments are data, labels, states and parameters, and which get gradients."""

import functools
from collections.abc import Mapping, Sequence

from nbtensor.core.arguments import as_choice
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.engine.gradient_buffers import GRAD_REQS
from nbtensor.io import DataDesc
from nbtensor.module.arguments import Shapes
from nbtensor.module.base_module import warn
from nbtensor.module.inputs import as_descriptions, as_names
from nbtensor.symbol import Symbol
from nbtensor.symbol.symbol import GradReq


class Roles:
    """The names that a Module was given. Of `label_names`, `labels` has those that the symbol takes."""

    def __init__(
        self,
        symbol: Symbol,
        data_names: Sequence[str] | None,
        label_names: Sequence[str] | None,
        state_names: Sequence[str] | None,
        fixed_names: Sequence[str] | None,
    ) -> None:
        self.arguments = symbol.list_arguments()
        self.data, self.label_names = as_names(data_names, "data_names"), as_names(label_names, "label_names")
        self.states, self.fixed = as_names(state_names, "state_names"), as_names(fixed_names, "fixed_param_names")
        inputs = symbol.list_inputs()
        if len(set(inputs)) < len(inputs):
            repeated = next(name for name in inputs if inputs.count(name) > 1)
            raise InvalidArgument(f"several variables are called {repeated!r}; reuse one, or rename them")
        for what, names in (("data_names", self.data), ("state_names", self.states), ("fixed_param_names", self.fixed)):
            for name in names:
                if name not in self.arguments:
                    raise InvalidArgument(self._absent(what, name))
        self.labels = [name for name in self.label_names if name in self.arguments]
        if self.label_names != ["softmax_label"]:
            for name in self.label_names:
                if name not in self.arguments:
                    warn(self._absent("label_names", name))
        self._declared_dtypes = {name for name, found in symbol.attr_dict().items() if "__dtype__" in found}
        self._symbol = symbol

    @functools.cached_property
    def label_positions(self) -> dict[str, int]:
        """The output that each label belongs to, if every output has one label of its own; else empty."""
        used = [[name for name in output.list_arguments() if name in self.labels] for output in self._symbol]
        positions = {names[0]: at for at, names in enumerate(used) if len(names) == 1}
        return positions if len(positions) == len(used) else {}

    def _absent(self, what: str, name: str) -> str:
        likely = [other for other in self.arguments if not other.endswith(("_weight", "_bias", "_gamma", "_beta"))]
        return f"{what} has {name!r}, which is not an argument of the symbol; its inputs may be {likely}"

    def check_known(self, grad_req: GradReq) -> None:
        """Refuse a `grad_req` for something that the symbol lacks."""
        for name in grad_req if isinstance(grad_req, Mapping) else ():
            if name not in self.arguments and name not in self.label_names:
                raise InvalidArgument(f"grad_req has {name!r}, which is not an argument of the symbol")

    def described(self, data_shapes: Shapes, label_shapes: Shapes) -> tuple[list[DataDesc], list[DataDesc]]:
        """The checked descriptions of the data and the labels."""
        data = as_descriptions(data_shapes, "data_shapes", self._declared_dtypes)
        if sorted(item.name for item in data) != sorted(self.data):
            raise InvalidArgument(f"data_shapes has {[item.name for item in data]}, but data_names is {self.data}")
        labels = as_descriptions(label_shapes, "label_shapes", self._declared_dtypes)
        given = [item.name for item in labels]
        if any(name not in self.arguments for name in given) and any(name not in given for name in self.labels):
            raise InvalidArgument(f"label_shapes has {given}, but the symbol's labels are {self.labels}")
        return data, labels

    def label_templates(self, batch: object) -> list[DataDesc]:
        """Descriptions, but for their shapes, of the labels of a batch that none were bound for."""
        if not self.labels:
            return []
        given = getattr(batch, "provide_label", None)
        if not given or any(item[0] not in self.label_names for item in given):
            given = [(name, ()) for name in self.label_names]
        return as_descriptions(given, "provide_label", self._declared_dtypes)

    def parameter_names(self, labels: list[DataDesc], for_training: bool) -> list[str]:
        """The arguments that are parameters. In a checkpoint that only predicts, `NAME_label` is not one."""
        inputs = {*self.data, *self.labels, *self.states, *(item.name for item in labels)}
        return [name for name in self.arguments if name not in inputs and (for_training or not name.endswith("_label"))]

    def requests(self, grad_req: GradReq, param_names: list[str], inputs_need_grad: bool) -> dict[str, str]:
        """The `grad_req` of each argument. What a dict leaves out is `write`."""
        if isinstance(grad_req, list | tuple):
            if len(grad_req) != len(self.arguments):
                raise InvalidArgument(f"grad_req has {len(grad_req)} items for the arguments {self.arguments}")
            grad_req = dict(zip(self.arguments, grad_req, strict=True))
        if not isinstance(grad_req, str | Mapping):
            raise WrongType(f"grad_req must be a string, a list or a dict, not {grad_req!r}")
        default, named = (grad_req, {}) if isinstance(grad_req, str) else ("write", grad_req)
        for request in (default, *named.values()):
            as_choice(request, "grad_req", GRAD_REQS)
        learning = {*param_names, *(self.data if inputs_need_grad else ())}
        return {
            name: "null" if name in self.fixed else named.get(name, default if name in learning else "null")
            for name in self.arguments
        }
