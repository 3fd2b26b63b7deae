"""Fixtures for the tests of CPU kernels."""

import pytest

from nbtensor_ops import launcher


@pytest.fixture
def threads():
    before = launcher.get_num_threads()
    yield launcher.set_num_threads
    launcher.set_num_threads(before)
