"""Batches of images from record files, which threads decode and augment ahead of their use."""

import collections
import dataclasses
import os
import random
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.arguments import FLOAT32, Shape, as_choice, as_dtype
from nbtensor.core.array import adopt
from nbtensor.core.context import backend_of, cpu
from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.extras import opencv
from nbtensor.extras.image_lists import read_list
from nbtensor.extras.opencv import Pixels
from nbtensor.extras.record_files import RecordFile, as_path, read_index
from nbtensor.extras.record_iterators.base import Batches, Options
from nbtensor.extras.recordio import unpack_from
from nbtensor.io.batches import DataBatch
from nbtensor.io.text import files_at
from nbtensor.ndarray.conversion import from_numpy
from nbtensor_ops.launcher import available_cores

# Each task has its own generator, so results depend on this number but not on the threads.
_IMAGES_PER_TASK = 16

MEANS = "mean_r mean_g mean_b mean_a"
DEVIATIONS = "std_r std_g std_b std_a"


@dataclasses.dataclass(kw_only=True)
class RecordOptions(Options):
    """The options of all iterators over images in record files."""

    path_imgrec: FilePath = ""
    path_imgidx: FilePath = ""
    path_imglist: FilePath = ""
    data_shape: Shape = ()
    label_width: int = 1
    round_batch: bool = True
    seed_aug: int | None = None
    shuffle_chunk_seed: int = 0
    preprocess_threads: int = 4
    aug_seq: str = "aug_default"
    resize: int = -1
    inter_method: int = 1
    fill_value: int = 255
    mean_img: FilePath = ""
    mean_r: float = 0
    mean_g: float = 0
    mean_b: float = 0
    mean_a: float = 0
    std_r: float = 1
    std_g: float = 1
    std_b: float = 1
    std_a: float = 1
    scale: float = 1
    # Tuning hints.
    shuffle_chunk_size: int = 0
    device_id: int = 0
    verbose: bool = True

    def check(self) -> None:
        super().check()
        if not self.path_imgrec:
            raise InvalidArgument("path_imgrec must name a record file")
        if len(self.data_shape) != 3 or self.data_shape[0] not in (1, 3, 4) or min(self.data_shape) < 1:
            wanted = "(channels, height, width) with 1, 3 or 4 channels"
            raise InvalidArgument(f"data_shape must be {wanted}, not {self.data_shape}")
        as_choice(self.aug_seq, "aug_seq", (type(self).aug_seq,))
        as_choice(self.inter_method, "inter_method", (*opencv.METHODS, opencv.BY_SIZE, opencv.AT_RANDOM))
        self.require("fill_value", 0, 255)
        self.require(f"preprocess_threads {DEVIATIONS}", 0)
        if self.mean_img:
            self.forbid(MEANS, "together with mean_img")
        dtype = as_dtype(self.dtype)
        if dtype.kind != "f":
            self.forbid(f"mean_img {MEANS} {DEVIATIONS} scale", f"with {dtype} pixels")
        if not np.can_cast(np.uint8, dtype):
            raise InvalidArgument(f"dtype {dtype} cannot hold pixels from 0 to 255")

    def per_channel(self, names: str) -> Pixels:
        """The options with these names, as an array that broadcasts against an image with its channels first."""
        return np.array([getattr(self, name) for name in names.split()[: self.data_shape[0]]], FLOAT32)[:, None, None]


class Record(NamedTuple):
    """Where a record is. `key` is that of the index, or else its number in the file."""

    file: RecordFile
    offset: int
    key: int


class Example(NamedTuple):
    """An augmented image and its row of labels. Once the mean is subtracted, `gain` multiplies and `lift` is added."""

    pixels: Pixels
    label: Any
    is_mirrored: bool = False
    gain: float = 1
    lift: float = 0


def _find_records(options: RecordOptions) -> tuple[list[Record], list[Record]]:
    """All records in the order of the files, and those of this part. Parts are cut where MXNet cuts them."""
    paths = [file.name for file in files_at(options.path_imgrec, "path_imgrec")]
    is_folder = os.path.isdir(options.path_imgrec)
    files = [RecordFile(path) for path in paths if not (is_folder and path.endswith((".idx", ".lst")))]
    if options.path_imgidx:
        if len(files) != 1:
            raise InvalidArgument(f"path_imgidx serves one record file, but path_imgrec names {len(files)}")
        index = read_index(as_path(options.path_imgidx, "path_imgidx"))
        records = [Record(files[0], index[key], key) for key in sorted(index, key=index.__getitem__)]
        share = -(-len(records) // options.num_parts)
        return records, records[share * options.part_index :][:share]
    share = -(-sum(file.size() for file in files) // (4 * options.num_parts)) * 4
    records, own, before = [], [], 0
    for file in files:
        found = [Record(file, offset, number) for number, offset in enumerate(file.offsets())]
        records += found
        own += [record for record in found if (before + record.offset) // share == options.part_index]
        before += file.size()
    return records, own


class _Pending(NamedTuple):
    data: Any
    labels: Pixels
    ids: Pixels
    tasks: list[Future[None]]


class RecordBatches(Batches):
    """A subclass sets the shape of the labels, and says in `augment` what becomes of each image."""

    def __init__(self, options: RecordOptions) -> None:
        self.cv2, self.options = opencv.library(), options
        self.listed = read_list(as_path(options.path_imglist, "path_imglist")) if options.path_imglist else None
        self.all_records, self.records = _find_records(options)
        if not self.all_records:
            raise FormatError(f"{os.fsdecode(options.path_imgidx or options.path_imgrec)} has no records")
        batch, deviations = options.batch_size, options.per_channel(DEVIATIONS)
        super().__init__((batch, *options.data_shape), (batch, *self.label_row_shape()), as_dtype(options.dtype))
        self.factors = options.scale / np.where(deviations, deviations, FLOAT32.type(1))
        self.means = self._mean_image() if options.mean_img else options.per_channel(MEANS)
        self.is_normalized = bool(self.means.any() or (self.factors != 1).any())
        self.pending: collections.deque[_Pending] = collections.deque()
        self.epoch, self.owner = -1, 0
        self.restart()

    def label_row_shape(self) -> Shape:
        """The shape of one image's labels in a batch."""
        raise NotImplementedError

    def augment(self, pixels: Pixels, label: Any, rng: random.Random, source: str) -> Example:
        """An example with the height and width of `data_shape`. `source` names the record for errors."""
        raise NotImplementedError

    def unpack(self, record: Record) -> tuple[int, Any, bytes, str]:
        """A record's id, its label as an array, its encoded image, and its name for errors."""
        source, width = record.file.place(record.offset, record.key), self.options.label_width
        (_, label, image_id, _), encoded = unpack_from(record.file.read(record.offset, record.key)[0], source)
        if self.listed is not None:
            if image_id not in self.listed:
                raise FormatError(f"{source}: its id {image_id} is not in {os.fsdecode(self.options.path_imglist)}")
            label = self.listed[image_id].label
        label = np.array(label, FLOAT32, ndmin=1)
        if width > 0 and label.size != width:
            raise FormatError(f"{source}: it has {label.size} labels, but label_width is {width}")
        return image_id, label, encoded, source

    def method(self, pixels: Pixels, height: int, width: int, rng: random.Random) -> int:
        """The interpolation with which to take an image to another size."""
        if self.options.inter_method == opencv.BY_SIZE:
            return opencv.method_for(pixels.shape, (height, width))
        return (
            rng.choice(opencv.METHODS) if self.options.inter_method == opencv.AT_RANDOM else self.options.inter_method
        )

    def resized(self, pixels: Pixels, height: int, width: int, rng: random.Random) -> Pixels:
        """An image in another size."""
        if pixels.shape[:2] == (height, width):
            return pixels
        return opencv.resize(pixels, height, width, self.method(pixels, height, width, rng))

    def padded(self, pixels: Pixels, margins: Sequence[int], value: int) -> Pixels:
        """An image with margins at the top, bottom, left and right."""
        return opencv.with_channels(self.cv2.copyMakeBorder(pixels, *margins, 0, value=(value,) * 4))

    def shifted_hls(self, pixels: Pixels, hue: float, lightness: float, saturation: float) -> Pixels:
        """An RGB image with these added to its hue, which goes round at 180, and to the others, which end at 255."""
        table = (np.arange(256)[:, None, None] + np.round([hue, lightness, saturation])).astype(np.int64)
        table[:, :, 0] %= 180
        shifted = self.cv2.LUT(self.cv2.cvtColor(pixels, self.cv2.COLOR_RGB2HLS), table.clip(0, 255).astype(np.uint8))
        return self.cv2.cvtColor(shifted, self.cv2.COLOR_HLS2RGB)

    def _example(self, record: Record, rng: random.Random) -> tuple[int, Example]:
        image_id, label, encoded, source = self.unpack(record)
        pixels = opencv.decode(encoded, self.data_shape[1], source, upright=True)
        if self.options.resize > 0:
            height, width, _ = pixels.shape
            pixels = self.resized(pixels, *opencv.with_short_side(height, width, self.options.resize), rng)
        return image_id, self.augment(pixels, label, rng, source)

    def _mean_image(self) -> Pixels:
        """The image in the file `mean_img`, which is first computed from all records if it does not exist."""
        path, shape = as_path(self.options.mean_img, "mean_img"), self.options.data_shape
        if not os.path.exists(path):
            rng, total = random.Random(0), np.zeros((*shape[1:], shape[0]))
            for record in self.all_records:
                total += self._example(record, rng)[1].pixels
            nd.save(path, {"mean_img": from_numpy(total.transpose(2, 0, 1) / len(self.all_records), cpu(), FLOAT32)})
        saved: Any = nd.load(path)
        arrays = list(saved.values() if isinstance(saved, dict) else saved)
        if [array.shape for array in arrays] != [shape]:
            raise FormatError(f"{path} must hold one image of shape {shape}, not {[array.shape for array in arrays]}")
        return arrays[0].asnumpy().astype(FLOAT32)

    def _fill(self, batch: _Pending, first_row: int, records: list[Record], seed: str) -> None:
        rng = random.Random(seed)
        for row, record in enumerate(records, first_row):
            batch.ids[row], (pixels, batch.labels[row], is_mirrored, gain, lift) = self._example(record, rng)
            means, out = self.means, batch.data[row]
            if is_mirrored:
                pixels, means = opencv.with_channels(self.cv2.flip(pixels, 1)), means[:, :, ::-1]
            out[...] = pixels.transpose(2, 0, 1)
            if self.is_normalized or gain != 1 or lift:
                out -= means - lift / gain if lift else means
                out *= self.factors * gain

    def _submit(self, start: int) -> _Pending:
        """Have the threads make the batch that begins at this position of the epoch."""
        options, size = self.options, self.options.batch_size
        count = size if options.round_batch else min(size, len(self.order) - start)
        records = [self.order[position % len(self.order)] for position in range(start, start + count)]
        data: Any = backend_of(cpu()).empty(self.data_shape, self.dtype)
        data[count:] = 0
        batch = _Pending(data, np.zeros(self.label_shape, FLOAT32), np.zeros(size, np.uint64), [])
        seed = options.seed if options.seed_aug is None else options.seed_aug
        for row in range(0, count, _IMAGES_PER_TASK):
            task = records[row : row + _IMAGES_PER_TASK], f"{seed} {options.part_index} {self.epoch} {start + row}"
            batch.tasks.append(self.threads.submit(self._fill, batch._replace(tasks=[]), row, *task))
        return batch

    def restart(self) -> None:
        if self.owner == os.getpid():
            for task in [task for batch in self.pending for task in batch.tasks]:
                task.cancel()
        self.pending.clear()
        options, self.order, self.epoch, self.position = self.options, self.records.copy(), self.epoch + 1, 0
        if options.shuffle:
            seed = f"{options.seed} {options.shuffle_chunk_seed} {options.part_index} {self.epoch} order"
            random.Random(seed).shuffle(self.order)

    def next(self) -> DataBatch | None:
        if self.owner != os.getpid():  # a forked child has none of its parent's threads
            self.owner, count = os.getpid(), min(max(self.options.preprocess_threads, 1), available_cores())
            self.threads = ThreadPoolExecutor(count, "ImageRecordIter")
            self.pending.clear()
        size = self.options.batch_size
        for start in range(self.position, len(self.order), size)[len(self.pending) : self.options.prefetch_buffer + 1]:
            self.pending.append(self._submit(start))
        if not self.pending:
            return None
        wait(self.pending[0].tasks)  # before anything changes, since the user may interrupt it
        batch, self.position = self.pending.popleft(), self.position + size
        for task in batch.tasks:
            task.result()
        pad = max(self.position - len(self.order), 0)
        return DataBatch([adopt(batch.data, cpu())], [from_numpy(batch.labels, cpu())], pad, batch.ids)
