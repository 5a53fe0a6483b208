"""Statistics that distinguish maps from natural images. `pixels` is (H, W, C), and `rows` is a sample of its rows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fdd.media.image import Array

MAX_CLASS_COUNT = 32  # in one image
MIN_NATURAL_TEXTURE = 0.07  # `measure_texture` of a natural image, except in thick fog or blur
JPEG_BLOCK_SIZE = 8
SAMPLED_ROW_COUNT = 64


def encode_colors(rows: Array) -> Array:
    """Return (H, W), with one number for each distinct color."""
    return rows[..., 0] if rows.shape[2] == 1 else rows.astype(np.int64) @ 65536 ** np.arange(3)


def has_class_values(codes: Array, texture: float, is_map_name: bool) -> bool:
    """Return whether the exact `codes` identify regions, however small the regions are."""
    levels, counts = np.unique(codes, return_counts=True)
    changes = codes[:, 1:] != codes[:, :-1]
    change_rate = changes.mean()
    if max(codes.shape) < 28 and len(levels) <= 16 and change_rate < 0.6:
        return True
    if len(levels) > 256:
        return False
    # Antialiased text is flat too, but reaches its levels through single pixels.
    has_transitions = (changes[:, 1:] & changes[:, :-1]).mean() > 0.3 * change_rate
    if len(levels) > MAX_CLASS_COUNT and (change_rate > 0.35 or has_transitions):
        return False
    if has_transitions and counts[-1] > codes.size / 2:  # text on a white background
        return False
    if texture < MIN_NATURAL_TEXTURE:
        # Nested classes are in order. So are the few levels of thick fog, which are consecutive and far from 0.
        has_few_levels = len(levels) <= 8 and change_rate < 0.15 and (levels[0] <= 1 or np.ptp(levels) > 32)
        return bool(has_few_levels) or _measure_disorder(codes) > 0.65
    return _measure_disorder(codes) > (0.8 if is_map_name or change_rate < 0.35 else 0.93)


def has_class_regions(rows: Array, codes: Array, texture: float, is_map_name: bool) -> bool:
    """Return whether a few flat, unordered colors cover `rows`, with ringing or interpolation only between them."""
    changes = codes[:, 1:] != codes[:, :-1]
    is_flat = ~(changes[:, :-2] | changes[:, 1:-1] | changes[:, 2:])
    if is_flat.mean() < 0.3:
        return False
    flat_codes, flat_colors = codes[:, :-3][is_flat], rows[:, :-3][is_flat]
    levels, first_indices, counts = np.unique(flat_codes, return_index=True, return_counts=True)
    is_common = counts > 0.01 * len(flat_codes)
    if not 2 <= is_common.sum() <= 16 or counts[is_common].sum() < 0.8 * len(flat_codes):
        return False
    colors = flat_colors[first_indices[is_common]].astype(np.float32)
    errors = np.abs(rows[:, :: max(1, rows.shape[1] // 128), None] - colors).max(3).min(2)
    outlier_fraction = (errors > np.ptp(colors, axis=0).max() / 8).mean()
    brightness = flat_colors.sum(1)[np.isin(flat_codes, levels[is_common])]
    distances = np.abs(colors[:, None] - colors).max(2)
    is_isolated = ((distances > 0) & (distances < 4)).sum(1) == 0
    # Class IDs are consecutive numbers, and so are the levels of a smooth image, which lack sharp edges.
    are_distinct = counts[is_common][is_isolated].sum() > 0.6 * len(flat_codes)
    are_distinct &= texture < MIN_NATURAL_TEXTURE or not _has_block_artifacts(codes, is_flat)
    are_ids = rows.shape[2] == 1 and np.median(colors) < MAX_CLASS_COUNT and is_flat.mean() > 0.5 and texture < 0.11
    return bool(
        (are_distinct or are_ids)
        and outlier_fraction < (0.2 if is_map_name else 0.1)
        and _measure_disorder(brightness) > (0.6 if is_map_name else 0.7)
    )


def is_sparse(values: Array) -> bool:
    """Return whether (H, W) `values` are scattered measurements among zeros, as from a lidar."""
    is_measured = values > 0
    if not 0 < is_measured.mean() < 0.5:
        return False
    is_scattered = (is_measured[:, 1:] != is_measured[:, :-1]).sum() > is_measured.sum() / 2
    return bool(is_scattered and np.percentile(values[is_measured], 5) > 32)


def has_sensor_holes(values: Array) -> bool:
    """Return whether (H, W) `values` have zeros far below every measurement, other than in whole rows or columns."""
    interior = values[values.any(1)][:, values.any(0)]
    if not interior.size or (interior == 0).mean() < 0.002:
        return False
    minimum, median = np.percentile(interior[interior > 0], [0.1, 50])
    return bool(minimum > max(32, median / 20))


def has_occlusion_edges(values: Array) -> bool:
    """Return whether (H, W) `values` are smooth gradients, separated by contours of one-pixel discontinuities."""
    samples = [lines[:: max(1, len(lines) // SAMPLED_ROW_COUNT)].astype(np.float32) for lines in (values, values.T)]
    if min(values.shape) < 16 or np.unique(samples[0], return_counts=True)[1][1:].max(initial=0) > samples[0].size / 2:
        return False  # a document's uniform background
    value_range = _measure_value_range(samples[0])
    has_contours = False
    energies = np.zeros(2)  # of the steps with and without the median filter
    for rows in samples:
        steps = np.diff(rows)
        directions = np.sign(steps[np.abs(steps) > max(1, 0.003 * value_range)])
        if (directions[1:] != directions[:-1]).sum() > 0.1 * steps.size or steps.any(0).mean() < 0.6:
            return False  # sensor noise, or pixelation
        filtered = np.sort(sliding_window_view(rows, 9, 1))[..., 4]  # the median removes thin strokes
        is_discontinuity = _find_discontinuities(filtered, value_range)
        is_discontinuity &= _find_discontinuities(rows[:, 4:-4], value_range)
        energies += np.square(np.diff(filtered)).sum(), np.square(steps[:, 4:-4]).sum()
        # An overlaid clock spans too few rows, and a border or a privacy mask too few columns.
        has_contours |= bool(is_discontinuity.any(1).mean() > 0.15 and is_discontinuity.any(0).sum() >= 8)
    # The sharp edges in a foggy image belong to small objects, which the median removes.
    return has_contours and bool(energies[0] > (0.7 if values.itemsize == 1 else 0.5) * energies[1])


def has_unit_vectors(rows: Array, white_level: int) -> bool:
    """Return whether the colors, scaled to [-1, 1], have length 1, as surface normals do. Black is no measurement."""
    lengths = np.linalg.norm(rows[rows.any(2)] * np.float32(2 / white_level) - 1, axis=1)
    return bool((np.abs(lengths - 1) < 0.03).mean() > 0.9)


def measure_channel_correlation(pixels: Array) -> float:
    """Return the mean correlation of the three channels' gradients. Shading makes it high in natural images."""
    thumbnail = pool_pixels(pixels, 16)
    gradients = np.vstack([np.diff(thumbnail, axis=axis).reshape(-1, 3) for axis in (0, 1)])
    gradients /= np.linalg.norm(gradients, axis=0) + 1e-6
    return float((gradients.T @ gradients)[np.triu_indices(3, 1)].mean())


def measure_texture(pixels: Array) -> float:
    """Return the fraction of a thumbnail that a median filter changes. That filter preserves gradients and edges."""
    stride = max(1, min(pixels.shape[:2]) // 96)
    thumbnail = pixels[::stride, ::stride].mean(2, np.float32)
    line = np.concatenate([thumbnail.ravel(), thumbnail.T.ravel()])
    line = line[line > 0]  # zero means no measurement, or is an image's black border
    if len(line) < 5:
        return 0
    detail = np.abs(line[2:-2] - np.sort(sliding_window_view(line, 5))[:, 2])
    return float((detail > 0.02 * _measure_value_range(line)).mean())


def pool_pixels(pixels: Array, size: int = 32) -> Array:
    """Average-pool the nonzero pixels to a shorter side of about `size`, which removes noise and keeps texture."""
    stride = max(1, min(pixels.shape[:2]) // size)
    windows = sliding_window_view(pixels, (stride, stride), (0, 1))[::stride, ::stride]
    return windows.sum((3, 4), np.float32) / np.maximum(1, windows.any(2, keepdims=True).sum((3, 4)))


def _find_discontinuities(rows: Array, value_range: float) -> Array:
    """Return a mask of the steps along `rows` that are large, and larger than both adjacent steps together."""
    steps = np.abs(np.diff(rows))
    return steps[:, 1:-1] > np.maximum(max(3, 0.02 * value_range), 1.2 * (steps[:, :-2] + steps[:, 2:]))


def _has_block_artifacts(codes: Array, is_flat: Array) -> bool:
    """Return whether flat colors meet on the block grid, as after heavy JPEG compression of a natural image.

    `is_flat` marks the start of each run of four equal `codes`.
    """
    columns = np.nonzero(is_flat[:, :-4] & is_flat[:, 4:] & (codes[:, :-7] != codes[:, 4:-3]))[1]
    return bool(np.bincount(columns % JPEG_BLOCK_SIZE, minlength=1).max() > max(0.5 * len(columns), len(codes) / 2))


def _measure_disorder(values: Array) -> float:
    """Return the rank distance of unequal neighbors relative to random order: about 1 for classes, else less."""
    levels, counts = np.unique(values, return_counts=True)
    steps = np.abs(np.diff(levels.searchsorted(values)))
    if not steps.any():
        return 1
    fractions, ranks = counts / values.size, np.arange(len(levels))
    expected_step = fractions @ np.abs(ranks[:, None] - ranks) @ fractions / (1 - fractions @ fractions)
    return float(steps[steps > 0].mean() / expected_step)


def _measure_value_range(values: Array) -> float:
    return float(np.ptp(np.percentile(values, [1, 99])))
