"""A record file as a Gluon dataset."""

import os
from typing import Any

from nbtensor.core.files import FilePath
from nbtensor.extras.record_files import as_path
from nbtensor.extras.recordio import MXIndexedRecordIO
from nbtensor.gluon.data.dataset import Dataset


class RecordFileDataset(Dataset):
    """The records of a `.rec` file as bytes, in the order of the `.idx` file beside it."""

    def __init__(self, filename: FilePath) -> None:
        self.filename = as_path(filename, "filename")
        self.idx_file = os.path.splitext(self.filename)[0] + ".idx"
        self._record = MXIndexedRecordIO(self.idx_file, self.filename, "r")

    def __getitem__(self, idx: Any) -> Any:
        return self._record.read_idx(self._record.keys[idx])

    def __len__(self) -> int:
        return len(self._record.keys)
