"""Restoration quality through image and video files, with the pretrained weights."""

import numpy as np
import pytest
import pyvips
from conftest import add_noise, compute_psnr, load_image, save_image
from PIL import Image
from test_video import compute_plane_means, read_rgb_frames, write_video

DENOISE_OPTIONS = ("--family", "noise")


@pytest.fixture(scope="module")
def clean_frame(clean_image):
    return np.ascontiguousarray(clean_image[::2, ::2][:64, :96])


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", ".jpg"), ("CMYK", ".tif"), ("P", ".gif"), ("LA", ".png")])
def test_eight_bit_image_is_denoised(run_fdd, tmp_path, clean_image, noisy_image, mode, suffix):
    input_path = save_image(tmp_path / f"in{suffix}", Image.fromarray(noisy_image).convert(mode), quality=95)
    assert run_fdd("restore", input_path, "-o", tmp_path / f"out{suffix}", *DENOISE_OPTIONS)[0] == 0
    display_mode = "L" if mode == "LA" else "RGB"
    with Image.open(tmp_path / f"out{suffix}") as result:
        assert compute_psnr(result.convert(display_mode), Image.fromarray(clean_image).convert(display_mode)) > 23


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_sixteen_bit_color_is_denoised(run_fdd, tmp_path, clean_image, suffix):
    clean = clean_image.astype(np.uint16) * 257
    input_path, output_path = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    pyvips.Image.new_from_array(add_noise(clean), interpretation="rgb16").write_to_file(input_path)
    assert run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[0] == 0
    assert compute_psnr(pyvips.Image.new_from_file(output_path).numpy(), clean) > 24


def test_twelve_bit_grayscale_is_denoised_by_default(run_fdd, tmp_path, clean_image):
    clean = clean_image[..., 1].astype(np.uint16) * 16
    pixels = (clean + np.random.default_rng(0).normal(0, 200, clean.shape)).clip(0, 4095).astype(np.uint16)
    save_image(tmp_path / "in.png", pixels)
    assert run_fdd("restore", tmp_path / "in.png", "-o", tmp_path / "out.png")[0] == 0
    result = load_image(tmp_path / "out.png")
    assert result.max() <= 4095
    assert compute_psnr(result, clean) > compute_psnr(pixels, clean) + 2


@pytest.mark.parametrize(
    ("suffix", "codec", "pixel_format"),
    [(".mp4", "libx264", "yuv420p"), (".mkv", "libx264", "yuv444p"), (".avi", "mpeg4", "yuv420p")],
)
def test_video_is_denoised(run_fdd, tmp_path, clean_frame, suffix, codec, pixel_format):
    frames = [add_noise(clean_frame, seed=seed) for seed in range(3)]
    input_path = write_video(tmp_path / f"in{suffix}", frames, codec, pix_fmt=pixel_format)
    output_path = tmp_path / f"out{suffix}"
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[1]
    input_psnr = compute_psnr(read_rgb_frames(input_path)[-1], clean_frame)
    assert compute_psnr(read_rgb_frames(output_path)[-1], clean_frame) > input_psnr + 3


def test_interlaced_video_is_denoised(run_fdd, tmp_path, clean_frame):
    interlaced = clean_frame.copy()
    interlaced[1::2] = np.roll(clean_frame, 9, 1)[1::2]
    input_path, output_path = tmp_path / "in.mp4", tmp_path / "out.mp4"
    write_video(input_path, [add_noise(interlaced)], options={"flags": "+ildct", "x264-params": "tff=1"})
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path, *DENOISE_OPTIONS)[1]
    input_psnr = compute_psnr(read_rgb_frames(input_path)[0], interlaced)
    assert compute_psnr(read_rgb_frames(output_path)[0], interlaced) > input_psnr + 1


def test_light_expert_preserves_hdr_brightness(run_fdd, tmp_path, clean_frame):
    input_path, output_path = tmp_path / "in.mp4", tmp_path / "out.mp4"
    hdr_properties = {"pix_fmt": "yuv420p10le", "color_trc": 16, "color_primaries": 9, "colorspace": 9}
    write_video(input_path, [clean_frame // 3] * 2, "libx265", **hdr_properties)
    assert "1 restored" in run_fdd("restore", input_path, "-o", output_path, "--family", "light")[1]
    assert compute_plane_means(output_path) == pytest.approx(compute_plane_means(input_path), abs=0.5)
    assert compute_psnr(read_rgb_frames(output_path), read_rgb_frames(input_path)) > 33
