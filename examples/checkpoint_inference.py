"""Inference with a checkpoint that MXNet wrote: PREFIX-symbol.json and PREFIX-0000.params."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import nbtensor as mx


def predict(prefix, epoch, images):
    """Each output of the checkpoint for a batch of images, by name."""
    symbol, arguments, auxiliary = mx.model.load_checkpoint(prefix, epoch)
    print(f"loaded {sum(array.size for array in arguments.values()):,} parameters")
    # What has no saved value is an input. Labels are needed in training alone.
    labels = [name for name in symbol.list_arguments() if name not in arguments and name != "data"]
    model = mx.mod.Module(symbol, label_names=labels)
    model.bind([("data", images.shape)], for_training=False)
    model.set_params(arguments, auxiliary)
    model.forward(mx.io.DataBatch([mx.nd.array(images)]))
    return {name: output.asnumpy() for name, output in zip(model.output_names, model.get_outputs(), strict=True)}


def write_generated(prefix, epoch, channels):
    """Save a small convolutional network with random weights."""
    features = mx.sym.Convolution(mx.sym.Variable("data"), kernel=(3, 3), num_filter=4, no_bias=True, name="conv")
    symbol = mx.sym.softmax(features, axis=1, name="probability")
    mx.model.save_checkpoint(prefix, epoch, symbol, {"conv_weight": mx.random.normal(shape=(4, channels, 3, 3))}, {})
    return prefix


def read_expected(path):
    """The images that a file of expected outputs describes, and those outputs by name."""
    with np.load(path) as z:
        images = np.random.RandomState(int(z["seed"])).uniform(z["low"], z["high"], z["shape"])
        return images, {str(name): z[f"output{i}"] for i, name in enumerate(z["output_names"])}


def main():
    """Run a checkpoint on random images, and compare its outputs with the expected ones if there are any."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", nargs="?", help="the checkpoint's prefix (default: a generated checkpoint)")
    parser.add_argument("--epoch", type=int, default=0)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--shape", type=int, nargs=4, default=[1, 3, 24, 24], help="of the batch of random images")
    source.add_argument("--expected", help="a .npz file, laid out as in README.md")
    args = parser.parse_args()
    np.random.seed(0)
    mx.random.seed(0)

    images, expected = read_expected(args.expected) if args.expected else (np.random.uniform(-1, 1, args.shape), {})
    with tempfile.TemporaryDirectory() as folder:
        prefix = args.prefix or write_generated(Path(folder, "generated"), args.epoch, images.shape[1])
        outputs = predict(prefix, args.epoch, images)
    for name, output in outputs.items():
        print(f"{name}: shape {output.shape}, mean {output.mean():.4f}")
    if expected:
        print(f"largest difference: {max(np.abs(outputs[name] - expected[name]).max() for name in expected):.1e}")
        if not all(np.allclose(outputs[name], expected[name], rtol=1e-4, atol=1e-4) for name in expected):
            sys.exit("the outputs are not the expected ones")


if __name__ == "__main__":
    main()
