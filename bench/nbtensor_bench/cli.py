"""The `nbtensor-bench` command."""

import sys
from collections.abc import Sequence

# Each subcommand, and its module in this package.
_COMMANDS = {"train": "train", "info": "info", "run": "run", "list": "listing", "check": "check"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        from nbtensor.cli.running import run_command
    except ValueError as error:  # a bad environment variable
        print(f"nbtensor-bench: error: {error}", file=sys.stderr)
        return 1
    modules = {name: f"{__package__}.{module}" for name, module in _COMMANDS.items()}
    return run_command("nbtensor-bench", "Train sparse models with nbtensor, and time it.", modules, arguments)
