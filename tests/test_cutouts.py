import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

import torchsal
from benchmarks.composites import EDGES, composite, on_magenta
from tests.helpers import RED, as_pil, scene
from torchsal.inference.matting import matte


@pytest.mark.parametrize("edge", EDGES)
def test_a_cutout_halves_the_error_of_a_map_as_alpha(edge):
    photo, foreground, alpha = composite(edge, 7, (640, 480))
    truth, cut = on_magenta(foreground, alpha), np.asarray(torchsal.cutout(photo), np.float32)
    plain = on_magenta(photo, torchsal.detect(photo, "dino").numpy()[..., None])
    assert np.abs(on_magenta(cut[..., :3], cut[..., 3:] / 255) - truth).mean() < 0.5 * np.abs(plain - truth).mean()


def test_a_soft_edge_gets_its_true_alpha_and_colour():
    alpha = ((40 - (torch.arange(200.0) - 100).hypot(torch.arange(150.0)[:, None] - 75)) / 4 + 0.5).clamp(0, 1)
    photo = torch.lerp(torch.tensor([0.0, 255, 0]), torch.tensor([200.0, 0, 50]), alpha[..., None]).round().byte()
    cut = torch.from_numpy(matte(photo.permute(2, 0, 1), (alpha > 0.5).float(), 0.5)).float()
    assert (cut[..., 3] / 255 - alpha).abs().max() < 0.06
    assert (cut[cut[..., 3] > 0][:, :3] - torch.tensor([200, 0, 50])).abs().max() < 8


def test_a_vague_map_leaves_no_ghost_and_no_speck():
    image, (disc, patch, speck) = scene((60, 60, 35, RED), (135, 30, 16, RED), (140, 100, 3, RED))
    alpha = torch.from_numpy(matte(image, 0.6 * disc + 0.4 * patch + speck, 0.5))[..., 3]
    assert (alpha[disc] == 255).all() and not alpha[patch | speck].any()


def test_background_and_crop():
    image, _ = scene((60, 50, 30, RED))
    cropped = torchsal.cutout(image, "mr", crop=True, margin=0.1)
    assert cropped.getchannel("A").point(lambda a: a // 128).getbbox() == pytest.approx(
        (6, 6, 65, 65), abs=1
    ) and cropped.size == pytest.approx((71, 71), abs=2)
    for colour in "magenta", "#f0f", "255,0,255", (255, 0, 255):
        laid = torchsal.cutout(image, "mr", background=colour)
        assert (laid.mode, laid.getpixel((5, 5)), laid.getpixel((60, 50))) == ("RGB", (255, 0, 255), RED)


@pytest.mark.parametrize("size", [(1, 1), (2, 3000), (50, 70)])
def test_nothing_found_gives_a_whole_transparent_frame(size):
    cut = torchsal.cutout(torch.zeros(3, *size), "mr", crop=True)
    assert cut.size == size[::-1] and not np.asarray(cut).any()


def test_a_photos_own_transparency_and_profile_are_kept():
    picture = as_pil(scene((60, 50, 30, RED))[0]).convert("RGBA")
    picture.paste((*RED, 200), (50, 40, 70, 60))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    picture.info["icc_profile"] = profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    cut = torchsal.cutout(picture, "mr")
    assert cut.getpixel((60, 50)) == (*RED, 200) and cut.info["icc_profile"] == picture.info["icc_profile"]
    assert isinstance(cut, Image.Image) and torchsal.cutout(picture, "mr", background="red").getpixel((60, 30))[2] > 200
