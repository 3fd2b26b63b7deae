"""`.params`: the reader must load exactly the files that the plain one here loads, with the same contents."""

import io
import math
import struct
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import numpy as np

from fuzz_targets.common import expect, mutated
from nbtensor import nd
from nbtensor.core.errors import FormatError
from nbtensor.ndarray import file_rows
from nbtensor.ndarray.files import read_file

_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = dict(enumerate(["f4", "f8", "f2", "u1", "i4", "i1", "i8", "?", "i2", "u2", "u4", "u8", "u2"]))
_SCRAPS = [
    *(struct.pack("<i", value) for value in (-1, 0, 1, 2, 3, 6, 7, 12, 33, 2**31 - 1)),
    *(struct.pack("<q", value) for value in (-1, 0, 1, 2**31, 2**40, 2**62, -(2**63))),
    *(struct.pack("<I", version) for version in (_V1, _V2, _V3)),
    *(bytes([byte]) for byte in range(4)),
]


def _shape(shape: tuple[int, ...], layout: str = "q") -> bytes:
    return struct.pack(f"<i{len(shape)}{layout}", len(shape), *shape)


def _record(random: Random) -> bytes:
    code, kind = random.randrange(13), random.choice(["oldest", "v1", "v2", "v3", "csr", "csr", "rows", "rows"])
    shape = tuple(random.randint(0, 4) for _ in range(2 if kind == "csr" else random.randint(kind != "v3", 3)))
    indices = []
    if kind == "csr":
        lengths = [random.randint(0, shape[1]) for _ in range(shape[0])]
        indices = [np.cumsum([0, *lengths]), [c for n in lengths for c in sorted(random.sample(range(shape[1]), n))]]
    elif kind == "rows":
        indices = [sorted(random.sample(range(shape[0]), random.randint(0, shape[0])))]
    stored = (len(indices[-1]), *(shape[1:] if kind == "rows" else ())) if indices else shape
    start = {
        "oldest": _shape(shape, "I"),
        "v1": struct.pack("<I", _V1) + _shape(shape),
        "v2": struct.pack("<Ii", _V2, 0) + _shape(shape),
        "v3": struct.pack("<Ii", _V3, 0) + _shape(shape),
    }.get(kind) or struct.pack("<Ii", _V2, len(indices)) + _shape(stored) + _shape(shape)
    headers = b"".join(struct.pack("<i", 6) + _shape((len(part),)) for part in indices)
    buffers = [np.array([random.randrange(9) for _ in range(math.prod(stored))]).astype(_DTYPES[code])]
    buffers += [np.array(part, "i8") for part in indices]
    return start + struct.pack("<3i", 1, 0, code) + headers + b"".join(buffer.tobytes() for buffer in buffers)


class _Reference:
    """A reader with no care for speed or messages. Any exception means that the file is bad."""

    def __init__(self, content: bytes) -> None:
        self.file = io.BytesIO(content)

    def read(self, layout: str) -> Any:
        return struct.unpack("<" + layout, self.file.read(struct.calcsize("<" + layout)))

    def shape(self, lowest_rank: int = 1, rank: int | None = None) -> Any:
        layout, rank = ("q", self.read("i")[0]) if rank is None else ("I", rank)
        expect(lowest_rank <= rank <= 32, "rank")
        shape = self.read(f"{rank}{layout}")
        expect(min(shape, default=0) >= 0, "size")
        return shape

    def elements(self, code: int, shape: Any) -> Any:
        dtype = np.dtype(_DTYPES[code])
        expect(math.prod(filter(None, shape)) < 2**60, "size")
        raw = self.read(f"{math.prod(shape) * dtype.itemsize}s")[0]
        expect(code != 7 or set(raw) <= {0, 1}, "bool")
        values = np.frombuffer(raw, dtype).reshape(shape)
        return (values.astype("u4") << 16).view("f4") if code == 12 else values

    def record(self) -> tuple[Any, Any, dict[Any, list[Any]] | None]:
        """The shape, the values, and for a sparse array the values stored at each place."""
        (version,) = self.read("I")
        (stype,) = self.read("i") if version in (_V2, _V3) else (0,)
        expect(stype in (0, 1, 2), "storage type")
        if stype:
            self.shape()
        shape = self.shape(int(version != _V3 or stype > 0), None if version in (_V1, _V2, _V3) else version)
        device, _, code = self.read("3i")
        expect(device in (1, 2, 3, 5), "device")
        if not stype:
            return shape, self.elements(code, shape), None
        headers = [(self.read("i")[0], self.shape()) for _ in range(stype)]
        expect(all(own in (3, 4, 5, 6, 8, 9, 10, 11) and len(size) == 1 for own, size in headers), "index type")
        values = self.elements(code, headers[-1][1] + (shape[1:] if stype == 1 else ()))
        *indptr, indices = (self.elements(*header).tolist() for header in headers)
        expect(all(0 <= index < shape[stype - 1] for index in indices), "index")
        if indptr:
            (ends,) = indptr
            expect(len(shape) == 2 and len(ends) == shape[0] + 1 and ends == sorted(ends), "indptr")
            expect((ends[0], ends[-1]) == (0, len(indices)), "indptr")
            indices = [(row, index) for row in range(shape[0]) for index in indices[ends[row] : ends[row + 1]]]
        places: dict[Any, list[Any]] = {}
        for place, value in zip(indices, values, strict=True):
            places.setdefault(place, []).append(value)
        return shape, values, places

    def container(self) -> tuple[list[str], list[Any]]:
        magic, _, count = self.read("3Q")
        records = [self.record() for _ in range(count)]
        (name_count,) = self.read("Q")
        expect(magic == 0x112 and name_count in (0, count), "header")
        names = [self.read(f"{self.read('Q')[0]}s")[0].decode() for _ in range(name_count)]
        expect(len(set(names)) == len(names) and not self.file.read(), "names")
        return names, records


def _compare(array: Any, shape: Any, values: Any, places: dict[Any, list[Any]] | None) -> None:
    expect((array.shape, array.dtype, array.stype == "default") == (shape, values.dtype, places is None), "spec")
    if places is None:
        expect(array.asnumpy().tobytes() == values.tobytes(), "values")
        return
    found = array.indices.asnumpy().tolist()
    if array.stype == "csr":
        found = list(zip(np.arange(shape[0]).repeat(np.diff(array.indptr.asnumpy())).tolist(), found, strict=True))
    expect(found == sorted(places), "indices")
    for place, value in zip(found, array.data.asnumpy(), strict=True):
        with np.errstate(all="ignore"):
            total = np.sum(places[place], axis=0, dtype=values.dtype)
        np.testing.assert_allclose(value, total, rtol=0 if len(places[place]) == 1 else 1e-2)


def _load_as_if_large(path: Path) -> Any:
    """Take the route of tables, which are checked, left in the file, and read later."""
    with mock.patch.object(file_rows, "_LARGEST_READ_AT_ONCE", 0):
        return read_file(path, is_for_refill=True)


def run_case(random: Random, path: Path) -> str:
    """Write, read and compare one file."""
    count = random.randint(0, 3)
    names = [f"arg:é{i}".encode() for i in range(count * random.randrange(2))]
    content = struct.pack("<3Q", 0x112, 0, count) + b"".join(_record(random) for _ in range(count))
    content += struct.pack("<Q", len(names)) + b"".join(struct.pack("<Q", len(name)) + name for name in names)
    if random.random() < 0.45:
        content = mutated(random, content, _SCRAPS)
    elif random.random() < 0.8:  # most fields start on a multiple of four
        at, scrap = random.randrange(0, len(content), 4), random.choice(_SCRAPS)
        content = content[:at] + scrap + content[at + len(scrap) :]
    path.write_bytes(content)
    try:
        wanted = _Reference(content).container()
    except (AssertionError, struct.error, LookupError, ValueError, OverflowError):
        wanted = None
    try:
        loaded = nd.load(path) if random.random() < 0.5 else _load_as_if_large(path)
    except FormatError as error:
        expect(wanted is None and str(path) in str(error), "a good file was refused, or the file is not named")
        return "refused"
    expect(wanted is not None, "a bad file was loaded")
    expect(wanted[0] == (list(loaded) if isinstance(loaded, dict) else []), "names")
    for array, record in zip(loaded.values() if wanted[0] else loaded, wanted[1], strict=True):
        _compare(array, *record)
    return "loaded"
