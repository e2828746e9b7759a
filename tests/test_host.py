"""The host only decodes, resizes bytes and encodes, and gives what the module's floats do."""

import io
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import torchsal
from tests.helpers import SAMPLES, difference, same
from torchsal.inference.hints import Hints
from torchsal.inference.photos import predict_map, predict_one
from torchsal.io.images import read_photo
from torchsal.runtime import threads
from torchsal.transforms import SaliencyCutMix

COFFEE = Image.open(SAMPLES / "coffee.jpg")


def jpeg(size, orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    COFFEE.resize(size).save(content := io.BytesIO(), "JPEG", quality=92, exif=exif)
    return content.getvalue()


@pytest.mark.parametrize(
    ("size", "orientation", "decoded", "stated"),
    [((1600, 1200), 6, (400, 300), (1600, 1200)), ((1599, 1201), 1, (601, 800), (1201, 1599))],
)
def test_a_jpeg_is_reduced_only_as_far_as_its_blocks_fit(size, orientation, decoded, stated):
    photo = read_photo(jpeg(size, orientation), spare_scale=lambda _: 5)
    assert (photo.pixels.shape[1:], photo.size) == (decoded, stated) and (photo.pixels[3] == 255).all()


def test_padded_pixels_are_the_photos_own():
    content = jpeg((1100, 700))
    assert torch.equal(read_photo(content).pixels[:3], torchsal.read_image(content))


@pytest.mark.parametrize("method", ["dinov2-fast", "dino-fast", "sr"])
def test_bytes_and_reduced_decoding_give_the_modules_maps(load, device, method):
    model = load(method).to(device)
    for size, hints in ((300, 200), None), ((2400, 1600), None), ((900, 600), Hints.of(box=(110, 20, 730, 590))):
        if hints and method == "sr":
            continue
        content = jpeg(size)
        floats = predict_map(model.predictor, device, content, hints)
        levels = np.asarray(predict_one(model.predictor, device, content, hints).levels)
        # Scores are rounded three times, by half a level each, before a sigmoid whose slope is at most 7.5.
        errors = np.abs(levels - floats.numpy() * 255)
        assert errors.max() < 3 * 0.5 * 7.5 + 0.5 and errors.mean() < 0.5
        assert hints or same(floats, model(torchsal.read_image(content)[None].to(device))[0, 0])


def test_a_batch_of_mixed_sizes_and_a_cutout_on_any_device(options, device):
    images, given = [jpeg((2400, 1600)), torchsal.read_image(COFFEE), jpeg((90, 60))], options("dinov2")
    for index, saliency in torchsal.detect_all(images, "dinov2-fast", device, **given):
        assert same(saliency, torchsal.detect(images[index], "dinov2-fast", "cpu", **given))
    alpha = np.array(torchsal.cutout(images[0], "dinov2-fast", device, **given))[..., 3] / 255
    assert difference(torch.from_numpy(alpha), torchsal.detect(images[0], "dinov2-fast", "cpu", **given)) < 0.02


def test_the_budget_grows_with_the_workers_up_to_a_share_of_the_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=128e9))
    few, many = (threads.Workers(count).most_bytes for count in (2, 16))
    (tmp_path / "memory.max").write_text("8000000000\n")
    assert many == 8 * few > 16 * 24e6 * 8 and threads.Workers(16).most_bytes < 1e9


@pytest.mark.parametrize("inplace", [False, True])
def test_cutmix_pastes_the_salient_window_of_a_large_image(inplace):
    cutmix = SaliencyCutMix(num_classes=2, inplace=inplace)
    cutmix.area = SimpleNamespace(sample=lambda: 0.04)
    images, maps = torch.arange(2).byte().view(2, 1, 1, 1).repeat(1, 3, 1000, 1500), torch.zeros(2, 1, 1000, 1500)
    maps[1, :, 810:990, 610:890] = 1
    mixed, _, mixed_maps = cutmix(images, torch.arange(2), maps)
    assert mixed[0, 0].sum() == 200 * 300 and mixed_maps[0].sum() == 180 * 280 and mixed[0, 0, 810:990, 610:890].all()
    assert bool(images[0].any()) == inplace
