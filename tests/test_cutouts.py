import io
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import torch
from PIL import Image, ImageCms

import torchsal
from benchmarks.composites import EDGES, composite, on_magenta
from tests.helpers import RED, SAMPLES, as_pil, files_in, iou, make_photos, read_png, scene


@pytest.mark.parametrize("edge", EDGES)
def test_a_cutout_halves_the_error_of_a_map_as_alpha(edge):
    photo, foreground, alpha = composite(edge, 7, (640, 480))
    truth, cut = on_magenta(foreground, alpha), np.asarray(torchsal.cutout(photo), np.float32)
    plain = on_magenta(photo, torchsal.detect(photo, "dino").numpy()[..., None])
    assert np.abs(on_magenta(cut[..., :3], cut[..., 3:] / 255) - truth).mean() < 0.5 * np.abs(plain - truth).mean()


def test_a_soft_edge_gets_its_true_alpha_and_colour():
    alpha = ((40 - (torch.arange(200.0) - 100).hypot(torch.arange(150.0)[:, None] - 75)) / 4 + 0.5).clamp(0, 1)
    photo = torch.lerp(torch.tensor([0.0, 255, 0]), torch.tensor([200.0, 0, 50]), alpha[..., None]).round().byte()
    cut = torch.from_numpy(np.array(torchsal.cutout(photo.numpy(), mask=alpha > 0.5))).float()
    assert (cut[..., 3] / 255 - alpha).abs().max() < 0.06
    assert (cut[cut[..., 3] > 0][:, :3] - torch.tensor([200, 0, 50])).abs().max() < 8


def test_a_vague_map_leaves_no_ghost_and_no_speck():
    image, (disc, patch, speck) = scene((60, 60, 35, RED), (135, 30, 16, RED), (140, 100, 3, RED))
    alpha = torch.from_numpy(np.array(torchsal.cutout(image, mask=(0.6 * disc + 0.4 * patch + speck).float())))[..., 3]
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


def hand(scale=1):
    """A palm with four fingers, each much thinner than a patch. Gives the photo, its mask, and the fingers alone."""
    image, (palm,) = scene((200 * scale, 190 * scale, 60 * scale, RED), size=(300 * scale, 400 * scale))
    fingers = torch.zeros_like(palm)
    for x in 167, 187, 207, 227:
        fingers[100 * scale : 160 * scale, x * scale : (x + 7) * scale] = True
    image[:, fingers] = torch.tensor(RED, dtype=torch.uint8)[:, None]
    return image, palm | fingers, fingers & ~palm


@pytest.mark.parametrize("scale", [1, 6])
def test_fingers_and_the_gaps_between_them(scale):
    image, _, fingers = hand(scale)
    alpha = torch.from_numpy(np.array(torchsal.cutout(image)))[..., 3] / 255
    rows = slice(100 * scale, 128 * scale)
    assert iou(alpha[rows], fingers[rows]) > 0.9 and iou(torchsal.detect(image)[rows], fingers[rows]) > 0.8


def test_real_cutouts_have_few_islands(shared):
    for name in "car", "car-and-person", "tiger", "drawing":
        alpha = np.array(torchsal.cutout(shared / f"images/outlines/{name}.jpg"))[..., 3]
        assert 1 <= scipy.ndimage.label(alpha, np.ones((3, 3)))[1] <= 5, name


def test_a_rough_mask_in_any_form_is_refined_with_no_detection(tmp_path, monkeypatch):
    monkeypatch.setattr("torchsal.features.vit.fetch", lambda _: pytest.fail("a backbone was loaded"))
    image, (wanted, _) = scene((100, 150, 60, RED), (290, 150, 80, RED), size=(300, 400))
    rough = wanted.roll((2, -3), (0, 1))[::4, ::4]
    Image.fromarray(rough.numpy()).save(tmp_path / "mask.png")
    for mask in (
        rough,
        rough[None].float(),
        rough.numpy() * np.uint8(255),
        tmp_path / "mask.png",
        Image.open(tmp_path / "mask.png"),
    ):
        assert iou(torch.from_numpy(np.array(torchsal.cutout(image, mask=mask)))[..., 3] / 255, wanted) > 0.99
    assert not np.array(torchsal.cutout(image, mask=rough * False)).any()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mask": torch.ones(451, 300)}, "sideways"),
        ({"mask": torch.ones(3, 300, 451)}, r"shape \(H, W\)"),
        ({"mask": torch.full((300, 451), 255.0)}, r"in \[0, 1\]"),
        ({"mask": SAMPLES / "cat.jpg"}, "looks like a photo"),
        ({"mask": torch.ones(300, 451), "clicks": [(5, 5)]}, "nothing is detected"),
    ],
)
def test_a_wrong_mask_is_named(keywords, message):
    with pytest.raises(torchsal.TorchsalError, match=message):
        torchsal.cutout(SAMPLES / "cat.jpg", **keywords)


def test_the_command_refines_masks_that_lie_beside_their_photos(run, in_empty_folder):
    make_photos(3)
    masks = [scene((40 + index, 30, 15, RED), size=(60, 80))[1][0] for index in range(2)]
    for index, mask in enumerate(masks):
        Image.fromarray(mask.numpy()).save(f"in/{index:03}.png")
    command = "detect", "in", "-o", "out", "--masks", "in", "--save", "cutout"
    result = run(*command)
    assert result.stdout.startswith("2 done, 0 up to date, 1 failed") and "no mask for in/002.jpg" in result.stderr
    assert (
        files_in(Path("out")) == ["000.cutout.png", "001.cutout.png"]
        and iou(read_png("out/001.cutout.png")[..., 3] / 255, masks[1]) > 0.9
    )
    Image.fromarray(masks[1].numpy()).save("in/000.png")
    assert run(*command).stdout.startswith("1 done, 1 up to date")
    assert "is an input" in run("detect", "in", "-o", "in", "--masks", "in", "--overwrite").stderr


def test_a_jpegs_smeared_hue_is_no_haze(monkeypatch):
    photo, _, alpha = composite("sharp", 7, (640, 480))
    Image.fromarray(photo).save(jpeg := io.BytesIO(), "JPEG", quality=50)
    cut = np.array(torchsal.cutout(jpeg))
    monkeypatch.setattr("torchsal.inference.matting.SMEAR", 0)
    errors = [np.abs(rgba[..., 3:] / 255 - alpha).mean() for rgba in (cut, np.array(torchsal.cutout(jpeg)))]
    assert errors[0] < 0.6 * errors[1]
