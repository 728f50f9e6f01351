import colorsys

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from streamtta.vision import corruptions as blur
from streamtta.vision import filters
from streamtta.vision.corruptions import EVERY_KIND, KINDS, Corruption, corrupt


def picture(side):
    coarse = np.random.default_rng(0).integers(30, 220, (8, 8, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))


def damage(image, *corruptions):
    changed = [corrupt(image, corruptions, np.random.default_rng(seed)) for seed in range(3)]
    return np.abs(np.array(changed, float) - image).mean()


@pytest.mark.parametrize("side", [32, 224])
@pytest.mark.parametrize("kind", [*KINDS, "speckle_noise", "gaussian_blur", "spatter"])
def test_damage_grows_with_severity(kind, side):
    damages = [damage(picture(side), Corruption(kind, level)) for level in (0, 0.5, 1, 3, 5)]
    assert damages[0] == 0
    assert damages == sorted(set(damages))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_any_shape_works_and_a_seed_repeats(kind):
    for image in picture(40)[:17], picture(8)[:1, :1]:
        first, again = (
            corrupt(image, [Corruption(kind, 5)], np.random.default_rng(1)) for _ in "12"
        )
        assert first.shape == image.shape
        assert np.array_equal(first, again)


@pytest.mark.parametrize(
    ("side", "severity", "scale", "sigma"),
    [(32, 5, None, 0.10), (224, 2, None, 0.12), (224, 2.5, None, 0.15), (32, 2, 224, 0.12)],
)
def test_gaussian_noise_has_the_published_sigma(side, severity, scale, sigma):
    grey = np.full((side, side, 3), 128, np.uint8)
    noisy = corrupt(grey, [Corruption("gaussian_noise", severity, scale)], np.random.default_rng(0))
    assert noisy.std() / 255 == pytest.approx(sigma, rel=0.04)


@pytest.mark.parametrize(("severity", "factor", "offset"), [(1, 0.3, 0), (4, 5, 0.1)])
def test_saturate_changes_the_saturation_of_hsv(severity, factor, offset):
    colours = np.array([[[200, 180, 170], [10, 90, 250], [90, 90, 90], [0, 0, 0]]], np.uint8)
    found = corrupt(colours, [Corruption("saturate", severity, 224)], np.random.default_rng(0))
    for before, after in zip(colours[0], found[0], strict=True):
        hue, saturation, value = colorsys.rgb_to_hsv(*before / 255)
        expected = colorsys.hsv_to_rgb(hue, min(saturation * factor + offset, 1), value)
        assert after / 255 == pytest.approx(expected, abs=0.003)


def test_stacked_corruptions_apply_in_order():
    grey, rng = np.full((32, 32, 3), 128, np.uint8), np.random.default_rng(0)
    both = [Corruption("gaussian_noise", 5), Corruption("contrast", 5)]
    assert corrupt(grey, both, rng).std() / 255 == pytest.approx(0.1 * 0.15, rel=0.1)
    assert corrupt(grey, both[::-1], rng).std() / 255 == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize("shape", [(40, 23), (3, 50), (120, 130)])
def test_the_fast_filters_agree_with_scipy(shape):
    rng = np.random.default_rng(0)
    image = rng.random((*shape, 3), np.float32)

    def agrees(found, plain):
        expected = np.stack([plain(plane) for plane in filters.split_channels(image)], axis=2)
        return np.allclose(found, expected, rtol=0, atol=1e-4)

    assert agrees(
        filters.gaussian_filter(image, 2.5), lambda plane: ndimage.gaussian_filter(plane, 2.5)
    )

    places = np.indices(shape) + rng.normal(0, 2, (2, *shape))
    warped = filters.sample_bilinear(image, *places)
    assert agrees(warped, lambda p: ndimage.map_coordinates(p, places, order=1, mode="reflect"))

    factors = np.linspace(1, 1.3, 12)
    zoomed = blur.zoom_blur(image, rng, 1.3)
    assert agrees(zoomed, lambda plane: sum(filters.zoom_plane(plane, f) for f in factors) / 12)

    disk = (2.7 - np.hypot(*np.ogrid[-3:4, -3:4])).clip(0, 1)
    defocused = blur.defocus_blur(image, rng, 2.2)
    assert agrees(defocused, lambda plane: ndimage.convolve(plane, disk / disk.sum()))

    trail, weights = np.zeros((9, 9)), np.exp(-0.5 * (np.arange(5) / 2) ** 2)
    np.add.at(trail, ([4, 3, 2, 2, 1], [4, 5, 5, 6, 6]), weights / weights.sum())
    streaked = filters.directional_blur(image, 4, 2, -55)
    assert agrees(streaked, lambda plane: ndimage.correlate(plane, trail, mode="nearest"))


def test_lines_are_drawn_as_pillow_draws_them():
    rng, canvas = np.random.default_rng(0), Image.new("L", (64, 64))
    roots = rng.uniform(-9, 73, (300, 2)) @ [1, 1j]
    tips, shades = roots + rng.normal(0, 8, (300, 2)) @ [1, 1j], rng.uniform(1, 255, 300)
    for root, tip, shade in zip(roots, tips, shades, strict=True):
        ImageDraw.Draw(canvas).line((root.real, root.imag, tip.real, tip.imag), fill=int(shade))
    assert np.array_equal(filters.draw_lines(64, roots, tips, shades), canvas)
