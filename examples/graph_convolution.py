"""Kipf and Welling's graph convolutional network (ICLR 2017), on a CSR adjacency matrix and CSR features."""

import argparse

import numpy as np
import scipy.sparse as sp

import nbtensor as mx
from nbtensor import autograd, gluon, nd


class GraphConvolution(gluon.HybridBlock):
    """Dropout, a linear map of each node's features, and a weighted sum over its neighbours."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = self.params.get("weight", shape=(inputs, outputs))

    def hybrid_forward(self, F, adjacency, features, weight):
        return F.dot(adjacency, F.dot(F.Dropout(features, p=0.5), weight))


class Network(gluon.HybridBlock):
    """Two graph convolutions, which give each node a score for each class."""

    def __init__(self, features, classes, hidden=16):
        super().__init__()
        with self.name_scope():
            self.first = GraphConvolution(features, hidden)
            self.second = GraphConvolution(hidden, classes)

    def hybrid_forward(self, F, adjacency, features):
        return self.second(adjacency, F.relu(self.first(adjacency, features)))


def read_graph(path):
    """The adjacency matrix, the features, the labels, and the training and test nodes."""
    with np.load(path) as z:
        features = sp.csr_array((z["x_data"], z["x_indices"], z["x_indptr"]), shape=tuple(z["x_shape"]))
        edges = np.ones(len(z["adj_indices"])), z["adj_indices"], z["adj_indptr"]
        adjacency = sp.csr_array(edges, shape=(features.shape[0],) * 2)
        return adjacency, features, z["labels"], z["train_idx"], z["test_idx"]


def generate_graph(nodes=400, words=80, classes=4):
    """A graph in which nodes of one class link to each other more often, and prefer the same words."""
    rng, labels = np.random.default_rng(0), np.arange(nodes) % classes
    links = np.triu(rng.random((nodes, nodes)) < np.where(labels[:, None] == labels, 0.04, 0.002), 1)
    features = rng.random((nodes, words)) < np.where(labels[:, None] == np.arange(words) % classes, 0.15, 0.05)
    return sp.csr_array(links + links.T), sp.csr_array(features), labels, np.arange(40), np.arange(40, nodes)


def normalise(adjacency, features):
    """`D^-1/2 (A + I) D^-1/2`, and features whose rows sum to 1, as CSR arrays."""
    adjacency = adjacency + sp.eye_array(adjacency.shape[0])
    scale = sp.diags_array(adjacency.sum(axis=1) ** -0.5)
    features = sp.diags_array(1 / np.maximum(features.sum(axis=1), 1)) @ features
    return nd.array(scale @ adjacency @ scale, dtype="float32"), nd.array(features, dtype="float32")


def train(adjacency, features, labels, nodes, epochs):
    """A network that has seen the labels of `nodes` alone."""
    net = Network(features.shape[1], labels.max() + 1)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    net.second.weight.wd_mult = 0
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01, "wd": 5e-4})
    loss, known, nodes = gluon.loss.SoftmaxCrossEntropyLoss(), nd.array(labels[nodes]), nd.array(nodes, dtype="int64")
    for _ in range(epochs):
        with autograd.record():
            error = loss(net(adjacency, features).take(nodes), known)
        error.backward()
        trainer.step(len(nodes))
    return net


def main():
    """Train once for each seed, and report the mean accuracy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a .npz file, laid out as in README.md (default: generated data)")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()

    adjacency, features, labels, train_nodes, test_nodes = read_graph(args.path) if args.path else generate_graph()
    adjacency, features = normalise(adjacency, features)
    accuracies = []
    for seed in range(args.seeds):
        mx.random.seed(seed)
        net = train(adjacency, features, labels, train_nodes, args.epochs)
        predicted = net(adjacency, features).argmax(axis=1).asnumpy()
        accuracies.append(np.mean(predicted[test_nodes] == labels[test_nodes]))
        print(f"seed {seed}: accuracy {accuracies[-1]:.3f}", flush=True)
    print(f"mean test accuracy: {np.mean(accuracies):.4f}")


if __name__ == "__main__":
    main()
