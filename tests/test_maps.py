"""Label, mask and depth maps are copied, and natural images are not misclassified as maps."""

import io
from pathlib import Path, PurePath

import numpy as np
import pytest
from conftest import add_noise, list_visible_files, load_image, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter
from scipy.ndimage import gaussian_filter

from fdd.media.map_names import is_named_as_map
from fdd.media.maps import is_map
from fdd.media.reading import decode_image, read_image

pytestmark = pytest.mark.usefixtures("fake_backend")

PALETTE = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)


def make_class_map(height=96, width=128, class_count=6, seed=0):
    centers = np.random.default_rng(seed).random((class_count, 2)) * (height, width)
    rows, columns = np.mgrid[:height, :width, :1][:2]
    return np.hypot(rows - centers[:, 0], columns - centers[:, 1]).argmin(2).astype(np.uint8)


def make_depth_map(noise_std=5, valid_fraction=1.0):
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:96, :128]
    millimeters = 4500 - 25 * rows + 2 * columns - 900 * (make_class_map() == 2) + rng.normal(0, noise_std, rows.shape)
    return (millimeters * (rng.random(rows.shape) < valid_fraction)).astype(np.uint16)


def make_palette_image(indices):
    image = Image.fromarray(indices)
    image.putpalette(PALETTE.tobytes())
    return image


def round_trip(pixels, image_format="PNG", **options):
    """Encode an array or a PIL image, and return the decoded frame."""
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := io.BytesIO(), image_format, **options)
    return decode_image(file.getvalue())[0]


MAP_FACTORIES = {
    "depth": lambda: round_trip(make_depth_map()),
    "depth with holes": lambda: round_trip(make_depth_map(valid_fraction=0.9)),
    "lidar": lambda: round_trip(make_depth_map(valid_fraction=0.05)),
    "8-bit depth": lambda: round_trip((make_depth_map() // 20).astype(np.uint8)),
    "depth in three channels": lambda: round_trip(np.dstack([make_depth_map() // 20] * 3).astype(np.uint8)),
    "float depth": lambda: round_trip(make_depth_map() / np.float32(1000), "TIFF"),
    "32-bit instances": lambda: round_trip(make_class_map().astype(np.int32) * 70000, "TIFF"),
    "superpixels": lambda: round_trip(make_class_map(class_count=200)),
    "a class for each pixel": lambda: round_trip(np.random.default_rng(0).integers(0, 6, (32, 32), np.uint8)),
    "nested classes": lambda: round_trip((np.hypot(*np.ogrid[-48:48, -64:64]) // 16).astype(np.uint8)),
    "thin lines": lambda: round_trip(np.gradient(make_class_map().astype(float))[0] != 0),
    "JPEG classes": lambda: round_trip(make_class_map(), "JPEG", quality=90),
    "JPEG mask": lambda: round_trip(255 * (make_class_map() < 2).astype(np.uint8), "JPEG"),
    "JPEG colors": lambda: round_trip(PALETTE[make_class_map(192, 256)], "JPEG", quality=90),
    "WebP mask": lambda: round_trip(255 * (make_class_map() < 2).astype(np.uint8), "WEBP"),
}


@pytest.mark.parametrize("map_type", MAP_FACTORIES)
def test_maps_are_detected_by_content(map_type):
    assert is_map(MAP_FACTORIES[map_type](), PurePath("photos/0"))


@given(st.integers(8, 80), st.integers(8, 80), st.integers(2, 8), st.booleans(), st.integers(0, 99))
def test_class_maps_of_any_size_are_detected(height, width, class_count, is_indexed, seed):
    classes = make_class_map(height, width, class_count, seed)
    assert is_map(round_trip(make_palette_image(classes) if is_indexed else classes), PurePath("photos/0"))


@pytest.mark.parametrize("directory", ["photos", "gt", "face_mask_study", "depth"])
@pytest.mark.parametrize("is_gray", [False, True])
def test_natural_images_are_not_maps_in_any_directory(clean_image, directory, is_gray):
    clean_image = clean_image[..., 1] if is_gray else clean_image
    images = {
        "clean": round_trip(clean_image),
        "noisy": round_trip(add_noise(clean_image)),
        "dark": round_trip(clean_image // 14),
        "dark JPEG": round_trip(clean_image // 14, "JPEG"),
        "foggy": round_trip(clean_image // 10 + 180),
        "blurred": round_trip(
            gaussian_filter(clean_image, 1.5 if directory == "photos" or not is_gray else 0.5, axes=(0, 1))
        ),
        "blocky": round_trip(round_trip(clean_image, "JPEG", quality=7).pixels.squeeze()),
        "tiny": round_trip(Image.fromarray(clean_image).resize((32, 32))),
        "palette": round_trip(Image.fromarray(clean_image), "GIF"),
        "12-bit": round_trip(add_noise(np.atleast_3d(clean_image)[..., 0], 0.03).astype(np.uint16) * 16),
    }
    assert not [name for name, decoded in images.items() if is_map(decoded, PurePath(directory, "0"))]


def test_real_images_and_labels_are_classified_correctly(shared):
    for pattern, expected in (("real/[fnl]*/[id]*", False), ("*/test/labels", True)):
        paths = sorted(shared.glob(f"data/{pattern}/*"))[::4]
        assert paths
        assert not [path for path in paths if is_map(read_image(path), PurePath("0")) != expected]


def test_path_decides_ambiguous_content():
    decoded = round_trip(add_noise(make_class_map().astype(np.uint16) * 3000, 0.01))
    assert is_map(decoded, PurePath("disparity/0.png"))
    assert not is_map(decoded, PurePath("camera/0.png"))


def test_maps_are_copied_and_listed_for_directory_and_file_inputs(run_fdd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    maps = [save_image(Path("in/a.png"), make_depth_map()), save_image(Path("in/b.jpg"), make_class_map(), quality=90)]
    maps.append(save_image(Path("in/c.tif"), make_depth_map() / np.float32(1000)))
    for output_directory, inputs in (("directory", ["in"]), ("glob", maps)):
        status, output = run_fdd("restore", *inputs, "-o", output_directory, "--family", "light")
        assert status == 0
        assert "--force processes them as images):\n  in/a.png\n  in/b.jpg\n  in/c.tif" in output
        assert all(Path(output_directory, path.name).read_bytes() == path.read_bytes() for path in maps)
    assert "1 restored" in run_fdd("restore", maps[0], "-o", "directory", "--family", "light", "--force")[1]


def test_depth_page_of_a_restored_tiff_is_unchanged(run_fdd, tmp_path, noisy_image):
    input_path = save_image(
        tmp_path / "in.tif", noisy_image, save_all=True, append_images=[Image.fromarray(make_depth_map())]
    )
    assert "1 restored" in run_fdd("restore", input_path, "-o", tmp_path / "out.tif", "--family", "light")[1]
    assert np.array_equal(decode_image((tmp_path / "out.tif").read_bytes())[1].pixels[..., 0], make_depth_map())


@pytest.mark.parametrize(
    ("suffix", "command"),
    [
        (".png", ("restore", "--format", "tiff")),
        (".tif", ("restore", "--format", "png")),
        (".bmp", ("corrupt", "--corruption", "contrast")),
    ],
)
def test_palette_map_keeps_its_indices_in_another_format(run_fdd, tmp_path, suffix, command):
    input_path = save_image(tmp_path / f"0{suffix}", make_palette_image(make_class_map()))
    assert run_fdd(*command, input_path, "-o", tmp_path / "out")[0] == 0
    (name,) = list_visible_files(tmp_path / "out")
    assert np.array_equal(load_image(tmp_path / "out" / name), make_class_map())
    with Image.open(tmp_path / "out" / name) as result:
        assert bytes(result.getpalette()) == PALETTE.tobytes()
    assert "JPEG would change" in run_fdd("restore", input_path, "-o", tmp_path / "out.jpg")[1]


@pytest.mark.parametrize("directory", ["photos", "class_1", "long_range", "mask_2", "depth/images"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_smoothness_and_partial_names_are_no_evidence(clean_image, directory, mode):
    image = Image.fromarray(clean_image).convert(mode)
    blurred = image.filter(ImageFilter.GaussianBlur(6))
    with_clock, with_privacy_mask = blurred.copy(), blurred.copy()
    ImageDraw.Draw(with_clock).text((8, 8), "2020-01-01 10:00", "white")
    ImageDraw.Draw(with_privacy_mask).rectangle((30, 30, 90, 100), "black")
    images = {
        "blurred": round_trip(blurred),
        "blurred JPEG": round_trip(blurred, "JPEG"),
        "blurred fog": round_trip(np.asarray(blurred) // 8 + 180),
        "blurred 16-bit": round_trip(np.asarray(blurred.convert("L")).astype(np.uint16) * 16),
        "clock": round_trip(with_clock),
        "privacy mask": round_trip(with_privacy_mask),
        "pixelated": round_trip(image.reduce(8).resize(image.size, Image.Resampling.NEAREST)),
        "quality 5": round_trip(image, "JPEG", quality=5),
    }
    assert not [name for name, decoded in images.items() if is_map(decoded, PurePath(directory, "0.png"))]


def test_real_scans_gray_fog_and_compressed_images_are_not_maps(shared):
    for path in sorted(shared.glob("data/real/fog/images/*")):
        image = Image.fromarray(load_image(path)).convert("L")
        image.thumbnail((320, 320), Image.Resampling.LANCZOS, None)
        assert not is_map(round_trip(image), PurePath("0.png")), path
    for path in sorted(shared.glob("data/real/documents/images/*"))[::2]:
        with Image.open(path) as scan:
            assert not is_map(round_trip(scan.convert("L")), PurePath("0.png")), path
    for path in sorted(shared.glob("data/camvid/test/images/Seq05*")):
        assert not is_map(round_trip(load_image(path), "JPEG", quality=10), PurePath("0.jpg")), path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, True) for name in ("Labels/a/0.png", "gtFine/val/0.png", "depth_maps/0.jpg", "a/0001_depth.png")),
        *((name, True) for name in ("panoptic_val2017/0.png", "SegmentationClass/0.png", "images/masks/0.png")),
        *((name, False) for name in ("class_1/0.png", "no_mask/0.png", "a/long_range.png", "a/mask_1.jpg")),
        *((name, False) for name in ("segmentation/images/0.png", "train/0.png", "range_2/0.png", "flower/0.png")),
    ],
)
def test_only_an_exact_name_is_evidence(name, expected):
    assert is_named_as_map(PurePath(name)) == expected


def test_maps_in_named_directories_are_recognized():
    packed = make_depth_map().astype(np.int64) * 1677
    resized = [
        Image.fromarray(pixels).resize((50, 37), Image.Resampling.BILINEAR)
        for pixels in (make_class_map(), PALETTE[make_class_map()])
    ]
    maps = [
        np.dstack([packed >> shift & 255 for shift in (0, 8, 16)]).astype(np.uint8),
        *resized,
        make_depth_map(noise_std=60),
    ]
    assert [is_map(round_trip(pixels), PurePath("depth/0.png")) for pixels in maps] == [True] * 4


def test_normals_and_sensor_holes_need_no_name():
    normals = np.dstack([*np.gradient(make_depth_map().astype(float)), np.full((96, 128), 10)])
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    assert is_map(round_trip(np.rint(127.5 * (normals + 1)).astype(np.uint8)), PurePath("0.png"))
    assert is_map(round_trip(make_depth_map(noise_std=60, valid_fraction=0.97)), PurePath("0.png"))


@pytest.mark.parametrize("command", [("restore", "--family", "noise"), ("corrupt", "--corruption", "contrast")])
def test_color_sibling_identifies_noisy_depth(run_fdd, tmp_path, clean_image, command):
    save_image(tmp_path / "in/camera/0.jpg", clean_image[:96, :128])
    for stem in ("0", "1"):
        save_image(tmp_path / f"in/d435/{stem}.png", make_depth_map(noise_std=60))
    output = run_fdd(*command, tmp_path / "in", "-o", tmp_path / "out")[1]
    assert "1 copied as data" in output
    assert f"as images):\n  {tmp_path}/in/d435/0.png" in output
