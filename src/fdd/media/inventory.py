"""Loss detection: each output is decoded again, and must have every feature that its input has."""

from collections.abc import Iterable, Sequence
from typing import Any

from PIL import ExifTags

from fdd.errors import MediaError
from fdd.media import hdr
from fdd.media.encoder import FIRST_FIELDS, get_bit_depth, has_alpha
from fdd.media.image import DecodedImage
from fdd.media.lossless import INTERMEDIATE_CODECS, is_lossless
from fdd.media.orientation import IDENTITY_ORIENTATION, parse_orientation
from fdd.media.tiff import GEOREFERENCING_TAGS, parse_exif_tags

BIT_DEPTH_FEATURE = "more than 8 bits per sample"
TEXT_FEATURE = "text metadata"
IPTC_FEATURE = "IPTC or Photoshop data"
TRAILER_FEATURE = "an embedded gain map, preview or clip"
# Only their own format can store these, so a request for another format implies their loss.
FORMAT_SPECIFIC_FEATURES = (TEXT_FEATURE, IPTC_FEATURE, TRAILER_FEATURE)
# Subfile type, resolution, software and page number, which every TIFF writer adds.
IGNORED_TAGS = {254, 255, 282, 283, 296, 297, 305}
DEFAULT_CICP_VALUES = ((), (1, 1), (1, 13), (2, 2), (2, 13))  # H.273 primaries and transfer: sRGB, or unspecified
SIDE_DATA_FEATURES = {
    "A53_CC": "closed captions",
    "CONTENT_LIGHT_LEVEL": "the HDR light level",
    "DISPLAYMATRIX": "the rotation or flip",
    "DOVI_RPU_BUFFER": "Dolby Vision",
    "DYNAMIC_HDR_PLUS": "HDR10+",
    "DYNAMIC_HDR_VIVID": "HDR Vivid",
    "ICC_PROFILE": "the color profile",
    "MASTERING_DISPLAY_METADATA": "the HDR mastering display",
    "SPHERICAL": "the 360 degree projection",
    "STEREO3D": "the stereo layout",
}


def list_image_features(frames: Sequence[DecodedImage]) -> set[str]:
    """Return the names of the features that decoded `frames` have in addition to 8-bit colors."""
    return {name for frame in frames for name, is_present in _detect_frame_features(frame).items() if is_present}


def list_video_features(reader: Any, stream: Any, first_frame: Any) -> set[str]:
    """Return the names of the features that a video `stream` has in addition to 8-bit colors."""
    context = stream.codec_context
    first_field = FIRST_FIELDS.get(context.field_order, "unspecified field")
    features = {name: first_frame.side_data.get(key) is not None for key, name in SIDE_DATA_FEATURES.items()}
    features |= {
        BIT_DEPTH_FEATURE: get_bit_depth(first_frame.format) > 8,
        "more than 10 bits per sample": get_bit_depth(first_frame.format) > 10,
        "transparency": has_alpha(first_frame.format),
        "lossless coding": is_lossless(stream, first_frame),
        f"the intermediate codec {context.name}": context.name in INTERMEDIATE_CODECS,
        f"the field order ({first_field} first)": first_frame.interlaced_frame,
        "the HDR transfer curve": first_frame.color_trc in hdr.HDR_TRANSFERS,
        "the Dolby Vision profile": "dovi_conf" in context.coded_side_data,
        "the crop": "frame_cropping" in context.coded_side_data,
        "a second view": stream.disposition & type(stream.disposition).multilayer,
        "chapters": reader.chapters(),
    }
    return {name for name, is_present in features.items() if is_present}


def validate_no_losses(losses: Iterable[str], output_format: str, hint: str = "") -> None:
    """Raise `MediaError` if there are any `losses`. `hint` is appended to the message."""
    if names := ", ".join(sorted(losses)):
        raise MediaError(f"writing {output_format} would lose: {names}; pass --allow-loss to accept that{hint}")


def _detect_frame_features(frame: DecodedImage) -> dict[str, object]:
    """Return, by feature name, a value that is true if `frame` has the feature."""
    info = frame.info
    tiff_tags = info.get("tiff_tags", {}).keys()
    exif = {tag: value for tag, value in parse_exif_tags(info.get("exif")).items() if tag not in IGNORED_TAGS}
    orientation = parse_orientation(exif.pop(ExifTags.Base.Orientation, None))
    return {
        BIT_DEPTH_FEATURE: info.get("bit_depth", 8) > 8,
        "signed samples": info.get("is_signed"),
        "extra bands": "extra_bands" in info,
        "the color profile": info.get("icc_profile"),
        "HDR or wide-gamut color tags": info.get("cicp", ()) not in DEFAULT_CICP_VALUES,
        "the orientation": orientation != IDENTITY_ORIENTATION,
        "EXIF": exif,
        "XMP": info.get("xmp"),
        "georeferencing": GEOREFERENCING_TAGS & tiff_tags,
        "auxiliary images": info.get("has_auxiliary_images"),
        TEXT_FEATURE: info.get("has_text") or info.get("comment"),
        IPTC_FEATURE: info.get("photoshop") or {ExifTags.Base.IPTCNAA, ExifTags.Base.ImageResources} & tiff_tags,
        TRAILER_FEATURE: info.get("has_trailer"),
    }
