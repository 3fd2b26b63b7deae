"""Iterators that read and augment images in Python, one step after another."""

import logging
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor.core.arguments import DTypeLike, Shape, as_choice, as_dtype, as_int, as_shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import cpu
from nbtensor.core.errors import FormatError, InvalidArgument, WrongType
from nbtensor.core.files import FilePath
from nbtensor.extras import boxes, image_lists, opencv
from nbtensor.extras.boxes import Boxes
from nbtensor.extras.colors import DEVIATION, MEAN
from nbtensor.extras.image.augmenters import CreateAugmenter, ForceResizeAug
from nbtensor.extras.image.box_augmenters import CreateDetAugmenter, DetBorrowAug
from nbtensor.extras.image.functions import decode_from
from nbtensor.extras.record_files import RecordFile, as_path, read_index
from nbtensor.extras.recordio import unpack_from
from nbtensor.io.batches import DataBatch, DataDesc, WholeBatchIter, as_count
from nbtensor.ndarray.conversion import from_numpy


def part_of(items: Any, num_parts: int, part_index: int) -> Any:
    """One of `num_parts` runs that cover `items`, and whose lengths differ by 1 at most."""
    if not 0 <= as_int(part_index, "part_index") < as_count(num_parts, "num_parts"):
        raise InvalidArgument(f"part_index must be from 0 to {num_parts - 1}, not {part_index}")
    return items[len(items) * part_index // num_parts : len(items) * (part_index + 1) // num_parts]


def _on_host(values: Any) -> Any:
    return values.asnumpy() if isinstance(values, Tensor) else np.asarray(values)


class ImageIter(WholeBatchIter):
    """Batches of float32 images of `data_shape`, which is (channels, height, width), and labels of `dtype`.

    Images come from the record file `path_imgrec`, or from files under `path_root` that a list names. That is the file
    `path_imglist`, or `imglist` with items `[label, path]`. Beside a record file, a list chooses the records and
    gives their labels. The augmenters are `aug_list`, or what `CreateAugmenter` makes of the further keywords.
    """

    _create_augmenters: Callable[..., list[Any]] = staticmethod(CreateAugmenter)

    def __init__(
        self,
        batch_size: int,
        data_shape: Sequence[int],
        label_width: int = 1,
        path_imgrec: FilePath | None = None,
        path_imglist: FilePath | None = None,
        path_root: FilePath | None = None,
        path_imgidx: FilePath | None = None,
        shuffle: bool = False,
        part_index: int = 0,
        num_parts: int = 1,
        aug_list: Sequence[Any] | None = None,
        imglist: Sequence[Any] | None = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: DTypeLike = "float32",
        last_batch_handle: str = "pad",
        **kwargs: Any,
    ) -> None:
        super().__init__(as_count(batch_size, "batch_size"))
        self.check_data_shape(data_shape)
        self.data_shape, self.label_width = as_shape(data_shape), as_count(label_width, "label_width")
        self.last_batch_handle = as_choice(last_batch_handle, "last_batch_handle", ("pad", "discard", "roll_over"))
        if aug_list is not None and kwargs:
            raise WrongType(f"aug_list replaces the usual augmenters, so {min(kwargs)!r} would have no effect")
        self.auglist = self._create_augmenters(data_shape, **kwargs) if aug_list is None else list(aug_list)
        self.path_root, self.shuffle = as_path(path_root or "", "path_root"), shuffle
        self.seq: list[int] = part_of(
            self._open(path_imgrec, path_imgidx, path_imglist, imglist), num_parts, part_index
        )
        self.num_image, self._source = len(self.seq), "an image"
        label_shape = (self.batch_size, self.label_width)[: 1 + (self.label_width > 1)]
        self.provide_data = [DataDesc(data_name, (self.batch_size, *self.data_shape))]
        self.provide_label = [DataDesc(label_name, label_shape, as_dtype(dtype).type)]
        self._left_over: list[tuple[Any, Any]] = []
        self.reset()

    def _open(self, records: Any, index: Any, list_path: Any, rows: Any) -> list[int]:
        """Open the sources, and return the keys of all images."""
        if list_path and rows is not None:
            raise InvalidArgument("give path_imglist or imglist, not both")
        if not records and (index or (not list_path and rows is None)):
            raise InvalidArgument("give path_imgrec, which path_imgidx needs too, or else path_imglist or imglist")
        self.imglist = None if rows is None else image_lists.from_rows(rows)
        if list_path:
            self.imglist = image_lists.read_list(as_path(list_path, "path_imglist"))
        self._records = RecordFile(as_path(records, "path_imgrec")) if records else None
        self._offsets = read_index(as_path(index, "path_imgidx")) if index else {}
        if self._records and not index:
            self._offsets = dict(enumerate(self._records.offsets()))
            if self.imglist is not None:  # the list refers to the records by their ids
                self._offsets = {self._unpack(key)[0].id: offset for key, offset in self._offsets.items()}
        if self._records and (absent := (self.imglist or {}).keys() - self._offsets.keys()):
            raise FormatError(f"{list_path or 'imglist'} has the index {min(absent)}, which {records} lacks")
        if not (keys := list(self._offsets if self.imglist is None else self.imglist)):
            raise FormatError(f"{list_path or ('imglist' if rows is not None else index or records)} has no images")
        return keys

    def _unpack(self, key: int) -> tuple[Any, bytes]:
        assert self._records is not None
        self._source = self._records.place(self._offsets[key], key)
        return unpack_from(self._records.read(self._offsets[key], key)[0], self._source)

    def reset(self) -> None:
        """Start the next epoch, in a new order if `shuffle` is on."""
        if self.shuffle:
            random.shuffle(self.seq)
        self.cur, self._has_ended = 0, False

    def hard_reset(self) -> None:
        """`reset`, and forget the images that would roll over."""
        self._left_over = []
        self.reset()

    def next_sample(self) -> tuple[Any, bytes]:
        """The next label, and the bytes of its image. Raises StopIteration at the end of the epoch."""
        if self.cur >= len(self.seq):
            raise StopIteration
        key = self.seq[self.cur]
        self.cur += 1
        if self.imglist is None:
            header, encoded = self._unpack(key)
            return header.label, encoded
        label, path = self.imglist[key]
        if self._records:
            return label, self._unpack(key)[1]
        self._source = os.path.join(self.path_root, path)
        return label, self.read_image(path)

    def read_image(self, fname: FilePath) -> bytes:
        """The bytes of a file under `path_root`."""
        with open(os.path.join(self.path_root, fname), "rb") as file:
            return file.read()

    def imdecode(self, s: bytes) -> Tensor:
        """An image from its bytes."""
        return decode_from(self._source, s, int(self.data_shape[0] == 3))

    def check_data_shape(self, data_shape: Sequence[int]) -> None:
        """Refuse a shape that images cannot have."""
        shape = as_shape(data_shape, "data_shape")
        if len(shape) != 3 or shape[0] not in (1, 3) or 0 in shape:
            raise InvalidArgument(f"data_shape must be (channels, height, width) with 1 or 3 channels, not {shape}")

    def check_valid_image(self, data: Sequence[Tensor]) -> None:
        """Refuse a list whose first image is empty."""
        if not data[0].size:
            raise FormatError(f"{self._source}: the image is empty")

    def augmentation_transform(self, data: Tensor) -> Any:
        """An image after all augmenters."""
        for step in self.auglist:
            data = step(data)
        return data

    def postprocess_data(self, datum: Tensor) -> Tensor:
        """An augmented image with its channels first."""
        return datum.transpose((2, 0, 1))

    def _augmented(self, image: Tensor, label: Any) -> tuple[Tensor, Any]:
        """An image after all augmenters, and its row of the batch's labels."""
        if label.size != self.label_width:
            raise FormatError(f"{self._source}: it has {label.size} labels, but label_width is {self.label_width}")
        return self.augmentation_transform(image), label.reshape(self.provide_label[0][1][1:])

    def _take(self, count: int) -> list[tuple[Any, Any]]:
        """The next `count` images with their labels, or as many as the epoch has left."""
        examples: list[tuple[Any, Any]] = []
        while len(examples) < count:
            try:
                label, encoded = self.next_sample()
            except StopIteration:
                break
            image = self.imdecode(encoded)
            self.check_valid_image([image])
            image, label = self._augmented(image, _on_host(label))
            image = self.postprocess_data(image)
            if image.shape != self.data_shape:
                raise InvalidArgument(f"{self._source}: augmenting gave the shape {image.shape}, not {self.data_shape}")
            examples.append((_on_host(image), label))
        return examples

    def _advance(self) -> DataBatch | None:
        if self._has_ended:
            return None
        examples = self._left_over + self._take(self.batch_size - len(self._left_over))
        pad = self.batch_size - len(examples)
        self._has_ended = pad > 0
        self._left_over = examples if pad and self.last_batch_handle == "roll_over" else []
        if pad and (not examples or self.last_batch_handle != "pad"):
            return None
        if pad:
            self.cur = 0
            examples = examples + self._take(pad)
            examples = (examples * self.batch_size)[: self.batch_size] if len(examples) < self.batch_size else examples
        images, labels = zip(*examples, strict=True)
        label_dtype = as_dtype(getattr(self.provide_label[0], "dtype", None))
        data = from_numpy(np.stack(images, dtype=np.float32), cpu())
        return DataBatch([data], [from_numpy(np.stack(labels), cpu(), label_dtype)], pad)


class ImageDetIter(ImageIter):
    """An `ImageIter` for detection, whose usual augmenters come from `CreateDetAugmenter`.

    A stored label has the length of its header, the length of an object, the rest of the header, and the objects.
    A batch has a row for each object, with its class, left, top, right and bottom first. Rows of -1 fill it up.
    """

    _create_augmenters = staticmethod(CreateDetAugmenter)

    def __init__(
        self,
        batch_size: int,
        data_shape: Sequence[int],
        path_imgrec: FilePath | None = None,
        path_imglist: FilePath | None = None,
        path_root: FilePath | None = None,
        path_imgidx: FilePath | None = None,
        shuffle: bool = False,
        part_index: int = 0,
        num_parts: int = 1,
        aug_list: Sequence[Any] | None = None,
        imglist: Sequence[Any] | None = None,
        data_name: str = "data",
        label_name: str = "label",
        last_batch_handle: str = "pad",
        **kwargs: Any,
    ) -> None:
        kwargs |= {"data_name": data_name, "label_name": label_name, "last_batch_handle": last_batch_handle}
        paths = path_imgrec, path_imglist, path_root, path_imgidx
        super().__init__(batch_size, data_shape, 1, *paths, shuffle, part_index, num_parts, aug_list, imglist, **kwargs)
        shapes = [self._parse_label(label).shape for label in self._all_labels()]
        self.label_shape: Shape = max(1, *[count for count, _ in shapes]), shapes[0][1]
        self.reshape(label_shape=self.label_shape)

    def _all_labels(self) -> Iterator[Any]:
        """Those of every part, so that all parts have batches of one shape."""
        if self.imglist is None:
            yield from (self._unpack(key)[0].label for key in self._offsets)
        for key, (label, path) in (self.imglist or {}).items():
            self._source = f"index {key} of the list ({path})"
            yield label

    def _parse_label(self, label: Any) -> Boxes:
        """The objects of a stored label that have an area."""
        objects = boxes.split_label(_on_host(label).astype(np.float32), self._source)[1]
        return objects[boxes.areas(objects) > 0]

    def check_label_shape(self, label_shape: Sequence[int]) -> None:
        """Refuse a shape (objects, length of an object) that some label would not fit."""
        if len(label_shape) != 2 or label_shape[0] < self.label_shape[0] or label_shape[1] != self.label_shape[1]:
            count, width = self.label_shape
            raise InvalidArgument(f"label_shape must be ({count} or more, {width}), not {tuple(label_shape)}")

    def reshape(self, data_shape: Sequence[int] | None = None, label_shape: Sequence[int] | None = None) -> None:
        """Change the shape of an image, with the augmenter that resizes to it, or make room for more objects."""
        if label_shape is not None:
            self.check_label_shape(label_shape)
        if data_shape is not None:
            self.check_data_shape(data_shape)
            old_size, self.data_shape = self.data_shape[:0:-1], as_shape(data_shape)
            for position, step in enumerate(self.auglist):
                inner = getattr(step, "augmenter", None)
                if isinstance(inner, ForceResizeAug) and tuple(inner.size) == old_size:
                    self.auglist[position] = DetBorrowAug(ForceResizeAug(self.data_shape[:0:-1], inner.interp))
            self.provide_data = [DataDesc(self.provide_data[0][0], (self.batch_size, *self.data_shape))]
        if label_shape is not None:
            self.label_shape, (name, _) = as_shape(label_shape), self.provide_label[0]
            self.provide_label = [DataDesc(name, (self.batch_size, *self.label_shape), self.provide_label[0].dtype)]
        self._left_over = []

    def sync_label_shape(self, it: "ImageDetIter", verbose: bool = False) -> "ImageDetIter":
        """Give this iterator and `it` room for the same number of objects, and return `it`."""
        shape = max(self.label_shape[0], it.label_shape[0]), self.label_shape[1]
        it.reshape(label_shape=shape)
        self.reshape(label_shape=shape)
        if verbose:
            logging.getLogger(__name__).info("Both iterators now have labels of shape %s", shape)
        return it

    def augmentation_transform(self, data: Tensor, label: Boxes) -> tuple[Tensor, Boxes]:  # type: ignore[override]
        """An image and its objects after all augmenters."""
        for step in self.auglist:
            data, label = step(data, label)
        return data, label

    def _augmented(self, image: Tensor, label: Any) -> tuple[Tensor, Any]:
        image, objects = self.augmentation_transform(image, self._parse_label(label))
        if len(objects) > self.label_shape[0] or objects.shape[1] != self.label_shape[1]:
            raise FormatError(f"{self._source}: objects of shape {objects.shape} do not fit {self.label_shape}")
        return image, np.pad(objects, ((0, self.label_shape[0] - len(objects)), (0, 0)), constant_values=-1)

    def draw_next(
        self,
        color: Sequence[float] | None = None,
        thickness: int = 2,
        mean: Any = None,
        std: Any = None,
        clip: bool = True,
        waitKey: int | None = None,
        window_name: str = "draw_next",
        id2labels: dict[int, str] | None = None,
    ) -> Iterator[opencv.Pixels]:
        """Each further image after augmenting, in BGR order, with its boxes drawn in `color` or in random colours.

        `mean` and `std` undo a normalization, where True stands for ImageNet's. `id2labels` names the classes.
        With `waitKey`, a window shows each image for that many milliseconds.
        """
        mean, std = MEAN if mean is True else mean, DEVIATION if std is True else std
        while examples := self._take(1):
            image, objects = examples[0]
            image = image.transpose(1, 2, 0) * _on_host(1 if std is None else std)
            image = (image + _on_host(0 if mean is None else mean))[:, :, ::-1].round()
            image = np.ascontiguousarray((image.clip(0, 255) if clip else image % 256).astype(np.uint8))
            with opencv.refusing("cannot draw the image") as cv2:
                for row in objects[boxes.areas(objects) > 0]:
                    left, top, right, bottom = map(int, row[1:5] * (image.shape[1::-1] * 2))
                    ink = tuple(map(float, np.random.rand(3) * 255 if color is None else color))
                    cv2.rectangle(image, (left, top), (right, bottom), ink, thickness)
                    if text := (id2labels or {}).get(int(row[0])):
                        cv2.putText(image, str(text), (left + 3, top + 14), cv2.FONT_HERSHEY_SIMPLEX, 0.5, ink)
                if waitKey is not None:
                    cv2.imshow(window_name, image)
                    cv2.waitKey(waitKey)
            yield image
