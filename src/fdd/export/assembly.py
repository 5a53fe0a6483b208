"""Assembly of the traced graphs, so that an image runs only the experts in its plan, and a clean image runs none."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
from onnx.helper import make_graph, make_node, make_tensor_value_info

from fdd.export.tracing import Size, wrap_graph


def assemble_graph(plan: ModelProto | None, steps: Sequence[ModelProto], size: Size) -> ModelProto:
    """Return a model from "images" to "restored" and, if there is a `plan`, "damage". Without one, every step runs."""
    graphs = [onnx.compose.add_prefix_graph(step.graph, f"step{index}/") for index, step in enumerate(steps)]
    shape: list[Any] = [1, 3, *size] if size else ["batch", 3, "height", "width"]
    outputs = [_declare_float("restored", shape)]
    if plan is None:
        nodes = _chain_graphs(graphs)
        weights = [tensor for graph in graphs for tensor in graph.initializer]
    else:
        gate = onnx.compose.add_prefix_graph(plan.graph, "plan/")
        outputs.append(_declare_float("damage", shape[:1]))
        if size:
            nodes = _make_conditional_steps(gate, graphs, image="images", result="restored", score="damage")
            weights = list(gate.initializer)
        else:
            nodes = _make_batch_loop(gate, graphs)
            weights = [onnx.numpy_helper.from_array(np.zeros(1, np.int64), "zero")]
    return wrap_graph(make_graph(nodes, "fdd", [_declare_float("images", shape)], outputs, weights))


def _chain_graphs(steps: Sequence[GraphProto]) -> list[NodeProto]:
    nodes = []
    image = "images"
    for step in steps:
        nodes += _inline_graph(step, image)
        image = step.output[0].name
    return [*nodes, make_node("Identity", [image], ["restored"])]


def _make_conditional_steps(
    plan: GraphProto, steps: Sequence[GraphProto], *, image: str, result: str, score: str
) -> list[NodeProto]:
    """Return nodes that run `plan` on the value `image`, and then each step whose strength is not zero.

    Each step's weights stay in its branch, since a runtime prepacks only initializers in the same graph as their layer.
    """
    nodes = [*_inline_graph(plan, image), make_node("Identity", [plan.output[0].name], [score])]
    for index, (step, strength) in enumerate(zip(steps, plan.output[1:], strict=True)):
        is_active, skipped, output = f"is_active{index}", f"skipped{index}", f"step_output{index}"
        step_nodes = _inline_graph(step, image, strength.name)
        then_branch = make_graph(step_nodes, is_active, [], [_declare_float(step.output[0].name)], step.initializer)
        else_branch = make_graph([make_node("Identity", [image], [skipped])], skipped, [], [_declare_float(skipped)])
        nodes.append(make_node("Cast", [strength.name], [is_active], to=TensorProto.BOOL))
        nodes.append(make_node("If", [is_active], [output], then_branch=then_branch, else_branch=else_branch))
        image = output
    return [*nodes, make_node("Identity", [image], [result])]


def _make_batch_loop(plan: GraphProto, steps: Sequence[GraphProto]) -> list[NodeProto]:
    nodes = [
        make_node("Identity", ["condition_in"], ["condition_out"]),
        make_node("Gather", ["images", "row"], ["row_image"]),
        make_node("Unsqueeze", ["row_image", "zero"], ["image"]),
        *_make_conditional_steps(plan, steps, image="image", result="result", score="score"),
        make_node("Squeeze", ["result", "zero"], ["row_result"]),
        make_node("Squeeze", ["score", "zero"], ["row_score"]),
    ]
    inputs = [
        make_tensor_value_info("row", TensorProto.INT64, []),
        make_tensor_value_info("condition_in", TensorProto.BOOL, []),
    ]
    outputs = [
        make_tensor_value_info("condition_out", TensorProto.BOOL, []),
        _declare_float("row_result"),
        _declare_float("row_score"),
    ]
    body = make_graph(nodes, "loop_body", inputs, outputs, plan.initializer)
    return [
        make_node("Shape", ["images"], ["batch"], end=1),
        make_node("Squeeze", ["batch", "zero"], ["count"]),
        make_node("Loop", ["count", ""], ["restored", "damage"], body=body),
    ]


def _inline_graph(graph: GraphProto, *arguments: str) -> list[NodeProto]:
    pairs = zip(arguments, graph.input, strict=True)
    return [*(make_node("Identity", [argument], [parameter.name]) for argument, parameter in pairs), *graph.node]


def _declare_float(name: str, shape: list[Any] | None = None) -> ValueInfoProto:
    return make_tensor_value_info(name, TensorProto.FLOAT, shape)
