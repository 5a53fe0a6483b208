"""A decoded image with its bit depth, channels and metadata, so that restoration changes only its colors."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypedDict, cast

import numpy as np
from PIL import Image, ImageCms

from fdd.errors import ImageError
from fdd.media.bit_depth import estimate_bit_depth, resolve_bit_depth

Array = np.ndarray[Any, Any]

GRAYSCALE_MODES = ("1", "L", "LA", "La")
UNBOUNDED_RANGE_MESSAGE = "float and 32-bit integer samples have no fixed range; convert the image to 8 or 16 bits"


class ImageInfo(TypedDict, total=False):
    """The metadata of one frame. Any other key of Pillow's `Image.info` passes through, and is never read.

    Pillow adds each PNG text chunk under its keyword, so a new key here must not be a likely keyword, such as "tags".
    """

    # Set by `decode_image` for every frame.
    format: str  # Pillow's name for the file format
    bit_depth: int  # of the stored samples

    # Set by Pillow.
    icc_profile: bytes | None
    exif: bytes | None
    xmp: bytes | None
    comment: bytes | str
    dpi: tuple[float, float]
    photoshop: dict[int, Any]  # a JPEG's image resource blocks, which hold IPTC data
    duration: float  # of an animation's frame, in milliseconds
    loop: int  # an animation's repeat count
    default_image: bool  # whether an APNG's first image is excluded from its animation

    # Set by the decoders of particular formats.
    cicp: tuple[int, ...]  # AVIF and PNG: the H.273 color primaries and transfer characteristics, or empty
    has_text: bool  # PNG: a tEXt or zTXt chunk
    has_trailer: bool  # JPEG: data after the end marker
    has_auxiliary_images: bool  # AVIF and TIFF: gain maps, depth maps or subdirectories
    tiff_tags: dict[int, Any]  # those that do not describe the sample layout
    tiff_tag_types: dict[int, int]  # the field type of each tag
    extra_bands: Array  # TIFF: the (H, W, N) samples after color and alpha
    no_data_value: int  # GeoTIFF: the sample value of invalid pixels
    is_signed: bool  # TIFF: whether the stored samples are signed
    min_is_white: bool  # TIFF: whether the stored samples are the inverse of `pixels`

    # Set by `DecodedImage`, and omitted by its `to_pillow`.
    is_white_level_estimated: bool  # whether `fixed_white_level` is an estimate


@dataclass(frozen=True)
class DecodedImage:
    """(H, W, C) pixels as stored, with no EXIF orientation applied. C is 1 or 3, plus one for alpha."""

    pixels: Array
    info: ImageInfo = field(default_factory=lambda: ImageInfo())
    fixed_white_level: int | None = None
    palette_image: Image.Image | None = None  # the indexed image that `pixels` came from, while they are unchanged

    @classmethod
    def from_pillow(cls, image: Image.Image) -> Self:
        """Convert palettes, CMYK and other color spaces to RGB, and a transparent color to alpha."""
        info = cast(ImageInfo, {key: value for key, value in image.info.items() if key != "transparency"})
        if is_unbounded(image):
            raise ImageError(UNBOUNDED_RANGE_MESSAGE)
        if image.mode.startswith("I"):
            return cls(np.atleast_3d(np.asarray(image).astype(np.uint16)), info)
        if image.mode in ("CMYK", "LAB") and (profile := info.pop("icc_profile", None)):
            image = _convert_to_srgb(image, profile)
        mode = "L" if image.mode in GRAYSCALE_MODES else "RGB"
        if image.has_transparency_data:
            mode += "A"
        pixels = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
        return cls(pixels, info, palette_image=image.copy() if image.mode in ("1", "P") else None)

    @property
    def color_channel_count(self) -> int:
        """The number of channels other than alpha: 1 or 3."""
        return 1 if self.pixels.shape[2] < 3 else 3

    @property
    def alpha(self) -> Array:
        """The (H, W, 1) alpha channel, or an (H, W, 0) array if there is none."""
        return self.pixels[..., self.color_channel_count :]

    @cached_property
    def white_level(self) -> int:
        """The sample value of full brightness. For uint16 it is estimated, unless `fixed_white_level` is set.

        >>> DecodedImage(np.array([[[7], [3000]]], np.uint16)).white_level
        4095
        """
        if self.fixed_white_level:
            return self.fixed_white_level
        if self.pixels.dtype == np.uint16:
            return 2 ** estimate_bit_depth(self.get_visible_colors()) - 1
        return 255 if self.pixels.dtype == np.uint8 else 1

    @property
    def declared_white_level(self) -> int | None:
        """The white level that the file or the user declared, or None if there is only an estimate."""
        return None if self.info.get("is_white_level_estimated") else self.fixed_white_level

    def with_white_level(self, white_level: int, is_estimated: bool) -> Self:
        """Return this uint16 image with its white level fixed at `white_level`."""
        pixels = self.pixels
        if self.info.get("min_is_white"):  # the samples were inverted about the previous level, modulo 65536
            pixels = pixels + np.uint16((white_level - self.white_level) % 65536)
        info = self.info | {"is_white_level_estimated": is_estimated}
        return replace(self, pixels=pixels, info=info, fixed_white_level=white_level)

    @cached_property
    def invalid_mask(self) -> Array | None:
        """The (H, W) mask of pixels that are fully transparent or hold the no-data value, or None if there are none."""
        if self.alpha.size:
            mask = self.alpha[..., 0] == 0
        elif "no_data_value" in self.info:
            mask = (self.pixels == self.info["no_data_value"]).all(2)
        else:
            return None
        return mask if mask.any() else None

    def get_visible_colors(self) -> Array:
        """Return the (H, W, 1 or 3) color channels, with invalid pixels filled by reflecting the valid ones."""
        colors = self.pixels[..., : self.color_channel_count]
        if self.invalid_mask is None:
            return colors
        valid_mask = ~self.invalid_mask
        valid_row_mask = np.asarray(valid_mask.any(1))
        filled = np.zeros_like(colors)
        for row in np.flatnonzero(valid_row_mask):
            filled[row] = colors[row, _compute_fill_indices(valid_mask[row])]
        return filled[_compute_fill_indices(valid_row_mask)] if valid_row_mask.any() else filled

    def to_rgb8(self) -> Array:
        """Return the colors as uint8 (H, W, 3)."""
        return self.to_uint8().pixels[..., : self.color_channel_count].repeat(3 // self.color_channel_count, 2)

    def with_colors(self, colors: Array) -> Self:
        """Return this image with new (H, W, 1 or 3) `colors`. Alpha, invalid pixels and hot pixels are preserved."""
        info = self.info
        if self.pixels.dtype == np.uint16:
            original = self.pixels[..., : self.color_channel_count]
            colors = np.where(original > self.white_level, original, colors)
            info = info | {"is_white_level_estimated": not self.declared_white_level}
        if (no_data_value := info.get("no_data_value")) is not None:  # a valid pixel must not become invalid
            colors = np.where(colors == no_data_value, abs(no_data_value - 1), colors)
        pixels = colors.astype(self.pixels.dtype, copy=False)
        if self.alpha.size:
            pixels = np.dstack([pixels, self.alpha])
        if self.invalid_mask is not None:
            pixels[self.invalid_mask] = self.pixels[self.invalid_mask]
        return replace(self, pixels=pixels, info=info, fixed_white_level=self.white_level, palette_image=None)

    def to_uint8(self) -> Self:
        """Return this image as uint8, with a white level of 255."""
        if self.pixels.dtype == np.uint8 and self.white_level == 255:
            return self
        channel_maxima = np.full(self.pixels.shape[2], self.white_level, np.float32)
        max_alpha = 1 if self.pixels.dtype.kind == "f" else np.iinfo(self.pixels.dtype).max
        channel_maxima[self.color_channel_count :] = max_alpha
        pixels = np.rint(self.pixels * (255 / channel_maxima)).clip(0, 255).astype(np.uint8)
        return replace(self, pixels=pixels, fixed_white_level=None)

    def to_pillow(self) -> Image.Image:
        """Convert to a PIL image. Pillow supports 16 bits only for grayscale without alpha; others must be uint8."""
        image = Image.fromarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels)
        image.info = {key: value for key, value in self.info.items() if key != "is_white_level_estimated"}
        return image


def apply_bit_depth(frames: Sequence[DecodedImage], bit_depth: int | None) -> tuple[list[DecodedImage], int | None]:
    """Give the uint16 `frames` of one file a common white level. Also returns the bit depth, if it was estimated.

    `bit_depth` applies to all of them. If it is None, a frame that declares its white level keeps it.
    """
    selected = {
        index: frame
        for index, frame in enumerate(frames)
        if frame.pixels.dtype == np.uint16 and (bit_depth or not frame.declared_white_level)
    }
    stored_samples = (
        frame.white_level - frame.pixels if frame.info.get("min_is_white") else frame.get_visible_colors()
        for frame in selected.values()
    )
    resolved_depth = resolve_bit_depth(stored_samples, bit_depth)
    is_estimated = bit_depth is None
    results = [
        frame.with_white_level(2**resolved_depth - 1, is_estimated) if index in selected else frame
        for index, frame in enumerate(frames)
    ]
    return results, resolved_depth if selected and is_estimated else None


def is_unbounded(image: Image.Image) -> bool:
    """Return whether `image` has float or 32-bit integer samples, which have no white level."""
    return image.mode == "F" or (image.mode == "I" and image.format != "PPM")


def _compute_fill_indices(valid_mask: Array) -> Array:
    """Map each index of the 1-D `valid_mask` to a valid index, by reflection about the nearest valid one.

    >>> _compute_fill_indices(np.array([False, False, True, True, True, False])).tolist()
    [3, 2, 2, 3, 4, 4]
    """
    valid_indices, indices = np.flatnonzero(valid_mask), np.arange(len(valid_mask))
    nearest_ranks = np.searchsorted((valid_indices[:-1] + valid_indices[1:]) / 2, indices)
    offsets = valid_indices[nearest_ranks] - indices
    ranks = nearest_ranks + offsets - np.sign(offsets)
    # Not `ops.tiling.reflect_indices`: it imports PyTorch, which would cost each `fdd corrupt` worker seconds.
    padding = len(valid_mask)
    return np.pad(valid_indices, padding, "symmetric")[padding + ranks]


def _convert_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        converted = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError as error:
        raise ImageError(f"the image's {image.mode} color profile is invalid: {error}") from error
    assert converted is not None
    return converted
