"""Depth maps: NYU Depth v2, KITTI, and `images/` beside `labels/`."""

from pathlib import Path

import numpy as np

from fdd.errors import DataError
from fdd.evaluation.data import kitti
from fdd.evaluation.data.maps import MAP_SUFFIXES, make_map_label, read_map
from fdd.evaluation.data.samples import Dataset, find_generic_pairs, make_clean_sample, require_label_file
from fdd.evaluation.tasks.depth import MIN_DEPTH, DepthMap
from fdd.media.directories import find_images
from fdd.media.image import Array

GARG_CROP = (0.40810811, 0.99189189, 0.03594771, 0.96405229)
NYU_SIZE = (480, 640)
UINT16_MAX = 65535
MAX_MEASURED_VALUE = 1e9  # below the maximum of every 32-bit format, and below Blender's background depth of 1e10


def read_depth_dataset(root: Path, split: Path | None = None) -> Dataset | None:
    """Return the dataset at `root`, or None if it has no labels. `split` lists the KITTI frames to score."""
    note = ""
    if split is not None:
        pairs = kitti.find_split_pairs(root, split)
        read = _read_kitti
        ground_truth = "laser scans" if any(path.suffix == ".bin" for path in pairs.values()) else "annotated depths"
        layout = f"KITTI, {split.name}, against the {ground_truth}"
    elif (root / "labels").is_dir():
        layout, pairs = find_generic_pairs(root, (*MAP_SUFFIXES, ".npy"))
        read = _read_generic
    elif pairs := kitti.find_benchmark_pairs(files := find_images(root)):
        layout, read = "KITTI", _read_kitti
        note = "these are the depth benchmark's frames; to score the Eigen split, pass its frame list as --split"
    elif pairs := _find_nyu_pairs(files):
        layout, read = "NYU Depth v2", _read_nyu
    else:
        return None
    samples = [make_clean_sample(root, image, make_map_label(path, read)) for image, path in pairs.items()]
    return Dataset(layout, samples, note=note)


def _find_nyu_pairs(files: list[Path]) -> dict[Path, Path]:
    """Pair `rgb_N.jpg` with `sync_depth_N.png`, and `N_colors.png` with `N_depth.png`: in the test split, if any."""
    pairs = {}
    test_files = [path for path in files if {"test", "nyu2_test"} & set(path.parts[-3:-1])]
    for path in test_files or files:
        if path.name.startswith("rgb_"):
            pairs[path] = require_label_file(path.with_name(f"sync_depth_{path.stem.removeprefix('rgb_')}.png"), path)
        elif path.stem.endswith("_colors"):
            pairs[path] = require_label_file(path.with_name(f"{path.stem.removesuffix('_colors')}_depth.png"), path)
    return pairs


def _read_generic(path: Path, size: tuple[int, int]) -> DepthMap:
    values = read_map(path, size)
    if values.dtype == np.uint8:
        depths = values + 0.5  # levels of a relative depth, of which 0 is also a measurement
    else:
        units_per_meter = 1 if values.dtype.kind == "f" else 1000
        depths = values / units_per_meter
    return _make_depth_map(path, np.where(_mask_missing(values), 0, depths), np.s_[:, :], float("inf"))


def _mask_missing(values: Array) -> Array:
    """Return where `values` holds its format's maximum, with which sensors and renderers mark "no measurement"."""
    float_values = values.astype(np.float64)
    is_missing = ~np.isfinite(float_values) | (float_values == UINT16_MAX) | (float_values > MAX_MEASURED_VALUE)
    if values.dtype.kind == "f":
        return (
            is_missing | (float_values == np.finfo(np.float16).max) | np.isclose(float_values, UINT16_MAX / 1000, 1e-7)
        )
    return is_missing | (float_values == np.iinfo(np.int16).max) if values.dtype == np.int16 else is_missing


def _read_nyu(path: Path, size: tuple[int, int]) -> DepthMap:
    if size != NYU_SIZE:
        raise DataError(f"{path} is {size[1]}x{size[0]}, and NYU Depth v2 is 640x480; put it in images/ and labels/")
    return _make_depth_map(path, _read_16_bit_map(path, size) / 1000, np.s_[45:471, 41:601], 10)


def _read_kitti(path: Path, size: tuple[int, int]) -> DepthMap:
    top, bottom, left, right = (np.array(GARG_CROP) * np.repeat(size, 2)).astype(int)
    depths = kitti.project_scan(path, size) if path.suffix == ".bin" else _read_16_bit_map(path, size) / 256
    return _make_depth_map(path, depths, np.s_[top:bottom, left:right], 80)


def _read_16_bit_map(path: Path, size: tuple[int, int]) -> Array:
    if (values := read_map(path, size)).dtype == np.uint8:
        raise DataError(f"{path} is 8-bit, and this dataset's depth maps are 16-bit")
    return values


def _make_depth_map(path: Path, depths: Array, window: tuple[slice, slice], max_depth: float) -> DepthMap:
    scored_depths = np.zeros(depths.shape, np.float32)
    scored_depths[window] = (depths * ((depths > MIN_DEPTH) & (depths <= max_depth)))[window]
    if not scored_depths.any():
        raise DataError(f"{path} has no measured depth to score")
    return DepthMap(scored_depths, max_depth)
