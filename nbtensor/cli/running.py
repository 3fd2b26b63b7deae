"""What the commands share: their subcommands, their options' types, and failing without a traceback."""

import argparse
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from nbtensor.core.context import Context, num_gpus
from nbtensor.core.errors import InvalidArgument, MXNetError

_FAILED, _INTERRUPTED, _PIPE_CLOSED = 1, 130, 141


def bounded(kind: Callable[[str], float], lowest: float, highest: float) -> Callable[[str], float]:
    """An option's type that refuses numbers out of range."""

    def parse(text: str) -> float:
        value = kind(text)
        if not lowest <= value <= highest:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {highest}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in messages
    return parse


COUNT, SEED = bounded(int, 1, 10**9), bounded(int, 0, 2**32 - 1)


def add_device(parser: argparse.ArgumentParser) -> None:
    """Declare `--device`."""
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu", help="where to compute (default: cpu)")


def context_of(device: str, rank: int = 0) -> Context:
    """The context for `--device`. Ranks take the GPUs in turn."""
    if device == "gpu" and not num_gpus():
        raise InvalidArgument("--device gpu needs an NVIDIA GPU and nbtensor[cuda], but no GPU can be used here")
    return Context(device, rank % num_gpus() if device == "gpu" else 0)


def _parser(program: str, description: str, modules: Mapping[str, str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=description)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module_name in modules.items():
        module = importlib.import_module(module_name)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(handler=module.run)
    return parser


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """For a process of our own. Searching its modules for garbage, now and at exit, takes a tenth of a short run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_command(program: str, description: str, modules: Mapping[str, str], arguments: Sequence[str] | None) -> int:
    """Run a subcommand, and return its exit status. Each is a module with `add_arguments` and `run`."""
    if hasattr(sys.stdout, "reconfigure"):  # a path may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with _without_collections() if arguments is None else contextlib.nullcontext():
            parser = _parser(program, description, modules)
        options = parser.parse_args((sys.argv[1:] if arguments is None else arguments) or ["--help"])
        return options.handler(options) or 0
    except KeyboardInterrupt as interrupt:
        print("; ".join([f"\n{program}: interrupted", *interrupt.args]), file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename is not None else str(error)
    except MemoryError as error:
        cause = f"out of memory: {error}" if str(error) else "out of memory"
    except MXNetError as error:
        cause = str(error)
    print(f"{program}: error: {cause}", file=sys.stderr)
    return _FAILED
