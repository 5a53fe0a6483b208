"""Clean frames to degrade, with extra weight on those that a classifier could mistake for degraded ones."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from fdd.ops.color import compute_luma
from fdd.training.augmentations import jitter_color, jitter_scene, jitter_sharpness, simulate_dark_close_ups
from fdd.training.dataset import ImageDataset
from fdd.training.degradations.fields import (
    interpolate_log,
    make_pixel_grid,
    make_unit_grid,
    sample_fractal_field,
    sample_smooth_field,
    standardize_field,
)
from fdd.training.graphics import sample_graphics
from fdd.training.rng import Rng

MAX_CROP_SIZE = 448  # a larger frame that is sharp is a mosaic of four crops
MAX_DISTINCT_GRAPHICS = 8  # rendering is slow, so a group repeats them


def sample_scenes(
    dataset: ImageDataset, families: Collection[str], step: int, count: int, size: int, rng: Rng
) -> Tensor:
    """Return (count, 3, size, size) clean frames in [0, 1] for `families` to degrade, or to stay clean if empty."""
    is_clean, is_grain, is_light = not families, "grain" in families, "light" in families
    keeps_tone = {"light", "weather"}.isdisjoint(families)
    is_detail_only = keeps_tone and not is_grain
    if size <= MAX_CROP_SIZE and rng.sample_bool(_select_probability((is_clean, 0.12), (is_detail_only, 0.025))):
        return _sample_scanned_graphics(count, size, is_clean, rng)
    if size > MAX_CROP_SIZE and not is_light and not is_grain and rng.sample_bool(0.6):
        tiles = dataset.sample_crops(step, 4 * count, size // 2, rng, wide_probability=1).unflatten(0, (count, 2, 2))
        frames = tiles.permute(0, 3, 1, 4, 2, 5).reshape(count, 3, size, size)
    else:
        frames = dataset.sample_crops(step, count, size, rng, wide_probability=0.95 if is_light else 0.6)
    if rng.sample_bool(_select_probability((is_clean, 0.07), (keeps_tone and "blur" not in families, 0.01))):
        return make_flat_surface(frames, rng)
    if rng.sample_bool(_select_probability((is_clean, 0.09), (is_detail_only, 0.04), (is_light, 0.02))):
        return make_bare_room(frames, rng)
    if rng.sample_bool(_select_probability((is_clean, 0.04), (is_grain, 0.15))):
        return simulate_dark_close_ups(frames, rng)
    if rng.sample_bool(0.5 if is_clean else 0.25):
        frames = jitter_scene(frames, rng)
    if rng.sample_bool(0.7):
        upsample_probability = _select_probability((is_grain, 0.7), (is_clean or is_light, 0.25), default=0.05)
        frames = jitter_sharpness(frames, rng, upsample_probability)
    if rng.sample_bool(0.35 if is_light else 0.6):
        frames = jitter_color(frames, rng)
    if not is_light and rng.sample_bool(0.06):
        frames = _add_vignetting(frames, rng.sample_uniform(0.3, 1.4, frames))
    if rng.sample_bool(_select_probability((is_clean, 0.07), (keeps_tone, 0.015))):
        frames = isolate_subject(frames, rng)
    return frames


def isolate_subject(frames: Tensor, rng: Rng) -> Tensor:
    """Put a region of each frame on a flat black or white background, which is not an exposure error."""
    rows, columns = (offsets - rng.sample_uniform(-0.15, 0.15, frames) for offsets in make_unit_grid(frames))
    rows = rows * rng.sample_uniform(0.6, 1.6, frames)
    distance = torch.hypot(rows, columns) if rng.sample_bool(0.55) else torch.maximum(rows.abs(), columns.abs())
    radius = interpolate_log(0.045, 0.42, rng.sample_uniform(0, 1, frames))
    outline = sample_smooth_field(frames, frames.shape[-1] * rng.sample_uniform(0.04, 0.12, frames), rng)
    distance = distance + radius * rng.sample_uniform(-0.15, 0.2, frames).clamp(min=0) * outline
    mask = torch.sigmoid((radius - distance) * interpolate_log(150, 3000, rng.sample_uniform(0, 1, frames)))
    background = (rng.sample_uniform(-0.06, 0.04, frames).clamp(min=0) + rng.sample_mask(0.25, frames)).clamp(max=1)
    return torch.lerp(background.expand_as(frames), frames, mask)


def make_bare_room(frames: Tensor, rng: Rng) -> Tensor:
    """Draw plain walls that meet in straight edges, with a few sharp patches of `frames`. Such a room is not fog."""
    size = frames.shape[-1]
    rows, columns = make_unit_grid(frames)
    room = rng.sample_uniform(0.35, 0.85, frames) * rng.sample_uniform(0.92, 1.06, frames, channels=3)
    for _ in range(rng.host.randint(0, 3)):
        angle = rng.host.choice((0, torch.pi / 2)) + rng.sample_uniform(-0.6, 0.6, frames) ** 3
        distance = rows * angle.sin() + columns * angle.cos() - rng.sample_uniform(-0.45, 0.45, frames)
        shade = rng.sample_uniform(0.6, 1.3, frames) * rng.sample_uniform(0.94, 1.06, frames, channels=3)
        room = torch.lerp(room, room * shade, (rng.host.choice((-1, 1)) * size * distance / 1.5).clamp(0, 1))
    lighting = sample_smooth_field(frames, size * rng.sample_uniform(0.15, 0.4, frames), rng)
    room = room * (1 + rng.sample_uniform(0.02, 0.16, frames) * lighting)
    for _ in range(rng.host.randint(1, 4)):
        vertical = (rows - rng.sample_uniform(-0.3, 0.45, frames)).abs() / rng.sample_uniform(0.08, 0.35, frames)
        horizontal = (columns - rng.sample_uniform(-0.45, 0.45, frames)).abs() / rng.sample_uniform(0.03, 0.2, frames)
        distance = torch.hypot(vertical, horizontal) if rng.sample_bool(0.5) else torch.maximum(vertical, horizontal)
        room = torch.lerp(room, frames.roll(rng.host.randrange(size), 2), ((1 - distance) * size / 12).clamp(0, 1))
    black_level = rng.sample_uniform(-0.08, 0.12, frames).clamp(min=0)
    return (black_level + (1 - black_level) * room).clamp(0, 1)


def make_flat_surface(frames: Tensor, rng: Rng) -> Tensor:
    """Draw asphalt, a floor or a wall, with painted lines and a patch of `frames`. Its low contrast is the scene's."""
    size = frames.shape[-1]
    rows, columns = make_pixel_grid(frames)
    color = rng.sample_uniform(0.1, 0.7, frames) * rng.sample_uniform(0.95, 1.05, frames, channels=3)
    texture_std = interpolate_log(0.006, 0.05, rng.sample_uniform(0, 1, frames))
    texture = texture_std * sample_smooth_field(frames, rng.sample_uniform(0.4, 1.2, frames), rng)
    if rng.sample_bool(0.25):  # the weave of a conveyor belt
        period = rng.sample_uniform(3, 9, frames) / (2 * torch.pi)
        texture = texture + rng.sample_uniform(0.03, 0.25, frames) * (rows / period).sin() * (columns / period).sin()
    stains = standardize_field(sample_fractal_field(frames, rng.sample_uniform(1, 2, frames), rng))
    surface = color * (1 + texture + interpolate_log(0.015, 0.1, rng.sample_uniform(0, 1, frames)) * stains)
    if rng.sample_bool(0.4):
        surface = surface * _extract_flattest_window(frames, rng)
    lighting = sample_smooth_field(frames, size * rng.sample_uniform(0.12, 0.4, frames), rng)
    surface = surface * (rng.sample_uniform(0, 0.17, frames) * lighting).exp()
    surface = _add_vignetting(surface, rng.sample_uniform(-0.8, 1.3, frames).clamp(min=0))
    for _ in range(rng.host.choice((0, 0, 0, 1, 2, 3))):
        angle = rng.sample_uniform(0, torch.pi, frames)
        period = size * rng.sample_uniform(0.15, 1.5, frames)
        across, along = rows * angle.sin() + columns * angle.cos(), rows * angle.cos() - columns * angle.sin()
        distance = ((across + size * rng.sample_uniform(0, 1, frames)) % period - period / 2).abs()
        lines = (rng.sample_uniform(0.6, 3, frames) - distance).clamp(0, 1)
        lines = lines * (along > size * rng.sample_uniform(-0.6, 0.45, frames))
        surface = torch.lerp(surface, (color * rng.sample_uniform(1.15, 2.2, frames)).expand_as(surface), lines)
    center = size * rng.sample_uniform(-0.45, 0.45, frames, channels=2)
    radius = size * rng.sample_uniform(-0.2, 0.15, frames)
    is_object = torch.hypot(rows - center[:, :1], columns - center[:, 1:]) < radius
    return torch.where(is_object, frames, surface).clamp(0, 1)


def sample_occluder(frames: Tensor, rng: Rng) -> tuple[Tensor, Tensor]:
    """Return the colors and the opacity of a pole, a privacy mask or a near object, which fog does not reach."""
    rows, columns = make_unit_grid(frames)
    columns = columns - rng.sample_uniform(-0.48, 0.48, frames)
    if rng.sample_bool(0.5):
        mask = (columns + rows * rng.sample_uniform(-0.1, 0.1, frames)).abs() < rng.sample_uniform(0.01, 0.06, frames)
    else:
        rows = rows - rng.sample_uniform(-0.4, 0.5, frames)
        half_width = rng.sample_uniform(0.04, 0.2, frames)
        half_height = rng.sample_uniform(0.04, 0.2, frames)
        mask = (columns.abs() < half_width) & (rows.abs() < half_height)
    if rng.sample_bool(0.35):
        return frames.roll(1, 0) * rng.sample_uniform(0.3, 1, frames), mask.float()
    color = rng.sample_uniform(-0.12, 0.3, frames).clamp(min=0) * rng.sample_uniform(0.85, 1.15, frames, channels=3)
    return color.expand_as(frames), mask.float()


def _add_vignetting(frames: Tensor, strength: Tensor) -> Tensor:
    return frames * (1 - strength * torch.hypot(*make_unit_grid(frames)).square())


def _extract_flattest_window(frames: Tensor, rng: Rng) -> Tensor:
    """Return the luma of each frame's window of lowest contrast, enlarged to the frame and divided by its mean."""
    size = frames.shape[-1]
    window_size = size // rng.host.randint(3, 6)
    windows = functional.unfold(compute_luma(frames) + 0.05, window_size, stride=window_size // 2).mT
    windows = windows / windows.mean(2, keepdim=True)
    flattest = windows.take_along_dim(windows.std(2, keepdim=True).argmin(1, keepdim=True), 1)
    return functional.interpolate(flattest.unflatten(2, (window_size, window_size)), size, mode="bicubic")


def _select_probability(*cases: tuple[bool, float], default: float = 0) -> float:
    """Return the probability of the first (condition, probability) in `cases` whose condition is true."""
    return next((probability for condition, probability in cases if condition), default)


def _sample_scanned_graphics(count: int, size: int, is_clean: bool, rng: Rng) -> Tensor:
    distinct = sample_graphics(min(count, MAX_DISTINCT_GRAPHICS), size, rng)
    graphics = distinct[torch.arange(count, device=rng.device) % len(distinct)]
    if is_clean and rng.sample_bool(0.4):  # scanner noise, which does not affect task models
        noise_std = rng.sample_uniform(0, 0.025, graphics)
        graphics = graphics + noise_std * rng.randn(count, rng.host.choice((1, 3)), size, size)
    return graphics.clamp(0, 1)
