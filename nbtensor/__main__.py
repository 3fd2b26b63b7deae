"""`python -m nbtensor script.py [args]` runs a program that was written for MXNet."""

import os
import runpy
import sys

from nbtensor.alias import install_as_mxnet

USAGE = """usage: python -m nbtensor script.py [args]
       python -m nbtensor -m module [args]

Run a Python program in which `import mxnet` gives nbtensor."""


def main(arguments: list[str]) -> int:
    """Run the program that `arguments` name, as Python itself would."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    if arguments[:1] == ["-m"] and arguments[1:]:
        install_as_mxnet()
        sys.argv[:] = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return 0
    if not arguments or arguments[0].startswith("-"):
        print(USAGE, file=sys.stderr)
        return 2
    script = arguments[0]
    if not os.path.exists(script):
        print(f"python -m nbtensor: cannot open {script!r}: no such file", file=sys.stderr)
        return 2
    install_as_mxnet()
    sys.argv[:] = arguments
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
