import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import masks_to_boxes

import torchsal
from tests.helpers import RED, scene, seeded

COORDINATES = torch.stack(torch.meshgrid(torch.arange(160.0), torch.arange(120.0), indexing="xy"))
CROPS = torchsal.smart_crop, torchsal.crop_around_object


def disc(x, y, radius):
    return scene((x, y, radius, RED))[1][0].float()


def test_the_box_is_torchvisions(device):
    masks = torch.rand(5, 1, 37, 53, generator=seeded()) > 0.997
    expected = masks_to_boxes(masks[:, 0]).long() + torch.tensor([0, 0, 1, 1])
    assert torch.equal(torchsal.salient_box(masks.float().to(device)).cpu(), expected)
    assert torchsal.salient_box(torch.zeros(1, 1, 4, 6, device=device)).tolist() == [[0, 0, 0, 0]]


@given(st.integers(0, 159), st.integers(0, 119), st.integers(2, 90), st.integers(0, 99))
def test_a_random_crop_keeps_the_object(x, y, radius, seed):
    maps, images = disc(x, y, radius).expand(4, 1, -1, -1), (COORDINATES + 1).expand(4, -1, -1, -1)
    state = torch.get_rng_state()
    crops, _ = torchsal.crop_around_object(images, maps, 200, seeded(seed))
    box, shown = torchsal.salient_box(maps), torch.where(crops > 0, crops - 1, torch.nan)
    assert (shown.nan_to_num(999).amin((2, 3)) <= box[:, :2] + 0.01).all()
    assert (shown.nan_to_num(0).amax((2, 3)) >= box[:, 2:] - 1.01).all()
    # Only a box wider than the frame is high needs padding.
    assert crops.min() > 0 or box[0, 2] - box[0, 0] > 120
    assert torch.equal(crops, torchsal.crop_around_object(images, maps, 200, seeded(seed))[0])
    assert torch.equal(state, torch.get_rng_state())
    assert radius > 50 or not torch.equal(crops[0], crops[1])


@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("size", [(90, 90), (160, 90), (45, 120)])
def test_a_disc_stays_round(crop, size):
    _, cropped = crop(torch.zeros(3, 120, 160), disc(100, 50, 25), size)
    left, top, right, bottom = torchsal.salient_box(cropped).tolist()
    assert cropped.shape == size and abs((right - left) - (bottom - top)) <= 2


@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_fine_stripes_of_a_large_photo_do_not_alias(crop, dtype):
    stripes = (torch.arange(3001) % 2 * 200).to(dtype).expand(3, 2000, -1)
    cropped, _ = crop(stripes, disc(80, 60, 30), 64)
    assert cropped.dtype == dtype and (cropped.float() - 100).abs().max() < 3


@given(st.integers(0, 999), st.sampled_from([(120, 120), (120, 67), (40, 160)]))
def test_a_smart_crop_holds_as_much_as_the_best_window(seed, size):
    saliency = F.interpolate(torch.rand(1, 1, 3, 5, generator=seeded(seed)) ** 4, (120, 160), mode="bilinear")
    crops, cropped = torchsal.smart_crop(COORDINATES[None], saliency, size)
    assert cropped.sum() >= F.avg_pool2d(saliency, size, 1).max() * size[0] * size[1] - 0.005 * saliency.sum()
    torch.testing.assert_close(crops[0, 0].diff(dim=1)[:, 1:-1], torch.ones(size[0], size[1] - 3), atol=1e-3, rtol=0)


def test_a_smart_crop_centres_the_object_or_else_the_frame():
    crops, cropped = torchsal.smart_crop([COORDINATES] * 2, [disc(70, 60, 9), torch.zeros(4, 4)], (120, 60))
    assert crops[:, 0].mean((1, 2)).tolist() == pytest.approx([70, 79.5], abs=0.3) and not cropped[1].any()


def test_patches_come_in_the_tokens_order(device):
    scores, best = torchsal.salient_patches(disc(100, 20, 19)[None].to(device), (3, 4), 1)
    expected = disc(100, 20, 19).view(3, 40, 4, 40).mean((1, 3)).flatten()
    assert torch.allclose(scores[0].cpu(), expected) and best.tolist() == [[2]]


def test_the_helpers_take_one_map_a_batch_or_a_list():
    image, saliency = scene()[0], disc(100, 50, 25)
    for helper in (
        lambda images, maps: torchsal.salient_box(maps),
        lambda images, maps: torchsal.salient_patches(maps, 4, 3)[0],
        lambda images, maps: torchsal.smart_crop(images, maps, 32)[0],
        lambda images, maps: torchsal.crop_around_object(images, maps, 32, seeded())[0],
    ):
        one = helper(image, saliency)
        for images, maps in (image[None], saliency[None, None]), (image[None], saliency[None]), ([image], [saliency]):
            assert torch.equal(helper(images, maps), one[None])
        assert torch.equal(helper([image, image[:, :50]], [saliency[None], saliency[None, :50]])[0], one)
    with pytest.raises(ValueError, match="one map for each image"):
        torchsal.smart_crop([image, image], saliency, 32)
