"""Write a saved model as an ONNX file, which codes its own inputs and gives what predict gives."""

import argparse
import os

from nbtensor.cli import output
from nbtensor.core.errors import InvalidArgument
from nbtensor.models.folder import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("folder", metavar="FOLDER", help="what `train --save` wrote")
    parser.add_argument("--output", metavar="FILE", help="default: the folder's name with .onnx, beside it")


def run(options: argparse.Namespace) -> None:
    """Write the file, and say what it takes and gives."""
    from nbtensor.onnx.trained import export_model  # the other commands do without the extra

    if options.output == "-":
        raise InvalidArgument("--output must name a file, since a large model needs a second one beside it")
    path = options.output or os.path.abspath(options.folder) + ".onnx"
    output.check_can_write(path, options.folder, None)
    inputs, outputs = export_model(load(options.folder), path)
    print(f"Wrote {path}, which takes {', '.join(inputs)} and gives {', '.join(outputs)}.")
