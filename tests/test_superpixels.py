import importlib.util
import os

import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchsal
from benchmarks import reference
from tests.helpers import iou, scene, seeded
from torchsal.ops.superpixels import grid_side


def test_slic_on_a_flat_image_is_the_grid(device):
    labels = torchsal.slic(torch.zeros(1, 3, 32, 32, device=device), 16)[0].cpu()
    assert torch.equal(labels, torch.arange(16).view(4, 4).repeat_interleave(8, 0).repeat_interleave(8, 1))


def test_no_superpixel_crosses_a_strong_edge(device):
    image, (disc,) = scene((70, 55, 33, (220, 40, 40)))
    labels = torchsal.slic(torchsal.to_lab(image[None].to(device) / 255))
    shares = torchsal.pool(disc[None, None].float().to(device), labels, 196)
    assert iou(torchsal.paint(shares[..., 0], labels)[0, 0].cpu(), disc) > 0.98


def test_slic_is_as_uniform_in_colour_as_scikit_image(photos):
    from skimage.segmentation import slic

    lab = torchsal.to_lab(photos / 255)
    theirs = [slic(photo.permute(1, 2, 0).numpy(), 196, 20, start_label=0) for photo in photos]

    def spread(labels):
        means = torchsal.pool(lab, labels, 256)
        return (lab - torch.cat([torchsal.paint(means[..., c], labels) for c in range(3)], 1)).square().mean()

    assert spread(torchsal.slic(lab)) < 1.05 * spread(torch.from_numpy(np.stack(theirs)))


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 60))
def test_slic_labels_any_shape_whatever_its_batch_mates(height, width, count):
    lab = torch.rand(2, 3, height, width, generator=seeded()) * 100
    labels = torchsal.slic(lab, count)
    assert labels.shape == (2, height, width)
    assert 0 <= labels.min() <= labels.max() < grid_side(count) ** 2
    assert (labels[1] == torchsal.slic(lab[1:], count)[0]).float().mean() > 0.99


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pool_is_scipys_mean(device, layout):
    features, labels = torch.rand(2, 5, 9, 11, generator=seeded()), torch.randint(7, (2, 9, 11), generator=seeded())
    pooled = torchsal.pool(features.to(device).contiguous(memory_format=layout), labels.to(device), 8).cpu()
    expected = [
        [scipy.ndimage.mean(c, image_labels, range(7)) for c in f]
        for f, image_labels in zip(features, labels, strict=True)
    ]
    np.testing.assert_allclose(pooled[:, :7].mT, expected, atol=1e-5)
    assert not pooled[:, 7].any()


@given(st.integers(1, 12), st.integers(1, 12))
def test_coarse_features_count_by_their_share(height, width):
    features, labels = (
        torch.rand(1, 3, height, width, generator=seeded()),
        torch.randint(4, (1, 12, 12), generator=seeded()),
    )
    expected = reference.mean_over(features[0].permute(1, 2, 0).numpy(), labels[0].numpy())
    np.testing.assert_allclose(torchsal.pool(features, labels, 4)[0], expected, atol=1e-5)


@pytest.mark.skipif(not (os.environ.get("CI") or importlib.util.find_spec("fast_slic")), reason="needs [fast-slic]")
def test_fast_slic_finds_the_same_object():
    image, (disc,) = scene((70, 55, 33, (220, 40, 40)))
    assert iou(torchsal.detect(image, "mr", superpixels="fast-slic"), disc) > 0.9


def test_own_labels_decide_the_shapes():
    image, _ = scene((80, 60, 30, (220, 40, 40)), size=(224, 224))
    labels = torch.arange(49).view(1, 7, 7)
    blocks = torchsal.load("mr")(image[None], labels=labels).view(7, 32, 7, 32)
    assert torch.equal(blocks.amax((1, 3)), blocks.amin((1, 3)))
    assert blocks[1, 0, 2, 0] > 0.5 > blocks[5, 0, 5, 0]
    with pytest.raises(ValueError, match="larger n_superpixels"):
        torchsal.load("mr")(image[None], labels=labels * 10)
