"""A factorization machine on LibSVM files, with Module. Batches are CSR and gradients are row_sparse."""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

import nbtensor as mx


def factorization_machine(features, rank):
    """A linear model plus the product of every pair of features, weighted by the dot product of their factors."""
    x = mx.sym.Variable("data", stype="csr")
    weight = mx.sym.Variable("weight", shape=(features, 1), stype="row_sparse", init=mx.init.Zero())
    factors = mx.sym.Variable("factors", shape=(features, rank), stype="row_sparse", init=mx.init.Normal(0.01))
    bias = mx.sym.Variable("bias", shape=(1,), init=mx.init.Zero())
    linear = mx.sym.broadcast_add(mx.sym.dot(x, weight), bias)
    pairs = mx.sym.square(mx.sym.dot(x, factors)) - mx.sym.dot(mx.sym.square(x), mx.sym.square(factors))
    is_positive = mx.sym.Variable("softmax_label") > 0  # labels may be 0/1 or -1/+1
    return mx.sym.LogisticRegressionOutput(linear + 0.5 * mx.sym.sum(pairs, axis=1, keepdims=True), is_positive)


def area_under_curve(model, batches):
    """The chance that a positive example scores above a negative one."""
    scores, labels = [], []
    for outputs, _, batch in model.iter_predict(batches):
        scores.append(outputs[0].asnumpy().ravel())
        labels.append(batch.label[0].asnumpy()[: len(scores[-1])])  # the last batch is padded
    ranks, positive = rankdata(np.concatenate(scores)), np.concatenate(labels) > 0
    return (ranks[positive].mean() - (positive.sum() + 1) / 2) / (~positive).sum()


def write_generated(path, rows):
    """Examples whose label says whether two features have the same parity, which no linear model can learn."""
    first, second = np.random.randint(0, 10, rows), np.random.randint(10, 20, rows)
    path.write_text("".join(f"{int(a % 2 == b % 2)} {a}:1 {b}:1\n" for a, b in zip(first, second, strict=True)))
    return path


def train(train_path, test_path, args):
    """Fit the model, and return its AUC on the test file."""
    train_batches = mx.io.LibSVMIter(train_path, data_shape=(args.features,), batch_size=128)
    test_batches = mx.io.LibSVMIter(test_path, data_shape=(args.features,), batch_size=128)
    model = mx.mod.Module(factorization_machine(args.features, args.rank))
    model.fit(
        train_batches,
        num_epoch=args.epochs,
        optimizer="adagrad",
        optimizer_params={"learning_rate": 0.05},
        eval_metric=mx.metric.np(lambda label, p: np.mean((p.ravel() > 0.5) == (label > 0)), name="accuracy"),
        jit=True,  # a compiled step squares only the factors of the features in its batch
    )
    return area_under_curve(model, test_batches)


def main():
    """Train on the files that the command line names, or on generated ones."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", nargs="?", help="a LibSVM file, which may be gzipped (default: generated data)")
    parser.add_argument("test", nargs="?", help="the LibSVM file to score")
    parser.add_argument("--features", type=int, default=124, help="the largest feature index plus 1")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    if args.train and not args.test:
        parser.error("a training file needs a test file")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    np.random.seed(0)
    mx.random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train_path = args.train or write_generated(Path(folder, "train"), 4000)
        test_path = args.test or write_generated(Path(folder, "test"), 500)
        print(f"test AUC: {train(train_path, test_path, args):.4f}")


if __name__ == "__main__":
    main()
