"""Corruptions, chains of them, and `fdd corrupt`."""

import numpy as np
import pytest
from conftest import list_visible_files, load_image, save_image

from fdd.errors import SettingError
from fdd.evaluation.corruptions import MIXED, SETS, Condition, corrupt_image, parse_conditions


@pytest.mark.parametrize("name", SETS["all"])
def test_corruption_depends_only_on_pixels_and_seed(clean_image, name):
    image, condition = clean_image[:48, :64], Condition(name, 3)
    first = corrupt_image(image, condition)
    np.random.seed(7)
    assert np.array_equal(corrupt_image(image, condition), first)
    assert np.random.random() == np.random.RandomState(7).random()
    assert first.shape == image.shape
    assert not np.array_equal(first, image)
    if "noise" in name or name in ("glass_blur", "fog", "snow"):
        assert not np.array_equal(corrupt_image(image, condition, seed=1), first)


def test_corrupt_output_is_independent_of_worker_count(run_fdd, clean_image, tmp_path):
    data = tmp_path / "data"
    for index in range(3):
        image = load_image(save_image(data / f"images/{index}.png", clean_image[40:88, 50 * index : 50 * index + 64]))
        save_image(data / f"labels/{index}.png", image.argmax(2).astype(np.uint8))
    options = ("--corruption", "impulse_noise", "--corruption", "fog", "--severity", 1, "--severity", 5)
    for workers in (1, 2):
        _, output = run_fdd("corrupt", data, "-o", tmp_path / f"{workers}", *options, "--workers", workers)
        assert "3 corrupted" in output
    names = list_visible_files(tmp_path / "1")
    assert len(names) == 24
    assert all((tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes() for name in names)
    assert np.array_equal(
        load_image(tmp_path / "1/fog/5/images/0.png"),
        corrupt_image(load_image(data / "images/0.png"), Condition("fog", 5)),
    )
    assert np.array_equal(load_image(tmp_path / "1/fog/5/labels/0.png"), load_image(data / "labels/0.png"))


def test_corrupt_reports_image_below_minimum_size(run_fdd, tmp_path, clean_image):
    status, output = run_fdd("corrupt", save_image(tmp_path / "tiny.png", clean_image[:20]), "-o", tmp_path / "out")
    assert status == 1
    assert "tiny.png: the image is 225x20" in output


def test_chain_applies_corruptions_in_order(run_fdd, clean_image, tmp_path):
    image = clean_image[:48, :64]
    expected = corrupt_image(corrupt_image(image, Condition("fog", 2)), Condition("shot_noise", 1))
    run_fdd(
        "corrupt", save_image(tmp_path / "a.png", image), "-o", tmp_path / "out", "--corruption", "fog@2+shot_noise@1"
    )
    assert np.array_equal(load_image(tmp_path / "out/fog@2+shot_noise@1/0/a.png"), expected)
    assert not np.array_equal(corrupt_image(image, Condition("shot_noise@1+fog@2", 0)), expected)


def test_explicit_severity_takes_precedence_and_duplicates_are_removed():
    assert parse_conditions(["mixed", "fog@2 + shot_noise@1"], [1, 5]) == [Condition(chain, 0) for chain in MIXED]
    assert parse_conditions(["fog@1", "fog"], [5, 1]) == [Condition("fog", 1), Condition("fog", 5)]


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("fog@6", "1 to 5, got '6'"),
        ("fog@+snow@1", "1 to 5, got ''"),
        ("fog@1+", "unknown corruption ''"),
        ("rain@1+fog@1", "unknown corruption 'rain'"),
        ("noise@1+fog@1", "noise cannot be chained"),
        ("fog@1+pgd@1", "pgd cannot be chained"),
    ],
)
def test_malformed_chain_is_rejected(name, expected_message):
    with pytest.raises(SettingError, match=expected_message):
        parse_conditions([name], [5], extra_names=["pgd"])
