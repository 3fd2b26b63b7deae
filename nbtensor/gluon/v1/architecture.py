"""The `PREFIX-model.json` of `Block.save`, which lists a tree of blocks and says which of them are hybridized."""

import json
from collections.abc import Iterator
from typing import Any

from nbtensor.core.errors import FormatError
from nbtensor.core.files import FilePath


def _labelled(root: Any) -> dict[str, Any]:
    return {f"{type(block).__name__.lower()}{number}": block for number, (_, block) in enumerate(root._walk())}


def describe(root: Any) -> str:
    """The text of the file."""
    labels = iter(_labelled(root))

    def entry(block: Any) -> dict[str, Any]:
        label = next(labels)
        record = {"orig_name": block.name, "children": {child.name: key for key, child in block._children.items()}}
        if hasattr(block, "_graphs"):
            # Under "hybridized", MXNet would expect a graph too. Ours are traced again from the block's code.
            record |= {"hybridized": False, "traced": block._graphs is not None}
        for child in block._children.values():
            record |= entry(child)
        return {label: record}

    return json.dumps(entry(root))


def _records(level: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    for label, record in level.items() if isinstance(level, dict) else ():
        if isinstance(record, dict) and label != "children":
            yield label, record
            yield from _records(record)


def hybridized_blocks(root: Any, filename: FilePath) -> list[Any]:
    """The blocks that the file has as hybridized, after a check that it describes `root`."""
    with open(filename, "rb") as file:
        try:
            records = dict(_records(json.load(file)))
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{filename} is not the JSON that Block.save writes: {error}") from None
    blocks = _labelled(root)
    if absent := blocks.keys() - records.keys():
        raise FormatError(f"{filename} describes another model, which lacks the block {min(absent)}")
    if extra := records.keys() - blocks.keys():
        raise FormatError(f"{filename} describes another model, which also has the block {min(extra)[:80]}")
    return [
        block for label, block in blocks.items() if records[label].get("hybridized") or records[label].get("traced")
    ]
