"""An ONNX Runtime session for a graph with one image input."""

import ast
import logging
import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdd.errors import ModelError, import_optional
from fdd.media.image import Array
from fdd.runtime.digests import compute_content_digest, compute_digest

INPUT_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}
# In the protobuf, the entry that names a file of weights: its key, and then the length of its value.
EXTERNAL_DATA = re.compile(rb"\n\x08location\x12(.)", re.DOTALL)
CUDA_PROVIDER, CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"
FATAL_LOG_LEVEL = 4

logger = logging.getLogger(__name__)


class Graph:
    """A session with one float BCHW input. Called with one image, it returns each output by name.

    `fallback_note` is empty unless a GPU was requested and the session runs on the CPU.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        if not path.is_file():
            raise ModelError(f"{path}: no such file")
        self.path = path
        self.runtime = import_optional("onnxruntime", "evaluate")
        self.session = self._create_session(device)
        self.fallback_note = ""
        if device.type != "cpu" and CUDA_PROVIDER not in self.session.get_providers():
            self.fallback_note = (
                f"{path.name} runs on the CPU, not on {device}: ONNX Runtime has no working {CUDA_PROVIDER}; "
                "install onnxruntime-gpu in place of onnxruntime"
            )
            logger.warning(self.fallback_note)
        inputs = self.session.get_inputs()
        self.outputs = [output.name for output in self.session.get_outputs()]
        shapes = [[size if isinstance(size, int) and size > 0 else None for size in item.shape] for item in inputs]
        if (
            len(inputs) != 1
            or inputs[0].type not in INPUT_TYPES
            or len(shapes[0]) != 4
            or shapes[0][1] not in (3, None)
        ):
            signature = ", ".join(f"{item.type} {item.shape}" for item in inputs)
            raise ModelError(f"{path} takes {signature}; one float input of (B, 3, H, W) is needed")
        self.input = inputs[0]
        self.batch_size = shapes[0][0] or 1
        self.fixed_size = shapes[0][2:]
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: _parse_literal(text) for key, text in metadata.items()}

    def __call__(self, image: Tensor) -> dict[str, Array]:
        batch = image.to("cpu", INPUT_TYPES[self.input.type]).expand(self.batch_size, -1, -1, -1).contiguous()
        options = self.runtime.RunOptions()
        options.log_severity_level = FATAL_LOG_LEVEL  # the exception repeats the logged error
        try:
            outputs = self.session.run(None, {self.input.name: batch.numpy()}, options)
        except Exception as error:  # ONNX Runtime's errors have no narrower common base class
            raise ModelError(self._describe_failure(image, error)) from error
        if self.batch_size > 1:
            outputs = [output[:1] for output in outputs]
        return dict(zip(self.outputs, outputs, strict=True))

    @property
    def stride(self) -> int | None:
        """The largest stride in the metadata, if it has one."""
        values = np.ravel(self.metadata.get("stride", ()))
        return max(1, int(values.max())) if values.size and values.dtype.kind in "iuf" else None

    def resolve_size(self, requested_size: tuple[int, ...]) -> tuple[int, int]:
        """Return `requested_size`, a (height, width), with each dimension that the graph fixes replaced."""
        return self.fixed_size[0] or requested_size[0], self.fixed_size[1] or requested_size[1]

    def compute_fingerprint(self) -> str | None:
        """Hash the file, its external weights files and the runtime. Return None if a weights file is not found."""
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            names = {content[match.end() : match.end() + match[1][0]] for match in EXTERNAL_DATA.finditer(content)}
        files = [self.path, *(self.path.parent / name.decode(errors="replace") for name in sorted(names))]
        if not all(map(Path.is_file, files)):
            return None
        return compute_digest(
            *map(compute_content_digest, files), self.runtime.__version__, self.session.get_providers()
        )

    def _create_session(self, device: torch.device) -> Any:
        options = self.runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Spinning threads would take the cores from the restorer that runs next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers: list[Any] = [CPU_PROVIDER]
        if device.type == "cuda" and CUDA_PROVIDER in self.runtime.get_available_providers():
            default_index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
            providers.insert(0, (CUDA_PROVIDER, {"device_id": default_index if device.index is None else device.index}))
        try:
            session = self.runtime.InferenceSession(self.path, options, providers)
        except Exception as error:  # ONNX Runtime's errors have no narrower common base class
            raise ModelError(f"{self.path} is not an ONNX model that can run here: {error}") from error
        session.disable_fallback()  # otherwise a failed run moves the session to the CPU
        return session

    def _describe_failure(self, image: Tensor, error: Exception) -> str:
        height, width = image.shape[-2:]
        stride = self.stride or 32
        advice = ""
        if not all(self.fixed_size) and (height % stride or width % stride):
            stride_text = str(stride) if self.stride else f"usually {stride}"
            advice = f"; pass a --size whose width and height are multiples of the model's stride ({stride_text})"
        return f"{self.path} fails on a {width}x{height} input{advice}: {' '.join(str(error).split())}"


def _parse_literal(text: str) -> Any:
    """Parse `text` as a Python literal if it is one, because exporters store values as their `str`."""
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
