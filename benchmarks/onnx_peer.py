"""ONNX Runtime as a contender, in float32.

It gets constant weights, which it packs ahead of time, and images and heads in its own layout.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks import peer_form
from benchmarks.machine import cores
from jax_devops.cli.timing import Contender
from jax_devops.core.samples import Sample

NAME = "ONNX Runtime"
VERSION = onnxruntime.__version__

_OPSET, _IR_VERSION = 23, 11  # The first with Attention.
_INPUTS = ("x", "a", "q", "k", "v", "residual")
_PLAIN_NODES = {"relu": "Relu", "leaky_relu": "LeakyRelu", "celu": "Celu", "round": "Round"}
# An operator, its inputs and its attributes. The input _LAST is the output of the node before.
Node = tuple[str, list[str], dict[str, Any]]
_LAST = "last"


def _window(params: dict[str, Any], rank: int) -> dict[str, Any]:
    def per_axis(value: Any) -> list[int]:
        return [value] * rank if isinstance(value, int) else list(value)

    attributes = {
        "strides": per_axis(params.get("stride") or params.get("window", 1)),
        "pads": per_axis(params.get("padding", 0)) * 2,
    }
    for ours, theirs in [
        ("window", "kernel_shape"),
        ("dilation", "dilations"),
        ("output_padding", "output_padding"),
    ]:
        if ours in params:
            attributes[theirs] = per_axis(params[ours])
    return attributes


def _main_node(op: str, form: peer_form.PeerForm) -> Node | None:
    params, names = form.params, [name for name in form.arrays if name != "residual"]
    first = form.arrays[names[0]]
    match op:
        case "softmax":
            return "Softmax", names, {"axis": params.get("axis", -1)}
        case "gemm" if params.get("trans_b") or "c" in names:
            return "Gemm", names, {"transB": int(params.get("trans_b", False))}
        case "gemm":
            return "MatMul", names, {}
        case "attention":
            causal, softcap = params.get("causal", False), params.get("softcap", 0)
            return "Attention", names, {"is_causal": int(causal), "softcap": float(softcap)}
        case "conv" | "conv_transpose":
            attributes = _window(params, first.ndim - 2) | {"group": params.get("groups", 1)}
            return "Conv" if op == "conv" else "ConvTranspose", names, attributes
        case "max_pool":
            return "MaxPool", names, _window(params, first.ndim - 2)
        case "avg_pool" if np.all(np.equal(params["window"], first.shape[2:])):
            return "GlobalAveragePool", names, {}
        case "avg_pool":
            counted = {"count_include_pad": int(params.get("count_padding", True))}
            return "AveragePool", names, _window(params, first.ndim - 2) | counted
        case "layer_norm" if params.get("axis", -1) == -1:
            return "LayerNormalization", names, {"epsilon": 1e-5}
        case "rms_norm" if params.get("axis", -1) == -1:
            return "RMSNormalization", names, {"epsilon": 1e-6}
        case "group_norm":
            return "GroupNormalization", names, {"num_groups": params["groups"]}
    return (_PLAIN_NODES[op], names, {}) if op in _PLAIN_NODES else None


def _epilogue(case: Sample) -> Iterator[Node]:
    if "residual" in case.operands:
        yield "Add", [_LAST, "residual"], {}
    match case.params.get("activation"):
        case "relu":
            yield "Relu", [_LAST], {}
        case "gelu":
            yield "Gelu", [_LAST], {"approximate": "tanh"}
        case "gelu_exact":
            yield "Gelu", [_LAST], {}
        case "silu":
            yield "Sigmoid", [_LAST], {}
            yield "Mul", [_LAST, "y0" if "residual" not in case.operands else "y1"], {}


def _session(
    nodes: list[Node], inputs: dict[str, np.ndarray], constants: dict[str, np.ndarray]
) -> Any:
    def typed(name: str, shape: Any = None) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    graph = helper.make_graph(
        [
            helper.make_node(
                kind, [f"y{i - 1}" if x == _LAST else x for x in xs], [f"y{i}"], **rest
            )
            for i, (kind, xs, rest) in enumerate(nodes)
        ],
        nodes[0][0],
        [typed(name, x.shape) for name, x in inputs.items()],
        [typed(f"y{len(nodes) - 1}")],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def contenders(case: Sample) -> list[Contender]:
    if case.dtype != "float32" or case.backward:
        return []
    form = peer_form.of(case)
    node = _main_node(case.op, form)
    if node is None:
        return []
    constants = {name: np.ascontiguousarray(x) for name, x in form.arrays.items()}
    inputs = {name: constants.pop(name) for name in _INPUTS if name in constants}
    session = _session([node, *_epilogue(case)], inputs, constants)
    fetch = functools.partial(form.restore, "result")
    return [Contender(NAME, lambda: session.run(None, inputs)[0], fetch=fetch)]
