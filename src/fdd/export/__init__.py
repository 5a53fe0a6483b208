"""The default method as an ONNX graph: tracing, quantization, assembly, and joining to a task model."""
