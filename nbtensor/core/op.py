"""The definition of an operator."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypedDict, TypeVar, dataclass_transform

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.spec import DENSE, Spec, one_dtype, require_float
from nbtensor_ops.backend import Buffer

if TYPE_CHECKING:
    from nbtensor.core.array import Tensor
    from nbtensor.core.step import Patch, Step

Function = TypeVar("Function", bound=Callable[..., Any])

# The shape and dtype of an output.
Meta = tuple[Shape, DType]
# None if even the rank is unknown; a size of 0 is unknown.
PartialShape = Shape | None

# In a kernel's pattern, beside the storage types themselves:
SPARSE = "sparse"  # csr or row_sparse, the same throughout the pattern and in `gives`
ANY = "any"

# The default of an input that a symbol may leave out, and then gets as a new variable.
OMITTED: Any = None


class Common(TypedDict, total=False):
    """Keywords that every operator takes: `out` with arrays, and the others with symbols."""

    out: Any
    name: str | None
    attr: dict[str, str] | None


class KernelEntry(NamedTuple):
    """One row of an operator's kernel table. See `kernel`."""

    function: Callable[..., Any]
    pattern: tuple[Any, ...]
    gives: str | tuple[str, ...]
    when: Callable[..., bool] | None
    prepares: bool

    def match(self, op: Op, specs: Sequence[Spec]) -> str | tuple[str, ...] | None:
        """The storage types of the outputs, if this kernel takes these inputs."""
        pattern = self.pattern
        if pattern and pattern[-1] is ...:
            pattern = (*pattern[:-2], *[pattern[-2]] * (len(specs) - len(pattern) + 2))
        if len(pattern) != len(specs):
            return None
        sparse = None
        for wanted, spec in zip(pattern, specs, strict=True):
            if wanted == SPARSE and spec.stype != DENSE and sparse in (None, spec.stype):
                sparse = spec.stype
            elif wanted not in (ANY, spec.stype):
                return None
        if self.when is not None and not self.when(op, *specs):
            return None
        return sparse if self.gives == SPARSE else self.gives


def kernel(
    *pattern: Any, gives: str | tuple[str, ...] = DENSE, when: Callable[..., bool] | None = None, prepares: bool = False
) -> Callable[[Function], Function]:
    """Enter a method in its operator's kernel table, which is also the storage inference.

    `pattern` has a storage type for each input; a final `...` repeats the last one any number of
    times, and no pattern means all dense. `when(op, *specs)` narrows it, and the first match wins.
    The method takes `(plan, *storage, *op.varying)` and returns new storage, or a sequence of it for
    several outputs. With `prepares` it takes `(plan, *specs)` once and returns such a function.
    A method that computes on the host has a name that ends in `on_host`, and is a fallback on a GPU.
    """

    def register(function: Function) -> Function:
        entry = KernelEntry(function, pattern or (DENSE, ...), gives, when, prepares)
        function.__dict__.setdefault("entries", []).insert(0, entry)
        return function

    return register


def on_cpu(op: Op, first: Spec, *others: Spec) -> bool:
    """A kernel's `when`, for a route through SciPy that stands before one of ours which serves the GPU."""
    return first.ctx.device_type != "gpu"


# Every operator's name, and the function that builds each name found in a saved graph.
OPERATORS: dict[str, type[Op]] = {}
BUILDERS: dict[str, Callable[..., Any]] = {}


def builds(*names: str) -> Callable[[Function], Function]:
    """Register the function that takes the inputs and attributes of the nodes saved under `names`."""

    def register(function: Function) -> Function:
        BUILDERS.update(dict.fromkeys(names or (function.__name__,), function))
        return function

    return register


@dataclass_transform(kw_only_default=True, eq_default=False)
class Op:
    """An operator with its attributes, which are the hashable, annotated fields of a subclass.

    A primitive defines `infer_shape`, kernels and `gradient`. A composite defines `expand` instead, and gets
    all three from the operators that it is written with. Both have `infer_dtype`, whose default suits most.
    """

    # As MXNet saves it. Names of our own start with an underscore.
    name: str
    # Identifies the plan. It leaves out `varying`, which reaches the kernel after the inputs.
    key: Any
    varying: tuple[Any, ...] = ()

    # A symbol names the variables that it creates for omitted inputs after these.
    input_names: ClassVar[tuple[str, ...]] = ("data",)
    # The inputs that kernels write in place; in a symbol they are auxiliary states.
    writes: ClassVar[tuple[int, ...]] = ()
    # The inputs that may have any dtype, such as ids, and those of them that in a symbol default to the data's.
    free_inputs: ClassVar[tuple[int, ...]] = ()
    follows_data: ClassVar[tuple[int, ...]] = ()
    # By position, the dtype of an input about which nothing else in a symbol says anything.
    default_dtypes: ClassVar[dict[int, DType]] = {}
    # The inputs that may be bfloat16. If it is None, no output may be either.
    bfloat16_inputs: ClassVar[tuple[int, ...] | None] = None
    float_only: ClassVar[bool] = False
    # Whether the output is the first input with its elements moved, chosen or replaced, so that a mask stays one.
    rearranges: ClassVar[bool] = False
    # Whether a Program keeps the output between runs, if all inputs are parameters, until one of them is written.
    remembers: ClassVar[bool] = False
    # Fields that are not attributes of the saved node.
    unsaved: ClassVar[tuple[str, ...]] = ()
    # An operator with a `training` field gets it from the thread's flag when it is applied.
    follows_training: ClassVar[bool] = False
    is_composite: ClassVar[bool] = False
    # Whether a composite's `expand` takes all sparse inputs as they are. See `takes_sparse`.
    expands_sparse: ClassVar[bool] = False
    kernels: ClassVar[tuple[KernelEntry, ...]] = ()
    fields: ClassVar[tuple[str, ...]] = ()
    _identify: ClassVar[Callable[[Op], Any]]

    def __init_subclass__(cls) -> None:
        own = [name for name, hint in cls.__annotations__.items() if "ClassVar" not in str(hint)]
        cls.fields = tuple(dict.fromkeys((*cls.fields, *own)))
        cls._identify = operator.attrgetter("__class__", *cls.fields)
        cls.follows_training = "training" in cls.fields
        cls.is_composite = cls.expand is not Op.expand
        entries = [entry for member in vars(cls).values() for entry in getattr(member, "entries", ())]
        cls.kernels = (*entries, *cls.kernels)
        if "name" in vars(cls):
            OPERATORS[cls.name] = cls

    def __init__(self, **attributes: Any) -> None:
        self.__dict__.update(attributes)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Set `key`, and `varying` if the operator has any."""
        self.key = type(self)._identify(self)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.attributes().items())})"

    def replace(self, **changes: Any) -> Self:
        """This operator with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in self.fields} | changes)

    def attributes(self) -> dict[str, Any]:
        """The keyword arguments from which this operator's builder would make it again."""
        return {name: getattr(self, name) for name in self.fields if name not in (*self.unsaved, "name", "training")}

    def output_names(self) -> tuple[str, ...]:
        """The outputs that callers get. Any further ones are kept for the gradient alone."""
        return ("output",)

    def infer(self, *inputs: Spec) -> Meta | list[Meta]:
        """Check the inputs' specs, and return the output's shape and dtype, or a list for several."""
        shapes, dtypes = self.infer_shape(*inputs), self.output_dtypes(*inputs)
        if isinstance(shapes, list):
            return list(zip(shapes, dtypes if isinstance(dtypes, list) else [dtypes] * len(shapes), strict=True))
        assert not isinstance(dtypes, list)
        return shapes, dtypes

    def infer_shape(self, *inputs: Any) -> Shape | list[Shape]:
        """Check the shapes in the inputs' specs, and return the output's, or a list for several."""
        raise NotImplementedError

    def infer_dtype(self, *inputs: Any) -> DType | list[DType]:
        """Check the inputs' dtypes, and return that of every output, or a list with one for each.

        Execution and a symbol's type inference both call it. By default the inputs share their dtype with the outputs.
        """
        free = self.free_inputs
        dtype = one_dtype([dtype for at, dtype in enumerate(inputs) if at not in free] if free else inputs)
        return require_float(dtype) if self.float_only else dtype

    def output_dtypes(self, *inputs: Any) -> DType | list[DType]:
        """`infer_dtype` for specs. An operator that gives positions widens a dtype here that would round them."""
        return self.infer_dtype(*[spec.dtype for spec in inputs])

    def complete_dtypes(self, inputs: list[DType | None]) -> None:
        """Fill in, in place, the dtypes that a symbol leaves open, such as a weight's from the data's."""
        free = self.free_inputs
        known = next((dtype for at, dtype in enumerate(inputs) if at not in free and dtype is not None), None)
        for at, dtype in enumerate(inputs):
            if dtype is None and (at not in free or at in self.follows_data):
                inputs[at] = known

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        """Fill in, in place, whatever follows from partly known shapes, such as a weight's from the data's."""

    def aliases(self, *inputs: Any) -> bool:
        """Whether the kernel for these specs returns the memory of the first input."""
        return False

    def view_start(self, *inputs: Any) -> int:
        """If the kernel aliases, the position in the flattened first input at which the output begins."""
        return 0

    def gives_mask(self, *inputs: Any) -> bool:
        """Whether the output for these specs holds truth values. See `Spec.is_mask`."""
        return self.rearranges and inputs[0].is_mask

    def written_rows(self, *inputs: Any) -> Buffer | None:
        """Given the inputs' storage, the rows of the `writes` inputs that the kernel changes; None if any may."""
        return None

    def gradient(self, step: Step, grad: Any, /, *inputs: Any) -> Sequence[Tensor | Patch | None]:
        """The gradient of each input, written with operators; None means zero, which is the default.

        With several outputs `grad` is a list, which has None for each that nothing used.
        """
        return [None] * len(inputs)

    def takes_sparse(self, *inputs: Any) -> bool:
        """Whether a composite's `expand` is given inputs of these specs as they are, rather than falling back."""
        return self.expands_sparse

    def expand(self, *inputs: Any) -> Any:
        """The outputs of a composite, written with other operators."""
        raise NotImplementedError


@functools.lru_cache(1024)
def cached_op(kind: Callable[..., Op], /, **attributes: Any) -> Any:
    """`kind(**attributes)`, for operators so small that making one would cost as much as running it."""
    return kind(**attributes)
