"""A backend without weights, so that the tests of files and containers do not depend on the pretrained ones."""

import torch
from torch.nn import functional

from fdd.backend import Analysis, Backend, Restoration, StreamStep, Treatment
from fdd.fast.conditions import CONDITIONS

MIN_NOISE_LEVEL = 0.04  # the median difference between a pixel and the mean of its 3x3 neighborhood
MAX_DARK_MEAN = 0.15
CLEAN_SCORE, DEGRADED_SCORE = 0.05, 0.9
LIGHT_GAIN = 4


def smooth_images(images):
    return functional.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)


class FakeBackend(Backend):
    """Brightens dark images, and smooths all others that reach `threshold`. `families` forces the first named."""

    def __init__(self, weights, device, threshold, families=()):
        super().__init__()
        self.threshold, self.families = threshold, tuple(families)

    def analyze(self, images):
        probabilities = torch.zeros(len(images), len(CONDITIONS))
        noise_levels = (images - smooth_images(images)).abs().flatten(1).median(1).values
        probabilities[:, CONDITIONS.index("noise")] = noise_levels > MIN_NOISE_LEVEL
        probabilities[:, CONDITIONS.index("low_light")] = images.mean((1, 2, 3)) < MAX_DARK_MEAN
        conditions = [{CONDITIONS[index]: 1.0 for index in row.nonzero()} for row in probabilities]
        return Analysis(torch.where(probabilities.any(1), DEGRADED_SCORE, CLEAN_SCORE), conditions, probabilities)

    def restore(self, images):
        scores, conditions, _ = self.analyze(images)
        if self.families:
            scores, families = None, [self.families[0]] * len(images)
            is_restored = torch.ones(len(images), dtype=torch.bool)
        else:
            families = ["light" if "low_light" in names else "noise" for names in conditions]
            is_restored = scores >= self.threshold
        restored, plans = images.clone(), [()] * len(images)
        for index in is_restored.nonzero().flatten().tolist():
            image, family = images[index], families[index]
            restored[index] = (LIGHT_GAIN * image).clamp(max=1) if family == "light" else smooth_images(image)
            plans[index] = (Treatment(family, 1.0),)
        return Restoration(restored, is_restored, scores, families, plans)

    def open_stream(self):
        def restore_frame(frame):
            result = self.restore(frame)
            return StreamStep(result.images, bool(result.repaired), None if self.families else self.analyze(frame))

        return restore_frame
