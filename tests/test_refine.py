import kornia
import numpy as np
import pytest
import scipy.ndimage
import scipy.special
import torch

import torchsal
from tests.helpers import seeded
from torchsal.ops import histograms
from torchsal.ops.resample import crop, resize, uncrop


def test_guided_upsampling_at_one_size_is_kornias_guided_filter(photos, device):
    maps = torch.rand(3, 1, 224, 224, generator=seeded())
    expected = kornia.filters.guided_blur(photos / 255, maps, 3, 1e-3, border_type="replicate")
    torch.testing.assert_close(
        torchsal.guided_upsample(maps.to(device), photos.to(device), 3, 1e-3).cpu(), expected, atol=5e-3, rtol=0
    )


def test_one_round_of_diffusion_is_a_softmax_mean(device):
    maps, lab = torch.rand(1, 1, 9, 9, generator=seeded()), torch.rand(1, 3, 9, 9, generator=seeded(1)) * 20
    places = [(4 + d * y, 4 + d * x) for d in (1, 3) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
    weights = [np.exp(-float((lab[0, :, y, x] - lab[0, :, 4, 4]).norm()) / 3) for y, x in places]
    expected = np.average([maps[0, 0, y, x] for y, x in places], weights=weights)
    assert abs(torchsal.diffuse(maps.to(device), lab.to(device), 1, (1, 3), 3.0)[0, 0, 4, 4].item() - expected) < 1e-5


def test_uncrop_puts_a_crop_back():
    images, box = torch.rand(1, 1, 8, 16, generator=seeded()), torch.tensor([[0.25, 0.5, 0.75, 1.0]])
    expected = torch.zeros_like(images)
    expected[..., 4:, 4:12] = images[..., 4:, 4:12]
    torch.testing.assert_close(uncrop(crop(images, box, (4, 8)), box, (8, 16)), expected)


@pytest.mark.parametrize("size", [(801, 1003), (2801, 3003)])
def test_a_large_map_is_enlarged_as_torch_would(size):
    plane = torch.rand(1, 1, 37, 53, generator=seeded())
    expected = torch.nn.functional.interpolate(plane, size, mode="bilinear")
    torch.testing.assert_close(resize(plane, size), expected)


def test_colour_lowers_logits_by_the_ratio_of_numpys_histograms(device):
    levels = torch.randint(histograms.BINS, (1, 3, 12, 12), generator=seeded()) // 3
    logits = 4 * torch.randn(1, 1, 12, 12, generator=seeded(1))
    cells, values, likelihoods = levels[0].flatten(1).T.numpy(), logits.flatten().numpy(), []
    for sign in 1, -1:
        weights = scipy.special.expit(sign * values - histograms.SURE) ** 2
        counts = np.histogramdd(cells, [np.arange(histograms.BINS + 1)] * 3, weights=weights)[0]
        likelihoods.append(counts[*cells.T] / (weights.sum() + 1) + histograms.RAREST)
    evidence = np.log(np.divide(*likelihoods)).clip(-histograms.MOST_EVIDENCE, histograms.MOST_EVIDENCE)
    sums, counts = (
        scipy.ndimage.uniform_filter(plane.reshape(12, 12), histograms.WINDOW, mode="constant").ravel()
        for plane in (evidence * scipy.special.expit(values), scipy.special.expit(values))
    )
    expected = values + (evidence + sums / counts).clip(max=0)
    found = histograms.lowered_by_colour(logits.to(device), levels.to(device) / (histograms.BINS - 1), 2)
    np.testing.assert_allclose(found.flatten().cpu(), expected, atol=1e-4)
    assert (expected < values - 1).any() and (expected == values).any()
