import pytest

from nbtensor_ops import targets

V2 = ["SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT"]
V3 = ["AVX", "AVX2", "FMA3", "F16C"]
NEWLY_LISTED = ["CX16", "LAHF", "BMI", "BMI2", "LZCNT", "MOVBE"]


@pytest.fixture
def best(monkeypatch):
    def best(features):
        monkeypatch.setattr(targets, "__cpu_features__", features)
        return targets.supported.__wrapped__()[0]

    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.delenv("NBTENSOR_MAX_TARGET", raising=False)
    return best


@pytest.mark.parametrize("hidden", V2 + V3 + NEWLY_LISTED)
def test_a_level_needs_every_one_of_its_features(best, hidden):
    features = dict.fromkeys(V2 + V3 + NEWLY_LISTED, True)
    assert best(features) == "x86-64-v3"
    assert best(features | {hidden: False}) == ("x86-64" if hidden in [*V2, "CX16", "LAHF"] else "x86-64-v2")


def test_an_older_numpy_is_judged_by_the_features_that_it_lists(best):
    assert best(dict.fromkeys(V2 + V3, True)) == "x86-64-v3"
    assert best(dict.fromkeys(V2, True)) == "x86-64-v2"
