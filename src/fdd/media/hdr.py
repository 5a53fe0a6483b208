"""HDR images and video: preserving their absolute luminance, and passing their metadata to the re-encoded stream."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fdd.media.image import Array

HDR_TRANSFERS = (16, 18)  # the H.273 codes of PQ and HLG
TONE_BIN_COUNT = 64
START_CODE = b"\0\0\0\1"
HEVC_SEI, HEVC_DOLBY_VISION = 39, 62  # NAL unit types
HDR10_PLUS_PREFIX = b"\xb5\x00\x3c\x00\x01\x04"  # of SMPTE ST 2094-40 data


class DynamicMetadata(NamedTuple):
    """The NAL units to insert before (HDR10+) and after (Dolby Vision) a re-encoded frame."""

    prefix: bytes = b""
    suffix: bytes = b""


def match_tone(original: Array, restored: Array, white_level: float) -> Array:
    """Map each level of the (H, W, C) `restored` to the mean of `original` at the same pixels.

    To a network trained on SDR, HDR appears dark and low in contrast. This reverts only a change of the tone curve.

    >>> gradient = np.linspace(0, 0.5, 4096, dtype=np.float32).reshape(64, 64, 1)
    >>> bool(np.abs(match_tone(gradient, 2 * gradient, 1) - gradient).max() < 0.005)
    True
    """
    stride = max(1, len(original) // 256)
    result = restored.astype(np.float32)
    for channel in range(min(3, original.shape[2])):
        original_samples = original[::stride, ::stride, channel].ravel()
        restored_samples = result[::stride, ::stride, channel].ravel()
        bins = (restored_samples * (TONE_BIN_COUNT / white_level)).astype(int)
        counts = np.bincount(bins)
        original_means = np.bincount(bins, original_samples)[counts > 0] / counts[counts > 0]
        restored_means = np.bincount(bins, restored_samples)[counts > 0] / counts[counts > 0]
        result[..., channel] += np.interp(result[..., channel], restored_means, original_means - restored_means)
    result = result.clip(0, white_level)
    return result if restored.dtype.kind == "f" else result.round().astype(restored.dtype)


def format_static_metadata(frame: Any, encoder_name: str) -> list[str]:
    """Return the mastering display and content light level of a decoded `frame`, as x264 or x265 parameters."""
    is_x265 = encoder_name == "libx265"
    parameters = []
    if (display := frame.side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
        rationals = struct.unpack_from("20i", bytes(display))
        *chromaticities, min_luminance, max_luminance = (
            numerator / (denominator or 1)
            for numerator, denominator in zip(rationals[::2], rationals[1::2], strict=True)
        )
        red, green, blue, white = (
            f"({round(5e4 * x)},{round(5e4 * y)})"
            for x, y in zip(chromaticities[::2], chromaticities[1::2], strict=True)
        )
        luminance = f"({round(1e4 * max_luminance)},{round(1e4 * min_luminance)})"
        key = "master-display" if is_x265 else "mastering-display"
        parameters.append(f"{key}=G{green}B{blue}R{red}WP{white}L{luminance}")
    if (light_level := frame.side_data.get("CONTENT_LIGHT_LEVEL")) is not None:
        max_content_level, max_average_level = struct.unpack_from("2I", bytes(light_level))
        key = "max-cll" if is_x265 else "cll"
        parameters.append(f"{key}={max_content_level},{max_average_level}")
    return parameters


def extract_dynamic_metadata(packet: bytes, is_annex_b: bool) -> DynamicMetadata:
    """Return the HDR10+ and Dolby Vision NAL units of an HEVC `packet`, with start codes."""
    payloads: Iterable[bytes]
    if is_annex_b:
        payloads = (payload.rstrip(b"\0") for payload in packet.split(START_CODE[1:]))
    else:
        payloads = _split_length_prefixed_units(packet)
    units = [(payload[0] >> 1, START_CODE + payload) for payload in payloads if payload]
    return DynamicMetadata(
        prefix=b"".join(unit for unit_type, unit in units if unit_type == HEVC_SEI and HDR10_PLUS_PREFIX in unit[:20]),
        suffix=b"".join(unit for unit_type, unit in units if unit_type == HEVC_DOLBY_VISION),
    )


def _split_length_prefixed_units(packet: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(packet):
        start = end + 4
        end = start + int.from_bytes(packet[end:start])
        yield packet[start:end]
