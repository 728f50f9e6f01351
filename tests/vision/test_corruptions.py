import colorsys

import numpy as np
import pytest
from PIL import Image

from streamtta.vision.corruptions import ALL_CORRUPTIONS, BENCHMARK_CORRUPTIONS, Corruption, corrupt


def picture(side):
    coarse = np.random.default_rng(0).integers(30, 220, (8, 8, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))


def damage(image, *corruptions):
    changed = [corrupt(image, corruptions, np.random.default_rng(seed)) for seed in range(3)]
    return np.abs(np.array(changed, float) - image).mean()


@pytest.mark.parametrize("side", [32, 224])
@pytest.mark.parametrize(
    "kind", [*BENCHMARK_CORRUPTIONS, "speckle_noise", "gaussian_blur", "spatter"]
)
def test_damage_grows_with_severity(kind, side):
    damages = [damage(picture(side), Corruption(kind, level)) for level in (0, 0.5, 1, 3, 5)]
    assert damages[0] == 0
    assert damages == sorted(set(damages))


@pytest.mark.parametrize("kind", ALL_CORRUPTIONS)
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
