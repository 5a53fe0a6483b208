"""The conditions that the gate classifies. Their order is that of its logits, so weights files depend on it."""

CONDITIONS = (
    "noise",
    "interference",
    "compression",
    "low_resolution",
    "processing",
    "defocus",
    "motion_blur",
    "distortion",
    "precipitation",
    "lens_obstruction",
    "fog",
    "low_light",
    "overexposure",
    "low_contrast",
    "color_cast",
)
