import csv
import io
import json

import pytest

from nbtensor.cli.main import main


class Command:
    """Runs `nbtensor` in this process, in a new folder."""

    def __init__(self, capture):
        self._capture = capture

    def __call__(self, *arguments, status=0):
        """Standard output after a success, and standard error after a failure."""
        actual = main([*map(str, arguments)])
        out, self.err = self._capture.readouterr()
        assert actual == status, self.err
        return self.err if status else out

    def train(self, *arguments):
        return json.loads(self("train", "--save", "model", *arguments, "--json"))

    def columns(self, *arguments):
        header, *rows = csv.reader(io.StringIO(self(*arguments)))
        return {name: [row[at] for row in rows] for at, name in enumerate(header)}

    def chances(self, path):
        return [*map(float, self.columns("predict", "model", path)["probability"])]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
