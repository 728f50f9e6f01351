"""These tests compare the fast filters and blurs with SciPy's and Pillow's plain ones."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from streamtta.vision import corruptions, filters


@pytest.fixture(params=[(40, 23), (3, 50), (120, 130)], ids=str)
def image(request):
    return np.random.default_rng(0).random((*request.param, 3), np.float32)


def assert_filtered_like(found, image, plane_filter):
    expected = np.stack([plane_filter(plane) for plane in filters.split_channels(image)], axis=2)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_gaussian_filter_agrees_with_scipy(image):
    found = filters.gaussian_filter(image, 2.5)
    assert_filtered_like(found, image, lambda plane: ndimage.gaussian_filter(plane, 2.5))


def test_sample_bilinear_agrees_with_scipy(image):
    shape = image.shape[:2]
    places = np.indices(shape) + np.random.default_rng(1).normal(0, 2, (2, *shape))
    assert_filtered_like(
        filters.sample_bilinear(image, *places),
        image,
        lambda plane: ndimage.map_coordinates(plane, places, order=1, mode="reflect"),
    )


def test_zoom_blur_is_the_mean_of_twelve_zooms(image):
    factors = np.linspace(1, 1.3, 12)
    assert_filtered_like(
        corruptions.zoom_blur(image, None, 1.3),
        image,
        lambda plane: sum(filters.zoom_plane(plane, factor) for factor in factors) / 12,
    )


def test_defocus_blur_convolves_with_a_disk(image):
    disk = (2.7 - np.hypot(*np.ogrid[-3:4, -3:4])).clip(0, 1)
    found = corruptions.defocus_blur(image, None, 2.2)
    assert_filtered_like(found, image, lambda plane: ndimage.convolve(plane, disk / disk.sum()))


def test_directional_blur_correlates_with_a_fading_trail(image):
    trail, weights = np.zeros((9, 9)), np.exp(-0.5 * (np.arange(5) / 2) ** 2)
    np.add.at(trail, ([4, 3, 2, 2, 1], [4, 5, 5, 6, 6]), weights / weights.sum())
    found = filters.directional_blur(image, 4, 2, -55)
    assert_filtered_like(found, image, lambda p: ndimage.correlate(p, trail, mode="nearest"))


def test_lines_are_drawn_as_pillow_draws_them():
    rng, canvas = np.random.default_rng(0), Image.new("L", (64, 64))
    roots = rng.uniform(-9, 73, (300, 2)) @ [1, 1j]
    tips, shades = roots + rng.normal(0, 8, (300, 2)) @ [1, 1j], rng.uniform(1, 255, 300)
    for root, tip, shade in zip(roots, tips, shades, strict=True):
        ImageDraw.Draw(canvas).line((root.real, root.imag, tip.real, tip.imag), fill=int(shade))
    assert np.array_equal(filters.draw_lines(64, roots, tips, shades), canvas)
