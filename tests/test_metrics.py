import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import torchsal
from tests.helpers import scene, seeded
from torchsal import read_mask
from torchsal.metrics import Accumulator, score, summarise
from torchsal.ops.resample import resize, to_bytes

pytestmark = pytest.mark.filterwarnings("ignore:This class will be removed")


def assert_agrees_with_pysodmetrics(pairs, rescale):
    from benchmarks.evaluation_speed import pysodmetrics_scores

    ours = Accumulator(rescale)
    for saliency, mask in pairs:
        ours.update(saliency[None], mask[None])
    figures, curves = pysodmetrics_scores(((s.numpy(), m.numpy()) for s, m in pairs), rescale)
    assert {name: ours.compute()[name] for name in figures} == pytest.approx(figures, abs=1e-4)
    for name, curve in curves.items():
        np.testing.assert_allclose(ours.curves()[name], curve, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("rescale", [False, True])
@pytest.mark.parametrize("method", ["dino-fast", "mr", "ft"])
def test_real_maps_score_as_in_pysodmetrics(shared, model, rescale):
    for path in sorted((shared / "data/tuning/images").iterdir())[::75]:
        mask = torch.from_numpy(read_mask(shared / "data/tuning/masks" / f"{path.stem}.png"))
        saliency = to_bytes(model(torchsal.read_image(path)[None]) * 0.8 + 0.05)[0, 0]
        assert_agrees_with_pysodmetrics([(saliency, mask)], rescale)


@given(st.integers(0, 999), st.integers(12, 150), st.booleans())
def test_random_maps_score_as_in_pysodmetrics(seed, width, rescale):
    blobs = resize(torch.rand(4, 1, 6, 6, generator=seeded(seed)), (90, width))[:, 0]
    noise = torch.rand(2, 90, width, generator=seeded(seed))
    assert_agrees_with_pysodmetrics(list(zip(to_bytes(blobs[:2] * noise), blobs[2:] > 0.55, strict=True)), rescale)


@pytest.mark.parametrize("truth", [False, True])
@pytest.mark.parametrize("level", [0, 100, 255])
def test_empty_and_full_masks_give_no_nan(truth, level):
    saliency, mask = torch.full((20, 30), level, dtype=torch.uint8), torch.full((20, 30), truth)
    assert all(values.isfinite().all() for values in summarise(score(saliency[None], mask[None])).values())
    assert_agrees_with_pysodmetrics([(saliency, mask)], rescale=False)


def test_the_papers_figures_follow_their_definitions(device):
    masks = torch.stack([scene((x, 50, 25, (0, 0, 0)))[1][0] for x in (40, 90)])
    blurred = torch.from_numpy(scipy.ndimage.gaussian_filter(masks.roll(9, 2).float(), (0, 8, 8)))
    maps = to_bytes(blurred * 0.8 + torch.rand(masks.shape, generator=seeded()) * 0.2)
    scores = Accumulator()
    scores.update(maps.to(device), masks.to(device))
    found = maps >= 2 * maps.double().mean((1, 2), keepdim=True)
    precision, recall = (float(((found & masks).sum((1, 2)) / total.sum((1, 2))).mean()) for total in (found, masks))
    expected = {
        "precision": precision,
        "recall": recall,
        "f_measure": 1.3 * precision * recall / (0.3 * precision + recall),
    }
    assert {name: scores.compute()[name] for name in expected} == pytest.approx(expected)
    each = summarise(score(maps.to(device), masks.to(device)))
    assert each["auc"].tolist() == pytest.approx(
        [roc_auc_score(m.flatten(), s.flatten()) for m, s in zip(masks, maps, strict=True)]
    )
    assert each["weighted_f"][1].item() == pytest.approx(score(maps[1:], masks[1:])["weighted_f"].item(), abs=1e-5)


def test_logits_are_refused():
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        score(torch.full((1, 4, 4), 3.0), torch.ones(1, 4, 4))


@given(st.integers(0, 999), st.sampled_from([(30, 40), (300, 400), (500, 900)]))
def test_boundary_iou_is_that_of_scipys_rims(seed, size):
    found, truth = resize(torch.rand(2, 1, 5, 6, generator=seeded(seed)), size)[:, 0] > 0.5
    square = 2 * max(round(0.005 * np.hypot(*size)), 1) + 1
    first, second = (
        mask & ~scipy.ndimage.minimum_filter(mask, square, mode="nearest") for mask in (found.numpy(), truth.numpy())
    )
    assert score(found[None].float(), truth[None])["boundary_iou"] == pytest.approx(
        (first & second).sum() / (first | second).sum()
    )
