"""A trained model as two files, `model.json` and `arrays.npz`, which hold data alone."""

import contextlib
import dataclasses
import errno
import functools
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from nbtensor.core.array import adopt
from nbtensor.core.context import Context, as_context, cpu
from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.core.files import FilePath, atomic_write, finish_killed_save, read_together, save_together
from nbtensor.io.table.columns import Columns
from nbtensor.io.table.labels import Labels
from nbtensor.io.table.numbers import NumberCoding
from nbtensor.io.table.sources import TABLE
from nbtensor.io.table.sparse_coding import SparseCoding
from nbtensor.io.table.surveys import Coding
from nbtensor.io.table.table_coding import Categories, TableCoding
from nbtensor.models.networks import network
from nbtensor.models.settings import Settings
from nbtensor.models.trained import TrainedModel
from nbtensor_ops.backend import HostArray

FORMAT, VERSION = "nbtensor-model", 1
DESCRIPTION, ARRAYS = "model.json", "arrays.npz"
# What reading a damaged or edited file may raise.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, EOFError, NotImplementedError, zipfile.BadZipFile)


def _arrays_of(model: TrainedModel) -> Iterator[tuple[str, HostArray]]:
    """One at a time, so that no more than one is copied."""
    coding = model.coding
    if isinstance(coding, TableCoding):
        yield from zip(("edges", "scalings"), coding.numbers, strict=True)
        for field, categories in enumerate(coding.categories):
            yield f"keys/{field}", categories.keys
            if model.seen is not None:
                yield f"texts/{field}", np.frombuffer(json.dumps(categories.texts()).encode(), np.uint8)
    else:
        yield from {"keys": coding.keys, "fields": coding.fields, "sizes": np.array(coding.sizes)}.items()
        yield from [("scales", coding.scales)] if coding.scales is not None else ()
    yield from zip(("seen/starts", "seen/items"), model.seen or (), strict=False)
    for name, parameter in model.net._collected().items():
        if parameter.grad_req != "null":
            yield f"weights/{name}", parameter.data().asnumpy()
    yield from ((f"states/{name}", state.asnumpy()) for name, state in model.states.items())


def _checksum(description: dict[str, Any], archive: zipfile.ZipFile) -> int:
    members = [(member.filename, member.CRC) for member in archive.infolist()]
    return zlib.crc32(json.dumps(description | {"checksum": members}, sort_keys=True).encode())


def _write(model: TrainedModel, arrays: IO[bytes]) -> bytes:
    """Write the arrays, and return the description."""
    with zipfile.ZipFile(arrays, "w") as archive:
        for name, array in _arrays_of(model):
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    description = {
        "format": FORMAT,
        "version": VERSION,
        "settings": vars(model.settings),
        "kind": model.coding.kind,
        "columns": vars(model.coding.columns) if isinstance(model.coding, TableCoding) else None,
        "labels": vars(model.labels),
        "centre": model.centre,
        "scale": model.scale,
    }
    description["checksum"] = _checksum(description, archive)
    return json.dumps(description, indent=1).encode() + b"\n"


def _coding(description: dict[str, Any], arrays: Mapping[str, HostArray]) -> Coding:
    if description["kind"] != TABLE:
        sizes = arrays["sizes"].tolist()
        if sum(sizes) != len(keys := arrays["keys"]):
            raise ValueError("its fields do not add up to its features")
        return SparseCoding(description["kind"], keys, arrays.get("scales"), arrays["fields"], sizes)
    columns, numbers = Columns(**description["columns"]), NumberCoding(arrays["edges"], arrays["scalings"])
    if len(numbers.edges) != len(columns.numeric) or numbers.scalings.shape != (len(columns.numeric), 4):
        raise ValueError("its numeric columns do not match their scalings")
    categories = []
    for field in range(len(columns.categorical)):
        texts = arrays[f"texts/{field}"].tobytes() if f"texts/{field}" in arrays else b"[]"
        categories.append(Categories(arrays[f"keys/{field}"], functools.partial(json.loads, texts)))
    return TableCoding(columns, categories, numbers)


def _model(description: dict[str, Any], arrays: Any, ctx: Context, with_states: bool) -> TrainedModel:
    if _checksum(description, arrays.zip) != description["checksum"]:
        raise ValueError(f"{DESCRIPTION} has been edited, or was not saved together with {ARRAYS}")
    settings, labels = Settings.of(description["settings"]), Labels(**description["labels"])
    coding = _coding(description, arrays)
    net = network(settings.model or "", settings.rank, coding, labels)
    model = TrainedModel(settings, coding, labels, net, ctx, float(description["centre"]), float(description["scale"]))
    for name, parameter in net._collected().items():
        parameter.initialize("zeros" if parameter.grad_req != "null" else None, ctx)
        if parameter.grad_req != "null":
            parameter.set_data(adopt(arrays[f"weights/{name}"], cpu()))
        if with_states and f"states/{name}" in arrays:
            model.states[name] = adopt(arrays[f"states/{name}"], cpu())
    if settings.model == "mf":
        model.seen = arrays["seen/starts"], arrays["seen/items"]
    net.hybridize()
    return model


def _description(text: bytes, name: str) -> dict[str, Any]:
    try:
        description = json.loads(text)
    except (ValueError, RecursionError):
        description = None
    if not isinstance(description, dict) or (description.get("format"), type(description.get("version"))) != (
        FORMAT,
        int,
    ):
        raise FormatError(f"{name} has a {DESCRIPTION} that is damaged, or that nbtensor did not write")
    if description["version"] != VERSION:
        raise FormatError(f"{name} has version {description['version']} of the format, and needs a newer nbtensor")
    return description


def _read(text: bytes, file: IO[bytes], name: str, ctx: Context, with_states: bool) -> TrainedModel:
    description = _description(text, name)
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return _model(description, arrays, ctx, with_states)
    except (*_DAMAGE, OSError) as error:
        raise FormatError(f"the model in {name} is damaged: {error}") from None


def load_folder(folder: FilePath, ctx: Context, with_states: bool) -> TrainedModel:
    """`load`, and perhaps the optimizer's state too."""
    name = os.fsdecode(folder)
    paths = [os.path.join(name, file) for file in (DESCRIPTION, ARRAYS)]
    with read_together(*paths):
        if not os.path.exists(paths[0]):
            raise FileNotFoundError(errno.ENOENT, f"no saved model is there, for it has no {DESCRIPTION}", name)
        with open(paths[0], "rb") as description, open(paths[1], "rb") as arrays:
            return _read(description.read(), arrays, name, ctx, with_states)


def load(folder: FilePath, ctx: Context | None = None) -> TrainedModel:
    """The model that `nbtensor train --save` wrote to `folder`, on the CPU unless `ctx` is given."""
    return load_folder(folder, cpu() if ctx is None else as_context(ctx), False)


def check_can_save(folder: FilePath) -> None:
    """Raise now if a save would fail, or would replace files that are not a model's."""
    name = os.fsdecode(folder)
    path, nearest = os.path.join(name, DESCRIPTION), os.path.abspath(name)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if not name or not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise InvalidArgument(f"cannot save in {name!r}, since {nearest} is not a folder that can be written")
    finish_killed_save(path)
    if os.path.exists(path):
        with open(path, "rb") as file:
            _description(file.read(), name)
    elif os.path.exists(os.path.join(name, ARRAYS)):
        raise InvalidArgument(f"cannot save in {name}, which has an {ARRAYS} that belongs to no model")


def save(model: TrainedModel, folder: FilePath) -> None:
    """Replace both files in `folder`, or neither. Its other files stay."""

    def write() -> None:
        with atomic_write(os.path.join(name, ARRAYS)) as arrays:
            text = _write(model, arrays)
        with atomic_write(os.path.join(name, DESCRIPTION)) as description:
            description.write(text)

    name = os.fsdecode(folder)
    is_new = not os.path.exists(name)
    os.makedirs(name, exist_ok=True)
    try:
        save_together(write)
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(name)
        raise


def to_files(model: TrainedModel) -> dict[str, bytes]:
    """The contents of the two files, without the optimizer's state."""
    arrays = io.BytesIO()
    return {DESCRIPTION: _write(dataclasses.replace(model, states={}), arrays), ARRAYS: arrays.getvalue()}


def from_files(files: Mapping[str, bytes], name: str) -> TrainedModel:
    """The model that `to_files` described, on the CPU."""
    return _read(files[DESCRIPTION], io.BytesIO(files[ARRAYS]), name, cpu(), False)
