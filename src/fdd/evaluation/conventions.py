"""Checks, on a few images, that the model's output and the dataset's labels follow the same convention."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.nn import functional

from fdd.errors import DataError, ModelError, SettingError
from fdd.evaluation.corruptions import ATTACK, CLEAN, Condition
from fdd.evaluation.data.samples import Dataset
from fdd.evaluation.loading import add_sample_names_to_errors
from fdd.evaluation.scoring import CALIBRATION_IMAGE_COUNT, Scorer
from fdd.ops.layout import convert_uint8_to_batch
from fdd.runtime.subsets import select_evenly_spaced
from fdd.task_models.boxes import compute_iou

MAX_INVERSE_CORRELATION = -0.5
MIN_IOU = 0.5


def validate_conventions(scorer: Scorer, dataset: Dataset) -> None:
    """Raise if the model's class ids or depth output do not match the labels, which would give a false low score."""
    benchmark, model = scorer.loaded.benchmark, scorer.loaded.model
    if model is None or dataset.samples[0].label is None:
        return
    if dataset.class_names:
        _validate_class_ids(scorer, dataset, model.class_count)
    is_assumed_depth = model.task == model.depth_output == "depth" and benchmark.depth_output is None
    correlations = (_compute_depth_correlation(*example) for example in _predict_examples(scorer))
    if is_assumed_depth and all(correlation < MAX_INVERSE_CORRELATION for correlation in correlations):
        raise ModelError(
            "the model's output is inversely correlated with the labels' depth; pass --depth-output disparity, "
            "relative or monodepth2, or --depth-output depth if it does output depth"
        )


def validate_logits_available(scorer: Scorer, conditions: Sequence[Condition]) -> None:
    """Raise `SettingError` if a method or one of `conditions` needs the logits of a model that ends in an argmax."""
    if scorer.loaded.model is None or not scorer.loaded.model.outputs_class_indices:
        return
    names = [method.name for method in scorer.methods if method.ensembled or method.adaptation not in (None, "adabn")]
    names += [ATTACK for condition in conditions if condition.corruption == ATTACK]
    if names:
        raise SettingError(f"{names[0]} requires logits, and the model outputs class numbers; remove its argmax")


def _validate_class_ids(scorer: Scorer, dataset: Dataset, class_count: int | None) -> None:
    """Check that a detector without class names uses the dataset's class ids, from the objects that it detects."""
    ids = sorted(dataset.class_names)
    agreements = []
    outputs_zero = False
    for prediction, label in _predict_examples(scorer, len(scorer.reference_samples)):
        outputs_zero = outputs_zero or 0 in prediction.classes
        for is_match, label_class in zip(
            compute_iou(label.corners, prediction.corners) >= MIN_IOU, label.classes, strict=True
        ):
            if is_match.any():
                matches = prediction.select(is_match)
                agreements.append(matches.classes[matches.scores.argmax()] == label_class)
    has_other_range = ids[-1] + 1 != class_count or (dataset.has_ambiguous_ids and len(ids) != class_count)
    if (class_count and has_other_range) or (outputs_zero and ids[0] > 0):
        cause = "which count from 0"
    elif agreements and np.mean(agreements) <= 0.5:
        cause = f"which differ from the ids on {agreements.count(False)} of {len(agreements)} detected objects"
    elif not agreements and dataset.has_ambiguous_ids and not class_count:
        cause = "which may count from 0 or follow the ids"
    else:
        return
    raise DataError(
        f"the categories in {scorer.loaded.benchmark.data} have ids from {ids[0]} to {ids[-1]}, and the model's "
        f"classes, {cause}, have no names; list those in a file, for --classes"
    )


def _predict_examples(scorer: Scorer, count: int = CALIBRATION_IMAGE_COUNT) -> Iterator[tuple[Any, Any]]:
    """Yield the prediction and the label of up to `count` reference samples."""
    for sample in select_evenly_spaced(scorer.reference_samples, count):
        decoded = scorer.loader.decode_sample(sample, [])
        image = convert_uint8_to_batch(decoded.images[CLEAN], scorer.loaded.device)
        with add_sample_names_to_errors([sample]):
            prediction = scorer.loaded.predict(image)[0]
        yield prediction, decoded.label


def _compute_depth_correlation(prediction: Any, label: Any) -> float:
    resized = functional.interpolate(prediction[None, None], label.depths.shape, mode="bilinear")[0, 0].cpu().numpy()
    predicted, target = resized[label.depths > 0], label.depths[label.depths > 0]
    has_variance = predicted.size and np.ptp(predicted) and np.ptp(target)
    return float(np.corrcoef(predicted, target)[0, 1]) if has_variance else 0.0
