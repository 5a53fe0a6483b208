"""Detecting lossless video. For H.264, HEVC and VP9 it is a mode of the stream, not a property of the codec."""

import re
from typing import Any

LOSSLESS_CODECS = ("jpeg2000", "jpegls", "dirac")  # lossy too, but used for masters
INTERMEDIATE_CODECS = ("prores", "dnxhd", "cfhd", "apv")
# A picture parameter set, after a start code or in an hvcC array.
HEVC_PPS = re.compile(rb"(?:\x00\x00\x01|[\x22\xa2]\x00[\x01-\x3f]\x00.)\x44\x01(.+)", re.DOTALL)


def is_lossless(stream: Any, first_frame: Any) -> bool:
    """Return whether a video `stream` is coded without loss. `first_frame` must carry its encoding parameters."""
    context = stream.codec_context
    if context.name in ("h264", "vp9"):
        parameters = first_frame.side_data.get("VIDEO_ENC_PARAMS")
        return parameters is not None and parameters.qp == 0
    if context.name == "hevc":
        parameter_set = HEVC_PPS.search(context.extradata or b"")
        return parameter_set is not None and _has_transquant_bypass(parameter_set[1])
    return context.name in LOSSLESS_CODECS or (context.codec.lossless and not context.codec.lossy)


def _has_transquant_bypass(parameter_set: bytes) -> bool:
    """Read transquant_bypass_enabled_flag (H.265, section 7.3.2.3.1)."""
    bits = "".join(f"{byte:08b}" for byte in parameter_set[:32].replace(b"\0\0\3", b"\0\0"))

    def skip_golomb_codes(position: int, count: int) -> int:
        for _ in range(count):
            position = 2 * bits.index("1", position) - position + 1
        return position

    position = skip_golomb_codes(0, 2) + 7  # the two IDs, and the slice header flags
    position = skip_golomb_codes(position, 3) + 2  # the reference counts, init_qp, and two flags
    position = skip_golomb_codes(position + 1, int(bits[position]) + 2) + 3  # the QP deltas, and three flags
    return bits[position] == "1"
