"""Detecting images and videos in unsupported formats, so that they are reported rather than copied as data."""

import re
from pathlib import Path

from fdd.errors import MediaError

CAMERA_RAW_SUFFIXES = (
    "3fr arw cr2 cr3 crw dcr dng erf iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f"
)
UNSUPPORTED_IMAGE_SUFFIXES = (
    "dcm dds dpx exr fits hdr heic heif hif icns j2c j2k jpx jxl jxr pam pbm pcx pfm psd qoi ras sgi tga wdp"
)
UNSUPPORTED_VIDEO_SUFFIXES = "3g2 3gp dv ivf mjpeg mjpg mxf ogv y4m"
UNSUPPORTED_SUFFIXES = frozenset(
    f".{name}" for name in f"{CAMERA_RAW_SUFFIXES} {UNSUPPORTED_IMAGE_SUFFIXES} {UNSUPPORTED_VIDEO_SUFFIXES}".split()
)
DATA_SUFFIXES = (".ovr", ".msk", ".mka", ".m4a")  # GDAL sidecars and audio, which have a media signature
# JPEG, PNG, GIF, TIFF, WebP and AVI, Matroska, and the MP4 family except its audio files.
MEDIA_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....(WEBP|AVI )|\x1aE\xdf\xa3|....ftyp(?!M4[AB] )",
    re.DOTALL,
)


def is_text_with_media_suffix(path: Path) -> bool:
    """Return whether `path` is text with a media suffix: TypeScript, or the header of a hyperspectral cube."""
    if path.suffix.lower() not in (".ts", ".mts", ".hdr"):
        return False
    prefix = _read_prefix(path)
    return not re.search(rb"[\0-\x08]", prefix) and not prefix.startswith(b"#?")


def validate_supported_format(path: Path, by_content: bool) -> None:
    """Raise `MediaError` if a file without a supported suffix is an image or a video.

    `by_content` also checks the file's signature.
    """
    if is_text_with_media_suffix(path):
        return
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise MediaError(f"{path.suffix} files are not supported; convert it to PNG, TIFF or MP4 first")
    if by_content and MEDIA_SIGNATURE.match(_read_prefix(path)) and path.suffix.lower() not in DATA_SUFFIXES:
        raise MediaError("the file is an image or a video with an unsupported suffix; rename or convert it")


def _read_prefix(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)
