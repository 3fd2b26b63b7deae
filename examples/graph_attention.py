"""The graph attention network of Veličković et al. (ICLR 2018), which learns a weight for each edge of a CSR matrix."""

import argparse

import numpy as np
from graph_convolution import generate_graph, normalise, read_graph

import nbtensor as mx
from nbtensor import gluon, nd

DROPOUT = 0.6


class GraphAttention(gluon.HybridBlock):
    """Each head scores the edges, and gives every node a mean of its neighbours that is weighted by their scores."""

    def __init__(self, inputs, outputs, heads):
        super().__init__()
        self.heads = heads
        self.weight = self.params.get("weight", shape=(inputs, heads * outputs))
        self.as_target = self.params.get("as_target", shape=(heads, outputs))
        self.as_source = self.params.get("as_source", shape=(heads, outputs))
        self.bias = self.params.get("bias", shape=(heads * outputs,), init="zeros")

    def hybrid_forward(self, F, graph, targets, sources, features, weight, as_target, as_source, bias):
        nodes = F.dot(F.Dropout(features, DROPOUT), weight).reshape(0, self.heads, -1)
        scores = (nodes * as_target).sum(axis=2).take(targets) + (nodes * as_source).sum(axis=2).take(sources)
        scores, nodes = F.LeakyReLU(scores, slope=0.2), F.Dropout(nodes, DROPOUT)
        means = []
        for head in range(self.heads):
            attention = F.sparse.row_softmax(graph.with_data(scores[:, head]))
            means.append(F.dot(F.Dropout(attention, DROPOUT), nodes[:, head]))
        return F.concat(*means) + bias


class Network(gluon.HybridBlock):
    """Two layers of attention, which give each node a score for each class."""

    def __init__(self, features, classes, hidden=8, heads=8):
        super().__init__()
        with self.name_scope():
            self.first = GraphAttention(features, hidden, heads)
            self.second = GraphAttention(hidden * heads, classes, 1)

    def hybrid_forward(self, F, graph, targets, sources, features):
        hidden = F.LeakyReLU(self.first(graph, targets, sources, features), act_type="elu")
        return self.second(graph, targets, sources, hidden)


def train(inputs, labels, train_nodes, validation_nodes, epochs, patience):
    """Each node's predicted class, from the epoch with the least loss on the validation nodes."""
    net = Network(inputs[-1].shape[1], labels.max() + 1)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.005, "wd": 5e-4})
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    known, held_out = ([nd.array(x, dtype="int64") for x in (at, labels[at])] for at in (train_nodes, validation_nodes))

    def loss(scores, nodes, classes):
        return cross_entropy(scores.take(nodes), classes)

    step = trainer.compile(lambda: loss(net(*inputs), *known))
    least, best_epoch, best_scores = np.inf, 0, None
    for epoch in range(epochs):
        step(batch_size=len(train_nodes))
        scores = net(*inputs)
        if (error := loss(scores, *held_out).mean().asscalar()) < least:
            least, best_epoch, best_scores = error, epoch, scores
        elif epoch - best_epoch >= patience:
            break
    return best_scores.argmax(axis=1).asnumpy()


def main():
    """Train once for each seed, and report the mean accuracy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a .npz file, laid out as in README.md (default: generated data)")
    parser.add_argument("--epochs", type=int, default=1000)
    parser.add_argument("--patience", type=int, default=100, help="stop after so many epochs with no lower loss")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()

    if args.path:
        adjacency, features, labels, train_nodes, test_nodes = read_graph(args.path)
        with np.load(args.path) as z:
            validation_nodes = z["val_idx"]
    else:
        adjacency, features, labels, train_nodes, others = generate_graph()
        validation_nodes, test_nodes = others[:80], others[80:]
    graph, features = normalise(adjacency, features)  # only the graph's pattern is used, with a loop at each node
    targets, sources = (nd.array(nodes, dtype="int64") for nodes in graph.asscipy().nonzero())
    inputs, accuracies = (graph, targets, sources, features), []
    for seed in range(args.seeds):
        mx.random.seed(seed)
        predicted = train(inputs, labels, train_nodes, validation_nodes, args.epochs, args.patience)
        accuracies.append(np.mean(predicted[test_nodes] == labels[test_nodes]))
        print(f"seed {seed}: accuracy {accuracies[-1]:.3f}", flush=True)
    print(f"mean test accuracy: {np.mean(accuracies):.4f}")


if __name__ == "__main__":
    main()
