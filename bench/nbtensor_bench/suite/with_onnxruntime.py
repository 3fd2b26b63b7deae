"""The benchmarks for ONNX Runtime, which only predicts. It folds and fuses a graph when it loads it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

import onnx
from nbtensor_bench.suite.convnets import Convolution, assemble
from nbtensor_bench.suite.data import Problem, Step, in_turn
from nbtensor_bench.suite.problems import BEST


class Steps:
    """Each public method sets up the benchmark of its name, as one graph whose values are known by their names."""

    def __init__(self, problem: Problem, threads: int) -> None:
        self._weights, self._batches, self._threads = problem.weights, problem.batches, threads
        self._graph = onnx.GraphProto(name="benchmark")

    def _input(self, name: str, example: Any, is_any_length: bool = False) -> str:
        shape = ["rows" if is_any_length else len(example), *example.shape[1:]]
        kind = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
        self._graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
        return name

    def _name(self, operand: Any) -> str:
        """A name as it is, or that of a new constant for an array."""
        if isinstance(operand, str):
            return operand
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(operand), name))
        return name

    def _node(self, kind: str, *operands: Any, outputs: int = 1, **attributes: Any) -> str:
        """Add an operator, and give the name of its last output."""
        names = [f"node{len(self._graph.node)}_{output}" for output in range(outputs)]
        self._graph.node.append(onnx.helper.make_node(kind, list(map(self._name, operands)), names, **attributes))
        return names[-1]

    def _session(self, output: str) -> Callable[[dict[str, Any]], list[Any]]:
        self._graph.output.add(name=output)
        model = onnx.helper.make_model_gen_version(self._graph, opset_imports=[onnx.helper.make_opsetid("", 18)])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return functools.partial(session.run, [output])

    def _convolution(self, layer: Convolution) -> Callable[[str], str]:
        options: dict[str, Any] = {"strides": [layer.stride] * 2, "pads": [layer.padding] * 4, "group": layer.groups}
        return lambda x: self._node("Conv", x, *layer.folded(), **options)

    def resnet_inference(self) -> Step:
        node, (layers, classify) = self._node, self._weights
        named = {
            "relu": lambda x: node("Relu", x),
            "relu6": lambda x: node("Clip", x, np.float32(0), np.float32(6)),
            "pool": lambda x: node("MaxPool", x, kernel_shape=[3] * 2, strides=[2] * 2, pads=[1] * 4),
        }
        features = assemble(layers, self._convolution, named, functools.partial(node, "Add"))
        averages = node("GlobalAveragePool", features(self._input("images", *self._batches[0])))
        model = self._session(node("Gemm", node("Flatten", averages), *classify, transB=1))
        return in_turn(lambda images: model({"images": images})[0], self._batches, np.asarray)

    mobilenet_inference = resnet_inference

    def top_k(self) -> Step:
        scores = self._node("Gemm", self._input("users", *self._batches[0]), *self._weights, transB=1)
        model = self._session(self._node("TopK", scores, np.array([BEST], np.int64), outputs=2))
        return in_turn(lambda users: model({"users": users})[0], self._batches, np.asarray)

    def serving(self) -> Step:
        node, (table, layers), (numbers, ids) = self._node, self._weights, self._batches[0][0]
        rows = node("Flatten", node("Gather", table, self._input("ids", ids, True)))
        x = node("Concat", self._input("numbers", numbers, True), rows, axis=1)
        for depth, layer in enumerate(layers):
            x = node("Gemm", node("Relu", x) if depth else x, *layer, transB=1)
        model = self._session(node("Sigmoid", x))

        def serve(*requests: Any) -> list[Any]:
            return [model({"numbers": numbers, "ids": ids})[0] for numbers, ids in requests]

        return in_turn(serve, self._batches, np.concatenate)
