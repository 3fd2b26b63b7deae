"""The entry point of the `nbtensor` command."""

from collections.abc import Sequence

from nbtensor.cli.running import run_command

_DESCRIPTION = "Train a model on a file, predict or recommend with it, and export it."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    modules = {name: f"nbtensor.cli.{name}" for name in ("train", "predict", "recommend", "export")}
    return run_command("nbtensor", _DESCRIPTION, modules, arguments)
