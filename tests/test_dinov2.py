import itertools

import numpy as np
import pytest
import scipy.spatial
import torch
from PIL import Image

import torchsal
from tests.helpers import SAMPLES, YELLOW, iou, scene, seeded
from torchsal.methods.dinov2 import method as dinov2
from torchsal.methods.dinov2.patches import rank_from_borders
from torchsal.ops.resample import inside, resize

FAMILY = "dinov2", "dinov2-fast", "dinov2-fine"


def test_the_default_is_label_free_dinov2(load):
    assert torchsal.load().recipe() == load("dinov2", prior="label-free").recipe()
    assert load("dinov2", prior="supervised").recipe() != load("dinov2").recipe()


def test_the_three_rankings_are_the_closed_form():
    features, lab = torch.randn(1, 25, 4, 6, generator=seeded()), torch.rand(1, 25, 3, generator=seeded()) * 30
    places = np.array(list(itertools.product(range(5), repeat=2)))
    apart, borders = (
        scipy.spatial.distance.cdist(places, places) * 4,
        np.stack([places[:, i] == j for i in (0, 1) for j in (0, 4)], 1),
    )
    centred = [(features[0, :, block] - features[0, :, block].mean(0) / 2).numpy() for block in (1, 3)]
    logarithms = [-scipy.spatial.distance.cdist(c, c, "cosine") / 0.12 - apart / 30 for c in centred]
    logarithms.append(-scipy.spatial.distance.cdist(lab[0], lab[0]) / 6 - apart / 15)
    for ranks, logarithm in zip(rank_from_borders(features, lab), logarithms, strict=True):
        weights = np.exp(logarithm) * (1 - np.eye(25))
        degrees = np.diag(weights.sum(1))
        np.testing.assert_allclose(ranks, 0.1 * np.linalg.solve(degrees - 0.9 * weights, degrees @ borders), atol=1e-5)


@pytest.mark.parametrize("prior", ["label-free", "supervised"])
@pytest.mark.parametrize("method", FAMILY)
def test_the_hard_pictures(shared, load, method, prior):
    model, hard = load(method, prior=prior), shared / "images/hard"

    def found(name):
        return model(torchsal.read_image(hard / name)[None])[0, 0], torch.from_numpy(
            np.array(Image.open(hard / name).convert("L"))
        )

    for name in "brick.png", "stripes.jpg":
        assert found(name)[0].max() < 0.5, name
    saliency, grey = found("retina.jpg")
    assert iou(saliency, grey > 20) > 0.95
    saliency, grey = found("horse.png")
    # The whole silhouette, down to the lower legs, which are thinner than a patch.
    assert saliency[grey < 128].mean() > 0.97 and saliency[260:][grey[260:] < 128].mean() > 0.75
    assert saliency[grey > 128].mean() < 0.06
    saliency, grey = found("camera.png")
    assert saliency[200:480, 10:200][grey[200:480, 10:200] < 50].mean() > 0.95


@pytest.mark.parametrize("prior", ["label-free", "supervised"])
def test_the_coins_are_24_and_a_click_gives_one(shared, prior):
    coins = shared / "images/hard/coins.png"
    assert len(torchsal.find_objects(coins, prior=prior).objects) == 24
    (coin,) = torchsal.find_objects(coins, prior=prior, clicks=[(155, 125)]).objects
    assert coin.mask[125, 155] and 900 < coin.area < 1500


def test_fine_finds_half_a_percent_of_a_large_photo():
    photo = resize(torchsal.read_image(SAMPLES / "rocket.jpg")[None, :, :180, 120:290], (2000, 3000))[0]
    _, (disc,) = scene((2100, 700, 98, YELLOW), size=(2000, 3000))
    photo[:, disc] = resize(torchsal.read_image(SAMPLES / "cat.jpg")[None], (200, 200))[0][:, disc[600:800, 2000:2200]]
    assert disc.float().mean() < 0.0051 and iou(torchsal.detect(photo, "dinov2-fine"), disc) > 0.9


def test_no_window_cuts_an_object(load, monkeypatch):
    image, discs = scene((20, 100, 18, YELLOW), (120, 30, 25, YELLOW))
    window = dinov2.choose_window((discs[0] + 0.4 * discs[1])[None, None])
    assert inside(window, (120, 160))[0, 0, discs[0] | discs[1]].all()
    # Even beside a window that misses it, what the glance found stays whole.
    monkeypatch.setattr(dinov2, "choose_window", lambda chance: torch.tensor([[0, 0.5, 0.4, 1]]))
    assert iou(load("dinov2-fine")(image[None])[0, 0], discs[0] | discs[1]) > 0.95
