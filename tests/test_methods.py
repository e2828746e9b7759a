import os

import numpy as np
import pytest
import torch
from PIL import Image

import torchsal
from tests.helpers import SAME, SAMPLES, difference, iou, same, scene, seeded
from torchsal import read_mask
from torchsal.methods import METHODS
from torchsal.ops.resample import resize, to_bytes

GRAPH_METHODS = [name for name in METHODS if name not in ("sr", "ft")]
LEARNED = [name for name in METHODS if name.startswith("dino")]


def test_a_map_does_not_depend_on_its_batch_or_the_run(model, photos, device):
    model, photos = model.to(device), photos.to(device)
    maps = model(photos)
    assert maps.shape == (3, 1, 224, 224) and maps.dtype == torch.float32 and maps.device == photos.device
    assert maps.min() >= 0 and 0.9 < maps.max() <= 1
    assert same(maps[1:2], model(photos[1:2]), 0.002)
    assert same(maps, model(photos.flip(0) / 255).flip(0), 0.002)


def test_a_list_may_hold_any_sizes(model, photos):
    images = [photos[0, :, :100], photos[1] / 255]
    for image, saliency in zip(images, model(images), strict=True):
        assert difference(saliency, model(image[None])[0]) < 0.002


def test_flat_images_give_zeros(model):
    colours = torch.tensor([[0, 0, 0], [255, 255, 255], [13, 200, 77]], dtype=torch.uint8)
    assert not model(colours[:, :, None, None].expand(-1, -1, 50, 70)).any()


@pytest.mark.parametrize("size", [(1, 1), (3, 4000), (4000, 3)])
def test_odd_sizes_give_finite_maps(model, size):
    maps = model(torch.rand(1, 3, *size, generator=seeded()))
    assert maps.shape == (1, 1, *size) and maps.isfinite().all()


@pytest.mark.parametrize("method", [*LEARNED, "paper-low", "mr", "mfmr", "ft"])
def test_a_plain_object_is_found(precise):
    image, (disc,) = scene((70, 55, 30, (220, 40, 40)))
    assert iou(precise(image[None])[0, 0], disc) > 0.85


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(3, 8, 8), r"\(B, 3, H, W\), got \(3, 8, 8\)"),
        (torch.zeros(1, 4, 8, 8), r"\(B, 3, H, W\)"),
        (torch.zeros(1, 3, 0, 8), r"\(B, 3, H, W\)"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.int64), "uint8.*got torch.int64"),
        (np.zeros((1, 3, 8, 8)), "torchsal.detect takes"),
        (torch.full((1, 3, 8, 8), 200.0), "divide .* by 255"),
        (torch.full((1, 3, 8, 8), -2.0), "mean= and std="),
        (torch.full((1, 3, 8, 8), torch.nan), "got nan"),
    ],
)
def test_wrong_input_says_what_was_expected(images, message):
    model = torchsal.load("mr")
    model(torch.zeros(1, 3, 8, 8))
    with pytest.raises(ValueError, match=message):
        model(images)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("papr", {}, "did you mean paper"),
        ("mr", {"components": 8}, "no option components"),
        ("mr", {"alpha": 1}, "between 0 and 1"),
        ("mr", {"alpha": "high"}, "type float"),
        ("mr", {"n_superpixels": 10**6}, "from 9 to"),
        ("mr", {"working_size": 100}, "multiple of 8"),
        ("mr", {"mean": (0.5, 0.5, 0.5)}, "together"),
        ("paper-low", {"pca": "svd"}, "one of"),
    ],
)
def test_wrong_options_are_named(method, options, message):
    with pytest.raises(ValueError, match=message):
        torchsal.load(method, **options)


@pytest.mark.parametrize(
    "option",
    [
        {"n_superpixels": 90},
        {"working_size": 128},
        {"alpha": 0.8},
        {"delta_squared": 0.4},
        {"components": 2},
        {"pca": "none"},
    ],
)
def test_options_take_effect(photos, option):
    assert 1e-3 < difference(torchsal.load("paper-low", **option)(photos), torchsal.load("paper-low")(photos)) < 0.3


def test_detect_takes_every_form_of_an_image():
    path = SAMPLES / "cat.jpg"
    expected, array = torchsal.detect(path, "mr"), np.array(Image.open(path))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    assert expected.shape == (300, 451) and expected.dtype == torch.float32
    for form in str(path), Image.open(path), array, array / 255, array.astype(np.uint16) * 257, tensor, tensor / 255:
        assert difference(torchsal.detect(form, "mr"), expected) < 1e-6
    with pytest.raises(ValueError, match=r"\(H, W, C\) array"):
        torchsal.detect(tensor.numpy(), "mr")


@pytest.mark.parametrize("method", LEARNED)
def test_no_object_is_invented(precise):
    ramp, noise = torch.linspace(0, 1, 300), torch.rand(3, 300, 300, generator=seeded(5))
    radial = ((ramp - 0.5) ** 2 + (ramp[:, None] - 0.5) ** 2).sqrt()
    planes = [ramp, ramp[:, None], (ramp + ramp[:, None]) / 2, 1 - radial, noise, noise[0], 0.5 + noise / 20]
    maps = precise(torch.stack([plane.expand(3, 300, 300) for plane in planes]))
    assert (maps > 0.5).float().mean((1, 2, 3)).max() < 0.02


@pytest.mark.parametrize("method", ["dinov2", "dino"])
@pytest.mark.parametrize("seed", range(3))
def test_dino_keeps_several_objects_and_one_at_the_border(precise, seed):
    image, discs = scene((40, 40, 20, (220, 40, 40)), (148, 85, 24, (240, 200, 30)), seed=seed)
    saliency = precise(image[None])[0, 0]
    assert all(saliency[disc].mean() > 0.8 for disc in discs)


@pytest.mark.parametrize("method", ["dinov2", "dino"])
def test_dino_is_unmoved_by_low_contrast(precise, photos):
    assert same(precise(photos // 4 * 4), precise(photos // 4 + 96))


@pytest.mark.parametrize("method", ["dinov2", "dino"])
def test_guided_edges_beat_bilinear_ones_on_a_large_photo(model):
    image, (disc,) = scene((1100, 700, 420, (220, 40, 40)), size=(1600, 2400))
    scores = model.run((prepared := model.prepare(image[None])).working).maps
    guided, bilinear = (model.finish(prepared._replace(guide=guide), scores)[0, 0] for guide in (prepared.guide, None))
    assert torch.equal(guided, model(image[None])[0, 0])
    assert ((guided > 0.5) != disc).sum() < 0.5 * ((bilinear > 0.5) != disc).sum()


@pytest.mark.parametrize("method", [*LEARNED, "paper-low", "mr", "mfmr"])
def test_hints_choose_the_object(precise):
    image, (left, right) = scene((42, 60, 22, (220, 40, 40)), (118, 60, 22, (40, 60, 230)))
    for keywords in {"clicks": [(42, 60)], "background": [(118, 60)]}, {"box": (10, 28, 74, 92)}:
        saliency = precise(image[None], hints=torchsal.make_hints(left.shape, **keywords))[0, 0]
        assert saliency[left].mean() > 0.7 and saliency[right].mean() < 0.3, keywords


@pytest.mark.parametrize("method", GRAPH_METHODS)
def test_empty_hints_change_nothing(model, photos):
    assert difference(model(photos[:1], hints=torch.zeros(1, 1, 9, 9)), model(photos[:1])) < 1e-6


def test_baselines_refuse_hints(photos):
    with pytest.raises(ValueError, match="takes no hints"):
        torchsal.load("sr")(photos, hints=torch.zeros(3, 1, 9, 9))


def test_size_gives_each_cells_share(model, photos):
    assert same(model(photos[:1], size=(14, 28)), resize(model(photos[:1]), (14, 28)))


@pytest.mark.parametrize(
    ("method", "least"),
    [("dinov2", 0.92), ("dinov2-fast", 0.9), ("dino", 0.9), ("dino-fast", 0.88), ("paper", 0.73), ("mr", 0.66)],
)
def test_accuracy_on_the_tuning_photos(shared, model, method, least):
    if method == "paper" and not os.environ.get("TORCHSAL_VGG19"):
        pytest.skip("TORCHSAL_VGG19 does not name real weights")
    scores = torchsal.metrics.Accumulator()
    for path in sorted((shared / "data/tuning/images").iterdir())[::10]:
        mask = torch.from_numpy(read_mask(shared / "data/tuning/masks" / f"{path.stem}.png"))
        scores.update(to_bytes(model(torchsal.read_image(path)[None])), mask[None])
    assert scores.compute()["max_f"] > least


def test_the_comparison_notices_a_small_object():
    maps = torch.zeros(2, 100, 100)
    maps[0, :6, :6] = 1
    assert difference(*maps) < SAME and not same(*maps) and not same(*maps.flip(0))


def test_arrays_serve_as_mean_and_std(photos):
    normalised, halves = photos[0] / 127.5 - 1, np.full(3, 0.5)
    saliency = torchsal.detect(normalised, "mr", mean=halves, std=torch.from_numpy(halves))
    assert torch.equal(saliency, torchsal.detect(photos[0], "mr"))


def test_own_superpixels_are_checked_beside_the_floats(photos):
    with pytest.raises(ValueError, match="labels from 0 to 199, got 200"):
        torchsal.load("mr")(photos / 255, labels=torch.full((3, 8, 8), 200))
