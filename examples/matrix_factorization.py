"""Matrix factorization with biases, in Gluon. A compiled step updates only the rows that its batch names."""

import argparse
import gzip

import numpy as np

import nbtensor as mx
from nbtensor import gluon, nd


class MatrixFactorization(gluon.HybridBlock):
    """Predicts how far a user's rating of an item lies from the mean rating."""

    def __init__(self, users, items, rank):
        super().__init__()
        with self.name_scope():
            self.user_factors = gluon.nn.Embedding(users, rank, sparse_grad=True)
            self.item_factors = gluon.nn.Embedding(items, rank, sparse_grad=True)
            self.user_bias = gluon.nn.Embedding(users, 1, weight_initializer="zeros", sparse_grad=True)
            self.item_bias = gluon.nn.Embedding(items, 1, weight_initializer="zeros", sparse_grad=True)

    def hybrid_forward(self, F, user, item):
        affinity = F.sum(self.user_factors(user) * self.item_factors(item), axis=1, keepdims=True)
        return (affinity + self.user_bias(user) + self.item_bias(item)).reshape((-1,))


def read_ratings(path):
    """The users, items and ratings in a file of `user::item::rating::time` lines."""
    with (gzip.open if path.endswith(".gz") else open)(path, "rt") as lines:
        users, items, ratings = zip(*(line.split("::")[:3] for line in lines), strict=True)
    return np.array(users), np.array(items), np.array(ratings, dtype=float)


def generate_ratings(count=20_000, users=200, items=100):
    """Ratings from biases and two hidden tastes, with noise of 0.3."""
    user, item = np.random.randint(users, size=count), np.random.randint(items, size=count)
    u, v = np.random.randn(users, 3)[user], np.random.randn(items, 3)[item]
    return user, item, 5 + u[:, 0] + v[:, 0] + (u[:, 1:] * v[:, 1:]).sum(axis=1) + 0.3 * np.random.randn(count)


def main():
    """Train on nine ratings in ten, and score every tenth."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="`user::item::rating::time` lines (default: generated data)")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=14)
    args = parser.parse_args()
    np.random.seed(0)
    mx.random.seed(0)

    users, items, ratings = read_ratings(args.path) if args.path else generate_ratings()
    users, items = (np.unique(names, return_inverse=True)[1] for names in (users, items))
    is_test = np.arange(len(ratings)) % 10 == 9
    columns = [
        nd.array(users, dtype="int64"),
        nd.array(items, dtype="int64"),
        nd.array(ratings - ratings[~is_test].mean()),
    ]
    train, test = ([column[np.flatnonzero(rows)] for column in columns] for rows in (~is_test, is_test))
    batches = mx.io.NDArrayIter(train[:2], train[2], batch_size=256, shuffle=True)

    net = MatrixFactorization(users.max() + 1, items.max() + 1, args.rank)
    net.initialize(mx.init.Normal(0.01))
    net.hybridize()
    net.user_bias.weight.wd_mult = net.item_bias.weight.wd_mult = 0
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"wd": 0.2})
    loss = gluon.loss.L2Loss()
    step = trainer.compile(lambda user, item, rating: loss(net(user, item), rating))

    for epoch in range(args.epochs):
        trainer.set_learning_rate(0.04 * (1 - epoch / args.epochs))
        batches.reset()
        for batch in batches:
            step(*batch.data, *batch.label, batch_size=1)  # no mean, since each rating has rows of its own
        print(f"epoch {epoch}: training RMSE {rmse(net, *train):.4f}", flush=True)
    print(f"test RMSE: {rmse(net, *test):.4f}")


def rmse(net, users, items, ratings):
    """The root of the mean squared error."""
    return (net(users, items) - ratings).square().mean().sqrt().asscalar()


if __name__ == "__main__":
    main()
