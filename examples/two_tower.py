"""Two-tower retrieval: trained on in-batch negatives, and searched for the items that a user has not yet seen."""

import argparse

import numpy as np
from scipy import sparse

import nbtensor as mx
from nbtensor import gluon, nd

BATCH, SHOWN = 512, 10


class Tower(gluon.HybridBlock):
    """Gives each id a vector of length 1. Features of users or items would be joined in here."""

    def __init__(self, count, width):
        super().__init__()
        with self.name_scope():
            self.table = gluon.nn.Embedding(count, width, sparse_grad=True)

    def hybrid_forward(self, F, ids):
        return F.L2Normalization(self.table(ids))


def read_pairs(path):
    """The user and item of each line of a MovieLens `ratings.csv`. Any rating counts as an interest."""
    return np.loadtxt(path, "int64", delimiter=",", skiprows=1, usecols=(0, 1))


def generate_pairs(users=200, items=300, each=30):
    """Each user picks among the items whose number ends in the same digit, or in the next."""
    is_liked = (np.arange(items) - np.arange(users)[:, None]) % 10 < 2
    return np.array([(u, i) for u in range(users) for i in np.random.permutation(np.flatnonzero(is_liked[u]))[:each]])


def split(pairs):
    """Nine pairs in ten, and every tenth."""
    is_held_out = np.arange(len(pairs)) % 10 == 9
    return pairs[~is_held_out], pairs[is_held_out]


def as_matrix(pairs, shape):
    """A CSR matrix that stores a 1 for each pair."""
    return nd.sparse.csr_matrix(sparse.csr_matrix((np.ones(len(pairs), "float32"), tuple(pairs.T)), shape).sign())


def train(pairs, shape, args):
    """The user tower and the item tower, fitted to these pairs."""
    towers = gluon.nn.Sequential()
    towers.add(*(Tower(count, args.width) for count in shape))
    towers.initialize(mx.init.Normal(0.1))
    trainer = gluon.Trainer(towers.collect_params(), "adagrad", {"learning_rate": args.learning_rate})
    loss = gluon.loss.SampledSoftmaxLoss(args.temperature)
    # Popular items are negatives more often than others. The loss corrects for that, given their counts.
    counts = nd.array(np.bincount(pairs[:, 1], minlength=shape[1]))
    step = trainer.compile(lambda user, item: loss(towers[0](user), towers[1](item), item, counts.take(item)))

    batches = mx.io.NDArrayIter([nd.array(ids, dtype="int64") for ids in pairs.T], batch_size=BATCH, shuffle=True)
    for epoch in range(args.epochs):
        mean_loss = mx.metric.Loss()
        batches.reset()
        for batch in batches:
            mean_loss.update(None, step(*batch.data, batch_size=BATCH))
        print(f"epoch {epoch}: loss {mean_loss.get()[1]:.4f}", flush=True)
    return towers


def evaluate(towers, seen, held_out):
    """The names and values of the metrics, for each user's best items among those not `seen`."""
    users, items = (tower(nd.arange(count, dtype="int64")) for tower, count in zip(towers, seen.shape, strict=True))
    _, ranked = nd.topk_dot(users, items, SHOWN, exclude=seen)
    metrics = mx.metric.create([mx.metric.NDCG(SHOWN), mx.metric.RecallAtK(SHOWN)])
    metrics.update([held_out], [ranked])
    return metrics.get_name_value()


def main():
    """Train on nine pairs in ten, and look for every tenth."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a header, then `user,item,...` lines (default: generated data)")
    parser.add_argument("--validate", action="store_true", help="score a tenth of the training pairs, to try settings")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.15)
    parser.add_argument("--learning-rate", type=float, default=0.5)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    np.random.seed(args.seed)
    mx.random.seed(args.seed)

    pairs = read_pairs(args.path) if args.path else generate_pairs()
    pairs = np.column_stack([np.unique(ids, return_inverse=True)[1] for ids in pairs.T])
    shape = tuple(pairs.max(axis=0) + 1)
    known, held_out = split(split(pairs)[0] if args.validate else pairs)
    towers = train(known, shape, args)
    for name, value in evaluate(towers, as_matrix(known, shape), as_matrix(held_out, shape)):
        print(f"{'validation' if args.validate else 'test'} {name}: {value:.4f}")


if __name__ == "__main__":
    main()
