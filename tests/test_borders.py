import torch
from conftest import stack_images
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fdd.fast.tone import clip_outliers, make_thumbnail
from fdd.ops.borders import find_borders

BORDER_SIZES = st.sampled_from([0, 2, 9, 40])


@given(BORDER_SIZES, BORDER_SIZES, BORDER_SIZES, st.sampled_from([2, 30]), st.sampled_from([0, 114 / 255, 1]))
def test_fill_removes_borders_and_copy_borders_restores_them(left, right, top, bottom, gray_level):
    content = 0.1 + 0.2 * torch.rand(1, 3, 150, 200)
    padded = functional.pad(content, (left, right, top, bottom), value=gray_level)
    borders = find_borders(padded)
    filled = borders.fill(padded)
    assert 0.1 <= filled.min() <= filled.max() <= 0.3
    expected = functional.pad(1 - content, (left, right, top, bottom), value=gray_level)
    assert torch.equal(borders.copy_borders(1 - filled, padded), expected)


def test_caption_on_a_border_is_part_of_the_border():
    padded = functional.pad(torch.rand(1, 3, 100, 200), (0, 0, 20, 0))
    padded[..., 5:15, 10:50] = 1
    assert find_borders(padded).rows[0, :21].tolist() == [*range(39, 19, -1), 20]


def test_overexposed_sky_and_constant_image_have_no_borders(clean_image):
    image = stack_images(clean_image)
    image[..., torch.arange(150)[:, None] < 30 + torch.arange(225) / 4] = 1
    assert find_borders(image) is None
    assert find_borders(torch.zeros(1, 3, 20, 20)) is None


def test_clip_outliers_clips_a_lamp_and_preserves_a_natural_image(clean_image):
    thumbnail = make_thumbnail(stack_images(clean_image))
    assert (clip_outliers(thumbnail) - thumbnail).abs().mean() < 0.01
    dark = thumbnail / 10
    dark[..., :8, :20] = 1
    assert clip_outliers(dark).max() < 0.25
