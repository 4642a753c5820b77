"""ONNX Runtime as a contender. It gets constant weights, which it packs ahead of time."""

from typing import Any

import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.machine import cores
from jax_devops.cli.timing import Contender
from jax_devops.core.samples import Sample

NAME = "ONNX Runtime"
VERSION = onnxruntime.__version__

_OPSET, _IR_VERSION = 23, 11  # The first with Attention.
_ACTIVATIONS = ("x", "a", "q", "k", "v")
_PLAIN_NODES = {"relu": "Relu", "leaky_relu": "LeakyRelu", "celu": "Celu", "round": "Round"}


def _node(case: Sample) -> tuple[str, dict[str, Any]] | None:
    params = case.params
    match case.op:
        case "softmax":
            return "Softmax", {"axis": params.get("axis", -1)}
        case "gemm":
            return ("Gemm", {"transB": 1}) if params.get("trans_b") else ("MatMul", {})
        case "attention":
            return "Attention", {"is_causal": int(params.get("causal", False))}
        case "conv":
            return "Conv", {
                "pads": [params["padding"]] * 4,
                "strides": [params.get("stride", 1)] * 2,
                "dilations": [params.get("dilation", 1)] * 2,
                "group": params.get("groups", 1),
            }
    return (_PLAIN_NODES[case.op], {}) if case.op in _PLAIN_NODES else None


def contenders(case: Sample) -> list[Contender]:
    node = _node(case)
    if node is None:
        return []
    arrays = case.arrays()
    inputs = {name: x for name, x in arrays.items() if name in _ACTIVATIONS}
    graph = helper.make_graph(
        [helper.make_node(node[0], list(arrays), ["y"], **node[1])],
        case.op,
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, case.result.shape)],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in inputs],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return [Contender(NAME, lambda: session.run(None, inputs)[0])]
