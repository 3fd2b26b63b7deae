"""The layers, normalisations and losses of neural networks."""
