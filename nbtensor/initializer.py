"""`init`: the first values of parameters. Arrays are filled in place, a block of rows at a time."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core import storage
from nbtensor.core.arguments import Shape, as_choice, as_float
from nbtensor.core.array import Array, Tensor, check_writable
from nbtensor.core.context import backend_of
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.graph import tick
from nbtensor.core.modes import Scope
from nbtensor.core.spec import CSR, ROW_SPARSE
from nbtensor.ndarray.conversion import as_host

__all__ = [
    "Bilinear", "Constant", "FusedRNN", "InitDesc", "Initializer", "LSTMBias", "Load", "MSRAPrelu", "Mixed", "Normal",
    "One", "Orthogonal", "Uniform", "Xavier", "Zero", "create", "register",
]  # fmt: skip

_BLOCK_ELEMENTS = 1 << 20
_Class = TypeVar("_Class", bound=type)
_registry: dict[str, type] = {}


class RowSink:
    """Stands in for a table that this process holds only a part of. It is offered every block of rows."""

    shape: Shape
    dtype: Any
    ctx: Any

    def put(self, start: int, block: Tensor) -> None:
        """Keep what is wanted of the dense rows from `start` on."""
        raise NotImplementedError


def _fill(arr: Any, make_block: Callable[[int, Shape], Tensor]) -> None:
    """Overwrite `arr` with the dense arrays `make_block(first row, shape)`."""
    if isinstance(arr, RowSink):
        put = arr.put
    elif not arr.shape or arr.stype == CSR:
        arr[:] = make_block(0, arr.shape).reshape(arr.shape)
        return
    else:
        check_writable(arr)
        backend, data = backend_of(arr.ctx), arr._data
        if arr.stype == ROW_SPARSE and not data.is_full:
            data = storage.RowSparse(backend.empty(arr.shape, arr._spec.dtype), backend.arange(len(arr)), arr.shape)

        def put(start: int, block: Tensor) -> None:
            backend.assign(storage.values_of(data)[start : start + len(block)], block._data)

    rows, count = arr.shape[0], max(_BLOCK_ELEMENTS // (math.prod(arr.shape[1:]) or 1), 1)
    for start in range(0, rows, count):
        put(start, make_block(start, (min(count, rows - start), *arr.shape[1:])))
    if isinstance(arr, Array):
        if data is not arr._data:
            storage.take_over(arr._data, data)
        arr._stamp[0] = tick()


def _fill_with(arr: Any, value: Any) -> None:
    """Overwrite `arr` with a number, or with an array that broadcasts to it."""
    if np.isscalar(value) and value == 0 and isinstance(arr, Array):
        arr[:] = 0  # type: ignore[index]
        return
    if getattr(value, "stype", "default") != "default" and isinstance(arr, Array):
        arr[:] = value  # type: ignore[index]
        return
    values = as_host(value, "the initial value")
    try:
        values = np.broadcast_to(values, arr.shape)
    except ValueError:
        raise InvalidArgument(f"a value of shape {values.shape} cannot fill an array of shape {arr.shape}") from None
    _fill(arr, lambda start, shape: nd.array(values[start : start + shape[0]] if shape else values, arr.ctx, arr.dtype))


def _draw(arr: Any, distribution: Callable[..., Tensor], first: float, second: float) -> None:
    if np.dtype(arr.dtype).kind != "f":
        raise InvalidArgument(f"a random initializer needs a floating-point array, not {np.dtype(arr.dtype)}")
    _fill(arr, lambda _, shape: distribution(first, second, shape=shape, dtype=arr.dtype, ctx=arr.ctx))


def _not_negative(value: Any, what: str) -> Any:
    if not 0 <= as_float(value, what) < math.inf:
        raise InvalidArgument(f"{what} must be finite and not negative, but is {value}")
    return value


def _as_json(value: Any) -> Any:
    return value.asnumpy().tolist() if isinstance(value, nd.NDArray) else value.tolist()


class InitDesc(str):
    """A parameter's name, with its attributes and the initializer of the whole model."""

    attrs: Mapping[str, Any]
    global_init: Any

    def __new__(cls, name: str, attrs: Mapping[str, Any] | None = None, global_init: Any = None) -> Self:
        desc = super().__new__(cls, name)
        desc.attrs, desc.global_init = attrs or {}, global_init
        return desc


class Initializer:
    """The base of initializers. A subclass defines `_init_weight`; the end of a name says what is a weight."""

    _verbose = False
    _print_func: Any = None
    _kwargs: Mapping[str, Any] = {}

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs

    def set_verbosity(self, verbose: bool = False, print_func: Callable[[Any], Any] | None = None) -> Self:
        """Log `print_func(array)`, by default the root mean square, of each array that is initialized."""
        self._verbose, self._print_func = verbose, print_func
        return self

    def dumps(self) -> str:
        """The name and arguments as JSON, which `create` accepts."""
        return json.dumps([type(self).__name__.lower(), self._kwargs], default=_as_json)

    def __call__(self, desc: str, arr: Any) -> None:
        """Fill `arr`, by the `__init__` attribute of `desc` if it has one, else by how the name ends."""
        if not isinstance(desc, str):
            raise WrongType(f"an initializer needs the parameter's name, not {type(desc).__name__}")
        if not isinstance(arr, Array | RowSink):
            raise WrongType(f"an initializer fills an NDArray, not {type(arr).__name__}")
        own = None
        if isinstance(desc, InitDesc):
            desc.global_init = desc.global_init or self
            own = desc.attrs.get("__init__")
        with Scope(False, None):
            if own:
                chosen = create(own)
                getattr(chosen, "_init_weight", chosen)(desc, arr)
            else:
                self._method_for(desc)(desc, arr)
            if self._verbose and isinstance(arr, nd.NDArray):
                summary = self._print_func(arr) if self._print_func else float(arr.norm()) / math.sqrt(arr.size or 1)
                logging.info("Initialized %s as %s: %s", desc, own or type(self).__name__, summary)

    def _method_for(self, name: str) -> Callable[[str, Any], None]:
        if not isinstance(name, InitDesc):  # MXNet keeps older rules for plain strings
            if name.startswith("upsampling"):
                return self._init_bilinear
            if name.startswith("stn_loc") and name.endswith(("weight", "bias")):
                return self._init_zero if name.endswith("weight") else self._init_loc_bias
        for suffix in ("weight", "bias", "gamma", "beta"):
            if name.endswith(suffix):
                return getattr(self, f"_init_{suffix}")
        if name.endswith(("min", "moving_mean", "running_mean", "moving_inv_var", "moving_avg")):
            return self._init_zero
        return self._init_one if name.endswith(("max", "moving_var", "running_var")) else self._init_default

    def _init_zero(self, name: str, arr: Any) -> None:
        _fill_with(arr, 0)

    def _init_one(self, name: str, arr: Any) -> None:
        _fill_with(arr, 1)

    _init_bias = _init_beta = _init_zero
    _init_gamma = _init_one

    def _init_loc_bias(self, name: str, arr: Any) -> None:
        _fill_with(arr, [1, 0, 0, 0, 1, 0])

    def _init_bilinear(self, name: str, arr: Any) -> None:
        if len(arr.shape) != 4:
            raise InvalidArgument(f"Bilinear needs a weight with 4 axes, but {name} has shape {arr.shape}")
        factor = math.ceil(arr.shape[3] / 2)
        centre = (2 * factor - 1 - factor % 2) / (2 * factor)
        _fill_with(arr, np.outer(*[1 - np.abs(np.arange(size) / factor - centre) for size in arr.shape[2:]]))

    def _init_weight(self, name: str, arr: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _init_weight")

    def _init_default(self, name: str, arr: Any) -> None:
        raise InvalidArgument(
            f"cannot tell how to initialize {name!r}: end its name in weight, bias, gamma or beta, "
            "or give the variable an initializer of its own with init="
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Initializer):
            return NotImplemented
        return self is other or (type(self) is type(other) and self.dumps() == other.dumps())

    def __hash__(self) -> int:
        return hash(type(self))


def register(klass: _Class) -> _Class:
    """Make an Initializer subclass known to `create` by its name, in any case. Works as a decorator."""
    if not (isinstance(klass, type) and issubclass(klass, Initializer)):
        raise WrongType(f"only a subclass of Initializer can be registered, not {klass!r}")
    _registry[klass.__name__.lower()] = klass
    return klass


def create(name: Any, *args: Any, **kwargs: Any) -> Any:
    """An initializer from its registered name or from `dumps()`. An initializer is returned as it is."""
    if isinstance(name, Initializer | Mixed | Load) and not (args or kwargs):
        return name
    if isinstance(name, str) and name.startswith(("[", "{")):
        try:
            saved = json.loads(name)
            name, kwargs = (saved.pop("initializer"), saved) if isinstance(saved, dict) else saved
        except (ValueError, KeyError):
            raise InvalidArgument(f"{name!r} does not describe an initializer") from None
    if not isinstance(name, str):
        raise WrongType(f"expected an Initializer alone, or the name of one, not {name!r}")
    if name.lower() not in _registry:
        raise InvalidArgument(f"unknown initializer {name!r}; the known ones are {', '.join(sorted(_registry))}")
    return _registry[name.lower()](*args, **kwargs)


class Load:
    """Takes values from a dict of arrays or a `.params` file, and the rest from `default_init`."""

    def __init__(self, param: Any, default_init: Any = None, verbose: bool = False) -> None:
        arrays = nd.load(param) if isinstance(param, str | os.PathLike) else param
        if not isinstance(arrays, Mapping):
            raise WrongType("Load needs a dict of arrays, or a file of named arrays")
        self.param = {re.sub("^(arg|aux):", "", name): array for name, array in arrays.items()}
        self.default_init, self.verbose = default_init, verbose

    def __call__(self, name: str, arr: Any) -> None:
        if name in self.param:
            if self.param[name].shape != arr.shape:
                raise InvalidArgument(f"{name} has shape {arr.shape}, but the loaded one has {self.param[name].shape}")
            with Scope(False, None):
                _fill_with(arr, self.param[name])
        elif self.default_init is None:
            raise InvalidArgument(f"{name} is not among the loaded parameters, and there is no default_init")
        else:
            self.default_init(name, arr)
        if self.verbose:
            logging.info("Initialized %s by %s", name, "loading" if name in self.param else "default")


class Mixed:
    """Uses the initializer of the first regular expression that matches the start of the name."""

    def __init__(self, patterns: Sequence[str], initializers: Sequence[Any]) -> None:
        if len(patterns) != len(initializers):
            raise InvalidArgument(f"Mixed got {len(patterns)} patterns for {len(initializers)} initializers")
        self.map = list(zip(map(re.compile, patterns), initializers, strict=True))

    def __call__(self, name: str, arr: Any) -> None:
        for pattern, initializer in self.map:
            if pattern.match(name):
                initializer(name, arr)
                return
        raise InvalidArgument(f"{name} matches none of the patterns; add '.*' as the last one")


@register
class Zero(Initializer):
    """Zeros. A sparse array stores nothing afterwards."""

    def __init__(self) -> None:
        super().__init__()

    _init_weight = Initializer._init_zero


@register
class One(Initializer):
    """Ones."""

    def __init__(self) -> None:
        super().__init__()

    _init_weight = Initializer._init_one


_registry.update(zeros=Zero, ones=One)


@register
class Constant(Initializer):
    """A number, or an array that broadcasts to the weight."""

    def __init__(self, value: Any) -> None:
        if not isinstance(value, Array):
            as_host(value, "value")
        super().__init__(value=value)
        self.value = value

    def _init_weight(self, name: str, arr: Any) -> None:
        _fill_with(arr, self.value)


@register
class Uniform(Initializer):
    """Numbers spread evenly between `-scale` and `scale`."""

    def __init__(self, scale: float = 0.07) -> None:
        super().__init__(scale=scale)
        self.scale = _not_negative(scale, "scale")

    def _init_weight(self, name: str, arr: Any) -> None:
        _draw(arr, nd.random.uniform, -self.scale, self.scale)


@register
class Normal(Initializer):
    """Normally distributed numbers with mean 0 and standard deviation `sigma`."""

    def __init__(self, sigma: float = 0.01) -> None:
        super().__init__(sigma=sigma)
        self.sigma = _not_negative(sigma, "sigma")

    def _init_weight(self, name: str, arr: Any) -> None:
        _draw(arr, nd.random.normal, 0, self.sigma)


@register
class Orthogonal(Initializer):
    """`scale` times a random matrix whose rows, or columns if they are fewer, are orthonormal."""

    def __init__(self, scale: float = 1.414, rand_type: str = "uniform") -> None:
        super().__init__(scale=scale, rand_type=rand_type)
        self.scale, self.rand_type = as_float(scale, "scale"), as_choice(rand_type, "rand_type", ("uniform", "normal"))

    def _init_weight(self, name: str, arr: Any) -> None:
        shape = arr.shape[0], math.prod(arr.shape[1:])
        draw, first = (nd.random.uniform, -1) if self.rand_type == "uniform" else (nd.random.normal, 0)
        left, _, right = np.linalg.svd(draw(first, 1, shape=shape, dtype="float64").asnumpy(), full_matrices=False)
        _fill_with(arr, self.scale * (left if left.shape == shape else right).reshape(arr.shape))


@register
class Xavier(Initializer):
    """Random numbers of scale `sqrt(magnitude / fan)`, where `factor_type` picks the fan: `in`, `out` or `avg`."""

    def __init__(self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3) -> None:
        super().__init__(rnd_type=rnd_type, factor_type=factor_type, magnitude=magnitude)
        self.rnd_type = as_choice(rnd_type, "rnd_type", ("uniform", "gaussian"))
        self.factor_type = as_choice(factor_type, "factor_type", ("avg", "in", "out"))
        self.magnitude = float(_not_negative(magnitude, "magnitude"))

    def _init_weight(self, name: str, arr: Any) -> None:
        if len(arr.shape) < 2:
            raise InvalidArgument(f"Xavier needs at least 2 axes, but {name} has shape {arr.shape}")
        fan_out, fan_in = (size * math.prod(arr.shape[2:]) for size in arr.shape[:2])
        fan = {"avg": (fan_in + fan_out) / 2, "in": fan_in, "out": fan_out}[self.factor_type]
        scale = math.sqrt(self.magnitude / (fan or 1))
        if self.rnd_type == "uniform":
            _draw(arr, nd.random.uniform, -scale, scale)
        else:
            _draw(arr, nd.random.normal, 0, scale)


@register
class MSRAPrelu(Xavier):
    """Gaussian Xavier, scaled for rectifiers whose negative side has the given `slope`."""

    def __init__(self, factor_type: str = "avg", slope: float = 0.25) -> None:
        super().__init__("gaussian", factor_type, 2 / (1 + as_float(slope, "slope") ** 2))
        self._kwargs = {"factor_type": factor_type, "slope": slope}


@register
class Bilinear(Initializer):
    """The kernel with which a Deconvolution interpolates bilinearly."""

    def __init__(self) -> None:
        super().__init__()

    _init_weight = Initializer._init_bilinear


@register
class LSTMBias(Initializer):
    """Zeros, except for `forget_bias` in the second quarter, which belongs to the forget gate."""

    def __init__(self, forget_bias: float = 1.0) -> None:
        super().__init__(forget_bias=forget_bias)
        self.forget_bias = as_float(forget_bias, "forget_bias")

    def _init_weight(self, name: str, arr: Any) -> None:
        values, hidden = np.zeros(arr.shape), arr.shape[0] // 4
        values[hidden : 2 * hidden] = self.forget_bias
        _fill_with(arr, values)


@register
class FusedRNN(Initializer):
    """Fills the packed parameters of the RNN operator, one gate at a time, with `init` or else the model's."""

    _GATES = {"rnn_relu": ("",), "rnn_tanh": ("",), "lstm": ("_i", "_f", "_c", "_o"), "gru": ("_r", "_z", "_o")}

    def __init__(
        self,
        init: Any,
        num_hidden: int,
        num_layers: int,
        mode: str,
        bidirectional: bool = False,
        forget_bias: float = 1.0,
    ) -> None:
        self._init = None if init is None else create(init)
        as_choice(mode, "mode", tuple(self._GATES))
        super().__init__(
            init=None if init is None else self._init.dumps(),  # type: ignore[union-attr]
            **{"num_hidden": num_hidden, "num_layers": num_layers, "mode": mode},
            **{"bidirectional": bidirectional, "forget_bias": forget_bias},
        )

    def _pieces(self, size: int) -> list[tuple[str, Shape]]:
        """The name and shape of each piece of `size` packed parameters, in order."""
        hidden, layers, gates = (
            self._kwargs["num_hidden"],
            self._kwargs["num_layers"],
            self._GATES[self._kwargs["mode"]],
        )
        sides = "lr" if self._kwargs["bidirectional"] else "l"
        per_unit = size // (len(sides) * len(gates) * hidden)
        inputs = per_unit - (layers - 1) * (hidden + len(sides) * hidden + 2) - hidden - 2
        weights, biases = [], []
        for layer in range(layers):
            for side in sides:
                for group, width in (("i2h", len(sides) * hidden if layer else inputs), ("h2h", hidden)):
                    weights += [(f"{side}{layer}_{group}{gate}_weight", (hidden, width)) for gate in gates]
                    biases += [(f"{side}{layer}_{group}{gate}_bias", (hidden,)) for gate in gates]
        if inputs < 1 or sum(math.prod(shape) for _, shape in (*weights, *biases)) != size:
            raise InvalidArgument(f"{size} parameters do not fit an RNN with {dict(self._kwargs)}")
        return [*weights, *biases]

    def _init_weight(self, name: str, arr: Any) -> None:
        fallback, start = getattr(name, "global_init", None), 0
        initializer = self._init or fallback
        if initializer is None or initializer is self:
            raise InvalidArgument(f"FusedRNN needs an init for {name}, since the model has no other initializer")
        for piece, shape in self._pieces(arr.size):
            view = arr[start : start + math.prod(shape)].reshape(shape)
            start += view.size
            if piece.endswith("_f_bias"):
                view[:] = self._kwargs["forget_bias"]
            else:
                initializer(InitDesc(piece, global_init=fallback), view)
