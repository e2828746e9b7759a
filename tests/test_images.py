import gzip
import io
import struct
import tarfile
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

import torchsal
from tests.helpers import SAMPLES, difference, read_png, same, save_scene
from torchsal.io import decoding
from torchsal.io.images import read_photo

SIZES = {
    "pil_sample_cmyk.jpg": (100, 100),
    "pil_sample_rgb.jpg": (100, 100),
    "hopper_gray.jpg": (128, 128),
    "tiff_16bit_RGB.tiff": (40, 100),
    "cat.jpg": (240, 320),
    "anim.webp": (200, 200),
    "rotating-squares.gif": (80, 80),
    "rocket.jpg": (427, 640),
    "apple_gainmap_old.jpg": (512, 384),
}
REFUSED = {
    "planar16.tif": "planar with 16-bit",
    "rgbf32.tif": "3 channels of 32-bit floats",
    "no_eoi.jpg": "no end marker",
}


def pixel_error(path, other):
    return difference(torchsal.read_image(path), torchsal.read_image(other))


@pytest.mark.parametrize("folder", ["same-photo", "same-photo-grey"])
def test_one_photo_saved_many_ways_reads_the_same(shared, folder):
    reference = shared / "images" / folder / "reference.png"
    for path in reference.parent.iterdir():
        lossy = path.suffix.lower() in (".jpg", ".avif", ".gif") or path.stem == "palette"
        assert pixel_error(path, reference) < (3 if lossy else 0.5), path.name
        assert torch.equal(torchsal.read_image(Image.open(path.open("rb"))), torchsal.read_image(path)), path.name


def test_public_files_read_as_they_display(shared):
    public = shared / "images/public"
    for name, size in SIZES.items():
        assert torchsal.read_image(public / name).shape == (3, *size), name
    for path in (public / "orientation").iterdir():
        assert pixel_error(path, public / "orientation/orientation_1.jpg") < 3, path.name
    for path in (public / "pngsuite").glob("basi*"):
        assert pixel_error(path, path.with_name(path.name.replace("basi", "basn"))) == 0, path.name
    for path in (public / "pngsuite").glob("tb*"):
        assert read_photo(path).alpha[0, 0] == 0 and read_photo(path).alpha[16, 16] == 255, path.name
    assert torchsal.read_image(public / "pngsuite/basn0g16.png").unique().numel() > 100
    assert pixel_error(public / "pil_sample_cmyk.jpg", public / "pil_sample_rgb.jpg") < 10


def test_the_command_and_detect_agree_on_every_awkward_file(shared, run, tmp_path):
    result = run("detect", shared / "images", "-o", tmp_path, "--method", "ft")
    assert f"{len(REFUSED)} failed" in result.stdout
    for path in (shared / "images").rglob("*.*"):
        if path.suffix not in (".md", ".txt") and path.name not in REFUSED:
            saved = read_png(tmp_path / path.relative_to(shared / "images").with_suffix(".png")) / 255
            assert difference(saved, torchsal.detect(path, "ft")) < 0.003, path.name


@pytest.mark.parametrize("folder", ["same-photo", "same-photo-grey"])
def test_one_photo_saved_many_ways_gives_one_map(shared, folder):
    maps = {path.name: saliency for path, saliency in torchsal.detect_all(shared / "images" / folder, "dinov2-fast")}
    assert len(maps) > 4 and [name for name in maps if not same(maps[name], maps["reference.png"])] == []


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_in_any_format(tmp_path, suffix, mode, orientation):
    stored = Image.open(SAMPLES / "cat.jpg").convert(mode).resize((30, 20))
    stored.getexif()[0x0112] = orientation
    stored.save(tmp_path / f"a.{suffix}", exif=stored.getexif(), lossless=True)
    expected = np.asarray(ImageOps.exif_transpose(stored).convert("RGB"))
    assert np.array_equal(torchsal.read_image(tmp_path / f"a.{suffix}").permute(1, 2, 0), expected)


@pytest.mark.parametrize("method", ["mr", "dino-fast"])
def test_what_is_transparent_is_never_salient_and_has_no_effect(method):
    rgba = np.array(Image.open(SAMPLES / "coffee.jpg").convert("RGBA"))
    rgba[100:200, 250:330, 3] = 0
    other = rgba.copy()
    other[100:200, 250:330, :3] = 0, 255, 0
    saliency = torchsal.detect(rgba, method)
    assert torch.equal(saliency, torchsal.detect(other, method))
    assert not saliency[100:200, 250:330].any() and saliency.max() > 0.5


def test_a_colour_profile_is_applied_and_a_damaged_one_ignored(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    for content, expected in (swapped, [0, 0, 200]), (b"rubbish", [200, 0, 0]):
        Image.new("RGB", (2, 2), (200, 0, 0)).save(tmp_path / "a.png", icc_profile=content)
        assert torchsal.read_image(tmp_path / "a.png")[:, 0, 0].tolist() == pytest.approx(expected, abs=1)


def test_heic_works_with_the_extra_and_names_it_without(tmp_path, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.open(SAMPLES / "coffee.jpg")).save(tmp_path / "a.heic", quality=90)
    assert pixel_error(tmp_path / "a.heic", SAMPLES / "coffee.jpg") < 3
    monkeypatch.setattr(decoding, "_register_heif", lambda: False)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    monkeypatch.delitem(Image.OPEN, "HEIF")
    with pytest.raises(torchsal.TorchsalError, match=r"extra \[heic\]"):
        torchsal.read_image(tmp_path / "a.heic")


@pytest.mark.parametrize(("side", "message"), [(16_001, "limit of 256 megapixels"), (15_000, "truncated")])
def test_the_size_limit_applies_before_decoding(tmp_path, side, message):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(torchsal.TorchsalError, match=message):
        torchsal.read_image(tmp_path / "a.png")
    assert limit == Image.MAX_IMAGE_PIXELS


def test_a_truncated_file_is_refused(tmp_path):
    save_scene(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-100])
    with pytest.raises(OSError, match=r"a\.jpg.*truncated"):
        torchsal.detect(tmp_path / "a.jpg", "mr")


@pytest.mark.parametrize("folder", ["deep", "odd-metadata"])
def test_deep_files_and_odd_metadata_give_the_picture_or_the_cause(shared, folder):
    reference = Image.open(shared / "images" / folder / "reference.png")
    for path in (shared / "images" / folder).iterdir():
        if path.name in REFUSED:
            with pytest.raises(torchsal.TorchsalError, match=REFUSED[path.name]):
                torchsal.read_image(path)
        else:
            assert pixel_error(path, reference.convert("L") if path.name[0] == "g" else reference) < 3, path.name


def write_deep_png(path, samples, key=None):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, 2 * (samples.ndim == 3), 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = chunk(b"IHDR", header) + (b"" if key is None else chunk(b"tRNS", key.astype(">u2").tobytes()))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


def test_the_transparent_colour_of_a_16_bit_png(tmp_path):
    samples = np.array([[[0x92B4] * 3, [0xB492] * 3]])
    write_deep_png(tmp_path / "a.png", samples, key=samples[0, 0])
    assert read_photo(tmp_path / "a.png").alpha.tolist() == [[0, 255]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "gif"])
def test_a_pil_image_may_come_from_inside_an_archive(tmp_path, suffix):
    Image.open(SAMPLES / "cat.jpg").save(path := tmp_path / f"a.{suffix}")
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        shard.add(path, "a")
    (tmp_path / "a.gz").write_bytes(gzip.compress(path.read_bytes()))
    with tarfile.open(tmp_path / "a.tar") as shard, gzip.open(tmp_path / "a.gz") as unzipped:
        assert all(pixel_error(Image.open(file), path) == 0 for file in (shard.extractfile("a"), unzipped))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_fewer_bits_in_sixteen_give_the_picture(tmp_path, bits, mode):
    picture = Image.open(SAMPLES / "cat.jpg").convert(mode).resize((30, 20))
    samples = np.rint(np.asarray(picture) / 255 * (2**bits - 1)).astype(np.uint16)
    write_deep_png(tmp_path / "a.png", samples)
    tifffile.imwrite(tmp_path / "a.tif", samples)
    tifffile.imwrite(tmp_path / "b.tif", samples, compression="zlib")
    assert all(pixel_error(form, picture) < 0.6 for form in (samples, *tmp_path.iterdir()))


@pytest.mark.parametrize("no_data", [-9999, np.nan, 3e38])
@pytest.mark.parametrize("scale", [1, 500])
def test_a_value_for_no_data_leaves_the_rest_as_it_is(no_data, scale):
    ramp = np.tile(np.linspace(0, scale, 50, dtype=np.float32), (10, 1))
    ramp[:3] = no_data
    assert torchsal.read_image(Image.fromarray(ramp))[0, -1].tolist() == pytest.approx(np.linspace(0, 255, 50), abs=1)


def test_large_text_after_the_pixels_is_no_obstacle(tmp_path):
    save_scene(tmp_path / "a.png")
    content, data = (tmp_path / "a.png").read_bytes(), b"zTXtComment\0\0" + zlib.compress(bytes(3_000_000))
    chunk = struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))
    assert pixel_error(content[:-12] + chunk + content[-12:], tmp_path / "a.png") == 0
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


def test_bytes_and_file_objects_read_as_their_file():
    path, written = SAMPLES / "cat.jpg", io.BytesIO()
    written.write(content := path.read_bytes())
    with path.open("rb") as file:
        assert all(pixel_error(form, path) == 0 for form in (content, bytearray(content), written, file))
    with pytest.raises(OSError, match="the given bytes: it is not an image"):
        torchsal.detect(b"words", "mr")
    with path.open() as text, pytest.raises(ValueError, match="'rb'"):
        torchsal.read_image(text)
