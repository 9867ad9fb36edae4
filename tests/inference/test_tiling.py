import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from attnseg.inference.tiling import split_into_tiles


@given(st.integers(1, 700), st.integers(1, 700), st.integers(32, 200))
def test_tiles_cover_each_pixel_once_with_a_margin_at_seams(height, width, tile_size):
    image = np.arange(height * width).reshape(height, width)
    coverage = np.zeros((height, width))
    tiles = split_into_tiles(image.shape, tile_size)
    for tile in tiles:
        pixels = image[tile.input_slices]
        np.testing.assert_array_equal(pixels[tile.local_output_slices], image[tile.output_slices])
        coverage[tile.output_slices] += 1
        assert pixels.shape == tiles[0].shape
        assert pixels.size <= 2 * tile_size**2
        for output_slice, input_slice in zip(tile.output_slices, tile.input_slices, strict=True):
            margin = output_slice.start - input_slice.start
            assert output_slice.start == 0 or margin >= tile_size // 16 - 1
    assert (coverage == 1).all()
