import dataclasses
import itertools

import numpy as np
import pytest
import scipy.spatial
import torch
from PIL import Image

import torchsal
from tests.helpers import RED, SAMPLES, YELLOW, iou, same, scene, seeded
from torchsal.inference import crop_pass
from torchsal.methods.dinov2.cues import rank_from_borders
from torchsal.methods.dinov2.layout import Graph
from torchsal.ops.resample import inside, resize

FAMILY = "dinov2", "dinov2-fast", "dinov2-fine"


def test_the_default_is_supervised_dinov2_and_the_label_free_prior_shares_no_part_with_it(load):
    default, other = torchsal.load().recipe(), load("dinov2", prior="label-free").recipe()
    assert default == load("dinov2", prior="supervised").recipe()
    assert {key for key in default if default[key] != other[key]} == {"prior", "refiner", "clicks"}


def test_each_kind_of_graph_ranks_by_the_closed_form(load):
    features, colours = torch.randn(1, 25, 4, 6, generator=seeded()), torch.rand(1, 3, 5, 5, generator=seeded()) / 4
    images, lab = colours.repeat_interleave(14, 2).repeat_interleave(14, 3), torchsal.to_lab(colours).flatten(2).mT
    graphs = Graph("parts", 6, 30, 0.12), Graph("things", 12, 30, 0.12), Graph("colour", None, 15, 6)
    layout = dataclasses.replace(load("dinov2").held().layout, graphs=graphs)
    places = np.array(list(itertools.product(range(5), repeat=2)))
    apart, borders = (
        scipy.spatial.distance.cdist(places, places) * 4,
        np.stack([places[:, i] == j for i in (0, 1) for j in (0, 4)], 1),
    )
    centred = [(features[0, :, block] - features[0, :, block].mean(0) / 2).numpy() for block in (1, 3)]
    logarithms = [-scipy.spatial.distance.cdist(c, c, "cosine") / 0.12 - apart / 30 for c in centred]
    logarithms.append(-scipy.spatial.distance.cdist(lab[0], lab[0]) / 6 - apart / 15)
    for ranks, logarithm in zip(rank_from_borders(features, images, layout)[0], logarithms, strict=True):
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


def test_features_are_encoded_once_and_decoded_for_any_prompt(load):
    image, (left, right) = scene((42, 60, 22, YELLOW), (118, 60, 22, RED), size=(160, 160))
    network = load("dinov2").held().train().requires_grad_()
    with torch.no_grad():
        features = network.encode(image[None] / 255)
    for click, other, wanted in ((42, 60), (118, 60), left), ((118, 60), (42, 60), right):
        hints = torchsal.make_hints((160, 160), [click], [other])
        logits, confidence = network.decode(features, torch.cat([hints, -hints], dim=1).clamp(min=0))
        assert iou(resize(logits.detach(), (160, 160))[0, 0].sigmoid(), wanted) > 0.8 and confidence > 0.5
    network.decode(features).logits.mean().backward()
    assert network.head.from_features.weight.grad.any() and network.head.training and not network.backbone.training


def test_each_photo_pays_only_for_its_own_hints(load, photos):
    model, passes, box = load("dinov2-fast"), [], (20, 20, 200, 200)
    model.held().backbone.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    hints = [torchsal.make_hints((224, 224), **given) for given in ({}, {"clicks": [(110, 110)]}, {"box": box}, {})]
    images = photos[[0, 1, 2, 2]]
    maps = model(images, hints=torch.cat(hints))
    assert sum(passes) == 5
    assert all(same(maps[i], model(images[i, None], hints=hints[i])[0], 0.002) for i in range(4))


def test_no_window_cuts_an_object(load, monkeypatch):
    image, discs = scene((20, 100, 18, YELLOW), (120, 30, 25, YELLOW))
    window = crop_pass.choose_window((discs[0] + 0.4 * discs[1])[None, None])
    assert inside(window, (120, 160))[0, 0, discs[0] | discs[1]].all()
    # Even beside a window that misses it, what the global pass found stays whole.
    monkeypatch.setattr(crop_pass, "choose_window", lambda probs: torch.tensor([[0, 0.5, 0.4, 1]]))
    assert iou(load("dinov2-fine")(image[None])[0, 0], discs[0] | discs[1]) > 0.95
