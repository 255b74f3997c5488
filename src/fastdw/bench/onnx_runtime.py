"""ONNX Runtime as a contender, where it is installed. It runs fp32 forward passes on a CPU."""

import importlib
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fastdw.bench.samples import Sample
from fastdw.bench.timing import Step
from fastdw.problem import Problem

OPSET, IR_VERSION = 17, 8


def takes(problem: Problem, train: bool) -> bool:
    usable = problem.device.type == "cpu" and problem.dtype == torch.float32 and not train
    return usable and all(map(find_spec, ("onnx", "onnxruntime")))


def step(problem: Problem, sample: Sample) -> Step:
    """A call of the layer as a graph, which reads and writes arrays in the problem's layout.

    The weights are constants, so the runtime packs them ahead, and the graph is fully optimised.
    """
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # Errors only.
    input = _as_stored(sample.input, problem).detach().numpy()
    model = _model(problem, sample, input.shape).SerializeToString()
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return partial(session.run, ["output"], {"input": input})


def _as_stored(image: Tensor, problem: Problem) -> Tensor:
    """With four axes, in the order of memory: the runtime's blocked kernels are 2-D only."""
    image = _with_rows(image)
    return image.permute(0, 2, 3, 1) if problem.channels_last else image


def _with_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


def _model(problem: Problem, sample: Sample, shape: tuple[int, ...]) -> Any:
    onnx = importlib.import_module("onnx")
    make, axes = onnx.helper, (problem.height, problem.width)
    after = [0] * (2 - problem.dims) + list(problem.window[3])
    geometry = {
        "group": problem.channels,
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": [*(axis.padding for axis in axes), *after],
    }
    constants = dict(zip(("depthwise", "pointwise"), sample.weights, strict=False))
    steps: list[tuple[str, list[str], dict[str, Any]]] = [
        ("Conv", [name], geometry if name == "depthwise" else {}) for name in constants
    ]
    if sample.bias is not None:
        constants["bias"] = sample.bias
        steps[-1][1].append("bias")
    if problem.channels_last:
        steps.insert(0, ("Transpose", [], {"perm": [0, 3, 1, 2]}))
        steps.append(("Transpose", [], {"perm": [0, 2, 3, 1]}))
    values = ["input", *map(str, range(1, len(steps))), "output"]
    graph = make.make_graph(
        [
            make.make_node(operator, [values[index], *operands], [values[index + 1]], **attributes)
            for index, (operator, operands, attributes) in enumerate(steps)
        ],
        "layer",
        [make.make_tensor_value_info("input", onnx.TensorProto.FLOAT, shape)],
        [make.make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)],
        [
            onnx.numpy_helper.from_array(_with_rows(tensor).detach().contiguous().numpy(), name)
            for name, tensor in constants.items()
        ],
    )
    return make.make_model(
        graph, opset_imports=[make.make_opsetid("", OPSET)], ir_version=IR_VERSION
    )
