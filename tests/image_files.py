"""Small images and record files for the tests."""

import struct

import cv2
import numpy as np

from nbtensor import recordio


def picture(height=12, width=16, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype="uint8")


def png(rgb):
    return cv2.imencode(".png", rgb[..., [2, 1, 0, 3][: rgb.shape[2]]] if rgb.ndim == 3 else rgb)[1].tobytes()


def jpeg(rgb, orientation=None):
    """With an orientation, it has an EXIF segment that holds only that."""
    data = cv2.imencode(".jpg", rgb[..., ::-1])[1].tobytes()
    if orientation is None:
        return data
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, orientation, 0)
    return data[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + data[2:]


def write_records(folder, images, labels=None, name="données"):
    """The paths of a record file and its index. Images are arrays or bytes, and ids count from 100."""
    paths = folder / f"{name}.rec", folder / f"{name}.idx"
    with recordio.MXIndexedRecordIO(paths[1], paths[0], "w") as writer:
        for at, image in enumerate(images):
            header = recordio.IRHeader(0, at if labels is None else labels[at], 100 + at, 0)
            writer.write_idx(100 + at, recordio.pack(header, image if isinstance(image, bytes) else png(image)))
    return paths


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()


def marked(box, height=40, width=60):
    """A black image that is white inside a box."""
    image = np.zeros((height, width, 3), "uint8")
    image[round(box[1] * height) : round(box[3] * height), round(box[0] * width) : round(box[2] * width)] = 255
    return image


def white_box(image):
    """Where an image of shape (height, width, channels) is white."""
    rows, columns = np.nonzero(image[..., 0] > 200)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / (image.shape[1::-1] * 2)


def epoch(iterator):
    """Each batch's labels as a list, and its pad. The iterator is then reset."""
    batches = [(batch.label[0].asnumpy().tolist(), batch.pad) for batch in iterator]
    iterator.reset()
    return batches
