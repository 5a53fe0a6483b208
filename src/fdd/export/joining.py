"""Joining the restorer and a task model into one graph, with that model's input name, outputs and metadata."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto
from onnx.helper import make_node

from fdd.errors import ModelError, SettingError
from fdd.export.tracing import OPSET, Size


def read_model(path: Path) -> ModelProto:
    """Load a model with one RGB image input, converting it to the restorer's opset if its own is older."""
    try:
        model = onnx.load(path)
        if _get_opset(model) < OPSET:
            metadata = {entry.key: entry.value for entry in model.metadata_props}
            model = onnx.version_converter.convert_version(model, OPSET)
            onnx.helper.set_model_props(model, metadata)
    except (DecodeError, RuntimeError, StopIteration, onnx.checker.ValidationError) as error:
        raise ModelError(f"{path} is not an ONNX model that can be read at opset {OPSET} ({error})") from error
    inputs = _get_inputs(model)
    shape = _get_shape(inputs[0]) if len(inputs) == 1 else []
    if (
        len(shape) != 4
        or shape[1] not in (0, 3)
        or _get_element_type(inputs[0]) not in (TensorProto.FLOAT, TensorProto.FLOAT16)
    ):
        raise ModelError(f"{path} must take one float input of images, shaped (batch, 3, height, width)")
    if shape[0] > 1:
        raise ModelError(f"{path} requires a batch size of exactly {shape[0]}; export it with batch size 1 or dynamic")
    return model


def resolve_input_size(model: ModelProto, requested_size: Size) -> Size:
    """Return the input (height, width) of `model` if it is static, and otherwise `requested_size`."""
    height, width = _get_shape(_get_inputs(model)[0])[2:]
    if requested_size is None:
        if bool(height) != bool(width):
            raise SettingError("only one of the model's input height and width is static; set both with --size")
    elif height not in (0, requested_size[0]) or width not in (0, requested_size[1]):
        raise SettingError(f"the model takes {width or 'any'}x{height or 'any'}; omit --size, or pass that size")
    return (height, width) if height and width else requested_size


def join_graphs(restorer: ModelProto, model: ModelProto, mean: Sequence[float], std: Sequence[float]) -> ModelProto:
    """Return a model that runs `restorer`, normalizes its output by `mean` and `std`, and then runs `model`."""
    version = _get_opset(model)
    converted = restorer if version == OPSET else onnx.version_converter.convert_version(restorer, version)
    restorer_graph = onnx.compose.add_prefix_graph(converted.graph, "fdd/")
    joined = ModelProto()
    joined.CopyFrom(model)
    joined.ir_version = max(model.ir_version, restorer.ir_version)
    graph = joined.graph
    (images,) = _get_inputs(joined)
    _rename_input(graph, images.name, "fdd/result")
    nodes = [
        make_node("Cast", [images.name], [restorer_graph.input[0].name], to=TensorProto.FLOAT),
        *restorer_graph.node,
        make_node("Sub", [restorer_graph.output[0].name, "fdd/mean"], ["fdd/centered"]),
        make_node("Div", ["fdd/centered", "fdd/std"], ["fdd/normalized"]),
        make_node("Cast", ["fdd/normalized"], ["fdd/result"], to=_get_element_type(images)),
        *map(copy.deepcopy, graph.node),
    ]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(restorer_graph.initializer)
    for name, values in (("fdd/mean", mean), ("fdd/std", std)):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.float32)[:, None, None], name))
    if all(_get_shape(restorer_graph.input[0])):
        images.type.tensor_type.shape.CopyFrom(restorer_graph.input[0].type.tensor_type.shape)
    return joined


def add_damage_output(joined: ModelProto) -> None:
    """Append the gate's (B,) score to the outputs of a graph from `join_graphs`, as "damage"."""
    if any("damage" in node.output for node in joined.graph.node):
        raise ModelError("the model already has a value named 'damage'; rename it, or omit --output-damage")
    joined.graph.node.append(make_node("Identity", ["fdd/damage"], ["damage"]))
    joined.graph.output.append(onnx.helper.make_tensor_value_info("damage", TensorProto.FLOAT, [None]))


def _rename_input(graph: onnx.GraphProto, old_name: str, new_name: str) -> None:
    for node in graph.node:
        node.input[:] = [new_name if name == old_name else name for name in node.input]
        for attribute in node.attribute:
            _rename_input(attribute.g, old_name, new_name)


def _get_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """Return the graph's inputs, without the initializers that old exporters list among them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def _get_shape(value: ValueInfoProto) -> list[int]:
    """Return the shape of `value`, with 0 for a dynamic dimension."""
    return [max(dimension.dim_value, 0) for dimension in value.type.tensor_type.shape.dim]


def _get_element_type(value: ValueInfoProto) -> int:
    return value.type.tensor_type.elem_type


def _get_opset(model: ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
