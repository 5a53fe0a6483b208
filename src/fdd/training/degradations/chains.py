"""Compound degradations: several types in sequence, followed by a camera's processing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fdd.errors import SettingError
from fdd.training.degradations import camera
from fdd.training.degradations.catalog import CATALOG, DEGRADATION_TYPES
from fdd.training.degradations.codecs import simulate_jpeg
from fdd.training.degradations.light import synthesize_haze
from fdd.training.rng import Rng

# By family: the families whose experts may run before its expert, and those whose degradations it must preserve for
# later experts. A repeated name is sampled more often.
EARLIER_FAMILIES = {
    "digital": ("noise",),
    "blur": ("noise", "noise", "digital"),
    "distortion": ("noise", "digital"),
    "weather": ("noise", "digital", "blur"),
    "light": ("noise", "noise", "digital", "digital", "blur"),
}
LATER_FAMILIES = {
    "noise": ("light", "light", "blur", "blur", "weather", "distortion"),
    "digital": ("light", "blur", "weather"),
    "blur": ("light", "weather"),
    "distortion": ("light",),
}


class TrainingPair(NamedTuple):
    """An expert's target and degraded input. `preceding_expert`, if set, must restore the input first."""

    target: Tensor
    degraded: Tensor
    preceding_expert: str | None = None


@dataclass(frozen=True)
class DegradationSampler:
    """Samples degradations of every type that is not in `left_out`."""

    left_out: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if unknown := set(self.left_out) - set(DEGRADATION_TYPES):
            raise SettingError(
                f"unknown degradation type '{unknown.pop()}'; choose from {', '.join(DEGRADATION_TYPES)}"
            )
        if empty_families := [family for family in CATALOG if set(CATALOG[family]) <= set(self.left_out)]:
            raise SettingError(
                f"--leave-out names every type of {empty_families[0]}; keep one, and select parts with --part"
            )

    def sample_type(self, family: str, rng: Rng) -> str:
        """Return the name of one degradation type of `family`."""
        names = [name for name in CATALOG[family] if name not in self.left_out]
        return rng.host.choices(names, [CATALOG[family][name].weight for name in names])[0]

    def apply_family(self, image: Tensor, family: str, strength: Tensor, rng: Rng) -> Tensor:
        """Apply one degradation type of `family`."""
        return DEGRADATION_TYPES[self.sample_type(family, rng)].apply(image, strength, rng).clamp(0, 1)

    def apply_chain(
        self, image: Tensor, strengths: Mapping[str, Tensor], rng: Rng, pipeline_probability: float = 0.45
    ) -> Tensor:
        """Apply one type of each family in `strengths`, usually in physical order, then a camera's processing."""
        order = [family for family in CATALOG if family in strengths]
        if rng.sample_bool(0.2):
            rng.host.shuffle(order)
        for family in order:
            image = self.apply_family(image, family, strengths[family], rng)
        if order != ["grain"] and rng.sample_bool(pipeline_probability):
            return camera.apply_camera_pipeline(image, rng)
        return camera.simulate_storage(image, rng)

    def sample_pair(self, clean: Tensor, family: str, strength: Tensor, rng: Rng) -> TrainingPair:
        """Sample a training pair for `family`, mixed with the degradations of earlier and later experts."""
        if family == "grain":
            return _make_grain_pair(clean, self.apply_family(clean, family, strength, rng), rng)
        if family in LATER_FAMILIES and rng.sample_bool(0.2):
            later_family = rng.host.choice(LATER_FAMILIES[family])
            clean = self.apply_family(clean, later_family, rng.sample_uniform(0, 0.6, clean), rng)
            strength = 0.7 * strength
        earlier_family = None
        if family in EARLIER_FAMILIES and rng.sample_bool(0.32):
            earlier_family = rng.host.choice(EARLIER_FAMILIES[family])
        if earlier_family is not None:
            strength = 0.7 * strength
        name = self.sample_type(family, rng)
        if name == "haze":
            degraded, clean = synthesize_haze(clean, strength, rng)
        else:
            degraded = DEGRADATION_TYPES[name].apply(clean, strength, rng)
        if earlier_family is None:
            # A severe degradation plus a codec leaves no signal to learn from. Real haze is always compressed.
            pipeline_probability = 0.8 if name == "haze" else 0.7 - 0.6 * float(strength.mean())
            return TrainingPair(clean, self.apply_chain(degraded.clamp(0, 1), {}, rng, pipeline_probability))
        is_restored = earlier_family == "blur" or rng.sample_bool(0.6)
        strengths = {earlier_family: rng.sample_uniform(0, 0.55 if is_restored else 0.25, clean)}
        degraded = self.apply_chain(degraded.clamp(0, 1), strengths, rng)
        return TrainingPair(clean, degraded, earlier_family if is_restored else None)


def _make_grain_pair(clean: Tensor, noisy: Tensor, rng: Rng) -> TrainingPair:
    """Compress both images alike: a camera's JPEG error is as large as faint noise, and is not a degradation."""
    if rng.sample_bool(0.75):
        quality = rng.sample_uniform(68, 95, clean)
        clean, noisy = simulate_jpeg(clean, quality), simulate_jpeg(noisy, quality)
    return TrainingPair(clean, camera.quantize_to_8_bits(noisy))
