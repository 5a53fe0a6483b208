"""Degradations of airlight, exposure, contrast and illuminant color."""

import torch
from torch import Tensor
from torch.nn import functional

from fdd.ops.color import compute_luma
from fdd.training.degradations.fields import (
    convolve_image,
    interpolate_log,
    make_gaussian_kernel,
    make_pixel_grid,
    make_unit_grid,
    normalize_range,
    sample_fractal_field,
    sample_smooth_field,
    standardize_field,
)
from fdd.training.degradations.noise import add_camera_noise
from fdd.training.rng import Rng

HALF_VISIBLE_TRANSMISSION = 0.06  # where haze transmits this fraction, its target is half scene and half sky


def add_fog(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Apply Koschmieder's law, with a heterogeneous airlight or density. The density may also grow with height."""
    # A training frame is several times smaller than a real one, whose fog is smooth at the scale of a pixel.
    variation = sample_fractal_field(image, rng.sample_uniform(1.7, 2.4, image), rng)
    variation = convolve_image(variation, make_gaussian_kernel(rng.sample_uniform(0.5, 2, image)))
    variation = normalize_range(variation) - 0.5
    airlight_mask = rng.sample_mask(0.7, image)
    height = -make_pixel_grid(image)[0] / image.shape[-2]
    density = rng.sample_uniform(0, 0.8, image) * variation + rng.sample_uniform(0, 1.5, image) * height
    depth = 1 + (1 - airlight_mask) * density
    airlight = rng.sample_uniform(0.55, 0.95, image) - 0.25 * airlight_mask
    airlight = airlight * (1 + airlight_mask * rng.sample_uniform(1, 2.6, image) * variation)
    tint = 1 + rng.sample_mask(0.4, image) * rng.sample_uniform(-0.06, 0.06, image, channels=3)
    return torch.lerp(airlight.clamp(0, 1) * tint, image, interpolate_log(0.55, 0.16, strength) ** depth.clamp(min=0.1))


def add_haze(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Return the hazy image of `synthesize_haze`."""
    return synthesize_haze(image, strength, rng)[0]


def synthesize_haze(image: Tensor, strength: Tensor, rng: Rng) -> tuple[Tensor, Tensor]:
    """Return a hazy image, whose haze is smooth and grows with distance as on a road, and its restoration target.

    The target keeps the scene's desaturated colors, and fades to a bright neutral sky where the transmission is near
    zero. With the clear scene as its target, a network amplifies codec blocks in the chroma, and fills skies with the
    scene's mean color.
    """
    # With a clear foreground, the far transmission must be near zero for the image to count as fog.
    clear_mask = rng.sample_mask(0.5, image)
    near = interpolate_log(0.8, 0.3, strength) * rng.sample_uniform(0.8, 1.2, image)
    near = torch.lerp(near, rng.sample_uniform(0.8, 1, image), clear_mask)
    far = torch.lerp(interpolate_log(0.3, 0.06, strength), interpolate_log(0.08, 0.015, strength), clear_mask)
    distance = _sample_depth(image, 1 - clear_mask, rng)
    horizon = torch.sigmoid((rng.sample_uniform(0.55, 1.35, image) - distance) * rng.sample_uniform(8, 25, image))
    transmission = near * (far / near) ** distance * horizon
    transmission = torch.lerp(transmission, rng.sample_uniform(0.7, 1, image), _sample_foreground_mask(image, rng))
    tint = 1 + rng.sample_uniform(-0.05, 0.05, image, channels=3)
    dust = rng.sample_mask(0.2, image) * 0.7 * rng.sample_uniform(0, 1, image) ** 2
    tint = tint * torch.cat([1 + dust / 2, 1 + 0 * dust, 1 - dust], 1)
    sky = 1 - rng.sample_uniform(0, 0.4, image) * make_pixel_grid(image)[0] / image.shape[-2]
    sky_std = rng.sample_uniform(0, 0.06, image)
    sky = sky + sky_std * sample_smooth_field(image, image.shape[-1] * rng.sample_uniform(0.2, 0.4, image), rng)
    airlight = ((0.92 - 0.62 * rng.sample_uniform(0, 1, image) ** 2) * tint * sky).clamp(0.01, 1)
    overcast = torch.lerp(compute_luma(image), image, rng.sample_uniform(0.45, 1, image))
    scene = overcast * rng.sample_uniform(0.4, 1.1, image)
    scattered = convolve_image(scene, make_gaussian_kernel(rng.sample_uniform(0.2, 1.3, image)))
    scene = torch.lerp(scattered, scene, transmission).clamp(min=1e-4)
    gamma = rng.sample_uniform(1, 1.8, image)  # airlight is added in linear light, before the camera's tone curve
    hazy = torch.lerp(airlight**gamma, scene**gamma, transmission) ** (1 / gamma)
    # The lens adds vignetting, and the camera partly stretches the contrast of such a flat image.
    vignetting = rng.sample_uniform(-1, 1.1, image).clamp(min=0)
    hazy = hazy * (1 - vignetting * _sample_radial_distance(image, 0.3, rng).square().clamp(max=0.6))
    black_level = compute_luma(hazy).amin((2, 3), keepdim=True) * rng.sample_uniform(-0.7, 1, image).clamp(0, 0.8)
    visibility = transmission * (1 + HALF_VISIBLE_TRANSMISSION) / (transmission + HALF_VISIBLE_TRANSMISSION)
    target = torch.lerp(0.55 + 0.4 * compute_luma(airlight), overcast, visibility)
    return (hazy - black_level) / (1 - black_level), target


def simulate_underwater(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Attenuate red the most, and add green or blue backscatter."""
    blueness = rng.sample_uniform(0, 1, image)
    color = torch.cat([rng.sample_uniform(0.02, 0.3, image), 0.7 - 0.25 * blueness, 0.3 + 0.45 * blueness], 1)
    depth = interpolate_log(0.7, 1.8, strength) * (0.6 + 0.7 * _sample_depth(image, 1, rng))
    backscatter = color * rng.sample_uniform(0.6, 1.1, image)
    return torch.lerp(backscatter, image * color**0.3, torch.exp(-depth * (1.3 - color)))


def add_color_cast(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Apply a large white balance error in a random chroma direction."""
    direction = rng.randn(len(image), 3, 1, 1)
    direction = functional.normalize(direction - direction.mean(1, keepdim=True))
    return image * torch.exp(interpolate_log(0.32, 1, strength) * (direction - rng.sample_uniform(-0.05, 0.3, image)))


def apply_gamma_error(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Darken or brighten the midtones, as when a gamma curve is applied twice or not at all."""
    return image.clamp(min=1e-6) ** (interpolate_log(2.2, 4, strength) ** (2 * rng.sample_mask(0.55, image) - 1))


def add_uneven_lighting(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Darken part of the frame strongly: toward the corners, or in patches."""
    if rng.sample_bool(0.5):
        shade = (_sample_radial_distance(image, 0.1, rng) / rng.sample_uniform(0.45, 0.65, image)).square().clamp(max=1)
    else:
        patches = sample_smooth_field(image, image.shape[-1] * rng.sample_uniform(0.1, 0.3, image), rng)
        shade = torch.sigmoid(patches * rng.sample_uniform(2, 8, image))
    return image * interpolate_log(0.2, 0.06, strength) ** shade


def add_glare(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Add veiling glare around a point light source, such as the sun or a headlight."""
    falloff = 1 / (1 + (_sample_radial_distance(image, 0.5, rng) / interpolate_log(0.3, 0.7, strength)).square())
    warmth = rng.sample_uniform(0, 0.25, image)
    color = torch.cat([1 + 0 * warmth, 1 - warmth / 3, 1 - warmth], 1)
    return torch.lerp(image, color, falloff * rng.sample_uniform(0.7, 0.9, image))


def reduce_contrast(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Blend toward the mean color, or toward a random gray level."""
    gray_level = rng.sample_uniform(0.25, 0.75, image)
    center = torch.lerp(image.mean((2, 3), keepdim=True), gray_level, rng.sample_mask(0.25, image))
    return torch.lerp(center, image, interpolate_log(0.38, 0.035, strength))


def overexpose_image(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Raise the gain and the black level, and clip per channel or at a constant hue."""
    lift_fraction = rng.sample_uniform(0, 1, image).mul(2).clamp(max=1)
    gain = 1 + (1 - lift_fraction) * (1 + 2 * strength)
    lift = lift_fraction * (0.18 + 0.42 * strength)
    peak = image.amax(1, keepdim=True)
    same_hue = (image + 1e-4) / (peak + 1e-4) * (gain * peak + lift).clamp(max=1)
    return torch.lerp(gain * image + lift, same_hue, rng.sample_mask(0.6, image))


def darken_image(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Lower the gain, and add the noise and the color cast of low light. Highlights may stay bright."""
    gain = interpolate_log(0.34, 0.04, strength)
    noisy = add_camera_noise(image, 0.8 * strength, rng)
    noisy = torch.lerp(image, noisy, rng.sample_uniform(0, 0.7, image)).clamp(1e-6, 1)
    dark = gain * noisy ** rng.sample_uniform(0.9, 1.5, image) * rng.sample_uniform(0.93, 1.07, image, channels=3)
    field = sample_smooth_field(image, image.shape[-1] * rng.sample_uniform(0.01, 0.04, image), rng)
    spots = (2 * field - 3).clamp(0, 1)
    highlights = spots * (4 * image - 2.4).clamp(0, 1) * rng.sample_mask(0.6, image)
    return torch.lerp(dark, image * rng.sample_uniform(0.3, 0.8, image), highlights)


def underexpose_sensor(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Underexpose in linear light, and add shot and read noise that demosaicing has correlated."""
    exposure = interpolate_log(0.08, 0.0015, strength)
    linear = image.clamp(min=1e-4) ** 2.2 * exposure * rng.sample_uniform(0.8, 1.2, image, channels=3)
    field = sample_smooth_field(image, rng.sample_uniform(0.3, 0.9, image), rng, channels=4)
    noise = field[:, :1] * rng.sample_uniform(0.3, 1, image) + field[:, 1:] * rng.sample_uniform(0.3, 1, image)
    noise_level = interpolate_log(0.015, 0.14, rng.sample_uniform(0, 1, image))
    std = noise_level * (0.2 * linear * exposure + (0.03 * exposure) ** 2).sqrt()
    toe = exposure * rng.sample_uniform(0, 0.05, image) + 1e-6
    return ((linear + std * noise).clamp(min=0) + toe) ** (1 / 2.2) - toe ** (1 / 2.2)


def apply_excess_gain(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Multiply by a gain that clips the highlights and leaves black as it is."""
    brightness = image.mean((1, 2, 3), keepdim=True)
    amplified = image * interpolate_log(1.9, 3.8, strength) * rng.sample_uniform(0.95, 1.05, image)
    return amplified * (0.4 / brightness).clamp(1, 1.6)


def oversaturate_colors(image: Tensor, strength: Tensor, rng: Rng) -> Tensor:
    """Raise the saturation: around the luma, or at a constant hue and maximum channel."""
    factor = interpolate_log(2.5, 20, strength)
    if rng.sample_bool(0.3):
        return torch.lerp(compute_luma(image), image, factor.sqrt() + 1)
    maximum, minimum = image.amax(1, keepdim=True), image.amin(1, keepdim=True)
    return maximum - (maximum - image) * torch.minimum(factor, maximum / (maximum - minimum + 1e-5))


def _sample_depth(image: Tensor, flatness: Tensor | float, rng: Rng) -> Tensor:
    """Sample a plausible depth map in [0, 1] from a ground plane, side walls and brightness (bright is far).

    Where `flatness` is 1, the depth may be nearly constant.
    """
    rows, columns = make_unit_grid(image)
    ground = 1 / (1 + rng.sample_uniform(1, 7, image) * (rows - rng.sample_uniform(-0.3, 0.25, image)).clamp(min=0))
    walls = 1 - rng.sample_uniform(0, 1, image) * (columns - rng.sample_uniform(-0.2, 0.2, image)).abs()
    objects = sample_smooth_field(image, image.shape[-1] * rng.sample_uniform(0.06, 0.25, image), rng)
    brightness = standardize_field(
        convolve_image(compute_luma(image), make_gaussian_kernel(rng.sample_uniform(1, 2, image)))
    )
    depth = ground * walls + rng.sample_uniform(0, 0.12, image) * objects
    depth = depth + rng.sample_uniform(0, 0.12, image) * brightness
    foreground = torch.sigmoid(12 * (objects - 0.3 * brightness - rng.sample_uniform(1, 2.5, image)))
    depth = normalize_range(depth) * (1 - foreground * rng.sample_uniform(0.3, 0.9, image))
    constant_depth = rng.sample_uniform(0.4, 1, image)
    return torch.lerp(depth, constant_depth, flatness * rng.sample_uniform(-0.3, 0.8, image).clamp(min=0))


def _sample_foreground_mask(image: Tensor, rng: Rng) -> Tensor:
    """Sample a mask of objects that are visible through any fog, such as cars and their lights.

    They are dark or saturated, and in the lower part of the frame. About a third of the masks are empty.
    """
    rows = make_pixel_grid(image)[0] / image.shape[-2]
    location_prior = sample_smooth_field(image, image.shape[-1] * rng.sample_uniform(0.04, 0.12, image), rng)
    location_prior = location_prior - 12 * (rows - rng.sample_uniform(0.05, 0.3, image)).square()
    saturation = standardize_field(image.amax(1, keepdim=True) - image.amin(1, keepdim=True))
    salience = torch.maximum(-standardize_field(compute_luma(image)), saturation)
    salience = location_prior + 0.7 * convolve_image(salience, make_gaussian_kernel(rng.sample_uniform(0.8, 2, image)))
    threshold = salience.flatten(1).quantile(1 - 0.25 * rng.host.uniform(0.3, 1) ** 2, 1)[:, None, None, None]
    return torch.sigmoid(8 * (salience - threshold)) * rng.sample_mask(0.65, image)


def _sample_radial_distance(image: Tensor, max_offset: float, rng: Rng) -> Tensor:
    """Return each pixel's distance, in image sizes, from a random point within `max_offset` of the center."""
    rows, columns = make_unit_grid(image)
    rows = rows - rng.sample_uniform(-max_offset, max_offset, image)
    columns = columns - rng.sample_uniform(-max_offset, max_offset, image)
    return torch.hypot(rows, columns)
