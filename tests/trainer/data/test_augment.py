import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as V

from trainer.data.augment import AUGMENTATIONS, BLUR_RADIUS
from trainer.model.preprocess import Preprocess, stack

SIZE = 48
PREPROCESS = Preprocess(SIZE, "crop", [0.5] * 3, [0.5] * 3)
CONVIRT = AUGMENTATIONS["convirt"]
every_augmentation = pytest.mark.parametrize("name", AUGMENTATIONS)


def picture(seed, mode="RGB", size=(80, 60)):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).convert(mode)


def augment(augmentation, pictures, draws):
    squares = [
        PREPROCESS.square(one, augmentation.box(own, one.size)) for one, own in zip(pictures, draws, strict=True)
    ]
    return augmentation.finish(stack(squares), torch.tensor(draws))


def torchvision_picture(square, flip, degrees, shift_x, shift_y, scale, brightness, contrast, sigma):
    pixels = V.pil_to_tensor(square) / 255
    pixels = V.horizontal_flip(pixels) if flip < 0 else pixels
    pixels = V.affine(pixels, degrees, [shift_x * SIZE, shift_y * SIZE], scale, [0, 0], InterpolationMode.BILINEAR)
    pixels = V.adjust_contrast(V.adjust_brightness(pixels, brightness), contrast)
    return 255 * V.gaussian_blur(pixels, [2 * BLUR_RADIUS + 1] * 2, [sigma] * 2)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_convirt_pictures_are_torchvisions(mode):
    low, high = np.array(list(CONVIRT.ranges.values()), np.float32).T
    draws = np.vstack([CONVIRT.draw(np.random.default_rng(0), 9), low, high])
    draws[:, :4] = 0.75, np.log(36 / 25), 0.25, 1  # 72 by 50 pixels, 2 from the left and 10 from the top
    pictures = [picture(seed, mode) for seed in range(len(draws))]
    squares = [V.resized_crop(one, 10, 2, 50, 72, [SIZE, SIZE], InterpolationMode.BICUBIC) for one in pictures]
    theirs = [torchvision_picture(square, *own[4:].tolist()) for square, own in zip(squares, draws, strict=True)]
    assert_close(augment(CONVIRT, pictures, draws), torch.stack(theirs), atol=0.05, rtol=0)  # of 255 levels


@every_augmentation
def test_a_picture_does_not_depend_on_the_rest_of_its_batch(name):
    augmentation = AUGMENTATIONS[name]
    pictures = [picture(seed, "L" if seed % 2 else "RGB") for seed in range(6)]
    draws = augmentation.draw(np.random.default_rng(1), 6)
    for one, own, together in zip(pictures, draws, augment(augmentation, pictures, draws), strict=True):
        alone = augment(augmentation, [one], own[None])[0]
        assert_close(alone.expand_as(together), together, atol=1e-3, rtol=0)


@every_augmentation
@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 1000))
def test_any_shape_gives_a_square_in_range(name, width, height, seed):
    augmentation = AUGMENTATIONS[name]
    draws = augmentation.draw(np.random.default_rng(seed), 1)
    pixels = augment(augmentation, [picture(seed, size=(width, height))], draws)
    assert pixels.shape == (1, 3, SIZE, SIZE)
    assert 0 <= pixels.min() <= pixels.max() <= 255.001


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 1000))
def test_a_crop_stays_inside_the_picture(width, height, seed):
    crop = AUGMENTATIONS["crop"]
    white = Image.new("L", (width, height), 255)
    assert augment(crop, [white], crop.draw(np.random.default_rng(seed), 1)).min() == 255


def test_a_crop_never_mirrors():
    crop, ramp = AUGMENTATIONS["crop"], Image.linear_gradient("L").transpose(Image.Transpose.TRANSPOSE)
    pixels = augment(crop, [ramp] * 20, crop.draw(np.random.default_rng(0), 20))
    assert (pixels[..., 0] < pixels[..., -1]).all()


def test_draws_fill_their_ranges():
    draws = CONVIRT.draw(np.random.default_rng(0), 2000)
    for column, (low, high) in zip(draws.T, CONVIRT.ranges.values(), strict=True):
        assert [column.min(), column.max()] == pytest.approx([low, high], abs=0.01 * (high - low))


def test_the_batch_that_was_given_is_not_changed():
    """A micro-batch is augmented twice."""
    pixels = stack([picture(0, size=(SIZE, SIZE))])
    before = pixels.clone()
    CONVIRT.finish(pixels, torch.tensor(CONVIRT.draw(np.random.default_rng(0), 1)))
    assert torch.equal(pixels, before)
