"""Opening an image file with Pillow to read its header, without decoding pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, TiffImagePlugin

from fdd.errors import MediaError

# Pillow's names for the supported formats. Each has an entry in `decoders.DECODERS`.
IMAGE_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


@contextmanager
def open_image_header(path: Path) -> Iterator[Image.Image]:
    """Yield the image at `path`, with no pixels loaded. Raises `MediaError`, which names the file."""
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            yield image
    except (OSError, Image.DecompressionBombError) as error:
        raise MediaError(f"{path} is not a readable image file") from error


def get_stored_size(image: Image.Image) -> tuple[int, int]:
    """Return the stored (height, width). For a TIFF, Pillow's own size has the orientation applied."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2[ExifTags.Base.ImageLength], image.tag_v2[ExifTags.Base.ImageWidth]
    return image.height, image.width
