"""`nbtensor train --device gpu` reaches the CPU's model."""

import numpy as np
import pytest

from nbtensor.cli.main import main
from table_files import likes, purchases, write

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("kind", ["fm", "dlrm", "ffm", "mf"])
def test_training_and_predicting(tmp_path, capsys, kind):
    path, options = write(tmp_path / "a.csv", likes(4, 3) if kind == "mf" else purchases(10)), ["--rank", "2"]
    if kind == "ffm":
        (path := tmp_path / "a.vw").write_text("1 |a x y:2 |b z\n0 |a x\n0 |b z w\n1 |a y\n1 |b w\n")
    options += ["--model", kind, "--epochs", "1", *["--task", "ranking"] * (kind == "mf")]
    printed = {}
    for device in ("cpu", "gpu"):
        folder, where = str(tmp_path / device), ["--device", device]
        assert main(["train", str(path), "--save", folder, *options, *where]) == 0
        capsys.readouterr()
        assert (
            main(["recommend", folder, "--all", *where] if kind == "mf" else ["predict", folder, str(path), *where])
            == 0
        )
        printed[device] = [float(line.split(",")[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    np.testing.assert_allclose(printed["gpu"], printed["cpu"], atol=1e-4)
    assert np.ptp(printed["cpu"]) > 0.005
