"""Lossy compression of (B, 3, H, W) in [0, 1]."""

import io
import math
from functools import cache

import numpy as np
import torch
from PIL import Image, JpegImagePlugin
from torch import Tensor
from torch.nn import functional

from fdd.errors import import_optional
from fdd.ops.color import compute_luma
from fdd.ops.layout import convert_uint8_to_batch
from fdd.ops.tiling import reflect_pad_to_multiple
from fdd.training.rng import Rng


def simulate_jpeg(image: Tensor, quality: Tensor) -> Tensor:
    """Simulate baseline JPEG with 4:2:0 chroma subsampling, at libjpeg's (B, 1, 1, 1) `quality` from 1 to 100."""
    height, width = image.shape[-2:]
    pixels = 255 * reflect_pad_to_multiple(image, 16)
    percent = torch.where(quality < 50, 5000 / quality, 200 - 2 * quality)
    steps = (_read_quantization_tables(image.device) * percent / 100).round().clamp(1, 255)
    luma = compute_luma(pixels)
    chroma = torch.cat([(pixels[:, 2:] - luma) / 1.772, (pixels[:, :1] - luma) / 1.402], 1)
    luma = _quantize_dct(luma - 128, steps[:, 0]) + 128
    chroma = _quantize_dct(functional.avg_pool2d(chroma, 2), steps[:, 1])
    chroma = functional.interpolate(chroma, scale_factor=2, mode="bilinear")
    blue, red = chroma.split(1, 1)
    pixels = luma + torch.cat([1.402 * red, -0.344136 * blue - 0.714136 * red, 1.772 * blue], 1)
    return pixels[..., :height, :width].clamp(0, 255) / 255


def apply_video_codec(image: Tensor, quantizer: float, rng: Rng) -> Tensor:
    """Encode and decode on the CPU with H.264 at a `quantizer` up to 51, or VP8 or MPEG-4 at a similar quality."""
    height, width = image.shape[-2:]
    pixels = (255 * reflect_pad_to_multiple(image, 16).clamp(0, 1)).round().byte()
    frames = pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()
    codec = rng.host.choices(("libx264", "mpeg4", "vp8"), (3, 1, 1))[0]
    if codec == "vp8":
        decoded = [_round_trip_webp(frame, quantizer) for frame in frames]
    else:
        decoded = _round_trip_video(frames, codec, quantizer)
    return convert_uint8_to_batch(np.stack(decoded)[:, :height, :width], image.device)


def _round_trip_webp(frame: np.ndarray, quantizer: float) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "WEBP", quality=min(100, max(0, 3.8 * (42 - quantizer))), method=0)
    return np.asarray(Image.open(file))


def _round_trip_video(frames: np.ndarray, codec: str, quantizer: float) -> list[np.ndarray]:
    av = import_optional("av", "train")
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = frames.shape[1:3]
    encoder.pix_fmt = "yuv420p"
    encoder.framerate = 25
    encoder.thread_count = 1
    step = str(min(31, max(2, round(2 ** ((quantizer - 12) / 6)))))
    is_h264 = codec == "libx264"
    encoder.options = {"qp": str(round(quantizer)), "preset": "veryfast"} if is_h264 else {"qmin": step, "qmax": step}
    video_frames = [av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames]
    packets = [packet for frame in (*video_frames, None) for packet in encoder.encode(frame)]
    decoder = av.CodecContext.create("h264" if is_h264 else codec, "r")
    decoder.thread_count = 1
    return [frame.to_ndarray(format="rgb24") for packet in (*packets, None) for frame in decoder.decode(packet)]


def _quantize_dct(channels: Tensor, steps: Tensor) -> Tensor:
    index = torch.arange(8.0, device=channels.device)
    basis = torch.cos(math.pi / 8 * index[:, None] * (index + 0.5)) / torch.where(index == 0, 8**0.5, 2)[:, None]
    transform = torch.kron(basis, basis)
    blocks = channels.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4).flatten(4)
    steps = steps.flatten(1)[:, None, None, None]
    blocks = ((blocks @ transform.T / steps).round() * steps) @ transform
    return blocks.unflatten(4, (8, 8)).transpose(3, 4).reshape(channels.shape)


@cache
def _read_quantization_tables(device: torch.device) -> Tensor:
    """Return the standard (2, 8, 8) quantization tables, which libjpeg writes unscaled at quality 50."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", quality=50)
    file.seek(0)
    tables = JpegImagePlugin.JpegImageFile(file).quantization
    return torch.tensor([tables[0], tables[1]], device=device).view(2, 8, 8)
