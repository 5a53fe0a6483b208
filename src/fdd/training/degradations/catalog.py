"""Every degradation type, by the name that `--leave-out` takes, with its family, condition and sampling weight."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fdd.training.degradations import digital, lens, light, noise, optics, weather
from fdd.training.rng import Rng


class DegradationType(NamedTuple):
    """A degradation function, the classifier's target condition for it, and its sampling weight in its family."""

    apply: Callable[[Tensor, Tensor, Rng], Tensor]
    condition: str
    weight: float


ZOOM_BLUR_TYPE = "approach"

# By family, in the order in which they affect an image. The keys are `--leave-out` values, which checkpoints store.
CATALOG: dict[str, dict[str, DegradationType]] = {
    "light": {
        "haze": DegradationType(light.add_haze, "fog", 8),
        "fog": DegradationType(light.add_fog, "fog", 5.5),
        "flat_contrast": DegradationType(light.reduce_contrast, "low_contrast", 2.5),
        "wrong_gamma": DegradationType(light.apply_gamma_error, "low_contrast", 0.7),
        "overexposure": DegradationType(light.overexpose_image, "overexposure", 3.5),
        "excess_gain": DegradationType(light.apply_excess_gain, "overexposure", 1.2),
        "glare": DegradationType(light.add_glare, "overexposure", 0.8),
        "darkness": DegradationType(light.darken_image, "low_light", 2.5),
        "sensor_low_light": DegradationType(light.underexpose_sensor, "low_light", 2.8),
        "uneven_light": DegradationType(light.add_uneven_lighting, "low_light", 0.3),
        "colour_cast": DegradationType(light.add_color_cast, "color_cast", 1.7),
        "underwater": DegradationType(light.simulate_underwater, "color_cast", 0.9),
        "oversaturation": DegradationType(light.oversaturate_colors, "color_cast", 1.2),
    },
    "weather": {
        "precipitation": DegradationType(weather.add_precipitation, "precipitation", 4.5),
        "rain": DegradationType(weather.add_rain, "precipitation", 1.3),
        "snowflakes": DegradationType(weather.add_snowflakes, "precipitation", 0.9),
        "ice": DegradationType(weather.add_ice, "lens_obstruction", 4.8),
        "scratches": DegradationType(weather.add_scratches, "lens_obstruction", 0.4),
        "textured_glass": DegradationType(lens.add_textured_glass, "lens_obstruction", 2.3),
        "droplets": DegradationType(lens.add_droplets, "lens_obstruction", 1.7),
        "dirt": DegradationType(lens.add_dirt, "lens_obstruction", 3.6),
        "smudge": DegradationType(lens.add_smudge, "lens_obstruction", 0.6),
    },
    "distortion": {
        "frosted_glass": DegradationType(optics.add_frosted_glass, "distortion", 4),
        "turbulence": DegradationType(optics.add_turbulence, "distortion", 3.5),
        ZOOM_BLUR_TYPE: DegradationType(optics.add_zoom_blur, "motion_blur", 4),
        "colour_fringes": DegradationType(optics.add_chromatic_aberration, "distortion", 0.7),
        "ghosting": DegradationType(optics.add_ghosting, "distortion", 0.5),
        "line_jitter": DegradationType(optics.add_line_jitter, "distortion", 0.5),
        "random_filter": DegradationType(optics.apply_random_filter, "distortion", 0.4),
    },
    "blur": {
        "defocus": DegradationType(optics.add_defocus_blur, "defocus", 4),
        "misted_lens": DegradationType(optics.add_halo_blur, "defocus", 0.9),
        "gaussian_blur": DegradationType(optics.add_gaussian_blur, "defocus", 1.5),
        "binning": DegradationType(optics.add_box_blur, "defocus", 0.4),
        "shake": DegradationType(optics.add_motion_blur, "motion_blur", 4.5),
        "hand_shake": DegradationType(optics.add_camera_shake, "motion_blur", 1.2),
        "rotational_blur": DegradationType(optics.add_rotational_blur, "motion_blur", 0.4),
    },
    "grain": {"sensor_grain": DegradationType(noise.add_sensor_grain, "noise", 1)},
    "noise": {
        "read_noise": DegradationType(noise.add_read_noise, "noise", 4),
        "photon_noise": DegradationType(noise.add_photon_noise, "noise", 2.3),
        "stuck_pixels": DegradationType(noise.add_impulse_noise, "noise", 2.3),
        "camera_noise": DegradationType(noise.add_camera_noise, "noise", 1.8),
        "coloured_noise": DegradationType(noise.add_colored_noise, "noise", 0.9),
        "multiplicative_noise": DegradationType(noise.add_multiplicative_noise, "noise", 0.6),
        "interference": DegradationType(noise.add_interference, "interference", 0.8),
        "structured_noise": DegradationType(noise.add_structured_noise, "interference", 1.2),
        "dropouts": DegradationType(noise.add_dropouts, "interference", 0.5),
    },
    "digital": {
        "compression": DegradationType(digital.add_jpeg_artifacts, "compression", 4.5),
        "video_coding": DegradationType(digital.add_video_artifacts, "compression", 2.2),
        "lost_macroblocks": DegradationType(digital.drop_macroblocks, "compression", 0.4),
        "coarse_pixels": DegradationType(digital.pixelate_image, "low_resolution", 2.6),
        "upscaling": DegradationType(digital.reduce_resolution, "low_resolution", 0.8),
        "few_levels": DegradationType(digital.posterize_image, "processing", 0.6),
        "dithering": DegradationType(digital.dither_image, "processing", 0.5),
        "oversharpening": DegradationType(digital.oversharpen_image, "processing", 0.4),
        "smearing": DegradationType(digital.oversmooth_image, "processing", 0.4),
    },
}
DEGRADATION_TYPES = {name: entry for entries in CATALOG.values() for name, entry in entries.items()}
