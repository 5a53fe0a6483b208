"""The gate's binary detectors, for the rare cases that its heads misclassify."""

from typing import NamedTuple

from torch import Tensor, nn

from fdd.fast.backbone import SceneStatistics
from fdd.ops.histograms import HISTOGRAM_FEATURE_COUNT, extract_histograms

HISTOGRAM_CONDITIONS = ("color_cast", "overexposure", "lens_obstruction")


class DetectorLogits(NamedTuple):
    """The (B,) logit of each detector."""

    zoom_blur: Tensor  # no single patch shows its geometry
    bare_surface: Tensor  # a belt, a floor or asphalt, whose low contrast is neither fog nor darkness


class Detectors(nn.Module):
    """Reads the gate's (B, features), which start with the thumbnail's ray spectra and end with `SceneStatistics`."""

    def __init__(self, ray_feature_count: int) -> None:
        super().__init__()
        self.ray_feature_count = ray_feature_count
        self.zoom_blur = nn.Sequential(
            nn.Linear(ray_feature_count, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 1)
        )
        self.bare_surface = nn.Sequential(nn.Linear(SceneStatistics.feature_count, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, features: Tensor) -> DetectorLogits:
        return DetectorLogits(
            self.zoom_blur(features[:, : self.ray_feature_count])[:, 0].float(),
            self.bare_surface(features[:, -SceneStatistics.feature_count :])[:, 0].float(),
        )


class HistogramDetector(nn.Module):
    """Maps a (B, 3, 64, 64) thumbnail to the (B, 3) logits of the `HISTOGRAM_CONDITIONS`.

    A backbone that was trained with color jitter nearly ignores a wrong illuminant, clipping and an opaque layer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(HISTOGRAM_FEATURE_COUNT, 96),
            nn.ReLU(),
            nn.Linear(96, 48),
            nn.ReLU(),
            nn.Linear(48, len(HISTOGRAM_CONDITIONS)),
        )

    def forward(self, thumbnail: Tensor) -> Tensor:
        return self.layers(extract_histograms(thumbnail)).float()
