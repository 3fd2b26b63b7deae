"""The weight of a table that lives in a file."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from nbtensor.core.arguments import DType, DTypeLike, Shape, as_dtype
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context, current_context
from nbtensor.core.errors import FormatError, InvalidArgument, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.spec import DENSE, ROW_SPARSE, Spec, spec_of
from nbtensor.core.writes import refilling
from nbtensor.gluon.initial_values import Contexts, InitLike, as_contexts, fill_weight, real_arrays
from nbtensor.gluon.parameter import Parameter, _first_values
from nbtensor.gluon.stored_values import write_values
from nbtensor.gluon.tracing.changes import changes
from nbtensor.ndarray.streamed import source_of
from nbtensor.tables.mapped import array_beside, blocks_of, read_in_order, requested
from nbtensor.tables.table_files import check_file, create_table, file_of, open_table, overwrite_table

if TYPE_CHECKING:
    from nbtensor.initializer.base import Filler


def _copy_rows(value: Tensor, table: Tensor) -> None:
    """`table[:] = value` for any storage type, dtype and context, with no more than a block of either in memory."""
    if value.stype != DENSE and source_of(value) is None:
        write_values(table, value)
        return
    with refilling(table):
        for span, rows in blocks_of(value, table._spec.dtype):
            requested(table._data[span])[:] = rows  # a page is read before it can be written


class FileParameter(Parameter):
    """A matrix with a row-sparse gradient, whose values are those of the file at `path`.

    The layers make one when they are given a `path`. Whatever would take the values out of the file is refused.
    """

    _path: str

    def __init__(self, name: str, path: FilePath, shape: Shape, dtype: DTypeLike, init: InitLike = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise WrongType(f"path must name a file, not be {path!r}")
        self._path = os.path.realpath(os.fsdecode(path))  # the same file, whatever the working directory becomes
        self._replaces_values = False
        super().__init__(name, shape=shape, dtype=dtype, init=init, grad_stype=ROW_SPARSE)

    @property
    def path(self) -> str:
        """The absolute name of the file."""
        return self._path

    def flush(self) -> None:
        """Wait until the disk has all that was written. Only a crash of the machine would lose it before."""
        if (file := file_of(self._on(None))) is not None:
            file.flush()

    def _refusal(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"parameter {self.name!r} lives in the file {self._path}, and {problem}")

    def __getstate__(self) -> NoReturn:
        raise self._refusal("cannot be copied or pickled; use save_parameters, and load that into another block")

    def _check_change(self, dtype: DType | None = None, contexts: list[Context] | None = None) -> None:
        if dtype is not None and dtype != self._dtype and (self._arrays or os.path.exists(self._path)):
            raise self._refusal(
                f"cannot be cast from {self._dtype} to {dtype}; use save_parameters, and load that into a table "
                "with another path and dtype, with cast_dtype=True"
            )
        if contexts is not None and (len(contexts) > 1 or contexts[0].device_type == "gpu"):
            raise self._refusal(f"must be on one CPU context, not on {contexts}")

    def _check_initializable(self) -> None:
        check_file(self._path, self.shape, self._dtype)

    def _check_assignable(self) -> None:
        if self._arrays or check_file(self._path, self.shape, self._dtype) is not None:
            array = self._attached()
            file = file_of(open_table(self._path, self._spec_on(None)) if array is None else array)
            assert file is not None
            file.claim()

    def _attached(self) -> Tensor | None:
        """The array, unless there is none yet or a failed load has barred it."""
        return next((array for array in self._arrays.values() if source_of(array) is None), None)

    def _spec_on(self, contexts: list[Context] | None) -> Spec:
        return spec_of(self.shape, self._dtype, DENSE, (contexts or [*self._arrays] or [current_context()])[0])

    def initialize(
        self, init: InitLike = None, ctx: Contexts = None, default_init: InitLike = None, force_reinit: bool = False
    ) -> None:
        """Create the file from the initializer, or else keep its values. With `force_reinit`, draw them anew."""
        self._replaces_values = bool(force_reinit)
        super().initialize(init, ctx, default_init, force_reinit)

    def _draw(self, init: "Filler", contexts: list[Context]) -> None:
        self._check_change(contexts=contexts)
        spec, draw = self._spec_on(contexts), functools.partial(fill_weight, init, self.name)

        def redraw(table: Tensor) -> None:
            drawn = array_beside(self._path, spec.shape, spec.dtype, spec.ctx)  # an initializer may fail half way
            draw(drawn)
            _copy_rows(drawn, table)

        self._open(spec, draw, redraw if self._replaces_values else None)

    def _install(self, value: Tensor, contexts: list[Context], is_disposable: bool) -> None:
        self._check_change(contexts=contexts)
        copy = functools.partial(_copy_rows, value)
        self._open(self._spec_on(contexts), copy, copy)

    def _assign(self, value: Tensor, contexts: list[Context] | None, is_disposable: bool) -> None:
        self._install(value, contexts or [*self._arrays] or [current_context()], is_disposable)

    def _open(self, spec: Spec, fill: Callable[[Tensor], None], refill: Callable[[Tensor], None] | None) -> None:
        """Take the values of the file, after `fill` has written a new one or `refill` one that was there."""
        with _first_values, real_arrays():
            array, is_new = self._attached(), False
            if array is None or array.ctx != spec.ctx:
                is_new = check_file(self._path, spec.shape, spec.dtype) is None and create_table(self._path, spec, fill)
                array = open_table(self._path, spec)
            if refill is not None and not is_new:
                overwrite_table(array, refill)
            elif not ((file := file_of(array)) is not None and file.is_whole):
                raise FormatError(
                    f"the table in {self._path} is partly overwritten, by a load that was stopped or is under way; "
                    "load its values again, or draw new ones with force_reinit=True"
                )
            self._hold(array)

    def _hold(self, array: Tensor) -> None:
        if self._arrays.get(array.ctx) is not array:
            self._attach(array, None)
            had_arrays, self._arrays = bool(self._arrays), {array.ctx: array}
            if had_arrays:
                changes.note_replaced_arrays()

    def cast(self, dtype: DTypeLike) -> None:
        """Choose the dtype of a file that is yet to be made. One that exists keeps its own."""
        self._check_change(dtype=as_dtype(dtype))
        super().cast(dtype)

    def reset_ctx(self, ctx: Contexts) -> None:
        """Move to another CPU context. The values stay in the file."""
        contexts = as_contexts(ctx) or [current_context()]
        self._check_change(contexts=contexts)
        if contexts != self.list_ctx():
            self._hold(open_table(self._path, self._spec_on(contexts)))

    def _average(self) -> Tensor:
        array = self._on(None)
        return super()._average() if source_of(array) is not None else read_in_order(array)


def check_stays_in_file(old: object, new: object) -> None:
    """Refuse to give a layer that has a file any other weight, which would leave that file untrained."""
    if isinstance(old, FileParameter) and getattr(new, "path", None) != old.path:
        raise old._refusal("cannot be replaced by another parameter; to share one, leave out this layer's path")
