"""A character-level LSTM with BucketingModule. `grad_req='add'` sums the gradients of batches of different lengths."""

import argparse
import gzip
import math
import random

import numpy as np

import nbtensor as mx

BUCKETS = [32, 48, 64, 80, 96]
BATCH_SIZE = 32
BATCHES_PER_UPDATE = 2
PADDING = 0


def read_text(path):
    """The contents of a text file, which may be gzipped."""
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as file:
        return file.read()


def generate_text(lines=4000):
    """Lines of random words."""
    words = ["sparse", "dense", "row", "column", "tensor", "gradient", "kernel", "batch"]
    return "".join(" ".join(random.choices(words, k=random.randint(2, 9))) + "\n" for _ in range(lines))


def passages(text):
    """`text` cut at line ends to fit the buckets. Passages overlap by a character, so that each is predicted once."""
    start = 0
    while start < len(text) - 1:
        limit = start + BUCKETS[-1]
        line_end = text.rfind("\n", start + 1, limit)
        end = line_end if line_end >= 0 else limit - 1
        yield text[start : end + 1]
        start = end


def language_model(characters, hidden):
    """A module with one graph for each length, all on the same parameters."""
    cell = mx.rnn.FusedRNNCell(hidden, mode="lstm")

    def graph(length):
        embedded = mx.sym.Embedding(mx.sym.Variable("data"), input_dim=characters, output_dim=32, name="embedding")
        states, _ = cell.unroll(length, embedded, layout="TNC", merge_outputs=True)
        scores = mx.sym.FullyConnected(states.reshape((-1, hidden)), num_hidden=characters, name="scores")
        following = mx.sym.Variable("softmax_label").reshape((-1,))
        output = mx.sym.SoftmaxOutput(scores, following, use_ignore=True, ignore_label=PADDING, name="softmax")
        return output, ["data"], ["softmax_label"]

    return mx.mod.BucketingModule(graph, default_bucket_key=BUCKETS[-1])


def main():
    """Train on the first nine tenths of the text, and score the rest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a text file, which may be gzipped (default: generated text)")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    random.seed(0)
    np.random.seed(0)
    mx.random.seed(0)

    text = read_text(args.path) if args.path else generate_text()
    ids = {character: number for number, character in enumerate(sorted(set(text)), start=PADDING + 1)}
    split = len(text) * 9 // 10
    train, test = (
        [[ids[c] for c in passage] for passage in passages(part)] for part in (text[:split], text[split - 1 :])
    )
    train = mx.rnn.BucketSentenceIter(train, BATCH_SIZE, BUCKETS, invalid_label=PADDING, layout="TN")
    test = mx.rnn.BucketSentenceIter(test, BATCH_SIZE, BUCKETS[-1:], invalid_label=PADDING, layout="TN")

    model = language_model(len(ids) + 1, args.hidden)
    model.bind(test.provide_data, test.provide_label, grad_req="add")
    model.init_params(mx.init.Mixed(["embedding", ".*"], [mx.init.Normal(1), mx.init.Xavier()]))
    updates = math.ceil(args.epochs * sum(1 for _ in train) / BATCHES_PER_UPDATE)
    schedule = mx.lr_scheduler.CosineScheduler(updates, base_lr=0.01)
    model.init_optimizer(optimizer="adam", optimizer_params={"learning_rate": 0.01, "lr_scheduler": schedule})

    perplexity, seen = mx.metric.Perplexity(ignore_label=PADDING), 0
    for epoch in range(args.epochs):
        train.reset()
        perplexity.reset()
        for batch in train:
            model.forward_backward(batch)
            model.update_metric(perplexity, batch.label)
            seen += 1
            if seen % BATCHES_PER_UPDATE == 0:
                model.update()
                model.zero_grad()
        print(f"epoch {epoch}: {math.log(perplexity.get()[1]):.4f} nats a character in training", flush=True)
    [(_, test_perplexity)] = model.score(test, perplexity)
    print(f"test nats a character: {math.log(test_perplexity):.4f}")


if __name__ == "__main__":
    main()
