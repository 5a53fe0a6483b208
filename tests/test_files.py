"""Image formats, bit depths and channel layouts, through `fdd restore`."""

import io
import struct
import zlib

import numpy as np
import pytest
import pyvips
import tifffile
import torch
from conftest import add_noise, compute_psnr, list_visible_files, load_image, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence

from fdd import Restorer
from fdd.errors import MediaError
from fdd.media.conversion import unpack_images
from fdd.media.decoders import DECODERS
from fdd.media.headers import IMAGE_FORMATS
from fdd.media.image import DecodedImage
from fdd.media.reading import decode_image
from fdd.media.writing import encode_image

pytestmark = pytest.mark.usefixtures("fake_backend")

ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
UNSUPPORTED_FILES = {
    "testorig12.jpg": "12-bit",
    "rgb32f_bw.tiff": "float",
    "rgb32f_color.tiff": "float",
    "hpredict_cmyk.tiff": "CMYK",
}


def get_alpha(image):
    """Return the (H, W) alpha channel, or an opaque one."""
    return image.alpha[..., 0] if image.alpha.size else np.full(image.pixels.shape[:2], image.white_level)


def test_sample_files_keep_their_layout_or_report_an_error(run_fdd, shared, tmp_path):
    input_directory = shared / "data/formats"
    status, output = run_fdd("restore", input_directory, "-o", tmp_path, "--family", "noise", "--force")
    assert "omitted:" not in output
    failures = [line for line in output.splitlines() if line.startswith("failed")]
    assert status == 1
    assert len(failures) == len(UNSUPPORTED_FILES)
    for name, expected_message in UNSUPPORTED_FILES.items():
        assert any(name in line and expected_message in line for line in failures)
    for name in list_visible_files(tmp_path):
        if "LICENSE" in name:
            continue
        input_frames, output_frames = (
            decode_image((input_directory / name).read_bytes()),
            decode_image((tmp_path / name).read_bytes()),
        )
        assert len(input_frames) == len(output_frames), name
        for original, restored in zip(input_frames, output_frames, strict=True):
            assert restored.pixels.shape[:2] == original.pixels.shape[:2], name
            assert (restored.pixels.dtype, restored.color_channel_count) == (
                original.pixels.dtype,
                original.color_channel_count,
            ), name
            assert np.array_equal(get_alpha(original), get_alpha(restored)), name
            for key in ("format", "icc_profile", "gamma", "chromaticity", "duration", "exif", "xmp", "comment"):
                assert original.info.get(key) == restored.info.get(key), (name, key)


def test_every_accepted_format_has_a_decoder():
    assert set(IMAGE_FORMATS) == set(DECODERS)


@given(
    st.integers(1, 20),
    st.integers(1, 20),
    st.integers(1, 4),
    st.sampled_from([np.uint8, np.uint16]),
    st.sampled_from(["PNG", "TIFF"]),
)
def test_lossless_formats_round_trip_exactly(height, width, channel_count, dtype, image_format):
    if (channel_count, dtype, image_format) == (2, np.uint16, "TIFF"):
        channel_count = 4  # Pillow cannot open 16-bit gray with alpha in a TIFF
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (height, width, channel_count), dtype)
    (image,) = decode_image(encode_image([DecodedImage(pixels)], image_format))
    assert image.pixels.dtype == dtype
    assert np.array_equal(image.pixels, pixels)


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_sixteen_bit_color_keeps_bit_depth_alpha_and_profile(run_fdd, tmp_path, clean_image, suffix):
    clean = clean_image.astype(np.uint16) * 257
    pixels = np.dstack([add_noise(clean), add_noise(clean[..., 0], seed=1)])
    image = pyvips.Image.new_from_array(pixels, interpretation="rgb16").copy()
    image.set_type(pyvips.GValue.blob_type, "icc-profile-data", ICC_PROFILE)
    image.write_to_file(tmp_path / f"in{suffix}")
    assert run_fdd("restore", tmp_path / f"in{suffix}", "-o", tmp_path / f"out{suffix}", "--family", "noise")[0] == 0
    result = pyvips.Image.new_from_file(tmp_path / f"out{suffix}")
    assert result.get("icc-profile-data") == ICC_PROFILE
    assert np.array_equal(result.numpy()[..., 3], pixels[..., 3])
    assert np.array_equal(result.numpy(), Restorer(families="noise", device="cpu")(pixels))
    assert len(np.unique(result.numpy()[..., 0])) > 1000


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGB", suffix) for suffix in (".jpg", ".webp", ".bmp", ".ppm", ".avif", ".jp2")]
    + [("CMYK", ".jpg"), ("CMYK", ".tif"), ("P", ".png"), ("P", ".gif"), ("L", ".jpg"), ("LA", ".png")],
)
def test_restore_preserves_colors_in_each_mode_and_format(run_fdd, tmp_path, clean_image, noisy_image, mode, suffix):
    input_path = save_image(tmp_path / f"in{suffix}", Image.fromarray(noisy_image).convert(mode), quality=95)
    assert run_fdd("restore", input_path, "-o", tmp_path / f"out{suffix}", "--family", "noise")[0] == 0
    display_mode = "L" if mode[0] == "L" else "RGB"
    with Image.open(tmp_path / f"out{suffix}") as result:
        assert (result.mode == mode) or display_mode == "RGB"
        assert compute_psnr(result.convert(display_mode), Image.fromarray(clean_image).convert(display_mode)) > 23


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_restore_preserves_stored_and_displayed_orientation(run_fdd, tmp_path, noisy_image, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    input_path = save_image(tmp_path / f"in{suffix}", noisy_image, exif=exif, icc_profile=ICC_PROFILE)
    output_path = tmp_path / f"out{suffix}"
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path)[1]
    for read_pixels in (
        lambda path: ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes()))),
        lambda path: pyvips.Image.new_from_file(path).numpy(),
    ):
        assert compute_psnr(read_pixels(output_path), read_pixels(input_path)) > 16
    assert decode_image(output_path.read_bytes())[0].info["icc_profile"] == ICC_PROFILE


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp", ".tif"])
def test_every_frame_is_restored_with_its_duration(run_fdd, tmp_path, clean_image, suffix):
    first_frame, *other_frames = (Image.fromarray(add_noise(clean_image, seed=seed)) for seed in range(3))
    input_path = save_image(
        tmp_path / f"in{suffix}",
        first_frame,
        save_all=True,
        append_images=other_frames,
        duration=[40, 80, 120],
        lossless=True,
    )
    assert run_fdd("restore", input_path, "-o", tmp_path / f"out{suffix}", "--family", "noise")[0] == 0
    with Image.open(tmp_path / f"out{suffix}") as result:
        frames = [(frame.convert("RGB"), frame.info.get("duration")) for frame in ImageSequence.Iterator(result)]
    assert [duration for _, duration in frames] == ([None] * 3 if suffix == ".tif" else [40, 80, 120])
    assert all(compute_psnr(frame, clean_image) > 23 for frame, _ in frames)
    assert "3 frames" in run_fdd("restore", input_path, "-o", tmp_path / "out.jpg")[1]


def test_clean_file_is_copied_unless_another_format_is_requested(run_fdd, tmp_path, clean_image):
    input_path = save_image(tmp_path / "clean.jpg", clean_image, quality=90)
    run_fdd("restore", input_path, "-o", tmp_path / "same", "--threshold", 1)
    run_fdd("restore", input_path, "-o", tmp_path / "other", "--threshold", 1, "--format", "png")
    assert (tmp_path / "same/clean.jpg").read_bytes() == input_path.read_bytes()
    assert np.array_equal(load_image(tmp_path / "other/clean.png"), load_image(input_path))


def test_transparency_is_rejected_for_an_opaque_format(run_fdd, tmp_path, noisy_image):
    input_path = save_image(tmp_path / "in.png", np.dstack([noisy_image, noisy_image[..., 0]]))
    assert "transparency" in run_fdd("restore", input_path, "-o", tmp_path / "out.jpg")[1]
    assert not (tmp_path / "out.jpg").exists()


def test_pixel_limit_is_checked_from_the_header(run_fdd, tmp_path):
    content = bytearray(save_image(tmp_path / "huge.png", np.zeros((1, 1), np.uint8)).read_bytes())
    content[16:24] = struct.pack(">II", 9000, 9000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    assert "limit of 80 megapixels" in run_fdd("restore", tmp_path / "huge.png", "-o", tmp_path / "out")[1]


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_low_bit_depth_in_uint16_keeps_its_white_level(run_fdd, tmp_path, clean_image, noisy_image, suffix, bit_depth):
    white_level = 2**bit_depth - 1
    input_path, output_path = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    clean, pixels = (
        np.rint(image[:64, :96, 1] * (white_level / 255)).astype(np.uint16) for image in (clean_image, noisy_image)
    )
    header = b"P5\n96 64\n%d\n" % white_level
    if suffix == ".pgm":
        input_path.write_bytes(header + pixels.astype(">u2").tobytes())
    else:
        save_image(input_path, pixels)
    assert run_fdd("restore", input_path, "-o", output_path, "--family", "noise")[0] == 0
    result = (
        load_image(output_path)
        if suffix != ".pgm"
        else np.frombuffer(output_path.read_bytes().removeprefix(header), ">u2")
    )
    assert result.max() <= white_level
    assert compute_psnr(result.reshape(64, 96), clean) > compute_psnr(pixels, clean) + 3


def test_dark_image_scaled_from_eight_bits_has_the_full_white_level(clean_image):
    assert DecodedImage(clean_image.astype(np.uint16) // 20 * 257).white_level == 65535


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_min_is_white_tiff_keeps_its_polarity(run_fdd, tmp_path, clean_image, dtype):
    clean = ~(clean_image[:64, :96, 1].astype(dtype) * (np.iinfo(dtype).max // 255))
    tifffile.imwrite(tmp_path / "in.tif", add_noise(clean), photometric="miniswhite")
    run_fdd("restore", tmp_path / "in.tif", "-o", tmp_path / "out.tif", "--family", "noise")
    run_fdd("restore", tmp_path / "in.tif", "-o", tmp_path / "out.png", "--family", "noise")
    with tifffile.TiffFile(tmp_path / "out.tif") as result:
        assert result.pages[0].photometric.name == "MINISWHITE"
        assert compute_psnr(result.asarray(), clean) > 21
        assert np.array_equal(load_image(tmp_path / "out.png"), ~result.asarray())


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_invalid_pixels_are_unchanged_and_do_not_affect_valid_pixels(noisy_image, dtype):
    white_level = {np.uint8: 255, np.uint16: 65535, np.float32: 1}[dtype]
    restorer = Restorer(device="cpu")
    results = []
    invalid_mask = np.hypot(*np.ogrid[-40:40, -50:50]) > 35
    for fill in (0, white_level):
        image = (np.dstack([noisy_image[:80, :100], 255 * ~invalid_mask]) * (white_level / 255)).astype(dtype)
        image[invalid_mask, :3] = fill
        results.append(restorer(image))
        assert np.array_equal(results[-1][invalid_mask], image[invalid_mask])
        assert not np.array_equal(results[-1], image)
    assert np.array_equal(results[0][~invalid_mask], results[1][~invalid_mask])


@given(st.integers(1, 9), st.integers(1, 9), st.floats(0, 1), st.integers(0, 99))
def test_invalid_pixels_are_filled_only_from_valid_pixels(height, width, valid_fraction, seed):
    valid_mask = np.random.default_rng(seed).random((height, width)) < valid_fraction
    values = np.arange(1, 1 + height * width).reshape(height, width)
    filled = DecodedImage(np.dstack([values, valid_mask]).astype(np.uint8)).get_visible_colors()[..., 0]
    assert np.array_equal(filled[valid_mask], values[valid_mask])
    assert set(filled.ravel()) == (set(values[valid_mask]) or {0})


def test_unpack_returns_float32_for_any_default_dtype(noisy_image):
    torch.set_default_dtype(torch.float64)
    try:
        batch, repack = unpack_images(noisy_image, torch.device("cpu"))
        assert batch.dtype == torch.float32
        assert np.array_equal(repack(batch), noisy_image)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("dtype", "byte_order"), [("u1", "<"), ("u2", ">")])
def test_imagej_stack_with_one_directory_keeps_every_frame(run_fdd, tmp_path, clean_image, dtype, byte_order):
    clean = np.stack([clean_image[40 * index :][:40, :48, 1] for index in range(3)]).astype(dtype)
    clean *= np.iinfo(dtype).max // 255
    tifffile.imwrite(tmp_path / "in.tif", add_noise(clean), imagej=True, truncate=True, byteorder=byte_order)
    assert "1 restored" in run_fdd("restore", tmp_path / "in.tif", "-o", tmp_path / "out.tif", "--family", "noise")[1]
    result = tifffile.imread(tmp_path / "out.tif")
    assert result.shape == clean.shape
    assert min(map(compute_psnr, result, clean)) > 20


@pytest.mark.parametrize("options", [{"truncate": True}, {"volumetric": True}])
def test_other_stack_with_one_directory_is_rejected(run_fdd, tmp_path, noisy_image, options):
    tifffile.imwrite(tmp_path / "in.tif", np.moveaxis(noisy_image, 2, 0), photometric="minisblack", **options)
    assert "more frames than its 1 directories" in run_fdd("restore", tmp_path / "in.tif", "-o", tmp_path / "out")[1]


@given(
    st.lists(st.tuples(st.integers(1, 6), st.sampled_from([2, 3, 5, 6])), min_size=1, max_size=3), st.integers(1, 65535)
)
def test_netpbm_keeps_every_image(layouts, max_value):
    content = b""
    expected = []
    for width, file_type in layouts:
        pixels = np.random.default_rng(0).integers(0, max_value + 1, (2, width, 3 if file_type in (3, 6) else 1))
        content += b"P%d\n# camera 1\n%d 2\n%d\n" % (file_type, width, max_value)
        binary = pixels.astype(">u2" if max_value > 255 else "u1").tobytes()
        content += binary if file_type > 3 else b"".join(b"%d\n" % value for value in pixels.flat)
        expected.append(pixels.tolist())
    for frames in (decode_image(content), decode_image(encode_image(decode_image(content), "PPM"))):
        assert [frame.pixels.tolist() for frame in frames] == expected
        assert {frame.white_level for frame in frames} == {max_value}


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_jpeg_may_lack_its_end_marker_but_no_scan_data(run_fdd, tmp_path, noisy_image, options):
    input_path = save_image(tmp_path / "in.jpg", noisy_image[:48, :64], **options)
    content, expected = input_path.read_bytes(), load_image(input_path)
    for ending in (b"", b"\xff", bytes(100)):
        assert np.array_equal(decode_image(content[:-2] + ending)[0].pixels, expected)
    for length in (len(content) - 12, len(content) * 3 // 4, content.rindex(b"\xff\xda")):
        for padding in (b"", bytes(5000)):
            with pytest.raises(MediaError, match=r"truncated|broken"):
                decode_image(content[:length] + padding)
    input_path.write_bytes(content[:-2])
    assert "1 restored" in run_fdd("restore", input_path, "-o", tmp_path / "out.jpg", "--family", "noise")[1]
    assert load_image(tmp_path / "out.jpg").shape == expected.shape
