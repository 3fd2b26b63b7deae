"""Write a saved model's prediction for each row of a file, as CSV."""

import argparse
import itertools

from nbtensor.cli import output
from nbtensor.cli.running import add_device, context_of
from nbtensor.io.table.labels import BINARY
from nbtensor.io.table.sources import Source
from nbtensor.models.folder import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("folder", metavar="FOLDER", help="what `train --save` wrote")
    parser.add_argument("file", metavar="FILE", help="rows like those of the training; they need no labels")
    parser.add_argument("--output", metavar="FILE", help="default: standard output")
    add_device(parser)


def run(options: argparse.Namespace) -> None:
    """Stream the rows through the model."""
    output.check_can_write(options.output, options.folder, options.file)
    model = load(options.folder, context_of(options.device))
    batches = model.scores(Source.at(options.file, "FILE", likely=model.coding.kind))
    first = [*itertools.islice(batches, 1)]  # most mistakes show now, before anything is written
    classes, number = output.cells(model.classes), output.number_format(model)
    form = f"%s,{number}" if model.task == BINARY else "%s" if model.classes else number
    with output.opened(options.output) as file:
        file.write(b"prediction,probability\n" if model.task == BINARY else b"prediction\n")
        for scores in itertools.chain(first, batches):
            prediction, *others = model.outcomes(scores).values()
            output.write_rows(file, form, classes[prediction] if model.classes else prediction, *others)
