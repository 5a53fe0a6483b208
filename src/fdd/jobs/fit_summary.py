"""The summary that `fdd adapt` and `fdd tune` print after fitting weights to a camera."""

from fdd.training.adapting.fitting import FitResult


def format_fit_summary(fit: FitResult, metric_name: str) -> str:
    """Return each frame group's plan, the validation distances under `metric_name`, and the recommended next step."""
    lines = []
    for frame_indices, families, conditions, _ in fit.groups:
        if families:
            finding = f"they show {', '.join(conditions)}" if conditions else "the classifier detects no condition"
            plan = " ".join(f"--family {family}" for family in families)
            lines.append(f"{len(frame_indices)} frames: {finding}. Their plan is {plan}.")
        else:
            lines.append(f"{len(frame_indices)} frames: they seem clean, so nothing was fitted.")
    distances = (
        f"The {metric_name} on the validation frames (lower is better): {fit.input_distance:.3g} unrestored, "
        f"{fit.initial_distance:.3g} with the starting weights"
    )
    if not any(group.families for group in fit.groups):
        lines.append(f"{distances}.")
        lines.append("If your model fails on these frames, image quality may not be the cause.")
        return "\n".join(lines)
    lines.append(f"{distances}, {fit.adapted_distance:.3g} with the adapted weights.")
    if not fit.is_improved:
        lines.append(
            "The improvement is below the required margin, so the starting weights are kept. Use them unchanged, or "
            "try more --minutes, your own PyTorch --model, or --clean images of similar scenes."
        )
        return "\n".join(lines)
    if fit.is_fitted:
        lines.append("Similar frames are now routed to fitted copies of those experts. Other frames are unaffected.")
    else:
        lines.append("Fitting the experts gave no clear improvement, so the weights only route similar frames to them.")
    lines.append(f"A lower {metric_name} does not guarantee a better score: check it with `fdd evaluate --weights`.")
    return "\n".join(lines)
