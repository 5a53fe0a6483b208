"""The network that runs once per image: it scores the degradation, classifies conditions, and scores the plans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdd.fast.backbone import SceneStatistics
from fdd.fast.cameras import CameraClassifier
from fdd.fast.conditions import CONDITIONS
from fdd.fast.detectors import HISTOGRAM_CONDITIONS, DetectorLogits, Detectors, HistogramDetector
from fdd.fast.families import Family
from fdd.fast.planner import Planner, get_candidates
from fdd.fast.tone import THUMBNAIL_SIZE, clip_outliers, normalize_thumbnail
from fdd.ops.bands import extract_coarse_band, extract_fine_band
from fdd.ops.patches import extract_patches
from fdd.ops.rays import count_ray_features, extract_ray_spectra
from fdd.ops.unet import PooledEncoder

PATCH_SIZE = 48
SCENE_THUMBNAIL_SIZE = 128
LIGHTING_CONDITIONS = ("fog", "low_light", "overexposure", "low_contrast", "color_cast")
SCORE = "degradation_score"  # the name of the logit that precedes the families'
SCENE_HEAD_WEIGHT = 0.4  # in their logits. On its own, the scene head misclassifies bare asphalt as fog
# With `scene_bound`, the scene head's `light` logit may exceed the first head's, or its own fog logit, by these.
HEAD_MARGIN, FOG_MARGIN = 1.5, 3.0
MILDEST_DEGRADATION_LOGIT = 0.4  # a degradation score of 0.6


@dataclass(frozen=True)
class GateConfig:
    """The gate's architecture. A field's default is the value for weights files that lack the field."""

    widths: tuple[int, ...] = (16, 32, 48)  # of the thumbnail's encoder
    robust: bool = False  # its input also has the thumbnail with outliers clipped, and on a logarithmic scale
    spacing: int = 64  # the minimum patch distance. A small image needs several to separate noise from texture
    plans: bool = False  # it has a planner. Without one, the plan is only the most probable family's expert
    cameras: tuple[tuple[str, ...], ...] = ()  # for each camera that it recognizes, the names of its experts
    conditions: bool = False  # it also has a pretrained backbone, and classifies the CONDITIONS
    detectors: bool = False  # with `conditions`: it also has the `Detectors`
    histograms: bool = False  # with `conditions`: it also has the `HistogramDetector`
    scene_bound: bool = False  # with `conditions`: the scene head overrules `light` only for fog or low light
    head_widths: tuple[int, int] = (192, 96)


class GateOutput(NamedTuple):
    """The gate's outputs for a batch."""

    degradation_scores: Tensor  # (B,): the degradation score in [0, 1]
    family_logits: Tensor  # (B, families): the logit of each family's presence
    candidate_scores: Tensor  # (B, candidates): the predicted quality of each plan. The cameras' plans are last
    condition_logits: Tensor  # (B, len(CONDITIONS)): logits; (B, 0) if the gate does not classify conditions


class Gate(nn.Module):
    """Encodes a thumbnail for tone, and a grid of full-resolution patches for noise and blur.

    Takes (B, 3, H, W) in [0, 1], of any size, and its thumbnail. Its cost does not depend on the image size. `copies`
    maps the name of each expert that was fitted to a camera to its family.
    """

    def __init__(self, config: GateConfig, families: Sequence[Family], copies: Mapping[str, str]) -> None:
        super().__init__()
        self.config, self.families = config, families
        self.expert_families = {family.name: family.name for family in families} | dict(copies)
        self.whole = PooledEncoder(14 if config.robust else 7, config.widths)
        self.patch = PooledEncoder(12, (24, 32, 64))
        self.scene = SceneStatistics() if config.conditions else None
        self.thumbnail_size = SCENE_THUMBNAIL_SIZE if config.conditions else THUMBNAIL_SIZE
        feature_count = 2 * config.widths[-1] + 3 * 128 + 12  # the thumbnail, the patches and the channel ranges
        output_count = 1 + len(families)
        if config.conditions:
            feature_count += SceneStatistics.feature_count
            output_count += len(CONDITIONS)
        first_width, second_width = config.head_widths
        self.head = nn.Sequential(
            nn.Linear(feature_count, first_width),
            nn.ReLU(),
            nn.Linear(first_width, second_width),
            nn.ReLU(),
            nn.Linear(second_width, output_count),
        )
        self.scene_head = _make_scene_head(output_count) if config.conditions else None
        self.ray_feature_count = count_ray_features(self.thumbnail_size) if config.detectors else 0
        self.detectors = Detectors(self.ray_feature_count) if config.detectors else None
        self.histogram_detector = HistogramDetector() if config.histograms else None
        self.detector_feature_count = self.ray_feature_count + (len(HISTOGRAM_CONDITIONS) if config.histograms else 0)
        feature_count += self.detector_feature_count
        self.planner = Planner(len(families)) if config.plans else None
        self.cameras = CameraClassifier(feature_count, len(config.cameras)) if config.cameras else None
        # In a stream, the score margin by which another candidate must exceed the current one to replace it.
        self.hysteresis = 0.1 if config.plans else 1.5

    def forward(self, image: Tensor, thumbnail: Tensor) -> GateOutput:
        features = self.extract_features(image, thumbnail)
        logits, conditions = self.classify(features)
        degradation_logit = logits[:, 0]
        if self.planner is None:
            scores = logits[:, 1:]
        else:
            scores = self.planner(logits) - self.planner.compute_costs(image.device)
        if self.cameras is not None:  # a camera's plan has the highest score if its probability exceeds 0.5
            camera_logits = self.cameras(features, degradation_logit)
            degradation_logit = torch.maximum(degradation_logit, camera_logits.amax(1))
            scores = torch.cat([scores, scores.amax(1, keepdim=True) + camera_logits], 1)
        return GateOutput(degradation_logit.sigmoid(), logits[:, 1:], scores, conditions)

    def extract_features(self, image: Tensor, thumbnail: Tensor) -> Tensor:
        """Return the (B, features) pooled encodings of the thumbnail and of the patches of `image`."""
        detector_features = [extract_ray_spectra(thumbnail)] if self.config.detectors else []
        scene_features = []
        if self.scene is not None:
            scene_features = [self.scene(thumbnail)]
            thumbnail = functional.avg_pool2d(thumbnail, 2)
        if self.histogram_detector is not None:
            detector_features.append(self.histogram_detector(thumbnail))
        patches = extract_patches(image, PATCH_SIZE, self.config.spacing).flatten(0, 1)
        fine = extract_fine_band(patches)
        patch_channels = torch.cat(
            [4 * patches - 2, torch.tanh(8 * fine), torch.tanh(80 * fine), extract_coarse_band(patches)], 1
        )
        patch_features = self.patch(patch_channels).unflatten(0, (image.shape[0], -1))
        channels = normalize_thumbnail(clip_outliers(thumbnail) if self.config.robust else thumbnail).channels
        if self.config.robust:
            logarithm = (thumbnail.clamp(min=0) + 0.01).log() / 1.5 + 1
            clipped = 4 * thumbnail - 2 - channels[:, :3]
            channels = torch.cat([channels, logarithm, clipped, logarithm.amin(1, keepdim=True)], 1)
        # Over patches, the maximum separates a soft background from blur, and the minimum texture from noise.
        features = [
            self.whole(channels),
            patch_features.mean(1),
            patch_features.amax(1),
            patch_features.amin(1),
            _compute_channel_ranges(channels[:, :3]),
        ]
        return torch.cat([*detector_features, *features, *scene_features], 1)

    def get_histogram_logits(self, features: Tensor) -> Tensor:
        """Return the columns of `features` that hold the `HistogramDetector`'s logits."""
        return features[:, self.ray_feature_count : self.detector_feature_count]

    def run_heads(self, features: Tensor) -> list[Tensor]:
        """Return each head's (B, 1 + families + conditions) logits. They are trained separately."""
        logits = [self.head(features[:, self.detector_feature_count :]).float()]
        if self.scene_head is not None:
            logits.append(self.scene_head(features[:, -SceneStatistics.feature_count :]).float())
        return logits

    def classify(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, 1 + families) logits of the degradation score and of each family, and those of conditions."""
        logits, *extra_logits = self.run_heads(features)
        family_names = [SCORE, *(family.name for family in self.families)]
        family_logits, condition_logits = logits.tensor_split([len(family_names)], 1)
        if not extra_logits:
            return family_logits, condition_logits
        scene_families, scene_conditions = extra_logits[0].tensor_split([len(family_names)], 1)
        families = dict(zip(family_names, family_logits.unbind(1), strict=True))
        conditions = dict(zip(CONDITIONS, condition_logits.unbind(1), strict=True))
        if "light" in families:
            # The first head misses real fog, and classifies colorful scenes as casts, so the scene head decides.
            scene_light = scene_families[:, family_names.index("light")]
            if self.config.scene_bound:
                fog, darkness = (scene_conditions[:, CONDITIONS.index(name)] for name in ("fog", "low_light"))
                bound = torch.maximum(families["light"] + HEAD_MARGIN, torch.maximum(fog + FOG_MARGIN, darkness))
                scene_light = torch.minimum(scene_light, bound)
            families["light"] = torch.maximum(families["light"] - conditions["color_cast"].relu(), scene_light)
            families[SCORE] = torch.maximum(families[SCORE], families["light"])
        for name in LIGHTING_CONDITIONS:
            scene_logit = scene_conditions[:, CONDITIONS.index(name)]
            conditions[name] = torch.lerp(conditions[name], scene_logit, SCENE_HEAD_WEIGHT)
        if self.histogram_detector is not None:
            _apply_histogram_logits(self.get_histogram_logits(features), families, conditions)
        if self.detectors is not None:
            _apply_detections(self.detectors(features), families, conditions)
        obstruction = conditions["lens_obstruction"].clamp(max=MILDEST_DEGRADATION_LOGIT)
        families[SCORE] = torch.maximum(families[SCORE], obstruction)
        return torch.stack(list(families.values()), 1), torch.stack(list(conditions.values()), 1)

    def compute_strengths(self, candidate_indices: Tensor, degradation_scores: Tensor) -> Tensor:
        """Return the (B, experts) strengths of the plans at the (B,) `candidate_indices`, on the host."""
        family_count = len(self.families)
        copy_count = len(self.expert_families) - family_count
        table = torch.eye(family_count, dtype=torch.float32) if self.planner is None else get_candidates(family_count)
        is_blended = torch.tensor([family.blend for family in self.families] + [False] * copy_count)
        max_strengths = torch.where(is_blended, (3 * degradation_scores[:, None] - 1.75).clamp(0.4, 1.0), 1)
        if camera_rows := [[name in plan for name in self.expert_families] for plan in self.config.cameras]:
            max_strengths = torch.where(candidate_indices[:, None] < len(table), max_strengths, 1)
            table = torch.cat([functional.pad(table, (0, copy_count)), table.new_tensor(camera_rows)])
        return torch.minimum(table.index_select(0, candidate_indices), max_strengths)

    def sum_by_family(self, strengths: Tensor) -> Tensor:
        """Return (B, families) from (B, experts) `strengths`, with each copy counted under its family."""
        membership = [[name == family.name for family in self.families] for name in self.expert_families.values()]
        return strengths @ strengths.new_tensor(membership)


def _apply_histogram_logits(logits: Tensor, families: dict[str, Tensor], conditions: dict[str, Tensor]) -> None:
    """Raise each condition in place to its mean with the detector's logit. A lighting fault also implies `light`."""
    for condition, logit in zip(HISTOGRAM_CONDITIONS, logits.unbind(1), strict=True):
        mean_logit = (conditions[condition] + logit) / 2
        conditions[condition] = torch.maximum(conditions[condition], mean_logit)
        for name in (SCORE, "light"):
            if condition in LIGHTING_CONDITIONS and name in families:
                families[name] = torch.maximum(families[name], mean_logit.clamp(max=MILDEST_DEGRADATION_LOGIT))


def _apply_detections(detections: DetectorLogits, families: dict[str, Tensor], conditions: dict[str, Tensor]) -> None:
    """Update the logits in place: zoom blur is a `distortion`, and a bare surface rules out lighting faults.

    Noise on a dim scene resembles a surface's texture, so the second rule holds only if no other family is present.
    """
    other_logits = [logit for name, logit in families.items() if name not in (SCORE, "light")]
    max_lighting_logit = torch.stack([-detections.bare_surface, *other_logits]).amax(0)
    for logits, name in ((families, SCORE), (families, "light"), *((conditions, name) for name in LIGHTING_CONDITIONS)):
        if name in logits:
            logits[name] = torch.minimum(logits[name], max_lighting_logit)
    for logits, name in ((families, SCORE), (families, "distortion"), (conditions, "motion_blur")):
        if name in logits:
            logits[name] = torch.maximum(logits[name], detections.zoom_blur)


def _make_scene_head(output_count: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(SceneStatistics.feature_count, 128), nn.ReLU(), nn.Linear(128, output_count))


def _compute_channel_ranges(image: Tensor) -> Tensor:
    """Return (B, 12): the range of the pixels' minimum and maximum channel.

    Airlight raises the minimum channel, and darkness lowers the maximum channel.
    """
    extrema = torch.stack([image.amin(1), image.amax(1)], 1).flatten(2)
    statistics = torch.cat([extrema.amin(2), extrema.mean(2), extrema.amax(2)], 1)
    return torch.cat([statistics, (statistics + 2.1).clamp(min=0.01).log()], 1)
