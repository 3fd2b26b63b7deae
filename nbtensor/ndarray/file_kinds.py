"""Recognising a file that was given to the wrong reader, so that the error can say what it is."""

ARRAYS_START = b"\x12\x01\0\0\0\0\0\0"
STATES_START = b"NBTSTATE"
TABLE_START = b"NBTTABLE"
ZIP_STARTS = b"PK\3\4", b"PK\5\6"  # the second is an empty one

_KINDS = {
    ARRAYS_START: "a file of arrays, such as parameters",
    STATES_START: "a file of optimizer state",
    TABLE_START: "the file of a table, which a layer opens with path=",
    b"\x1f\x8b": "compressed with gzip",
    b"PK": "a zip archive, such as .npz or a PyTorch file",
    b"\x93NUMPY": "a NumPy .npy file",
    b"\x80": "a pickle, which is never read because it can run code",
    b"{": "JSON, perhaps a symbol",
    b"<": "a web page, perhaps from a failed download",
    b"version ": "a Git LFS pointer",
    b"\xef\xbb\xbf": "something that was saved as text",
    b"\xff\xfe": "something that was saved as text",
    b"\xfe\xff": "something that was saved as text",
}


def known_kind(start: bytes) -> str | None:
    """A clause that says what a file with these first bytes seems to be, if that is known."""
    kinds = (f"it looks like {kind}" for prefix, kind in _KINDS.items() if start.startswith(prefix))
    return next(kinds, None) if start else "it is empty"
