"""A checkpoint that was killed between its renames is finished by every later release."""

import json
import os
import shutil
from pathlib import Path

import nbtensor as mx

SAMPLE = Path(__file__).with_name("golden") / "journal-1"


def test_the_journal_of_a_killed_save_is_carried_out(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    for target, partial, old, new in json.loads((folder / ".nbtensor-renames").read_text())["renames"]:
        for name, edition in ((target, old), (partial, new)):
            os.utime(folder / name, ns=(edition[1], edition[1]))  # git keeps no times
    symbol, weights, _ = mx.model.load_checkpoint(str(folder / "model"), 0)
    assert (symbol.list_arguments(), weights["new"].tolist()) == (["new"], [2])
    assert sorted(os.listdir(folder)) == ["model-0000.params", "model-symbol.json"]
