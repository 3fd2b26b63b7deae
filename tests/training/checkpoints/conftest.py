import os

import pytest


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """No test here cuts the power, and they make many saves."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
