"""Tracing of the pipeline's components, the gate's plan and an expert's step, each to an ONNX model for one image."""

import json
import logging
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from fdd.fast.expert import Expert
from fdd.fast.network import FastNetwork
from fdd.fast.pipeline import apply_expert, prepare_gate_inputs, select_plan

OPSET, IR_VERSION = 20, 10
QUANTIZABLE_WEIGHTS_KEY = "quantizable_weights"  # in the metadata of a traced step
EXAMPLE_SIZE = (150, 200)  # of the input that a dynamic size is traced with

Size = tuple[int, int] | None
"""A fixed (height, width), or None for a dynamic size."""


class _PlanModule(nn.Module):
    def __init__(self, network: FastNetwork, threshold: float) -> None:
        super().__init__()
        self.network, self.threshold = network, threshold

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        gate = self.network.gate
        plan = select_plan(gate, gate(*prepare_gate_inputs(gate, image)), self.threshold)
        return plan.degradation_scores, *plan.strengths.unbind(1)


class _StepModule(nn.Module):
    def __init__(self, expert: Expert) -> None:
        super().__init__()
        self.expert = expert

    def forward(self, image: Tensor, strength: Tensor | None = None) -> Tensor:
        return apply_expert(self.expert, image, strength)


def trace_plan(network: FastNetwork, threshold: float, size: Size) -> onnx.ModelProto:
    """Return a model from an image to its degradation score, followed by each expert's strength."""
    return _trace_module(_PlanModule(network, threshold), size, extra_inputs=[])


def trace_step(expert: Expert, size: Size, planned: bool) -> onnx.ModelProto:
    """Return a model from an image, and a strength if the step is `planned`, to the restored image.

    If it is not `planned` and `size` is dynamic, the batch size is dynamic too.
    """
    module = _StepModule(expert)
    extra_inputs = [torch.ones(1)] if planned else []
    model = _trace_module(module, size, extra_inputs, dynamic_batch=not planned and size is None)
    # The U-Net's head is excluded, because eight bits are too few for the kernels and the residual that it predicts.
    layers = {layer for layer in expert.trunk.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)}
    layers -= {expert.trunk.head}
    weight_names = [f"{name}.weight" for name, layer in module.named_modules() if layer in layers]
    onnx.helper.set_model_props(model, {QUANTIZABLE_WEIGHTS_KEY: json.dumps(weight_names)})
    return model


def get_quantizable_weights(step: onnx.ModelProto) -> set[str]:
    """Return the names of the initializers that `trace_step` marked as safe to quantize."""
    metadata = {entry.key: entry.value for entry in step.metadata_props}
    return set(json.loads(metadata.get(QUANTIZABLE_WEIGHTS_KEY, "[]")))


def open_session(model: onnx.ModelProto, options: Any = None) -> Any:
    """Return an ONNX Runtime session on the CPU that logs only errors."""
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _trace_module(
    module: nn.Module, size: Size, extra_inputs: list[Tensor], dynamic_batch: bool = False
) -> onnx.ModelProto:
    image = torch.zeros(2 if dynamic_batch else 1, 3, *(size or EXAMPLE_SIZE))
    dynamic_shapes = None
    if size is None:
        dynamic_axes = dict.fromkeys((0, 2, 3) if dynamic_batch else (2, 3), torch.export.Dim.DYNAMIC)
        dynamic_shapes = (dynamic_axes, *(None for _ in extra_inputs))
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                module.eval(),
                (image, *extra_inputs),
                dynamic_shapes=dynamic_shapes,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    return _fold_constants(_clean_model(program.model_proto))


def _clean_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove the source paths that the exporter records, and replace CastLike, which some runtimes do not support."""
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        proto.ClearField("metadata_props")
    for node in graph.node:
        if node.op_type == "CastLike" and node.input[1] in types:
            node.op_type = "Cast"
            node.attribute.append(onnx.helper.make_attribute("to", types[node.input.pop()]))
    return model


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Precompute all that is independent of the input. At the basic level, ONNX Runtime emits only standard ONNX."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "folded.onnx"))
        open_session(model, options)
        return wrap_graph(onnx.load(options.optimized_model_filepath).graph)


def wrap_graph(graph: onnx.GraphProto) -> onnx.ModelProto:
    """Return `graph` as a model, with the opset and IR version that all traced components have."""
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
