"""Block: a tree of layers and their parameters."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypedDict

from nbtensor.core.arguments import DTypeLike, as_bool, as_dtype
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType, user_frame
from nbtensor.core.files import FilePath, atomic_write, read_together
from nbtensor.core.graph import tick
from nbtensor.core.modes import is_aliased, local, refuse_in_step
from nbtensor.core.observation import OBSERVER
from nbtensor.gluon.initial_values import Contexts, InitLike
from nbtensor.gluon.loading import load_values, read_named, save_named
from nbtensor.gluon.parameter import Parameter, symbolic_call
from nbtensor.gluon.parameter_dict import CollectedParameters, ParameterDict, as_parameters, by_path, reconcile
from nbtensor.gluon.summary import LayerCall, shapes_in, summary_table
from nbtensor.gluon.tracing.changes import changes
from nbtensor.gluon.v1 import architecture
from nbtensor.gluon.v1.naming import NameScope, by_name, new_scope, selected
from nbtensor.gluon.v1.private_names import PrivateBlockNames
from nbtensor.ndarray.files import save_on_one_rank

_PLAIN_VALUES = (bool, int, float, str, type(None))
_CONTAINERS = (list, tuple, dict, set, frozenset)


def _is_building_a_graph() -> bool:
    """Whether blocks are running without values, which hooks would expect."""
    return local.mode.builder is not None or symbolic_call.variables is not None


def _parameters_in(container: Any, skipped: Container[Block]) -> set[Parameter]:
    """The parameters in nested containers, and those of the blocks in them."""
    found: set[Parameter] = set()
    waiting, seen = [container], {id(container)}
    while waiting:
        items = waiting.pop()
        items = items.values() if isinstance(items, dict) else items
        if not any(issubclass(kind, (Block, Parameter, *_CONTAINERS)) for kind in set(map(type, items))):
            continue  # such as a vocabulary, which this passes over without a Python loop
        for item in items:
            if isinstance(item, Parameter):
                found.add(item)
            elif isinstance(item, Block) and item not in skipped:
                found.update(parameter for _, block in item._walk() for parameter in block.params.values())
            elif isinstance(item, _CONTAINERS) and id(item) not in seen:
                seen.add(id(item))
                waiting.append(item)
    return found


class Naming(TypedDict, total=False):
    """The keywords that a layer passes on to `Block`."""

    prefix: str | None
    params: Mapping[str, Parameter] | None


class OperatorHook(NamedTuple):
    """The arguments of `register_op_hook`."""

    callback: Callable[[str, str, Tensor], object]
    monitor_all: bool


class HookHandle:
    """What registering a hook returns. `detach()`, or the end of a `with` block, removes the hook."""

    def __init__(self, block: Block | None = None) -> None:
        # With the handle itself as the key, the block would be in a reference cycle.
        self._block, self._key = block, object()
        self._hooks: dict[object, Callable[..., object]] = {}

    def attach(self, hooks_dict: dict[object, Callable[..., object]], hook: Callable[..., object]) -> Self:
        """Add `hook` to the values of `hooks_dict`, in place of the one that this handle held."""
        if not callable(hook):
            raise WrongType(f"a hook must be callable, not {type(hook).__name__}")
        self.detach()
        self._hooks, hooks_dict[self._key] = hooks_dict, hook
        return self

    def detach(self) -> None:
        """Remove the hook."""
        self._hooks.pop(self._key, None)
        if self._block is not None:
            self._block._note_change()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


class Block(PrivateBlockNames):
    """A layer or a model. Assign its children and parameters to attributes, and define `forward`.

    `prefix` sets its MXNet 1.x name, and `params` offers parameters to use in place of new ones.
    """

    _changed_at = 0
    _op_hook: OperatorHook | None = None

    def __init__(self, prefix: str | None = None, params: Mapping[str, Parameter] | None = None) -> None:
        self._scope = new_scope(self._alias(), prefix, params)
        self._children: dict[str, Block] = {}
        self._reg_params: dict[str, Parameter] = {}  # those that are attributes
        self._forward_pre_hooks: dict[object, Callable[..., object]] = {}
        self._forward_hooks: dict[object, Callable[..., object]] = {}

    def _alias(self) -> str:
        """The stem of an automatic prefix."""
        return type(self).__name__.lower()

    def __repr__(self) -> str:
        rows = "".join(f"\n({name}): {child!r}" for name, child in self._children.items()).replace("\n", "\n  ")
        return f"{type(self).__name__}({rows}\n)" if rows else f"{type(self).__name__}()"

    # ---- calling

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._forward_pre_hooks or self._forward_hooks or OBSERVER):
            return self._run(args, kwargs)
        if _is_building_a_graph():
            if any(hooks := (self._forward_pre_hooks, self._forward_hooks)):
                refuse_in_step(f"a {type(self).__name__} has a hook", lambda: not any(hooks))
            return self._run(args, kwargs)
        for hook in list(self._forward_pre_hooks.values()):
            hook(self, args)
        result = OBSERVER[0].call_block(self, args, kwargs) if OBSERVER else self._run(args, kwargs)
        for hook in list(self._forward_hooks.values()):
            hook(self, args, result)
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. Subclasses define it."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def register_forward_pre_hook(self, hook: Callable[..., object]) -> HookHandle:
        """Call `hook(block, inputs)` before each call."""
        return HookHandle(self).attach(self._forward_pre_hooks, hook)

    def register_forward_hook(self, hook: Callable[..., object]) -> HookHandle:
        """Call `hook(block, inputs, outputs)` after each call."""
        return HookHandle(self).attach(self._forward_hooks, hook)

    def register_op_hook(self, callback: Callable[[str, str, Tensor], object], monitor_all: bool = False) -> None:
        """In hybridized blocks, call `callback(name, operator, array)` for each output of each operator.

        `monitor_all` adds the inputs. Those blocks then run operator by operator, from the graph of their symbols.
        """
        if not callable(callback):
            raise WrongType(f"a hook must be callable, not {type(callback).__name__}")
        for _, block in self._walk():
            block._op_hook = OperatorHook(callback, as_bool(monitor_all, "monitor_all"))

    def hybridize(self, active: bool = True, **hints: Any) -> None:
        """Hybridize every HybridBlock inside this block, with the options of `HybridBlock.hybridize`, such as `jit`."""
        for child in self._children.values():
            child.hybridize(active, **hints)

    def summary(self, *inputs: object) -> None:
        """Call the block on `inputs`, and print each layer's output shape and number of parameters."""
        layers = {layer for _, layer in self._walk() if layer._is_summarized()}
        calls: list[LayerCall] = []

        def note(layer: Block, _: object, outputs: object) -> None:
            calls.append(LayerCall(type(layer).__name__, shapes_in(outputs), list(layer.params.values())))

        with contextlib.ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(note))
            self(*inputs)
        print(summary_table(shapes_in(inputs), calls))

    def _is_summarized(self) -> bool:
        """Whether `summary` gives this block a row."""
        return True

    # ---- structure

    def _note_change(self) -> None:
        """Put out of date the cached graphs that this block is part of."""
        self.__dict__["_changed_at"] = tick()
        changes.note()

    def __setattr__(self, name: str, value: object) -> None:
        old = self.__dict__.get(name)
        is_same = name in self.__dict__ and type(value) is type(old) in _PLAIN_VALUES and value == old
        is_structural = isinstance(value, Block | Parameter) or isinstance(old, Block | Parameter)
        super().__setattr__(name, self._register_attribute(name, old, value) if is_structural else value)
        # `forward` may read any attribute. What it sets while it is traced belongs to that trace.
        if not is_same and (is_structural or local.mode.builder is None):
            self._note_change()

    def __delattr__(self, name: str) -> None:
        if name in self.__dict__:
            setattr(self, name, None)
        super().__delattr__(name)

    def _register_attribute(self, name: str, old: object, value: object) -> object:
        if "_reg_params" not in self.__dict__:
            raise MXNetError(f"{type(self).__name__}.__init__ must call super().__init__() before it assigns {name!r}")
        for kind in (Block, Parameter):
            if isinstance(old, kind) and value is not None and not isinstance(value, kind):
                raise WrongType(f"{name!r} is a {kind.__name__}, and cannot become a {type(value).__name__}")
        if isinstance(value, Block):
            self.register_child(value, name)
        elif isinstance(value, Parameter):
            value = self._adopt_parameter(name, value)
        else:
            self._children.pop(name, None)
            self._scope.params._follow(self._reg_params, name, None)
        return value

    def _adopt_parameter(self, name: str, parameter: Parameter) -> Parameter:
        own = self._scope.params
        if not parameter._is_prefixed:
            shared = own._shared_as(parameter.name) if name not in self._reg_params else None
            if shared is None:
                parameter.name, parameter._is_prefixed = own.prefix + parameter.name, True
            else:
                reconcile(shared, parameter)
                parameter = shared
        own._follow(self._reg_params, name, parameter)
        return parameter

    def register_child(self, block: Block, name: str | None = None) -> None:
        """Make `block` a child, by default named by its position. Assigning it to an attribute does so too."""
        if not isinstance(block, Block):
            raise WrongType(f"a child must be a Block, not {type(block).__name__}")
        if any(inner is self for _, inner in block._walk()):
            raise InvalidArgument(f"{type(self).__name__} cannot contain itself")
        if name is None:
            position = len(self._children)
            while str(position) in self._children:
                position += 1
            name = str(position)
        self._children[name] = block
        self._note_change()

    def _walk(self, path: str = "") -> Iterator[tuple[str, Block]]:
        """This block and all inside it, parents first, each with its path. A path ends in a dot unless empty."""
        yield path, self
        for name, child in self._children.items():
            yield from child._walk(f"{path}{name}.")

    def apply(self, fn: Callable[[Block], object]) -> Self:
        """Call `fn` on every block inside this one, children first, and then on this one."""
        for child in list(self._children.values()):
            child.apply(fn)
        fn(self)
        return self

    @property
    def prefix(self) -> str:
        """What the MXNet 1.x names of this block's parameters start with."""
        return self._scope.prefix

    @property
    def name(self) -> str:
        """The prefix without its final underscore."""
        return self._scope.prefix.removesuffix("_")

    def name_scope(self) -> NameScope:
        """A `with` block in which new blocks get prefixes under this one's; under the alias, new symbols too."""
        return self._scope

    # ---- parameters

    @property
    def params(self) -> ParameterDict:
        """This block's own parameters, without its children's."""
        return self._scope.params

    def _own_parameters(self) -> Mapping[str, Parameter]:
        """`params` by the last part of each attribute path, with or without the alias."""
        return self._scope.params._by_attribute(self._reg_params)

    def collect_params(self, select: str | None = None) -> ParameterDict:
        """A new dict of all parameters by attribute path, such as `encoder.0.weight`; under the alias, by 1.x name.

        `select` is a regular expression for the start of the key. Each of its alternatives (`a|b`) that matches
        no path is tried on the 1.x names.
        """
        self._warn_of_unregistered_parameters()
        found = self._collected()
        if is_aliased():
            return by_name(found, select)
        if select is None:
            return found
        chosen = selected(select, {key: item.name for key, item in found.items()})
        return self._as_collected({key: item for key, item in found.items() if key in chosen})

    def _as_collected(self, parameters: Mapping[str, Parameter]) -> ParameterDict:
        collected = CollectedParameters(self.params.prefix)
        dict.update(collected, parameters)
        return collected

    def _collected(self) -> ParameterDict:
        """All parameters by attribute path, without the search of all attributes that `collect_params` makes."""
        blocks = self._walk()
        return self._as_collected({at + key: item for at, b in blocks for key, item in b._own_parameters().items()})

    def share_parameters(self, shared: Mapping[str, Parameter] | None) -> Self:
        """Use the parameters in `shared` in place of those with the same attribute paths."""
        if shared is None:
            return self
        offered = by_path(as_parameters(shared, "share_parameters"))
        places = {path + key: (block, key) for path, block in self._walk() for key in block._own_parameters()}
        for path in offered.keys() & places.keys():
            block, key = places[path]
            offered[path]._merged_shape(block._own_parameters()[key].shape)
        for path, parameter in offered.items():
            if path in places:
                block, key = places[path]
                parameter.shape = block._own_parameters()[key].shape
                block._replace_parameter(key, parameter)
        unknown = [path for path in offered if path not in places]
        if unknown:
            problem = f"{type(self).__name__} has no parameter {', '.join(map(repr, unknown))} to share"
            warnings.warn(problem, stacklevel=user_frame()[2])
        return self

    def _replace_parameter(self, key: str, parameter: Parameter) -> None:
        if key in self._reg_params:
            setattr(self, key, parameter)
        else:
            self.params[key if key in self.params.keys() else self.params.prefix + key] = parameter  # noqa: SIM118
            self._note_change()

    def initialize(
        self, init: InitLike = None, ctx: Contexts = None, verbose: bool = False, force_reinit: bool = False
    ) -> None:
        """Initialize each parameter by its own `init`, else by `init`, which defaults to `Uniform()`."""
        self.collect_params().initialize(init, ctx, verbose, force_reinit)

    def _warn_of_unregistered_parameters(self) -> None:
        blocks = {block: path for path, block in self._walk()}
        known: set[Parameter] = set()
        for block, path in blocks.items():
            for name, value in vars(block).items():
                if not isinstance(value, _CONTAINERS) or not value or name in ("_children", "_reg_params"):
                    continue
                if held := _parameters_in(value, blocks):
                    known = known or {item for inner in blocks for item in inner.params.values()}
                    if not held <= known:
                        problem = (
                            f"the blocks or parameters in {path + name!r} are not children, so they are not "
                            "initialized, trained or saved; use attributes, nn.Sequential or register_child"
                        )
                        warnings.warn(problem, stacklevel=user_frame()[2])

    def cast(self, dtype: DTypeLike) -> None:
        """Convert all parameters to `dtype`."""
        as_dtype(dtype)
        for parameter in self._collected().values():
            parameter._check_change(dtype=as_dtype(dtype))
        for child in self._children.values():
            child.cast(dtype)
        for parameter in self.params.values():
            parameter.cast(dtype)

    def zero_grad(self) -> None:
        """Set every gradient to zero."""
        self._collected().zero_grad()

    def reset_ctx(self, ctx: Contexts) -> None:
        """Move every parameter to one context or a list of them."""
        self.collect_params().reset_ctx(ctx)

    def setattr(self, name: str, value: object) -> None:
        """Set an attribute, such as `grad_req` or `lr_mult`, of every parameter."""
        self.collect_params().setattr(name, value)

    # ---- files

    def _saved_name(self, key: str) -> str:
        """What `save_parameters` calls this block's own parameter `key`. Loading takes both names."""
        return key

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        """The parameters as MXNet saves them, under the path `prefix`. Libraries override it to rename theirs."""
        path = prefix and f"{prefix}."
        found = {path + self._saved_name(key): item for key, item in self._own_parameters().items()}
        for name, child in self._children.items():
            found |= child._collect_params_with_prefix(path + name)
        return found

    def _by_saved_name(self) -> dict[str, Parameter]:
        return self._collect_params_with_prefix()

    def save_parameters(self, filename: FilePath, deduplicate: bool = False) -> None:
        """Save the parameters by attribute path. With `deduplicate`, a tied one goes under its first path only."""
        self._warn_of_unregistered_parameters()
        names: dict[Parameter, list[str]] = {}
        parameters = self._by_saved_name()
        for name, parameter in parameters.items():
            names.setdefault(parameter, []).append(name)
        values = {parameter: parameter._saved() for parameter in names}
        kept = {name: values[item] for name, item in parameters.items() if not deduplicate or name == names[item][0]}
        save_named(filename, kept)

    def load_parameters(
        self,
        filename: FilePath,
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Load a file from `save_parameters` or `export`, or one with 1.x names. A failure changes nothing.

        With `cast_dtype`, a difference in dtype is settled for the `current` or the `saved` one.
        """
        options = ctx, allow_missing, ignore_extra, cast_dtype, dtype_source
        self._load_named(read_named(filename), options, filename)

    def load_dict(
        self,
        param_dict: Mapping[str, Tensor],
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """`load_parameters` from a dict of arrays, which are copied."""
        self._load_named(param_dict, (ctx, allow_missing, ignore_extra, cast_dtype, dtype_source), None)

    def _load_named(
        self, values: Mapping[str, Tensor], options: tuple[Contexts, bool, bool, bool, str], file: FilePath | None
    ) -> None:
        self._warn_of_unregistered_parameters()
        prefix, aliases = self.params.prefix, self._collect_params_with_prefix()
        load_values(
            self._collected(),
            values,
            *options,
            prefix=prefix,
            aliases=aliases,
            file=file,
            is_disposable=file is not None,
        )

    def save(self, prefix: FilePath) -> None:
        """Save the parameters as `PREFIX-model.params`, and the tree of blocks as `PREFIX-model.json`."""
        stem = f"{os.fspath(prefix)}-model"

        def write() -> None:
            self.save_parameters(f"{stem}.params")
            with atomic_write(f"{stem}.json") as file:
                file.write(architecture.describe(self).encode())

        arrays = [array for parameter in self._collected().values() for array in parameter._arrays.values()]
        save_on_one_rank(f"{stem}.params", write, None, arrays)

    def load(self, prefix: FilePath) -> None:
        """Load the files of `save` into a model of the same kinds of blocks, and hybridize those that were."""
        stem = f"{os.fspath(prefix)}-model"
        with read_together(f"{stem}.json", f"{stem}.params"):
            hybridized = architecture.hybridized_blocks(self, f"{stem}.json")
            self.load_parameters(f"{stem}.params")
        for block in hybridized:
            block.hybridize()

    def save_params(self, filename: FilePath) -> None:
        """Save the parameters under their 1.x names, less this block's prefix. Prefer `save_parameters`."""
        parameters = self.collect_params()._distinct()
        values = {item.name.removeprefix(self.params.prefix): item._saved() for item in parameters}
        if len(values) < len(parameters):
            raise InvalidArgument("some parameters have the same 1.x name; use save_parameters")
        save_named(filename, values)

    def load_params(
        self, filename: FilePath, ctx: Contexts = None, allow_missing: bool = False, ignore_extra: bool = False
    ) -> None:
        """The older name of `load_parameters`."""
        self.load_parameters(filename, ctx, allow_missing, ignore_extra)
