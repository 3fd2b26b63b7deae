"""Embedding tables for PyTorch models, which step their own rows during `backward`."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("nbtensor.torch needs PyTorch: pip install torch", name="torch")

from nbtensor.torch.layers import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag"]
