"""Blocks made of other blocks, or of one function."""

import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from nbtensor import ndarray as nd
from nbtensor.core.errors import InvalidArgument, OutOfRange, WrongType, user_frame
from nbtensor.gluon.block import Block, HybridBlock


class _Chain(Block):
    """What both sequential blocks share."""

    def add(self, *blocks: Block) -> None:
        """Append blocks."""
        for block in blocks:
            if not isinstance(block, Block):
                raise WrongType(f"{type(self).__name__}.add takes Blocks, not {block!r}")
        for block in blocks:
            self.register_child(block)

    def _call_in_turn(self, x: Any, *others: Any) -> Any:
        """The first block gets all arguments, and each later one its predecessor's result."""
        for block in self._children.values():
            x, others = block(x, *others), ()
        return (x, *others) if others else x

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._children.values()))

    def __getitem__(self, key: int | slice) -> Any:
        blocks = list(self._children.values())
        if isinstance(key, slice):
            part = self._empty_like()
            part.add(*blocks[key])
            return part
        if not -len(blocks) <= key < len(blocks):
            raise OutOfRange(f"index {key} is out of range for a {type(self).__name__} of {len(blocks)} blocks")
        return blocks[key]

    def _is_summarized(self) -> bool:
        return type(self) not in (Sequential, HybridSequential)

    def _empty_like(self) -> "_Chain":
        return (HybridSequential if isinstance(self, HybridBlock) else Sequential)(prefix=self.prefix)


class Sequential(_Chain):
    """Runs its blocks in turn. They are named by position, and it can be indexed and sliced."""

    def hybridize(self, active: bool = True, **hints: Any) -> None:
        """Hybridize each HybridBlock by itself. Warns if they could all be one graph."""
        super().hybridize(active, **hints)
        if active and self._children and all(isinstance(block, HybridBlock) for block in self):
            problem = (
                f"every block in this {type(self).__name__} is a HybridBlock, yet each becomes a graph of its own; "
                "a hybrid container, such as HybridSequential, makes one graph of them all"
            )
            warnings.warn(problem, stacklevel=user_frame()[2])

    def forward(self, x: Any, *others: Any) -> Any:
        """Pass the arguments through each block."""
        return self._call_in_turn(x, *others)


class HybridSequential(_Chain, HybridBlock):
    """A `Sequential` that hybridizes into one graph."""

    def hybrid_forward(self, F: ModuleType, x: Any, *others: Any) -> Any:
        """Pass the arguments through each block."""
        return self._call_in_turn(x, *others)


def _function_name(function: object) -> str:
    if isinstance(function, str):
        if function not in nd.__all__ or not callable(getattr(nd, function)):
            raise InvalidArgument(f"there is no operator called {function!r}")
        return function
    if not callable(function):
        raise WrongType(f"function must be callable or the name of an operator, not {function!r}")
    return getattr(function, "__name__", type(function).__name__)


class Lambda(Block):
    """`function(*args)` as a block. `function` may be the name of an operator."""

    def __init__(self, function: str | Callable[..., object], prefix: str | None = None) -> None:
        super().__init__(prefix)
        self._function_name, self._function = _function_name(function), function

    def forward(self, *args: Any) -> Any:
        """Call the function."""
        return (getattr(nd, self._function) if isinstance(self._function, str) else self._function)(*args)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._function_name})"


class HybridLambda(HybridBlock):
    """`function(F, *args)` as a block. `function` may be the name of an operator."""

    def __init__(self, function: str | Callable[..., object], prefix: str | None = None) -> None:
        super().__init__(prefix)
        self._function_name, self._function = _function_name(function), function

    def hybrid_forward(self, F: ModuleType, *args: Any) -> Any:
        """Call the function."""
        return getattr(F, self._function)(*args) if isinstance(self._function, str) else self._function(F, *args)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._function_name})"
