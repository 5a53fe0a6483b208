"""An image keeps all its metadata, or is rejected with an error that lists the losses."""

import struct
import zlib

import numpy as np
import pytest
import pyvips
import tifffile
from conftest import compute_psnr, load_image, save_image
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from fdd.media.boxes import Box, parse_boxes, serialize_boxes

pytestmark = pytest.mark.usefixtures("fake_backend")

Tag = ExifTags.Base
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">five stars</x:xmpmeta>'
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture
def small_image(noisy_image):
    return noisy_image[:48, :64]


@pytest.fixture
def restore_file(run_fdd):
    """A function that denoises a file with `fdd restore`, and returns the output path."""

    def run(input_path, suffix=None):
        output_path = input_path.with_name("out" + (suffix or input_path.suffix))
        status, output = run_fdd("restore", input_path, "-o", output_path, "--family", "noise")
        assert (status, output.startswith("1 restored")) == (0, True), output
        return output_path

    return run


def make_camera_exif():
    exif = Image.Exif()
    exif.update({Tag.Make: "Maker", Tag.Artist: "Zoë".encode(), Tag.Orientation: 6})
    exif[ExifTags.IFD.Exif] = {Tag.ISOSpeedRatings: 3200, Tag.DateTimeOriginal: "2020:01:02 03:04:05"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (52.0, 31.0, 12.5)}
    return exif.tobytes()


@pytest.mark.parametrize(
    ("input_suffix", "output_suffix"),
    [(".tif", ".tif"), (".webp", ".webp"), (".webp", ".jpg"), (".jpg", ".tif"), (".tif", ".png"), (".png", ".avif")],
)
def test_exif_xmp_and_profile_are_preserved_across_formats(
    restore_file, tmp_path, small_image, input_suffix, output_suffix
):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    exif = Image.Exif()
    exif.load(make_camera_exif())
    if input_suffix == ".tif":
        exif[Tag.XMLPacket] = XMP
    input_path = save_image(
        tmp_path / f"in{input_suffix}",
        small_image,
        exif=exif,
        xmp=XMP,
        icc_profile=ICC_PROFILE,
        pnginfo=text,
        quality=95,
    )
    with Image.open(input_path) as original, Image.open(restore_file(input_path, output_suffix)) as result:
        expected, actual = original.getexif(), result.getexif()
        assert (actual[Tag.Make], actual[Tag.Orientation]) == ("Maker", 6)
        assert actual.get_ifd(ExifTags.IFD.Exif) == expected.get_ifd(ExifTags.IFD.Exif)
        assert actual.get_ifd(ExifTags.IFD.Exif)[Tag.DateTimeOriginal] == "2020:01:02 03:04:05"
        assert actual.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] == (52, 31, 12.5)
        # Pillow rewrites an AVIF's EXIF as ASCII.
        assert actual[Tag.Artist] == expected[Tag.Artist] or output_suffix == ".avif"
        assert (result.info["xmp"], result.info["icc_profile"]) == (XMP, ICC_PROFILE)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("byte_order", ["<", ">"])
def test_geotiff_keeps_its_tags_and_no_data_pixels(restore_file, tmp_path, small_image, dtype, byte_order):
    pixels = np.maximum(small_image, 1).astype(dtype) * (np.iinfo(dtype).max // 255)
    pixels[:9, :20] = 0
    tags = [(33550, "d", 3, (0.5, 0.5, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)), (34735, "H", 4, (1, 1, 0, 0))]
    tags += [(42113, "s", 0, "0"), (65000, "i", 2, (-1, 7))]
    tifffile.imwrite(
        tmp_path / "in.tif", pixels, byteorder=byte_order, extratags=tags, tile=(16, 16), resolution=(300, 300)
    )
    with tifffile.TiffFile(restore_file(tmp_path / "in.tif")) as file:
        actual_tags = file.pages[0].tags
        assert [(code, actual_tags[code].value) for code, *_ in tags] == [(code, value) for code, *_, value in tags]
        assert actual_tags["XResolution"].value == (300, 1)
        assert np.array_equal(file.asarray() == 0, pixels == 0)


@pytest.mark.parametrize(("band_count", "dtype"), [(4, np.uint8), (5, np.uint8), (4, np.uint16)])
def test_extra_bands_are_preserved(run_fdd, restore_file, tmp_path, clean_image, small_image, band_count, dtype):
    scale = np.iinfo(dtype).max // 255
    pixels = np.dstack([small_image, small_image[::-1] // 200])[..., :band_count].astype(dtype) * scale
    tifffile.imwrite(tmp_path / "in.tif", pixels, photometric="rgb", extrasamples=[0] * (band_count - 3))
    result = tifffile.imread(restore_file(tmp_path / "in.tif"))
    assert np.array_equal(result[..., 3:], pixels[..., 3:])
    assert compute_psnr(result[..., :3], clean_image[:48, :64].astype(dtype) * scale) > 22
    assert "would lose: extra bands" in run_fdd("restore", tmp_path / "in.tif", "-o", tmp_path / "out.png")[1]


def make_png_chunk(chunk_type, payload):
    return struct.pack(">I4s", len(payload), chunk_type) + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


@pytest.mark.parametrize("command", [("restore", "--family", "noise"), ("corrupt", "--corruption", "contrast")])
def test_png_keeps_chunks_that_follow_the_pixel_data(run_fdd, tmp_path, small_image, command):
    input_path = save_image(tmp_path / "in.png", small_image)
    chunks = [
        make_png_chunk(b"tEXt", b"Title\0Cup"),
        make_png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(b"hot")),
        make_png_chunk(b"prVt", b"?"),
    ]
    input_path.write_bytes(input_path.read_bytes()[:-12] + b"".join(chunks) + make_png_chunk(b"IEND", b""))
    assert run_fdd(*command, input_path, "-o", tmp_path / "out")[0] == 0
    (result,) = (tmp_path / "out").rglob("in.png")
    assert b"".join(chunks) in result.read_bytes()
    assert not np.array_equal(load_image(result), small_image)


@pytest.mark.parametrize("keyword", ["tags", "bands", "no_data", "signed"])
def test_png_text_keyword_is_not_read_as_tiff_metadata(restore_file, tmp_path, small_image, keyword):
    text = PngImagePlugin.PngInfo()
    text.add_text(keyword, "cup, table")
    input_path = save_image(tmp_path / "in.png", small_image, pnginfo=text)
    with Image.open(restore_file(input_path)) as result:
        assert result.info[keyword] == "cup, table"
    assert load_image(restore_file(input_path, ".tif")).shape == small_image.shape


def test_jpeg_keeps_its_gain_map_motion_clip_and_private_segments(
    run_fdd, restore_file, tmp_path, clean_image, small_image
):
    gain_map = Image.fromarray(clean_image[:20, :30, 0])
    motion_clip = b"\0\0\0\x14ftypmp42\xff\xd9"
    private_segment = b"\xff\xe9\0\x06data"
    input_path = save_image(
        tmp_path / "in.jpg", small_image, format="MPO", save_all=True, append_images=[gain_map], comment="tea"
    )
    input_path.write_bytes(input_path.read_bytes()[:2] + private_segment + input_path.read_bytes()[2:] + motion_clip)
    content = restore_file(input_path).read_bytes()
    assert content.endswith(motion_clip)
    assert private_segment in content
    with Image.open(input_path) as original, Image.open(tmp_path / "out.jpg") as result:
        assert result.info["comment"] == b"tea"
        assert compute_psnr(result, clean_image[:48, :64]) > compute_psnr(original, clean_image[:48, :64])
        original.seek(1)
        result.seek(1)
        assert np.array_equal(result, original)
    status, output = run_fdd("restore", input_path, "-o", tmp_path / "out.png")
    assert status == 0
    assert "in.jpg: an embedded gain map, preview or clip" in output


def test_jpeg_2000_keeps_its_boxes_and_rejects_sixteen_bit_color(run_fdd, restore_file, tmp_path, small_image):
    input_path = save_image(tmp_path / "in.jp2", small_image)
    box = Box(b"xml ", b"<location/>")
    content = bytearray(input_path.read_bytes() + serialize_boxes([box]))
    input_path.write_bytes(content)
    assert box in parse_boxes(restore_file(input_path).read_bytes())
    bit_depth_offset = content.index(b"\xff\x4f\xff\x51") + 42
    content[bit_depth_offset : bit_depth_offset + 9 : 3] = [15] * 3
    input_path.write_bytes(content)
    assert "16-bit samples" in run_fdd("restore", input_path, "-o", tmp_path / "16-bit.jp2")[1]


def write_ten_bit_avif(path, pixels):
    """Encode with libvips, because PyAV's AV1 encoder, libsvtav1, gives a root process real-time priority."""
    pyvips.Image.new_from_array(pixels, interpretation="srgb").heifsave(path, compression="av1", bitdepth=10, effort=0)


@pytest.mark.parametrize(
    ("input_suffix", "output_suffix", "write_input", "expected_loss"),
    [
        (".avif", ".avif", write_ten_bit_avif, "more than 8 bits"),
        (".png", ".jpg", lambda path, pixels: save_image(path, pixels[..., 0] * np.uint16(257)), "more than 8 bits"),
        (
            ".jpg",
            ".bmp",
            lambda path, pixels: save_image(path, pixels, exif=make_camera_exif()),
            "EXIF, the orientation",
        ),
        (
            ".tif",
            ".png",
            lambda path, pixels: save_image(path, pixels, tiffinfo={33550: (1.0, 1.0, 0.0)}),
            "georeferencing",
        ),
    ],
)
def test_metadata_loss_requires_allow_loss(
    run_fdd, tmp_path, small_image, input_suffix, output_suffix, write_input, expected_loss
):
    input_path, output_path = tmp_path / f"in{input_suffix}", tmp_path / f"out{output_suffix}"
    write_input(input_path, small_image)
    status, output = run_fdd("restore", input_path, "-o", output_path, "--family", "noise")
    assert (status, output_path.exists()) == (1, False)
    assert f"would lose: {expected_loss}" in output
    status, output = run_fdd("restore", input_path, "-o", output_path, "--family", "noise", "--allow-loss")
    assert (status, output_path.exists()) == (0, True)
    assert f"omitted: {input_path}: {expected_loss}" in output


def test_malformed_exif_is_accepted_and_preserved(restore_file, tmp_path, small_image):
    exif = b"Exif\0\0not a TIFF header"
    assert exif in restore_file(save_image(tmp_path / "in.jpg", small_image, exif=exif)).read_bytes()
