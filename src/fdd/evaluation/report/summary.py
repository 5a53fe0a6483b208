"""The text summary of results."""

from fdd.evaluation.corruptions import ATTACK, CLEAN, Condition
from fdd.evaluation.results import ChangeMetrics, Results, Row

METRIC_NAMES = {
    "miou": "mIoU",
    "macc": "mAcc",
    "top1": "top-1",
    "delta1": "delta-1",
    "absrel": "AbsRel",
    "depth_ssim": "depth SSIM",
    "ap": "AP",
    "ap50": "AP50",
    "precision": "precision",
    "recall": "recall",
    "iou": "IoU",
    "accuracy": "accuracy",
    "psnr": "PSNR",
    "ssim": "SSIM",
    "seconds": "seconds per image",
}
CHANGE_NAMES = {
    "altered_percent": "images altered, %",
    "prediction_change_percent": "prediction changed, %",
    "distance": "statistics distance",
}


def format_condition(condition: Condition, is_input_degraded: bool = False) -> str:
    """Return the display name of `condition`.

    >>> format_condition(Condition("shot_noise", 5)), format_condition(Condition("pgd", 1))
    ('shot noise 5', 'pgd 1 (non-adaptive)')
    >>> format_condition(Condition("fog@2+shot_noise@1", 0))
    'fog 2 + shot noise 1'
    """
    if condition == CLEAN and is_input_degraded:
        return "input"
    name = condition.corruption.replace("_", " ").replace("@", " ").replace("+", " + ")
    if condition.severity:
        name += f" {condition.severity}"
    return f"{name} (non-adaptive)" if condition.corruption == ATTACK else name


def format_change_rows(results: Results) -> dict[str, list[str]]:
    """Return a row of table cells, one per method, for each measured field of `ChangeMetrics`."""
    rows = {}
    for field, name in CHANGE_NAMES.items():
        values = [getattr(change, field) for change in results.changes.values()]
        if any(value is not None for value in values):
            number_format = ".3g" if field == "distance" else ".1f"
            rows[name] = ["" if value is None else format(value, number_format) for value in values]
    return rows


def format_gain(row: Row) -> str:
    """Format the gain of `row` with its confidence interval."""
    return f"{row.gain:+.1f}, 95% interval {row.gain_low:+.1f} to {row.gain_high:+.1f}"


def format_summary(results: Results) -> str:
    """Describe the method with the largest gain and its lead, or the changes if there is no ground truth."""
    if results.changes:
        return _summarize_changes(results)
    metric = METRIC_NAMES[results.primary_metric]
    before = results.row("none", *results.overall)
    scope = "on degraded images" if results.means else "on the input images"
    has_ap = results.primary_metric == "ap50"
    if len(results.methods) == 1:
        secondary = f" and AP is {results.row('none', *results.overall, 'ap').value:.1f}" if has_ap else ""
        return f"Without restoration, {metric} is {before.value:.1f}{secondary} {scope}."
    best = results.row(results.ranking[0], *results.overall)
    if best.images == 1:
        effect = "was evaluated on one image only"
    elif best.gain_low > 0:
        effect = "helps"
    elif best.gain_high < 0:
        effect = "does harm"
    else:
        effect = "makes no clear difference"
    change = f"from {before.value:.1f} to {best.value:.1f} ({format_gain(best)})"
    clauses = [f"{best.method} {effect}: {metric} {scope} goes {change}"]
    if (recovery_ratio := results.won_back(best.method)) is not None and recovery_ratio > 0:
        clauses.append(f"which recovers {recovery_ratio:.0%} of the drop from the clean score")
    degraded_conditions = [condition for condition in results.conditions if condition != CLEAN]
    if len(degraded_conditions) > 1:
        loss_count = sum(results.row(best.method, *condition).is_loss for condition in degraded_conditions)
        clauses.append(f"with a loss on {loss_count or 'none'} of the {len(degraded_conditions)} conditions")
    if degraded_conditions and CLEAN in results.conditions and results.primary_metric != "psnr":
        subject = f"{metric} on the input images" if results.is_input_degraded else f"clean {metric}"
        clauses.append(f"and {subject} changes by {results.row(best.method, *CLEAN).gain:+.1f}")
    sentences = [", ".join(clauses) + "." + _describe_lead(results)]
    if has_ap:
        row = results.row(best.method, *results.overall, "ap")
        change = f"from {row.value - row.gain:.1f} to {row.value:.1f} ({format_gain(row)})"
        sentences.append(f"With {best.method}, AP goes {change}.")
    return " ".join(filter(None, [*sentences, describe_dominant_class(results, best.method)]))


def describe_dominant_class(results: Results, method: str) -> str:
    """Return a sentence on the rare class that accounts for most of the change by `method`, or "" if none does."""
    if results.classes is None or results.changes:
        return ""
    if (dominant := results.classes.find_dominant_class(method, results.overall_conditions)) is None:
        return ""
    row = dominant.row
    metric = METRIC_NAMES[results.primary_metric]
    instances = _format_count(row.instance_count, results.classes.unit)
    images = _format_count(row.image_count, "image")
    return (
        f"One rare class, {row.name} ({instances} in {images}), accounts for most of the change by {method}: without "
        f"it, {metric} changes by {dominant.remaining_gain:+.1f}, not {dominant.gain:+.1f}."
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _describe_lead(results: Results) -> str:
    if len(ranking := results.ranking) < 2:
        return ""
    lead = results.compare(ranking[0], ranking[1])
    significance = "clearly" if lead.images > 1 and lead.gain_low > 0 else "but not clearly"
    return f" It is the best of {len(ranking)}, {significance} ahead of {ranking[1]} ({format_gain(lead)})."


def _summarize_changes(results: Results) -> str:
    changes = results.changes
    input_distance = changes["none"].distance
    sentences = [_describe_change(method, changes[method], input_distance) for method in results.methods[1:]]
    if len(sentences) > 2:
        distances = {method: change.distance for method, change in changes.items() if change.distance is not None}
        nearest = min(distances, key=distances.__getitem__, default="none")
        sentences = []
        if nearest != "none":
            sentences = [_describe_change(nearest, changes[nearest], input_distance), "That is the lowest distance."]
    if results.primary_metric == "psnr":
        missing, advice = "reference images", "inspect the frames in the report"
    else:
        missing, advice = "labels", "inspect the frames in the report, or label a few"
    sentences.append(f"These images have no {missing}, so no metric shows if a change is an improvement: {advice}.")
    return " ".join(sentences)


def _describe_change(method: str, change: ChangeMetrics, distance_before: float | None) -> str:
    clauses = [f"{method} alters {change.altered_percent:.0f}% of the images"]
    if change.prediction_change_percent is not None:
        clauses.append(f"changes {change.prediction_change_percent:.1f}% of the prediction")
    if change.distance is not None:
        clauses.append(f"takes the statistics distance from {distance_before:.3g} to {change.distance:.3g}")
    return " and ".join(filter(None, [", ".join(clauses[:-1]), clauses[-1]])) + "."
