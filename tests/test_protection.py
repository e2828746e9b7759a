"""Nothing is leaked, and nothing is replaced but a command's own earlier output."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from tests.helpers import MR, files_in, make_photos, one_line, read_png, save_scene
from torchsal.batch import tasks
from torchsal.io import stamps
from torchsal.io.stamps import read_stamp

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.mark.parametrize("form", ["png", "webp", "jpg"])
def test_outputs_hold_no_name_time_or_metadata_of_their_source(run, form):
    exif = Image.Exif()
    exif[0x013B] = "secret artist"
    save_scene(path := Path("secret-folder/secret-name.jpg"), exif=exif, comment="secret comment")
    run("detect", path.parent, "-o", "out", *MR, "--save", "map,mask,overlay,cutout,objects", "--format", form)
    pictures = list(Path("out").glob(f"*.{form}"))
    for content in map(Path.read_bytes, pictures):
        assert b"secret" not in content and str(int(path.stat().st_mtime)).encode() not in content
    assert len(pictures) == 4 and "secret-folder" not in Path("out/secret-name.objects.json").read_text()


def test_nothing_of_the_background_remains_in_a_cutout(detect):
    disc = save_scene(Path("in/a.png"))
    detect("--save", "cutout")
    cutout = read_png("out/a.cutout.png").int()
    assert not cutout[cutout[..., 3] == 0].any() and (cutout[~disc][:, 3] == 0).float().mean() > 0.99
    # The ground is green, and so is no pixel of the cutout, however faint.
    assert not (cutout[..., 1] > cutout[..., 0]).any()


@pytest.mark.parametrize("through_lists", [False, True])
def test_another_photos_output_stays_unless_overwriting(run, through_lists):
    for seed, day in enumerate(("day1", "day2")):
        save_scene(Path(day, "IMG_1.jpg"), 4 * seed)
        Path(f"{day}.txt").write_text(f"{day}/IMG_1.jpg")
    first, second = (day + ".txt" * through_lists for day in ("day1", "day2"))
    run("detect", first, "-o", "out", *MR)
    kept = Path("out/IMG_1.png").read_bytes()
    result = run("detect", second, "-o", "out", *MR)
    assert result.returncode == 1 and "another file" in result.stderr and Path("out/IMG_1.png").read_bytes() == kept
    assert "1 replaced" in run("detect", second, "-o", "out", *MR, "--overwrite").stdout


def test_a_run_beside_another_keeps_what_that_wrote_meanwhile(run, monkeypatch):
    save_scene(Path("day1/a.jpg"))
    save_scene(Path("day2/a.jpg"), 4)
    run("detect", "day1", "-o", "first", *MR)
    render = tasks.render
    monkeypatch.setattr(tasks, "render", lambda *given: shutil.copy("first/a.png", "out") and render(*given))
    assert run("detect", "day2", "-o", "out", *MR).returncode == 1
    assert files_in(Path("out")) == ["a.png"] and Path("out/a.png").read_bytes() == Path("first/a.png").read_bytes()


@pytest.mark.parametrize("form", ["png", "webp", "jpg"])
def test_a_moved_data_set_is_skipped_and_an_edit_there_redone(run, form):
    make_photos(2)
    command = "-o", "out", *MR, "--save", "map,objects", "--format", form
    run("detect", "in", *command)
    written = os.stat(f"out/000.{form}").st_mtime_ns
    shutil.move("in", "moved")
    assert run("detect", "moved", *command).stdout.startswith("0 done, 2 up to date")
    Image.open(f"out/000.{form}").verify()
    assert os.stat(f"out/000.{form}").st_mtime_ns == written
    save_scene(Path("moved/000.jpg"), 7)
    assert run("detect", "moved", *command).stdout.startswith("1 done, 1 up to date, 0 failed, 1 replaced")


def test_outputs_follow_their_names_when_a_list_grows_or_shrinks(run):
    save_scene(Path("cats/1.jpg"))
    save_scene(Path("dogs/2.jpg"), 4)
    for lines, expected in ("cats/1.jpg", ["1.png"]), ("cats/1.jpg\ndogs/2.jpg", ["cats/1.png", "dogs/2.png"]):
        Path("list.txt").write_text(lines)
        result = run("detect", "list.txt", "-o", "out", *MR)
        assert result.stdout.startswith("1 done") and files_in(Path("out")) == expected
    assert "out/1.png is now out/cats/1.png" in result.stderr
    Path("other.txt").write_text("cats/1.jpg")
    assert "stay under other names" in run("detect", "other.txt", "-o", "out", *MR).stderr
    assert files_in(Path("out")) == ["1.png", *expected]


def test_an_output_moves_aside_for_a_jpeg_of_its_stem(detect):
    save_scene(Path("in/a.bmp"), size=(40, 40))
    detect()
    save_scene(Path("in/a.jpg"))
    assert detect().stdout.startswith("1 done, 1 up to date, 0 failed")
    assert (read_png("out/a.png").shape, read_png("out/a.bmp.png").shape) == ((60, 80), (40, 40))


def test_a_change_of_code_makes_maps_stale_and_one_of_comments_does_not(detect, monkeypatch, request):
    package = Path(shutil.copytree(stamps.PACKAGE, "package"))
    monkeypatch.setattr(stamps, "PACKAGE", package)
    request.addfinalizer(stamps.code_digest.cache_clear)
    make_photos(1)
    detect()
    for name, old, new, expected in (
        ("cli/detect.py", "0.05", "0.06", "0 done"),
        ("methods/manifold.py", '"""The two', '# A comment.\n\n"""Both', "0 done"),
        ("methods/manifold.py", "SLIC_BLUR = 1.0", "SLIC_BLUR = 1.5", "1 done"),
    ):
        code = (package / name).read_text()
        assert old in code
        (package / name).write_text(code.replace(old, new))
        stamps.code_digest.cache_clear()
        assert detect().stdout.startswith(expected)


def test_an_output_with_a_stamp_of_format_1_is_ours(detect, run):
    make_photos(2)
    Path("out").mkdir()
    for name in "000", "001":
        source = {
            "name": "000.jpg",
            "signature": [1, 2, 3],
            "sha256": hashlib.sha256(Path("in/000.jpg").read_bytes()).hexdigest(),
        }
        fields = PngImagePlugin.PngInfo()
        stamp = {"format_version": 1, "recipe": {"method": "mr", "torchsal": "0.1.0", "output": "map"}, "input": source}
        fields.add_text("torchsal", json.dumps(stamp))
        Image.new("L", (80, 60)).save(f"out/{name}.png", pnginfo=fields)
    assert "no images" in run("detect", "out", "-o", "again", *MR).stderr
    assert detect().stdout.startswith("1 done, 0 up to date, 1 failed, 1 replaced")
    assert b"000.jpg" not in Path("out/000.png").read_bytes() and read_stamp("out/001.png").kind == "map"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("detect in -o out --method mr --report instances.json", "instances.json"),
        ("evaluate masks masks --csv labels.csv", "labels.csv"),
        ("evaluate masks masks --plots figures", "figures/roc_curves.png"),
        ("evaluate masks masks --plots figures --plot-format pdf", "figures/pr_curves.pdf"),
        *((f"explain in/000.jpg --method sr -o b.{suffix}", f"b.{suffix}") for suffix in ("png", "jpg", "pdf", "svg")),
        ("export out --coco instances.json", "instances.json"),
        ("export out --yolo set", "set/data.yaml"),
        ("export out --yolo set", "set/labels/train/000.txt"),
        ("review out -o index.html", "index.html"),
    ],
)
def test_every_command_replaces_its_own_file_and_no_other(run, detect, command, name):
    make_photos(1)
    detect("--save", "objects")
    Path("in/bad.jpg").touch()
    Path("masks").mkdir()
    Image.new("L", (8, 8)).save("masks/a.png")
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text('{"path": "theirs"}\n')
    assert "--overwrite" in one_line(run(*command.split()), 1) and "theirs" in Path(name).read_text()
    for more in ["--overwrite"], []:
        assert "--overwrite" not in run(*command.split(), *more).stderr
    assert b"theirs" not in Path(name).read_bytes()


def test_a_figure_does_not_replace_a_map(run, detect):
    make_photos(1)
    detect()
    assert "not an explanation" in one_line(run("explain", "in/000.jpg", "-o", "out/000.png", *MR), 1)
