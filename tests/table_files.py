"""Small tables for the tests of the readers, the ready models and the command."""

import csv
import io

import numpy as np


def csv_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def write(path, rows, **dialect):
    path.write_bytes(csv_text(rows, **dialect).encode())
    return path


def purchases(count, seed=0):
    """A header and rows, in which the town and the price sway the label. Some of both are missing."""
    rng = np.random.default_rng(seed)
    towns = rng.choice(["Zürich", "São Paulo", "New York", "NA", ""], count)
    prices, ages = (rng.random(count) * 50).round(2), rng.integers(18, 30, count)
    bought = 3 * (towns == "Zürich") + prices / 8 + rng.logistic(size=count) > 4
    cells = zip(np.where(bought, "yes", "no"), towns, prices.tolist(), ages.tolist(), strict=True)
    rows = [[str(label), str(town), "" if age == 20 else price, age] for label, town, price, age in cells]
    return [["bought", "town", "price", "age"], *rows]


def likes(users=30, each=6, seed=0):
    """Even users like even items, and odd users odd ones."""
    rng = np.random.default_rng(seed)
    pairs = [[f"u{user}", f"{2 * item + user % 2:03}"] for user in range(users) for item in rng.permutation(9)[:each]]
    return [["user", "item"], *pairs]
