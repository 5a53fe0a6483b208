"""Int8 quantization of an expert's U-Net, which dominates the run time. Tone, kernels and image stay in float32."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnxruntime import quantization
from torch import Tensor

from fdd.errors import ModelError
from fdd.export.tracing import get_quantizable_weights, wrap_graph


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, step: onnx.ModelProto, calls: Iterable[Sequence[Tensor]]) -> None:
        names = [value.name for value in step.graph.input]
        self.feeds = ({name: tensor.numpy() for name, tensor in zip(names, call, strict=False)} for call in calls)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def quantize_step(step: onnx.ModelProto, calls: Iterable[Sequence[Tensor]]) -> onnx.ModelProto:
    """Return `step`, from `trace_step`, in int8. Activation ranges come from the (image, strength) pairs `calls`."""
    node_names = find_quantizable_nodes(step)
    if not node_names:  # ONNX Runtime would interpret an empty list as every node
        raise ModelError("the traced expert has no convolution that can be quantized; export it without --int8")
    logging.disable(logging.WARNING)  # the quantizer logs warnings to the root logger
    try:
        with TemporaryDirectory() as directory:
            quantization.quantize_static(
                step,
                Path(directory, "int8.onnx"),
                _CalibrationReader(step, calls),
                per_channel=True,
                reduce_range=True,  # without VNNI, products of full-range weights saturate
                nodes_to_quantize=node_names,
                op_types_to_quantize=["Conv", "ConvTranspose", "Add", "Relu"],
                activation_type=quantization.QuantType.QUInt8,  # with signed ones, ONNX Runtime stays in float
                extra_options={"CalibMovingAverage": True},
            )
            return wrap_graph(onnx.load(Path(directory, "int8.onnx")).graph)
    finally:
        logging.disable(logging.NOTSET)


def find_quantizable_nodes(step: onnx.ModelProto) -> list[str]:
    """Return the names of the convolutions that `trace_step` marked, and of the Add and Relu nodes between them."""
    weight_names = get_quantizable_weights(step)
    node_names: list[str] = []
    quantized_values: set[str] = set()
    for node in step.graph.node:
        is_layer = node.op_type in ("Conv", "ConvTranspose") and node.input[1] in weight_names
        if is_layer or (node.op_type in ("Add", "Relu") and quantized_values.issuperset(node.input)):
            node_names.append(node.name)
            quantized_values.update(node.output)
    return node_names
