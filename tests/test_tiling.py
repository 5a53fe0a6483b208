import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fdd.ops.tiling import blend_tiles, reflect_pad, stitch_tiles

SIZES = st.integers(1, 70)


@given(SIZES, SIZES, SIZES, SIZES, st.integers(0, 9))
def test_reflect_pad_matches_numpy(height, width, bottom, right, top_left):
    image = torch.rand(1, 2, height, width)
    expected = np.pad(image.numpy(), ((0, 0), (0, 0), (top_left, bottom), (top_left, right)), "reflect")
    assert np.array_equal(reflect_pad(image, *expected.shape[2:], top_left, top_left), expected)


@given(SIZES, SIZES, st.integers(4, 24), st.integers(1, 5))
def test_blend_tiles_matches_untiled_pointwise_function(height, width, tile, tiles_per_call):
    image = torch.rand(2, 3, height, width)
    torch.testing.assert_close(blend_tiles(torch.sin, image, (tile, tile), tiles_per_call), image.sin())


def test_blend_tiles_cross_fades_between_different_tile_values():
    gradient = torch.linspace(0, 1, 200).expand(1, 1, 32, 200)
    blended = blend_tiles(lambda tiles: tiles.mean((2, 3), keepdim=True).expand_as(tiles), gradient, (32, 32), 4)
    assert blended.diff().abs().max() < 0.02


@given(SIZES, SIZES, st.integers(3, 20))
def test_stitch_tiles_matches_untiled_local_function(height, width, tile):
    image = torch.rand(1, 3, height, width)
    stitched = stitch_tiles(
        lambda rows, columns: functional.max_pool2d(image[..., rows, columns], 5, 1, 2), image, tile, 2
    )
    assert torch.equal(stitched, functional.max_pool2d(image, 5, 1, 2))


def test_1080p_frame_is_split_into_two_tiles_with_little_overlap():
    frame = torch.zeros(1, 1, 1080, 1920)
    tiles = []

    def record_tile(rows, columns):
        tiles.append(frame[..., rows, columns])
        return tiles[-1]

    stitch_tiles(record_tile, frame)
    assert len(tiles) == 2
    assert sum(tile.numel() for tile in tiles) < 1.15 * frame.numel()
