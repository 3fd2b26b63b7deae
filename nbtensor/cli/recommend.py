"""Write the best items for one user or for all, or the items most like another, as CSV."""

import argparse
import sys

import numpy as np

from nbtensor.cli import output
from nbtensor.cli.running import COUNT, add_device, context_of
from nbtensor.io.table.chunks import TextInput
from nbtensor.io.table.ranks import ALONE
from nbtensor.io.text import TextFile
from nbtensor.models.folder import load
from nbtensor.models.recommending import Recommender


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("folder", metavar="FOLDER", help="what `train --model mf --save` wrote")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--user", metavar="ID", help="recommend to this user")
    target.add_argument("--all", action="store_true", help="recommend to every user")
    target.add_argument("--similar", metavar="ITEM", help="list the items most like this one")
    parser.add_argument("-k", type=COUNT, default=10, metavar="N", help="how many items (default: 10)")
    parser.add_argument("--among", metavar="FILE", help="keep to the items in this file, one on each line")
    parser.add_argument("--output", metavar="FILE", help="default: standard output")
    add_device(parser)


def _items_in(path: str) -> list[str]:
    text = TextInput(TextFile(path))
    lines = (line.strip() for chunk in text.chunks(ALONE) for line in text.in_utf8(chunk).text.decode().split("\n"))
    # A spreadsheet quotes some cells, even in a file of one column.
    return [line[1:-1].replace('""', '"') if line[0] == line[-1] == '"' else line for line in lines if line]


def run(options: argparse.Namespace) -> None:
    """Search, and write what is found."""
    output.check_can_write(options.output, options.folder, options.among)
    model = load(options.folder, context_of(options.device))
    recommender = Recommender(model, None if options.among is None else _items_in(options.among))
    if recommender.unknown:
        print(f"left out {recommender.unknown:,} lines of {options.among} that are no known items", file=sys.stderr)
    number = output.number_format(model)
    if not options.all:
        if options.user is None:
            found = recommender.similar(options.similar, options.k)
        else:
            found = recommender.for_user(options.user, options.k)
        with output.opened(options.output) as file:
            file.write(b"item,score\n")
            file.writelines(f"{output.cell(item)},{number % score}\n".encode() for item, score in found)
        return
    names = recommender.users.texts()
    users, items = output.cells(["", *names]), output.cells(["", *recommender.items.texts()])
    with output.opened(options.output) as file:
        file.write(b"user,item,score\n")
        for some, ids, scores in recommender.ranked(np.argsort(np.array(names, object)) + 1, options.k):
            rows, places = (ids > 0).nonzero()
            columns = users[some[rows]], items[ids[rows, places]], recommender.outcomes(scores[rows, places])
            output.write_rows(file, f"%s,%s,{number}", *columns)
