"""`nbtensor recommend`, against the scores that `predict` gives for every pair."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import nbtensor.models
from table_files import likes, write

ROWS = likes()
USERS, ITEMS = ([*sorted(set(column))] for column in zip(*ROWS[1:], strict=True))
RANKING = "--task", "ranking", "--epochs", 12, "--rank", 4


@pytest.mark.parametrize("task", ["ranking", "regression", "binary"])
def test_recommendations_are_the_best_unseen_predictions(command, task):
    labels = ["stars", *(at % (2 if task == "binary" else 5) for at in range(len(ROWS) - 1))]
    path = write(Path("a.csv"), [[*row, label] for row, label in zip(ROWS, labels, strict=True)])
    options = RANKING if task == "ranking" else ("--model", "mf", "--label", "stars", "--epochs", 3)
    assert command.train(path, *options, "--hold-out", 0) == {"task": task, "train_rows": 180, "test_rows": 0}
    pairs = [pair for pair in itertools.product(USERS, ITEMS) if [*pair] not in ROWS]
    scores = [*command.columns("predict", "model", write(Path("b.csv"), [ROWS[0], *pairs])).values()][-1]
    ranked = sorted(zip(pairs, map(float, scores), strict=True), key=lambda entry: (entry[0][0], -entry[1]))
    got = command.columns("recommend", "model", "--all", "-k", 99)
    assert [*zip(got["user"], got["item"], strict=True)] == [pair for pair, _ in ranked]
    assert [*map(float, got["score"])] == pytest.approx([score for _, score in ranked], abs=1e-5)

    Path("stock").write_bytes(b'\xef\xbb\xbfitem\r\n001\r\n "002"\r\n003\r\n\r\n004\r\n005\r\n5\r\n')
    wanted = [item for (user, item), _ in ranked if user == "u7" and item in ITEMS[1:6]][:2]
    assert command.columns("recommend", "model", "--user", "u7", "-k", 2, "--among", "stock")["item"] == wanted
    assert "left out 2 lines" in command.err
    assert [item for item, _ in nbtensor.models.load("model").recommend("u7", 2, ITEMS[1:6])] == wanted


def test_recall_is_that_of_the_recommendations_and_counts_strangers_as_misses(command):
    test = [*likes(each=3, seed=1), ["u0", "new"], ["u0", "newer"], ["stranger", "001"], ["u1", "001"], ["u1", "001"]]
    report = command.train(write(Path("a.csv"), ROWS), "--test", write(Path("b.csv"), test), *RANKING)
    got = command.columns("recommend", "model", "--all")
    listed, wanted = {*zip(got["user"], got["item"], strict=True)}, {*map(tuple, test[1:])}
    shares = [np.mean([pair in listed for pair in wanted if pair[0] == user]) for user in [*USERS, "stranger"]]
    assert report["recall@10"] == pytest.approx(np.mean(shares)) and report["recall@10"] > 0.2


def test_similar_items_have_the_highest_cosines(command):
    command.train(write(Path("a.csv"), ROWS), *RANKING)
    model = nbtensor.models.load("model")
    vectors, names = model.net.factors.field_weight(1).asnumpy()[1:], model.coding.categories[1].texts()
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = sorted(zip(vectors @ vectors[names.index("004")], names, strict=True), reverse=True)[1:6]
    got = command.columns("recommend", "model", "--similar", "004", "-k", 5)
    assert got["item"] == [name for _, name in cosines] and all(int(item) % 2 == 0 for item in got["item"])
    assert [*map(float, got["score"])] == pytest.approx([cosine for cosine, _ in cosines], abs=1e-5)
    assert "the item '4' was not" in command("recommend", "model", "--similar", 4, status=1)


def test_an_update_remembers_what_users_have_seen_and_ids_stay_text(command):
    command.train(write(Path("a.csv"), ROWS), *RANKING, "--hold-out", 0)
    command.train(write(Path("b.csv"), [ROWS[0], ["u0", "001"], ["@new", "=item"]]), "--from", "model")
    got = command.columns("recommend", "model", "--all", "-k", 99)
    unseen = {*itertools.product([*USERS, "'@new"], [*ITEMS, "'=item"])} - {*map(tuple, ROWS)}
    assert {*zip(got["user"], got["item"], strict=True)} == unseen - {("u0", "001"), ("'@new", "'=item")}
