"""Given the same image at the working size and the same superpixels, the package agrees with the plain version."""

import numpy as np
import pytest
import torch
from skimage.color import rgb2lab
from skimage.segmentation import slic

from benchmarks import reference

# The largest error in a feature, as a share of that feature's range. Gabor responses are sampled at every second pixel.
TOLERANCES = {"mean colour": 1e-4, "histograms": 0.02, "Gabor": 0.1, "LBP": 0.02, "spectral residual": 0.01}


@pytest.fixture(params=range(3))
def case(request, photos):
    photo = photos[request.param, None]
    image = photo[0].permute(1, 2, 0).numpy() / 255
    return photo, image, slic(image, 196, 20, sigma=1, start_label=0)


def test_paper(case, load, vgg_file):
    photo, image, labels = case
    count = labels.max() + 1
    stages = (
        load("paper", precision="float32")
        .forward_intermediates(photo, labels=torch.from_numpy(labels)[None])
        .intermediates
    )
    low = reference.low_level_features(image, labels)
    deep = reference.deep_features(image, labels, reference.load_vgg(vgg_file))
    assert (low.shape[1], deep.shape[1]) == (73, 832)

    for (name, tolerance), expected in zip(TOLERANCES.items(), np.split(low, [3, 35, 71, 72], axis=1), strict=True):
        errors = np.abs(stages[name][0, :count].numpy() - expected) / np.ptp(expected, axis=0).clip(min=1e-6)
        assert errors.max() < tolerance and errors.mean() < 0.003, name
    pooled = torch.cat([stages[f"VGG block {block}"][0, :count] for block in (1, 3, 4)], dim=1)
    np.testing.assert_allclose(pooled, deep, atol=1e-4 * deep.max())
    expected = reference.node_scores(reference.reduce(np.hstack([low, deep])), labels)
    assert np.abs(stages["nodes"][0, :count, 0].numpy() - expected).mean() < 0.01


def test_mr(case, load):
    photo, image, labels = case
    nodes = (
        load("mr")
        .forward_intermediates(photo, labels=torch.from_numpy(labels)[None])
        .intermediates["nodes"][0, : labels.max() + 1, 0]
    )
    np.testing.assert_allclose(
        nodes, reference.node_scores(reference.mean_over(rgb2lab(image), labels), labels), atol=1e-4
    )
