"""The `nbtensor-bench` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

# Each subcommand, and its module in this package.
_COMMANDS = {"train": "train", "info": "info", "run": "run", "list": "listing"}

_FAILED, _INTERRUPTED, _PIPE_CLOSED = 1, 130, 141


class CommandError(Exception):
    """A problem that the user can mend. It is printed as one line, with no traceback."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nbtensor-bench", description="Train sparse models with nbtensor, and time it."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module_name in _COMMANDS.items():
        module = importlib.import_module(f"{__package__}.{module_name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(handler=module.run)
    return parser


def _fail(cause: object) -> int:
    print(f"nbtensor-bench: error: {cause}", file=sys.stderr)
    return _FAILED


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        from nbtensor import MXNetError
    except ValueError as error:  # a bad environment variable
        return _fail(error)
    if hasattr(sys.stdout, "reconfigure"):  # a path may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        parser = _parser()
        options = parser.parse_args((sys.argv[1:] if arguments is None else arguments) or ["--help"])
        return options.handler(options) or 0
    except KeyboardInterrupt:
        print("\nnbtensor-bench: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename is not None else error)
    except MemoryError as error:
        return _fail(f"out of memory: {error}" if str(error) else "out of memory")
    except (CommandError, MXNetError) as error:
        return _fail(error)
