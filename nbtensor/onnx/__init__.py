"""Writing blocks as ONNX files. It needs the extra `onnx`."""

from nbtensor.onnx.exporting import export

__all__ = ["export"]
