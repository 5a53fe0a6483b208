"""The degradation families, each with the architecture of its expert."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """One expert's name and architecture. A field's default is the value for weights files that lack the field."""

    name: str
    widths: tuple[int, ...] = (32, 64, 96, 128)  # of the U-Net, from half resolution down
    inner: tuple[int, ...] = ()  # the widths inside its blocks, if they are narrower
    borders: bool = False  # letterbox borders are removed from its input, and kept unchanged in its output
    tone: bool = False  # a smooth gain and offset are applied first
    robust: bool = False  # the tone ignores outliers, such as a timestamp or a lamp, and shifts color more
    deblur: bool = False  # a Wiener filter is applied first
    radial: bool = False  # a Wiener filter along the rays from the image center is applied first
    amplify: bool = False  # the degradation is a few gray levels, so the input is amplified
    blend: bool = False  # mild degradations get a lower strength: task models prefer the original texture


# The two finest levels are half the cost. Only degradations that vary from pixel to pixel need them wide.
NARROW_HIDDEN_WIDTHS = (16, 32, 64, 128)

# In the order in which a plan runs them, which is the reverse of the order in which degradations occur.
FAMILIES = (
    Family("noise", inner=(32, 48, 64, 128), borders=True),
    Family("grain", (32, 48, 64, 64), borders=True, amplify=True),
    Family("digital", inner=NARROW_HIDDEN_WIDTHS, borders=True, blend=True),
    Family("blur", inner=NARROW_HIDDEN_WIDTHS, borders=True, deblur=True),
    Family("distortion", inner=(32, 32, 64, 128), borders=True, radial=True),
    Family("weather", inner=NARROW_HIDDEN_WIDTHS, borders=True, tone=True, robust=True),
    Family("light", inner=NARROW_HIDDEN_WIDTHS, borders=True, tone=True, robust=True),
)
