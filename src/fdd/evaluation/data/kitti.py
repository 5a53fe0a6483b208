"""KITTI's frames and their depths: those of the depth benchmark, or those that a split file lists."""

import re
from pathlib import Path

import numpy as np

from fdd.errors import DataError
from fdd.evaluation.data.samples import require_label_file
from fdd.evaluation.data.text import read_lines
from fdd.media.directories import walk_files
from fdd.media.image import Array

DRIVE = r"(?P<drive>\d{4}_\d\d_\d\d_drive_\d{4}_sync)"
# "DATE/DRIVE 69 l", as Monodepth2 lists them, or the image's path, as most others do.
LISTED_FRAME = re.compile(DRIVE + r"(?:/?\s+(?P<index>\d+)\s+l\b|/image_02/data/(?P<stem>\d+)\.)")


def find_benchmark_pairs(files: list[Path]) -> dict[Path, Path]:
    """Pair images with depth maps in the benchmark's selection, or else in its drives: left camera, except `train`."""
    selection = [path for path in files if path.parent.name == "image" and "_sync_image_" in path.name]
    if selection:
        names = (path.name.replace("_sync_image_", "_sync_groundtruth_depth_") for path in selection)
        return {
            path: require_label_file(path.parent.with_name("groundtruth_depth") / name, path)
            for path, name in zip(selection, names, strict=True)
        }
    images = _index_frames(files, "image_02/data")
    pairs = {}
    for frame, path in _index_frames(files, "proj_depth/groundtruth/image_02").items():
        if path.parts[-6:-5] != ("train",):
            if frame not in images:
                raise DataError(f"{path} has no image: {frame[0]}/image_02/data/{path.name} is missing")
            pairs[images[frame]] = path
    return pairs


def find_split_pairs(root: Path, split: Path) -> dict[Path, Path]:
    """Pair each frame in `split` with its annotated depth map, or with its laser scan if any frame lacks a map.

    This follows the published protocols: Eigen's 697 frames use the scans, and the 652 that have maps use the maps.
    """
    frames = []
    for line in read_lines(split):
        if not (match := LISTED_FRAME.search(line.replace("\\", "/"))):
            raise DataError(f"{split}: '{line}' is not a left frame of KITTI, as 'DATE/DRIVE 69 l' or its path")
        if "None" not in line.split():  # a list of image and depth pairs marks an excluded frame with "None"
            frames.append((match["drive"], int(match["index"] or match["stem"])))
    files = list(walk_files(root))
    images = _index_frames(files, "image_02/data")
    maps = _index_frames(files, "proj_depth/groundtruth/image_02")
    depths = maps if all(frame in maps for frame in frames) else _index_frames(files, "velodyne_points/data")
    required = (images, "image_02/data"), (depths, "velodyne_points/data, and not all frames have depth maps")
    for drive, frame_index in frames:
        for paths, location in required:
            if (drive, frame_index) not in paths:
                raise DataError(f"{split} lists frame {frame_index} of {drive}; under {root} it is not in {location}")
    return {images[frame]: depths[frame] for frame in frames}


def project_scan(path: Path, size: tuple[int, int]) -> Array:
    """Project a laser scan to the left camera's (H, W) depths in meters, with 0 for pixels without a point.

    As in the published evaluations, a depth is the distance along the scanner's forward axis, and pixels are 1-based.
    """
    camera, scanner = (path.absolute().parents[3] / f"calib_{name}_to_cam.txt" for name in ("cam", "velo"))
    width, height = _read_calibration_entry(camera, "S_rect_02", 2).astype(int).tolist()
    if (height, width) != size:
        raise DataError(f"{camera} is for {width}x{height} images, and the image of {path} is {size[1]}x{size[0]}")
    if path.stat().st_size % 16:
        raise DataError(f"{path} is not a laser scan with four float32 values per point")
    points = np.fromfile(path, "<f4").reshape(-1, 4)[:, :3]
    points = points[points[:, 0] > 0]
    rotation = _read_calibration_entry(scanner, "R", 3, 3)
    translation = _read_calibration_entry(scanner, "T", 3)
    rectified = (points @ rotation.T + translation) @ _read_calibration_entry(camera, "R_rect_00", 3, 3).T
    projection = _read_calibration_entry(camera, "P_rect_02", 3, 4)
    projected = rectified @ projection[:, :3].T + projection[:, 3]
    columns, rows = (projected[:, :2] / projected[:, 2:]).round().T - 1
    is_inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
    depths = np.full(size, np.inf)
    np.minimum.at(depths, (rows[is_inside].astype(int), columns[is_inside].astype(int)), points[is_inside, 0])
    return np.nan_to_num(depths, posinf=0)


def _index_frames(files: list[Path], subdirectory: str) -> dict[tuple[str, int], Path]:
    """Return the files in each drive's `subdirectory`, by drive name and frame index."""
    parts = tuple(subdirectory.split("/"))
    return {
        (path.absolute().parts[-len(parts) - 2], int(path.stem)): path
        for path in files
        if path.parts[-len(parts) - 1 : -1] == parts and path.stem.isdecimal()
    }


def _read_calibration_entry(calibration: Path, name: str, *shape: int) -> Array:
    entries = dict(line.partition(":")[::2] for line in read_lines(calibration))
    try:
        return np.array(entries[name].split(), float).reshape(shape)
    except (KeyError, ValueError) as error:
        raise DataError(f"{calibration} has no {name} of {np.prod(shape)} numbers") from error
