"""Saving and loading the internal operators that indexing and views leave in a traced block."""

from typing import Any, Unpack

from nbtensor.core.arguments import Shape, ShapeLike, as_items, as_optional_int, as_shape
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.op import Common, Op, PartialShape, builds
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.lookup import bags, fields, padded  # noqa: F401 (only layers call their builders)
from nbtensor.operators.lookup.indexing import ReplaceRows
from nbtensor.operators.shape.broadcasting import Stretch
from nbtensor.operators.shape.reshaping import _ViewAs
from nbtensor.operators.shape.slicing import Bounds, Region, ReplaceRegion, Slice


def _bounds(region: Region) -> dict[str, Any]:
    return {
        "begin": [span.start if span else 0 for span in region],
        "end": [(None if span.stop < 0 else span.stop) if span else 0 for span in region],
        "step": [span.step if span else 1 for span in region],
    }


def saved_form(op: Any) -> tuple[str, dict[str, Any]] | None:
    """The name and attributes of the MXNet operator to save in place of `op`, if it is internal and has one."""
    if op.name == "_copyto":
        return "_copy", {}
    if op.name in ("_view_as", "_stretch") and op.shape and 0 not in op.shape:
        return "Reshape" if op.name == "_view_as" else "broadcast_to", {"shape": op.shape}
    if op.name in ("_take_region", "_replace_region"):
        return "slice" if op.name == "_take_region" else "_slice_assign", _bounds(op.spans)
    if op.name in ("_gather_rows", "_gather_columns"):
        return "take", {"axis": int(op.name == "_gather_columns"), "mode": "wrap" if op.mode == "python" else op.mode}
    return None


class _SliceAssign(Op):
    """`ReplaceRegion` with bounds in place of a region, so that a file cannot name one outside the array."""

    name = "_slice_assign"
    input_names = ("lhs", "rhs")
    begin: tuple[int | None, ...]
    end: tuple[int | None, ...]
    step: tuple[int | None, ...]

    def region(self, shape: Shape) -> Region:
        return Slice(**self.attributes()).region(shape)

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        shape = inputs[0] = outputs[0] = unify(inputs[0], outputs[0])
        if shape and 0 not in shape:
            # As in MXNet, a size that is left open is the region's, although 1 would broadcast.
            region = tuple(map(len, self.region(shape)))
            value = inputs[1] or region
            if len(value) == len(region):
                inputs[1] = tuple(size or whole for size, whole in zip(value, region, strict=True))

    def expand(self, x: Tensor, value: Tensor) -> Tensor:
        return apply2(ReplaceRegion(spans=self.region(x.shape)), x, value)


@builds("_slice_assign", "_crop_assign")
def slice_assign(lhs: T, rhs: T, begin: Bounds, end: Bounds, step: Bounds = (), **common: Unpack[Common]) -> T:
    """A copy of `lhs` with `rhs` broadcast into a slice."""
    given = {"begin": begin, "end": end, "step": step}
    bounds = {name: tuple(as_optional_int(at, name) for at in as_items(items)) for name, items in given.items()}
    return apply2(_SliceAssign(**bounds), lhs, rhs, common)


@builds("_view_as")
def _view_as(data: T, shape: ShapeLike, **common: Unpack[Common]) -> T:
    return apply1(_ViewAs(shape=as_shape(shape)), data, common)


@builds("_stretch")
def _stretch(data: T, shape: ShapeLike, **common: Unpack[Common]) -> T:
    return apply1(Stretch(shape=as_shape(shape)), data, common)


@builds("_replace_rows")
def _replace_rows(table: T, ids: T, rows: T, caller: str = "indexing", **common: Unpack[Common]) -> T:
    return apply(ReplaceRows(caller=str(caller)), (table, ids, rows), common)
