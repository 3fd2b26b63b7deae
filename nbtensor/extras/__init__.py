"""MXNet's images, record files, vision data, model zoo, text and mixed precision. `on_demand` gives their paths."""
