"""`fdd restore` with the pretrained weights."""

import numpy as np
from conftest import compute_psnr, load_image, save_image

from fdd import Restorer


def test_command_output_equals_python_output(run_fdd, restorer, tmp_path, clean_image, noisy_image):
    input_path = save_image(tmp_path / "in.png", noisy_image)
    run_fdd("restore", input_path, "-o", tmp_path / "out.png", "--device", restorer.device)
    restored = load_image(tmp_path / "out.png")
    assert np.array_equal(restored, restorer(noisy_image))
    assert compute_psnr(restored, clean_image) > 25


def test_clean_image_is_copied(run_fdd, tmp_path, clean_image):
    input_path = save_image(tmp_path / "in.png", clean_image)
    assert "1 unchanged" in run_fdd("restore", input_path, "-o", tmp_path / "out.png")[1]
    assert (tmp_path / "out.png").read_bytes() == input_path.read_bytes()


def test_families_run_in_order_and_are_reported(run_fdd, tmp_path, noisy_image):
    pixels = noisy_image[:40, :48]
    options = ("--family", "light", "--family", "noise", "--verbose", "--device", "cpu")
    _, output = run_fdd("restore", save_image(tmp_path / "0.png", pixels), "-o", tmp_path / "out.png", *options)
    assert "0.png: restored: light at 100%, then noise at 100%" in output
    assert "1 light + noise" in output
    expected = Restorer(families=["light", "noise"], device="cpu")(pixels)
    assert np.array_equal(load_image(tmp_path / "out.png"), expected)


def test_unknown_family_prints_one_line_and_writes_nothing(run_fdd, tmp_path, noisy_image):
    input_path = save_image(tmp_path / "x.png", noisy_image)
    status, output = run_fdd("restore", input_path, "-o", tmp_path / "out", "--family", "rust")
    assert (status, len(output.splitlines())) == (1, 1)
    assert "rust" in output
    assert list(tmp_path.iterdir()) == [input_path]
