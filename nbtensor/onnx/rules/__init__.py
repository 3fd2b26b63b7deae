"""How each operator is written in ONNX. The modules fill one table, by family."""

from nbtensor.onnx.rules import elementwise, lookup, networks, products, reductions, shape, sparse
from nbtensor.onnx.rules.table import RULES

__all__ = ["RULES", "elementwise", "lookup", "networks", "products", "reductions", "shape", "sparse"]
