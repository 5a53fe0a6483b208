"""TIFF pages with all their tags and bands.

Pillow cannot write 16-bit color, or EXIF with deflate, and tifffile does not write the EXIF and GPS directories.
"""

import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image, TiffTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from fdd.errors import MediaError
from fdd.media.bit_depth import find_peak
from fdd.media.image import Array, DecodedImage, ImageInfo
from fdd.media.orientation import parse_orientation, undo_exif_orientation

Tag = ExifTags.Base
# The tags that describe the sample layout, which the encoder regenerates. 347 and 512-532 are for JPEG compression.
LAYOUT_TAGS = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 280, 281, 284, 288, 289, 292, 293, 317, 320}
LAYOUT_TAGS |= {*range(322, 326), 330, 332, 333, 334, 336, *range(338, 342), 347, *range(512, 533)}
GEOREFERENCING_TAGS = {33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113, 50844}
NO_DATA_TAG = 42113
IMAGE_DEPTH_TAG = 32997
METAMORPH_PLANES_TAG = 33629
WHITE_LEVELS = [2**bit_depth - 1 for bit_depth in range(9, 17)]
EXIF_TAGS = {*range(254, 320), Tag.Copyright, *ExifTags.IFD}  # those that other formats can store too
MIN_IS_WHITE, MIN_IS_BLACK, RGB, PALETTE = range(4)
SIGNED_SAMPLE_FORMAT = 2
UNSPECIFIED_SAMPLE, ALPHA_SAMPLE = 0, 2  # values of ExtraSamples
STRIP_BYTES = 2**18


class _Latin1Text(str):
    """Pillow reads a tag's text as Latin-1, but would write non-ASCII characters as question marks."""

    def encode(self, encoding: str = "", errors: str = "") -> bytes:
        return super().encode("latin-1", "replace")


def decode_page(page: Any, read_samples: Callable[[], Array]) -> DecodedImage:
    """Decode the page that Pillow has open. `read_samples` is used where Pillow would drop bits or bands."""
    directory = page.tag_v2
    tags = _extract_descriptive_tags(page.getexif())
    info = ImageInfo(
        bit_depth=directory.get(Tag.BitsPerSample, (1,))[0],
        tiff_tags=tags,
        tiff_tag_types=dict(directory.tagtype),
        has_auxiliary_images=Tag.SubIFDs in directory,
        is_signed=SIGNED_SAMPLE_FORMAT in directory.get(Tag.SampleFormat, ()),
    )
    band_count = len(page.getbands())
    has_extra_bands = directory.get(Tag.SamplesPerPixel, 1) > band_count
    if has_extra_bands or (info["bit_depth"] == 16 and page.mode in ("RGB", "RGBA")):
        if page.mode not in ("L", "RGB", "RGBA"):
            raise ValueError(f"mode {page.mode} with extra bands is not supported")
        pixels, extra_bands = np.split(read_samples(), [band_count], 2)
        image = DecodedImage(pixels, cast(ImageInfo, dict(page.info)))
        if has_extra_bands:
            info["extra_bands"] = extra_bands
    else:
        page.load()
        # Pillow applies the orientation as it loads a TIFF. Undo that, for the readers that do not.
        image = DecodedImage.from_pillow(undo_exif_orientation(page, parse_orientation(tags.get(Tag.Orientation))))

    if image.pixels.dtype == np.uint16:
        image = replace(image, fixed_white_level=_read_white_level(directory, image.pixels))
    if directory.get(Tag.PhotometricInterpretation) == MIN_IS_WHITE and image.pixels.shape[2] == 1:
        info["min_is_white"] = True
        if image.pixels.dtype == np.uint16:  # Pillow inverts only 8-bit samples
            info["is_white_level_estimated"] = image.fixed_white_level is None
            image = replace(image, pixels=image.white_level - image.pixels, fixed_white_level=image.white_level)
    elif match := re.fullmatch(r"(\d+)(\.0*)?", str(tags.get(NO_DATA_TAG)).strip(" \0")):
        no_data_value = int(match[1])
        if no_data_value <= np.iinfo(image.pixels.dtype).max:
            info["no_data_value"] = no_data_value

    exif = Image.Exif()
    exif.update({tag: value for tag, value in tags.items() if tag in EXIF_TAGS})
    # These keys are always set, because Pillow's `info` retains the entries of the previous page.
    info["icc_profile"] = directory.get(Tag.InterColorProfile) if "icc_profile" in image.info else None
    info["xmp"] = directory.get(Tag.XMLPacket)
    info["exif"] = exif.tobytes() if exif else None
    return replace(image, info=image.info | info)


def count_contiguous_frames(image: Any) -> int:
    """Return the frame count of an ImageJ stack that has a single directory, and 1 for any other TIFF.

    Raises `MediaError` for other layouts in which the directories do not list every frame.
    """
    tags = image.tag_v2
    description = str(tags.get(Tag.ImageDescription, ""))
    imagej_count = re.match(r"(?s)ImageJ=.*?\nimages=(\d+)", description)
    frame_count = int(imagej_count[1]) if imagej_count else 1
    is_contiguous = (
        tags.get(Tag.Compression, 1) == tags.get(Tag.PlanarConfiguration, 1) == 1 and Tag.StripOffsets in tags
    )
    is_contiguous &= tags.get(Tag.BitsPerSample, (1,))[0] in (8, 16) and image.mode in ("L", "I;16", "I;16B", "RGB")
    is_contiguous &= tags.get(Tag.PhotometricInterpretation) in (MIN_IS_BLACK, RGB)
    if image.n_frames == 1 < frame_count and is_contiguous:
        return frame_count
    plane_count = max(frame_count, tags.get(IMAGE_DEPTH_TAG, 1), np.size(tags.get(METAMORPH_PLANES_TAG, 0)))
    if plane_count > image.n_frames or re.search(r'"truncated":\s*true', description):
        raise MediaError(
            f"the TIFF stack has more frames than its {image.n_frames} directories list; save it as a multi-page TIFF"
        )
    return 1


def decode_contiguous_frames(page: Any, content: bytes, frame_count: int) -> Iterator[DecodedImage]:
    """Yield the `frame_count` frames of an ImageJ stack, which are stored consecutively from the first strip."""
    tags = page.tag_v2
    shape = frame_count, tags[Tag.ImageLength], tags[Tag.ImageWidth], tags.get(Tag.SamplesPerPixel, 1)
    dtype = np.dtype(f"{'<' if content.startswith(b'II') else '>'}u{tags[Tag.BitsPerSample][0] // 8}")
    frames = np.frombuffer(content, dtype, math.prod(shape), tags[Tag.StripOffsets][0]).reshape(shape)
    frames = frames.astype(dtype.newbyteorder("="))
    first_frame = decode_page(page, lambda: frames[0])
    yield first_frame
    for pixels in frames[1:]:
        yield replace(first_frame, pixels=pixels, info=first_frame.info | {"tiff_tags": {}})


def encode_pages(pages: Sequence[DecodedImage]) -> bytes:
    """Return a deflate-compressed, little-endian TIFF file."""
    content = bytearray(b"II*\0\0\0\0\0")
    link_offset = 4  # of the field that holds the next directory's offset
    for page in pages:
        directory, strips = _encode_page(page)
        start = len(content)
        content[link_offset : link_offset + 4] = struct.pack("<I", start)
        content += directory.tobytes(start) + b"".join(strips)
        content += bytes(len(content) % 2)
        link_offset = start + 2 + 12 * len(directory)
    return bytes(content)


def parse_exif_tags(content: bytes | None) -> dict[int, Any]:
    """Return the descriptive tags of an EXIF block, with its subdirectories as dictionaries."""
    exif = Image.Exif()
    try:
        exif.load(content or b"")
        return _extract_descriptive_tags(exif)
    except (SyntaxError, KeyError, struct.error):
        return {}  # malformed EXIF is common, and the image is still valid


def _read_white_level(tags: Mapping[int, Any], samples: Array) -> int | None:
    """Return the declared maximum of uint16 `samples`. Some writers store the observed maximum in these tags."""
    bit_depth = tags[Tag.BitsPerSample][0]
    if bit_depth < 16:
        return 2**bit_depth - 1
    for tag in (Tag.MaxSampleValue, Tag.SMaxSampleValue, Tag.WhiteLevel):
        white_level = np.max(tags.get(tag, 0))
        if white_level in WHITE_LEVELS and find_peak(samples) <= white_level:
            return int(white_level)
    return None


def _extract_descriptive_tags(exif: Image.Exif) -> dict[int, Any]:
    def expand_subdirectories(tags: Mapping[int, Any]) -> dict[int, Any]:
        values = {tag: _Latin1Text(value) if isinstance(value, str) else value for tag, value in tags.items()}
        return values | {
            tag: expand_subdirectories(exif.get_ifd(tag)) for tag in TiffTags.TAGS_V2_GROUPS if tag in tags
        }

    excluded_tags = {*LAYOUT_TAGS, Tag.InterColorProfile, Tag.XMLPacket}  # the last two have their own keys in `info`
    return expand_subdirectories({tag: value for tag, value in exif.items() if tag not in excluded_tags})


def _encode_page(page: DecodedImage) -> tuple[ImageFileDirectory_v2, list[bytes]]:
    info, samples = page.info, page.pixels
    tags = dict(info["tiff_tags"]) if "tiff_tags" in info else parse_exif_tags(info.get("exif"))
    directory = ImageFileDirectory_v2()
    for tag, tag_type in info.get("tiff_tag_types", {}).items():
        if tag in tags and not isinstance(tags[tag], dict):
            directory.tagtype[tag] = tag_type
    if "tiff_tags" not in info and "dpi" in info:
        tags |= {Tag.XResolution: info["dpi"][0], Tag.YResolution: info["dpi"][1], Tag.ResolutionUnit: 2}
    tags |= {Tag.InterColorProfile: info.get("icc_profile") or None, Tag.XMLPacket: info.get("xmp") or None}
    photometric = RGB if page.color_channel_count == 3 else MIN_IS_BLACK
    if page.palette_image and page.palette_image.mode == "P":
        samples, photometric = np.atleast_3d(np.asarray(page.palette_image)), PALETTE
        palette_values = page.palette_image.getpalette() or []
        palette = np.zeros(768, int)
        palette[: len(palette_values)] = palette_values
        tags[Tag.ColorMap] = tuple((257 * palette.reshape(256, 3).T).ravel().tolist())
    elif info.get("min_is_white"):
        samples, photometric = page.white_level - samples, MIN_IS_WHITE
    if photometric != PALETTE:
        extra_bands = info.get("extra_bands", samples[..., :0])
        extra_sample_types = (ALPHA_SAMPLE,) * page.alpha.shape[2] + (UNSPECIFIED_SAMPLE,) * extra_bands.shape[2]
        tags[Tag.ExtraSamples] = extra_sample_types or None
        samples = np.dstack([samples, extra_bands])
    height, width, band_count = samples.shape
    if samples.dtype == np.uint16 and page.declared_white_level:
        tags[Tag.MaxSampleValue] = (page.declared_white_level,) * band_count
    rows_per_strip = max(1, STRIP_BYTES // samples[0].nbytes)
    differences = np.diff(samples, axis=1, prepend=np.zeros_like(samples[:, :1])).astype(f"<u{samples.itemsize}")
    strips = [
        zlib.compress(differences[top : top + rows_per_strip].tobytes(), 1) for top in range(0, height, rows_per_strip)
    ]
    tags |= {
        Tag.ImageWidth: width,
        Tag.ImageLength: height,
        Tag.BitsPerSample: (8 * samples.itemsize,) * band_count,
        Tag.Compression: 8,  # deflate
        Tag.Predictor: 2,  # horizontal differencing
        Tag.PhotometricInterpretation: photometric,
        Tag.SamplesPerPixel: band_count,
        Tag.RowsPerStrip: rows_per_strip,
        Tag.StripByteCounts: tuple(map(len, strips)),
        Tag.StripOffsets: tuple(np.cumsum([0, *map(len, strips[:-1])]).tolist()),  # from the directory's end
    }
    directory.update({tag: value for tag, value in tags.items() if value is not None})
    return directory, strips
