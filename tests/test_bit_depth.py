"""The white level of 16-bit samples: declared, estimated, constant for a file or a stream, and overridden."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from conftest import add_noise, load_image, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from test_video import decode_video, write_video

from fdd.media.conversion import StreamUnpacker
from fdd.media.image import DecodedImage, apply_bit_depth
from fdd.media.reading import decode_image, read_image
from fdd.media.video import resolve_video_bit_depth, rewrite_video

pytestmark = pytest.mark.usefixtures("fake_backend")

DENOISE_OPTIONS = ("--family", "noise")


@pytest.fixture
def twelve_bit_image(clean_image, tmp_path, monkeypatch):
    """A noisy (48, 64) image with values up to 4095. Also changes to a temporary directory."""
    monkeypatch.chdir(tmp_path)
    return add_noise(clean_image[::3, ::3, 1][:48, :64].astype(np.uint16) * 257) >> 4


@given(st.sampled_from([10, 12, 14, 16]), st.integers(0, 65535), st.integers(8, 40), st.sampled_from([1, 3]))
def test_one_pixel_never_changes_the_white_level(bit_depth, value, size, channel_count):
    pixels = np.random.default_rng(0).integers(0, 2**bit_depth, (size, size, channel_count), np.uint16)
    pixels[3, 5] = value
    assert DecodedImage(pixels).white_level == 2**bit_depth - 1


@pytest.mark.parametrize("region", [np.s_[7, 9], np.s_[:, 9], np.s_[:3, :3]])
def test_hot_pixels_keep_their_value_and_the_scale(run_fdd, twelve_bit_image, region):
    twelve_bit_image[region] = 65535
    output = run_fdd("restore", save_image(Path("in.png"), twelve_bit_image), "-o", "out.png", *DENOISE_OPTIONS)[1]
    assert "assumed to be 12-bit, from their values (--bit-depth overrides that):\n  in.png" in output
    result, is_hot = load_image("out.png"), twelve_bit_image == 65535
    assert np.array_equal(result > 4095, is_hot)
    assert (result[is_hot] == 65535).all()
    assert result[~is_hot].mean() == pytest.approx(twelve_bit_image[~is_hot].mean(), rel=0.1)


@pytest.mark.parametrize(
    ("significant_bits", "shift", "expected"), [(12, 0, 4095), (12, 4, 65535), (16, 0, 65535), (11, 0, 2047)]
)
def test_png_declares_its_bit_depth(twelve_bit_image, significant_bits, shift, expected):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sBIT", bytes([significant_bits]))
    assert (
        read_image(save_image(Path("in.png"), twelve_bit_image >> 5 << shift, pnginfo=chunks)).white_level == expected
    )


@pytest.mark.parametrize(("max_sample_value", "expected"), [(4095, 4095), (65535, 65535), (700, 1023)])
def test_tiff_declares_its_bit_depth_and_keeps_it(run_fdd, twelve_bit_image, max_sample_value, expected):
    tifffile.imwrite("in.tif", twelve_bit_image >> 3, extratags=[(281, "H", 1, max_sample_value)])
    output = run_fdd("restore", "in.tif", "-o", "out.tif", *DENOISE_OPTIONS)[1]
    assert read_image(Path("in.tif")).white_level == read_image(Path("out.tif")).white_level == expected
    assert ("assumed" in output) == (expected != max_sample_value)


@pytest.mark.parametrize("command", [("restore", *DENOISE_OPTIONS), ("corrupt", "--corruption", "contrast")])
def test_bit_depth_option_overrides_the_estimate(run_fdd, twelve_bit_image, command):
    arguments = (*command, save_image(Path("in.png"), twelve_bit_image), "-o", "out")
    assert "assumed to be 12-bit" in run_fdd(*arguments)[1]
    (output_path,) = Path("out").rglob("in.png")
    estimated_result = load_image(output_path)
    status, output = run_fdd(*arguments, "--bit-depth", 16)
    assert (status, "assumed" in output) == (0, False)
    assert not np.array_equal(load_image(output_path), estimated_result)
    assert "--bit-depth 10 allows at most 1023" in run_fdd(*arguments, "--bit-depth", 10)[1]


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_pages_share_one_white_level(run_fdd, twelve_bit_image, photometric):
    stack = np.stack([twelve_bit_image >> 3, twelve_bit_image])
    tifffile.imwrite("in.tif", stack, photometric=photometric)
    frames, bit_depth = apply_bit_depth(decode_image(Path("in.tif").read_bytes()), None)
    assert (bit_depth, [frame.white_level for frame in frames]) == (12, [4095, 4095])
    expected = stack if photometric == "minisblack" else 4095 - stack
    assert np.array_equal([frame.pixels[..., 0] for frame in frames], expected)


@pytest.mark.parametrize("convert_frame", [np.asarray, Image.fromarray])
def test_stream_white_level_never_decreases(twelve_bit_image, convert_frame):
    frames = [0 * twelve_bit_image, twelve_bit_image, twelve_bit_image >> 3]
    unpacker = StreamUnpacker()
    for frame in frames:
        batch, repack = unpacker.unpack(convert_frame(frame), torch.device("cpu"))
        assert np.allclose(batch[0, 0] * 4095, frame, atol=0.01)
        assert np.array_equal(repack(batch), frame)


def test_video_has_one_white_level_from_its_first_frame(twelve_bit_image):
    frames = np.stack([twelve_bit_image >> 3, twelve_bit_image, twelve_bit_image])
    frames[2, 7, 9] = 65535
    input_path = write_video(Path("in.mkv"), list(frames), "ffv1", pix_fmt="gray16le")
    assert resolve_video_bit_depth(input_path, None) == 12
    rewrite_video(input_path, Path("out.mkv"), "matroska", lambda inputs: (1 - frame for frame in inputs), bit_depth=12)
    result = [frame.to_ndarray() for frame in decode_video("out.mkv")]
    assert np.array_equal(result, np.where(frames > 4095, frames, 4095 - frames))
