import pytest
from helpers import pixels
from PIL import Image
from torchvision import transforms

from streamtta.vision.preprocessing import Preprocessing


@pytest.mark.parametrize(("resize", "crop"), [(16, 13), (19, 16), (16, 16)])
def test_a_short_side_resize_has_the_pixels_of_torchvision(resize, crop):
    ours = Preprocessing(resize, crop, keep_aspect=True)
    for width in range(12, 60):
        photo = Image.fromarray(pixels(width, 60)[:31, :width])
        expected = transforms.CenterCrop(crop)(transforms.Resize(resize)(photo))
        assert ours.resized(photo).size == (resize, resize)
        assert transforms.CenterCrop(crop)(ours.resized(photo)).tobytes() == expected.tobytes()
