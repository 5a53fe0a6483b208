"""Measurements on degraded images that have neither labels nor clean references."""

from statistics import fmean

import torch

from fdd.evaluation.corruptions import CLEAN
from fdd.evaluation.methods import Method
from fdd.evaluation.records import Records
from fdd.evaluation.results import ChangeMetrics
from fdd.evaluation.scoring import Scorer
from fdd.evaluation.store import STATISTICS_FIELD, Score
from fdd.restorer import Restorer
from fdd.training.feature_statistics import compute_statistics_distance, get_running_statistics, measure_statistics

MIN_UNALTERED_PSNR = 99.9  # identical images have the maximum, 100


def detect_degraded_input(scorer: Scorer) -> bool:
    """Return whether the pretrained gate would restore most of the reference samples, with no corruption added."""
    restorer = Restorer(device=scorer.loaded.device)
    batches = scorer.loader.load_batches(scorer.reference_samples, CLEAN)
    degradation_scores = torch.cat([restorer.damage(batch) for batch in batches])
    return bool((degradation_scores >= (restorer.threshold or 0)).float().mean() > 0.5)


def measure_change(records: Records, method: Method) -> ChangeMetrics:
    """Measure the effect of `method` on the input images, with no corruption added."""
    task = records.scorer.loaded.task
    image_records = records.get_records(method.name, CLEAN)
    if (key := records.keys.compute_reference_key(method.name, CLEAN)) not in records.store:
        records.store.add([Score(key, {"distance": _measure_statistics_distance(records.scorer, method)})])
    prediction_change = None
    if task is not None:
        prediction_change = 100 - fmean(task.compute_image_score(record[STATISTICS_FIELD]) for record in image_records)
    return ChangeMetrics(
        altered_percent=100 * fmean(record["psnr"] < MIN_UNALTERED_PSNR for record in image_records),
        prediction_change_percent=prediction_change,
        distance=records.store[key]["distance"],
    )


def _measure_statistics_distance(scorer: Scorer, method: Method) -> float | None:
    """Return the distance of the restored reference samples' feature statistics from the model's running ones."""
    model = scorer.loaded.model
    if model is None or model.module is None or method.adaptation:
        return None
    if not (running := get_running_statistics(model.module)):
        return None
    model_inputs = map(scorer.loaded.prepare_input, scorer.loader.load_batches(scorer.reference_samples, CLEAN))
    batches = (scorer.restorers.restore_images(method, model_input.frames) for model_input in model_inputs)
    measured = measure_statistics(model.module, batches, scorer.loaded.predict)
    return float(compute_statistics_distance(measured, running)) if measured.keys() & running.keys() else None
