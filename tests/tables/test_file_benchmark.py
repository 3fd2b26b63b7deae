"""The benchmark of a table in a file keeps to its budget."""

import pytest

from nbtensor_bench.tables.file_backed import file_backed


@pytest.mark.slow
def test_a_table_and_state_that_exceed_the_budget_train_within_it():
    found = file_backed(0.07)
    assert found["peak_cached_mib"] < found["peak_resident_mib"] <= found["budget_mib"] < 2 * found["table_mib"]
    assert found["file_ids_per_second"] > 0
