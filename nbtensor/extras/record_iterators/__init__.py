"""The iterators that MXNet implements natively, over record files and MNIST's files."""

from nbtensor.extras.record_iterators.base import MXDataIter
from nbtensor.extras.record_iterators.classification import ImageRecordIter, ImageRecordUInt8Iter
from nbtensor.extras.record_iterators.detection import ImageDetRecordIter
from nbtensor.extras.record_iterators.mnist import MNISTIter

__all__ = ["ImageDetRecordIter", "ImageRecordIter", "ImageRecordUInt8Iter", "MNISTIter", "MXDataIter"]
