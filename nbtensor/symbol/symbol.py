"""The Symbol class: some outputs of a graph that has no values yet."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from nbtensor.core.arguments import Axes, DTypeLike
from nbtensor.core.context import Context, as_context
from nbtensor.core.errors import InvalidArgument, OutOfRange, WrongType
from nbtensor.core.files import FilePath, atomic_write
from nbtensor.missing import explain_missing_members, fall_back_on_package
from nbtensor.operators import api
from nbtensor.operators.methods import Methods, shape_argument
from nbtensor.symbol import inference
from nbtensor.symbol.attributes import BARE_KEYS, operator_attributes, stored_keys
from nbtensor.symbol.inference import Inferred, by_name
from nbtensor.symbol.nodes import Output, SymbolNode, post_order, rebuilt, written_variables
from nbtensor.symbol.writing import to_json

if TYPE_CHECKING:
    from nbtensor.executor import Executor
    from nbtensor.ndarray import NDArray

    Arrays = Sequence[NDArray] | Mapping[str, NDArray]

GradReq = str | Sequence[str] | Mapping[str, str]


def _all_attributes(node: SymbolNode) -> dict[str, str]:
    bare = {key: node.attrs[f"__{key}__"] for key in BARE_KEYS if f"__{key}__" in node.attrs}
    return ({} if node.op is None else operator_attributes(node.op)) | node.attrs | bare


def _named_after(hint: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Symbol:
    """The result of a function, with an automatic name that is not its operator's."""
    from nbtensor.symbol.building import SymbolMaker

    return SymbolMaker(hint).call(function, args, kwargs)


class Symbol(Methods):
    """One or more outputs of a graph. Make one with `sym.var`, the operators of `sym`, `sym.Group` or `sym.load`."""

    __slots__ = ("__weakref__", "_by_name", "_heads", "_order")

    def __init__(self, heads: Sequence[Output]) -> None:
        self._heads = heads
        self._order: list[SymbolNode] | None = None
        self._by_name: dict[str, set[Output]] | None = None

    def _nodes(self) -> list[SymbolNode]:
        if self._order is None:
            self._order = post_order(self._heads)
        return self._order

    def _variables(self) -> tuple[list[SymbolNode], list[SymbolNode]]:
        """The arguments and the auxiliary states."""
        written = written_variables(self._nodes())
        variables = [node for node in self._nodes() if node.op is None]
        return [node for node in variables if node not in written], [node for node in variables if node in written]

    def _outputs_called(self, name: str) -> set[Output]:
        if self._by_name is None:
            index: dict[str, set[Output]] = {}
            for entry, key in zip(self._heads, self.list_outputs(), strict=True):
                index.setdefault(key, set()).add(entry)
            self._by_name = index
        return self._by_name.get(name, set())

    def _only_node(self) -> SymbolNode | None:
        """The node that all the outputs come from."""
        nodes = {node for node, _ in self._heads}
        return nodes.pop() if len(nodes) == 1 else None

    def _only_output(self, what: str) -> Output:
        if len(self._heads) != 1:
            raise InvalidArgument(f"{what} must be a symbol with one output, not {len(self)}; pick one by indexing")
        return self._heads[0]

    # ---- names and structure

    @property
    def name(self) -> Any:
        """The name of the operator or variable; None for a group."""
        node = self._only_node()
        return node and node.name

    def __repr__(self) -> str:
        names = self.name or f"group [{', '.join(node.name for node, _ in self._heads)}]"
        return f"<Symbol {names}>"

    def list_arguments(self) -> list[str]:
        """The names of the inputs that are not auxiliary states: data, labels and weights."""
        return [node.name for node in self._variables()[0]]

    def list_auxiliary_states(self) -> list[str]:
        """The names of the inputs that operators update in place and that have no gradient."""
        return [node.name for node in self._variables()[1]]

    def list_inputs(self) -> list[str]:
        """The names of the arguments and the auxiliary states, in the order of their first use."""
        return [node.name for node in self._nodes() if node.op is None]

    def list_outputs(self) -> list[str]:
        """The names of the outputs, such as `fc_output`."""
        names = {node: node.output_names() for node in {node for node, _ in self._heads}}
        return [names[node][index] for node, index in self._heads]

    def get_internals(self) -> Symbol:
        """A group of every variable and every operator's outputs. Index it by name to cut a network short."""
        return Symbol([entry for node in self._nodes() for entry in node.outputs()])

    def get_children(self) -> Symbol | None:
        """A group of the inputs of the last operators, or None if there are none."""
        children = [entry for node in dict.fromkeys(node for node, _ in self._heads) for entry in node.inputs]
        return Symbol(children) if children else None

    def __len__(self) -> int:
        return len(self._heads)

    def __iter__(self) -> Iterator[Symbol]:
        return (Symbol([entry]) for entry in self._heads)

    def __getitem__(self, key: int | str | slice) -> Symbol:
        if isinstance(key, slice):
            return Symbol(self._heads[key])
        if isinstance(key, str):
            found = self._outputs_called(key)
            if len(found) != 1:
                raise InvalidArgument(f"the symbol has {len(found) or 'no'} outputs called {key!r}; see list_outputs()")
            return Symbol(list(found))
        if not hasattr(key, "__index__"):
            raise WrongType(f"indexing a symbol picks outputs, by number, name or slice, not {key!r}; use sym.slice")
        if not -len(self) <= operator.index(key) < len(self):
            raise OutOfRange(f"the symbol has {len(self)} outputs, so there is no output {key}")
        return Symbol([self._heads[key]])

    def __call__(self, *args: Symbol, name: str | Symbol | None = None, **kwargs: Symbol) -> Symbol:
        """A copy in which variables, by name or in the order of the arguments, are replaced by other symbols.

        A string for `name` names the result, and a symbol replaces the variable called `name`.
        """
        if isinstance(name, Symbol):
            kwargs["name"], name = name, None
        replacements = {}
        for key, value in by_name(self, args, kwargs).items():
            if not isinstance(value, Symbol):
                raise WrongType(f"{key!r} must be replaced by a Symbol, not {type(value).__name__}")
            replacements[key] = value._only_output(f"the replacement of {key!r}")
        result = Symbol(rebuilt(self._heads, replacements, False))
        if name is not None:
            node = self._only_node()
            if node is None or node.op is None:
                raise InvalidArgument("only the result of one operator can be given a name")
            result._heads[0][0].name = name
        return result

    def __copy__(self) -> Symbol:
        return Symbol(rebuilt(self._heads, {}, True))

    def __deepcopy__(self, memo: Any) -> Symbol:
        return self.__copy__()

    def __bool__(self) -> NoReturn:
        raise WrongType("a Symbol has no value, so it is neither true nor false; test it with `is None`")

    # ---- attributes

    def attr(self, key: str) -> str | None:
        """An attribute of the last operator or the variable, as text. Double underscores may be left out."""
        node = self._only_node()
        attributes = {} if node is None else _all_attributes(node)
        return attributes.get(key, attributes.get(f"__{key}__"))

    def list_attr(self, recursive: bool = False) -> dict[str, str]:
        """All attributes of the last operator or the variable."""
        if recursive:
            raise InvalidArgument("list_attr does not take recursive=True; use attr_dict")
        node = self._only_node()
        return {} if node is None else _all_attributes(node)

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """The attributes of every node that has any, by the node's name."""
        found: dict[str, dict[str, str]] = {}
        for node in self._nodes():
            if attributes := _all_attributes(node):
                found.setdefault(node.name, {}).update(attributes)
        return found

    def _set_attr(self, **kwargs: str) -> None:
        """Set attributes of the node. Private by name, but MXNet programs call it."""
        node = self._only_node()
        if node is None or not all(isinstance(value, str) for value in kwargs.values()):
            raise InvalidArgument("attributes must be strings, and can be set on one operator or variable only")
        if node.op is not None and (own := kwargs.keys() & node.op.attributes().keys()):
            raise InvalidArgument(f"{min(own)} of {node.op.name} cannot be changed; make a new symbol")
        node.attrs.update(stored_keys(kwargs))

    # ---- inference

    def infer_shape(self, /, *args: Any, **kwargs: Any) -> Inferred:
        """The shapes of the arguments, the outputs and the auxiliary states, given some by position or name.

        A size of 0 is unknown. If too little is given, it warns and returns three times None.
        """
        return inference.infer_shape(self, by_name(self, args, kwargs), False)

    def infer_shape_partial(self, /, *args: Any, **kwargs: Any) -> Inferred:
        """`infer_shape` as far as it gets, with 0 for an unknown size and `()` for an unknown rank."""
        return inference.infer_shape(self, by_name(self, args, kwargs), True)

    def infer_type(self, /, *args: DTypeLike, **kwargs: DTypeLike) -> Inferred:
        """The dtypes of the arguments, the outputs and the auxiliary states. See `infer_shape`."""
        return inference.infer_type(self, by_name(self, args, kwargs), False)

    def infer_type_partial(self, /, *args: DTypeLike, **kwargs: DTypeLike) -> Inferred:
        """`infer_type` as far as it gets, with None for an unknown dtype."""
        return inference.infer_type(self, by_name(self, args, kwargs), True)

    def infer_storage_type(
        self, /, *args: str | None, shapes: Mapping[str, Any] | None = None, **kwargs: str | None
    ) -> Inferred:
        """The storage types of the arguments, the outputs and the auxiliary states. Inputs are dense by default.

        The choice of a kernel can depend on shapes. Inputs whose shapes follow neither from `shapes`
        nor from the variables are taken to be matrices.
        """
        return inference.infer_storage_type(self, by_name(self, args, kwargs), by_name(self, (), shapes or {}))

    # ---- saving

    def tojson(self, remove_amp_cast: bool = True) -> str:
        """The graph in MXNet's JSON. It keeps its casts whatever `remove_amp_cast` says, since parameters need them."""
        return to_json(self._nodes(), self._heads)

    def save(self, fname: FilePath, remove_amp_cast: bool = True) -> None:
        """Write `tojson` to a file, which is replaced only once the new one is whole."""
        text = self.tojson(remove_amp_cast)
        with atomic_write(fname) as file:
            file.write(text.encode())

    def __reduce__(self) -> tuple[Any, ...]:
        from nbtensor.symbol import load_json

        return load_json, (self.tojson(),)

    def debug_str(self) -> str:
        """The graph as text, one node a line."""
        names = {node: node.output_names() for node in self._nodes()}
        lines = [
            f"{node.name} = {node.op!r} of ({', '.join(names[source][index] for source, index in node.inputs)})"
            if node.op
            else f"{node.name} = variable"
            for node in self._nodes()
        ]
        return "\n".join([*lines, f"outputs: {', '.join(self.list_outputs())}"])

    # ---- running

    def simple_bind(
        self,
        /,
        ctx: Context,
        grad_req: GradReq = "write",
        type_dict: Mapping[str, DTypeLike] | None = None,
        stype_dict: Mapping[str, str] | None = None,
        group2ctx: Mapping[str, Context] | None = None,
        shared_arg_names: Sequence[str] | None = None,
        shared_exec: Executor | None = None,
        shared_buffer: MutableMapping[str, NDArray] | None = None,
        **kwargs: Any,
    ) -> Executor:
        """An executor on new arrays of zeros, given the shapes of the data by name.

        `grad_req` is `write`, `add` or `null`: one for all arguments, a list, or a dict in which
        `null` is the default. Each gradient buffer gets the storage type that the backward graph gives.
        The arguments in `shared_arg_names`, their gradients and the auxiliary states are those of
        `shared_exec`, if it has them. Other arrays reuse the memory in `shared_buffer`, or are added to it.
        """
        from nbtensor.executor.binding import Sharing, simple_bind

        sharing = Sharing(shared_exec, frozenset(shared_arg_names or ()), shared_buffer)
        return simple_bind(self, ctx, grad_req, kwargs, type_dict or {}, stype_dict or {}, group2ctx, sharing)

    def bind(
        self,
        ctx: Context,
        args: Arrays,
        args_grad: Arrays | None = None,
        grad_req: GradReq = "write",
        aux_states: Arrays | None = None,
        group2ctx: Mapping[str, Context] | None = None,
        shared_exec: Executor | None = None,
    ) -> Executor:
        """An executor that reads and writes the given arrays, each a list or a dict by name.

        Only the arguments in `args_grad` get gradients. `shared_exec` is a hint to share working
        memory, which all executors do.
        """
        from nbtensor.executor.binding import bind

        return bind(self, ctx, args, args_grad, grad_req, aux_states, group2ctx)

    def eval(self, /, ctx: Context | None = None, **kwargs: NDArray) -> list[NDArray]:
        """The outputs in predict mode, given an array for each input by name."""
        return self.bind(as_context(ctx), kwargs, aux_states=kwargs).forward()

    # ---- operators whose methods differ from those of arrays

    def reshape(self, *sizes: Any, shape: Any = None, **options: Any) -> Symbol:
        """See `sym.reshape`."""
        return api.reshape(self, shape_argument(sizes, shape), **options)

    def flatten(self, inplace: bool = False, **common: Any) -> Symbol:
        """See `sym.flatten`. A bound graph shares memory wherever it can, whatever `inplace` says."""
        return api.flatten(self, **common)

    def expand_dims(self, axis: int, inplace: bool = False, **common: Any) -> Symbol:
        """See `sym.expand_dims`, and `flatten` for `inplace`."""
        return api.expand_dims(self, axis, **common)

    def squeeze(self, axis: Axes = None, inplace: bool = False, **common: Any) -> Symbol:
        """See `sym.squeeze`, and `flatten` for `inplace`."""
        return api.squeeze(self, axis, **common)

    def argmax_channel(self, **common: Any) -> Symbol:
        """See `sym.argmax_channel`."""
        return _named_after("argmax_channel", api.argmax_channel, self, **common)

    def broadcast_axes(self, *args: Any, **options: Any) -> Symbol:
        """See `sym.broadcast_axes`."""
        return _named_after("broadcast_axes", api.broadcast_axes, self, *args, **options)

    def __neg__(self) -> Symbol:
        return _named_after("_mulscalar", api.negative, self)  # MXNet multiplies by -1, which numbers later names

    astype = api.cast
    tostype = api.cast_storage


explain_missing_members(Symbol)
fall_back_on_package(__name__)
