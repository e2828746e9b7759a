import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageCms
from PIL.JpegImagePlugin import JpegImageFile

import torchsal
from tests.helpers import MR, SAMPLES, difference, files_in, iou, make_photos, one_line, python, read_png, save_scene
from torchsal.inference.predictor import Predictor
from torchsal.io.images import read_photo
from torchsal.io.writing import new_file

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def test_folders_are_mirrored_and_other_files_passed_over(detect):
    names = ["a.b.JPG", "deep/er/café crème.webp", "no suffix"]
    masks = [save_scene(Path("in", name), size=(60 + 20 * i, 80), format="PNG") for i, name in enumerate(names)]
    for name in "notes.txt", ".DS_Store", "._a.jpg":
        Path("in", name).write_text("not a photo")
    Path("in/deep/loop").symlink_to(Path("in").resolve())
    result = detect()
    assert result.returncode == 0 and result.stderr.startswith("mr on c") and " in float32" in result.stderr
    assert files_in(Path("out")) == ["a.b.png", "deep/er/café crème.png", "no suffix.png"]
    for name, mask in zip(files_in(Path("out")), masks, strict=True):
        assert iou(read_png(f"out/{name}") / 255, mask) > 0.85


@pytest.mark.parametrize(
    "text",
    [
        "in/000.jpg\nin/x/b.jpg\n",
        "in\\000.jpg\r\n.\\in\\x\\b.jpg",
        '\ufeff# photos\r\n\r\n"in/000.jpg"  \r\nin/x/b.jpg',
    ],
)
def test_a_text_file_lists_paths(run, text):
    make_photos(2)
    save_scene(Path("in/x/b.jpg"))
    Path("list.txt").write_bytes(text.encode())
    assert run("detect", "list.txt", "-o", "out", *MR).returncode == 0
    assert files_in(Path("out")) == ["000.png", "x/b.png"]


def test_a_list_with_accents_works_in_an_ascii_locale():
    save_scene(Path("in/café.jpg"))
    Path("list.txt").write_bytes("in/café.jpg".encode())
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert python("-m", "torchsal", "detect", "list.txt", "-o", "out", *MR, env=locale).returncode == 0
    assert files_in(Path("out")) == ["café.png"]


def test_a_listed_path_that_is_missing_is_a_failure(run):
    make_photos(1)
    Path("list.txt").write_text("in/000.jpg\nin/gone.jpg\n")
    result = run("detect", "list.txt", "-o", "out", *MR)
    assert result.returncode == 1 and "gone.jpg" in result.stderr and files_in(Path("out")) == ["000.png"]


def test_bad_files_are_named_and_the_rest_go_on(detect):
    expected = make_photos(9)
    bad = {"cut.jpg": (SAMPLES / "cat.jpg").read_bytes()[:5000], "empty.png": b"", "[red]\x1b[2J.jpg": b"words"}
    for name, content in bad.items():
        Path("in", name).write_bytes(content)
    result = detect("--report", "failed.jsonl")
    assert result.returncode == 1 and files_in(Path("out")) == expected
    assert r"[red]\x1b[2J.jpg" in result.stderr and "\x1b" not in result.stderr
    report = {row["path"]: row["error"] for row in map(json.loads, Path("failed.jsonl").read_text().splitlines())}
    assert set(report) == {f"in/{name}" for name in bad}
    assert "truncated" in report["in/cut.jpg"] and "empty" in report["in/empty.png"].split(":")[-1]


def test_a_rerun_redoes_only_what_changed(detect):
    make_photos(3)
    assert detect().stdout.startswith("3 done")
    Path("in/000.jpg").touch()
    assert detect().stdout.startswith("0 done, 3 up to date")
    Path("out/001.png").write_bytes(Path("out/001.png").read_bytes()[:-20])
    assert detect().stdout.startswith("1 done")
    assert detect("--method", "ft").stdout.startswith("3 done")
    assert detect("--save", "mask").stdout.startswith("3 done")
    assert detect("--save", "mask", "--threshold", "0.7").stdout.startswith("3 done")


def test_an_edit_that_keeps_size_and_time_is_noticed(detect):
    save_scene(Path("in/a.bmp"))
    detect()
    before = os.stat("in/a.bmp")
    save_scene(Path("in/a.bmp"), seed=5)
    os.utime("in/a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert detect().stdout.startswith("1 done")


def test_weights_count_by_content(detect, vgg_file):
    from safetensors.torch import load_file, save_file

    make_photos(1)
    command = "--method", "paper", "--weights", "w.safetensors"
    detect("--method", "paper", "--weights", vgg_file)
    shutil.copyfile(vgg_file, "w.safetensors")
    assert detect(*command).stdout.startswith("0 done")
    save_file({name: tensor * 0.9 for name, tensor in load_file(vgg_file).items()}, "w.safetensors")
    assert detect(*command).stdout.startswith("1 done")


def test_a_foreign_file_stays_unless_overwriting(detect):
    make_photos(2)
    save_scene(Path("out/000.png"))
    theirs = Path("out/000.png").read_bytes()
    result = detect()
    assert result.returncode == 1 and "--overwrite" in result.stderr
    assert Path("out/000.png").read_bytes() == theirs and Path("out/001.png").exists()
    assert detect("--overwrite").returncode == 0 and Path("out/000.png").read_bytes() != theirs


def test_an_input_is_never_overwritten(run):
    save_scene(Path("in/a.png"))
    Path("alias").symlink_to("in")
    photo = Path("in/a.png").read_bytes()
    result = run("detect", "in", "-o", "alias", "--overwrite", *MR)
    assert result.returncode == 1 and "is an input" in result.stderr and Path("in/a.png").read_bytes() == photo


@pytest.mark.parametrize("output", ["in", "in/maps"])
def test_outputs_are_not_read_back(run, output):
    make_photos(2)
    run("detect", "in", "-o", output, *MR)
    assert run("detect", "in", "-o", output, *MR).stdout.startswith("0 done, 2 up to date, 0 failed")


def test_photos_never_share_an_output(detect, run):
    save_scene(Path("in/a.bmp"), size=(40, 40))
    save_scene(Path("in/a.jpg"))
    assert "in/a.bmp gives out/a.bmp.png" in detect().stderr
    assert (read_png("out/a.png").shape, read_png("out/a.bmp.png").shape) == ((60, 80), (40, 40))
    save_scene(Path("other/a.jpg"))
    result = run("detect", "in", "other", "-o", "out", *MR)
    assert result.returncode == 1 and "other/a.jpg would share its output with in/a.jpg" in result.stderr


def test_all_kinds_of_output(detect):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    disc = save_scene(Path("in/a.png"), icc_profile=profile)
    assert detect("--save", "map,mask", "--save", "overlay", "--save", "cutout", "--threshold", "0.2").returncode == 0
    photo, saliency, cutout = read_png("in/a.png"), read_png("out/a.png"), read_png("out/a.cutout.png")
    assert torch.equal(read_png("out/a.mask.png") == 255, saliency > 51)
    opaque = cutout[..., 3] == 255
    assert torch.equal(cutout[opaque][:, :3], photo[opaque]) and iou(cutout[..., 3] / 255, disc) > 0.95
    assert Image.open("out/a.cutout.png").info["icc_profile"] == profile
    tinted = (read_png("out/a.overlay.png") != photo).any(-1)
    assert tinted[saliency > 128].all() and not tinted[saliency == 0].any()


def test_a_full_disk_stops_the_run(detect, monkeypatch):
    def fill(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    make_photos(20)
    monkeypatch.setattr(os, "link", fill)
    monkeypatch.setattr(Path, "replace", fill)
    result = detect()
    assert result.returncode == 1 and result.stderr.count("No space left") == 1 and not files_in(Path("out"))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
    ],
)
def test_running_out_of_memory_halves_the_batch(monkeypatch, error):
    sizes, run = [], Predictor.run

    def cramped(model, working, hints):
        sizes.append(len(working))
        if len(working) > 2:
            raise error
        return run(model, working, hints)

    make_photos(12)
    monkeypatch.setattr(Predictor, "run", cramped)
    results = list(torchsal.detect_all("in", "mr", batch_size=8, workers=1))
    assert sizes == [8, 4] + [2] * 6 and [path for path, _ in results] == sorted(Path("in").iterdir())
    assert difference(results[5][1], torchsal.detect(results[5][0], "mr")) < 1e-3


def test_the_iterator_raises_unless_told_what_to_do():
    make_photos(2)
    Path("in/000.jpg").write_bytes(b"")
    with pytest.raises(torchsal.TorchsalError, match=r"000\.jpg"):
        list(torchsal.detect_all("in", "mr"))
    failed = []
    assert len(list(torchsal.detect_all("in", "mr", on_error=lambda path, error: failed.append(path)))) == 1
    assert failed == ["in/000.jpg"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_finishes_an_interrupted_run(detect, stop):
    expected = make_photos(200)
    command = [sys.executable, "-m", "torchsal", "detect", "in", "-o", "out", *MR]
    # A shell starts background jobs with Ctrl-C ignored, which their children inherit.
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not Path("out/010.png").exists():
            time.sleep(0.005)
        assert not psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert len(files_in(Path("out"))) < 200
    assert detect().returncode == 0 and files_in(Path("out")) == expected
    assert all(np.asarray(Image.open(f"out/{name}")).shape == (60, 80) for name in expected)


def test_a_partial_file_left_by_a_kill_is_cleared_and_a_live_one_is_not(detect):
    make_photos(1)
    python(
        "-c",
        "import os, pathlib, torchsal.io.writing as w\n"
        "with w.new_file(pathlib.Path('out/000.png'), print): os._exit(1)",
    )
    assert len(files_in(Path("out"))) == 1
    with new_file(Path("out/live.txt"), print) as live:
        live.write(b"another run's")
        assert detect().returncode == 0
    assert files_in(Path("out")) == ["000.png", "live.txt"]


def test_torchrun_splits_the_files_and_outlives_a_bad_one():
    expected = make_photos(12)
    # Every second file is large, so the process that meets the bad file finishes long before the other.
    for name in expected[::2]:
        Image.open(SAMPLES / "cat.jpg").resize((4000, 3000)).save(f"in/{name[:3]}.jpg")
    Path("in/0.jpg").write_bytes(b"")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    for shard in "a.tar", "b.tar":
        with tarfile.open(shard, "w") as file:
            file.add("in/001.jpg", "x.jpg")
    command = "-m", "torchsal", "detect", "in", "a.tar", "b.tar", "-o", "out", *MR, "--report", "failed.jsonl"
    # With no such interface, gloo could not connect.
    result = python(*torchrun, *command, env=os.environ | {"GLOO_SOCKET_IFNAME": "none"})
    assert result.returncode == 1 and result.stdout.startswith("14 done, 0 up to date, 1 failed"), result.stderr
    assert files_in(Path("out")) == [*expected, "a.tar", "b.tar"] and result.stderr.count("files: 7") == 1
    assert json.loads(Path("failed.jsonl").read_text())["path"] == "in/0.jpg"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("detect in -o out --method dinno", 2, "did you mean dino"),
        ("detect -o out", 2, "Missing argument"),
        ("detect in", 2, "Missing option"),
        ("detect in -o out --save jpeg", 2, "--save takes"),
        ("detect in -o out --device gpu", 2, "use cpu, cuda"),
        ("detect in -o out --device cuda:99", 2, "GPU"),
        ("detect in -o out --method mr --prior p", 2, "no option prior"),
        ("detect in -o out --report in/000.jpg", 2, "must end in"),
        ("detect nowhere -o out", 1, "no such file or folder: nowhere"),
        ("detect empty -o out", 1, "no images in empty"),
        ("detect in -o in/000.jpg/out", 1, "cannot write to"),
        ("detect in -o out --weights in/000.jpg", 1, "not a state dict"),
        ("detect in -o out --weights gone.pth", 1, "no such weights file"),
        ("detect in -o out --prior in/000.jpg", 1, "as a prior"),
        ("detect in -o out --prior supervized", 1, "no such prior"),
        ("detect in -o out --method dino --prior supervised", 2, "ship no supervised prior"),
        ("detect in -o out --click 3", 2, "a click is x, y"),
        ("detect in -o out --click a,b", 2, "expected clicks"),
        ("detect in -o out --box 9,9,3,3", 2, "holds no pixel"),
        ("detect in -o out --method sr --click 3,3", 2, "takes no hints"),
        ("detect in -o out --background blurple", 2, "not a colour"),
        ("detect in -o out --save mask --crop", 2, "for cutouts"),
        ("detect in -o out --format gif", 2, "--format takes"),
        ("detect in/000.jpg -o a.png --save map,mask", 2, "holds one picture"),
        ("detect in/000.jpg -o cup.tif", 2, "cannot write .tif files"),
        ("detect in -o cup.png", 2, "give one photo"),
        ("export in", 2, "--coco FILE or --yolo"),
        ("export in --coco a.json", 1, "--save objects first"),
        ("review in -o page.txt", 2, "must end in"),
        ("evaluate in in --sets a,b", 2, "{set}"),
        ("evaluate empty in", 1, "no masks in empty"),
    ],
)
def test_mistakes_get_one_helpful_line(run, arguments, status, words):
    make_photos(1)
    Path("empty").mkdir()
    assert words in one_line(run(*arguments.split()), status)


@pytest.mark.parametrize(
    "command",
    [
        "fit in -o new/{}.safetensors",
        "explain in/000.jpg -o {}.png",
        "detect in -o out --report {}.jsonl",
        "detect in/000.jpg -o {}.png",
        "evaluate in in --csv {}.csv",
        "export in --coco {}.json",
    ],
)
def test_an_impossible_output_name_is_refused_before_the_work(run, monkeypatch, command):
    make_photos(1)
    run("detect", "in", "-o", "in", *MR, "--save", "objects")
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("a photo was decoded"))
    result = run(*command.format("x" * 300).split())
    assert result.returncode == 1 and "File name too long" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        "detect locked/a.jpg -o out",
        "detect list.txt -o out --method mr",
        "detect in -o out --weights locked/w.pth",
        "detect in -o out --prior locked/p.safetensors",
        "evaluate locked/masks in",
        "export locked/labels --coco a.json",
    ],
)
def test_a_lack_of_permission_is_not_called_a_missing_file(run, monkeypatch, command):
    """Permissions do not bind root, so the system's refusal is played."""

    def refusing(function):
        def call(path, **keywords):
            if "locked/" in str(path):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            return function(path, **keywords)

        return call

    make_photos(1)
    Path("list.txt").write_text("in/000.jpg\nlocked/a.jpg")
    for name in "stat", "lstat":
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    result = run(*command.split())
    assert result.returncode == 1 and "Permission denied" in result.stderr


def test_help_has_examples_and_does_not_import_torch(run):
    result = python("-X", "importtime", "-m", "torchsal", "--help")
    assert "torchsal detect photos -o maps" in result.stdout and " torch\n" not in result.stderr
    assert run("--version").stdout == f"torchsal {torchsal.__version__}\n"
    assert all(
        name in run("detect", "--help").stdout.replace("\n", "").replace(" ", "") for name in torchsal.methods.METHODS
    )


def test_named_files_are_read_or_reported(run):
    make_photos(1)
    Image.open("in/000.jpg").save("c.pcx")
    Path("clip.avi").write_bytes(b"RIFF\0\0\0\0AVI ")
    Path("notes.txt").write_text("nothing but notes")
    result = run("detect", "in/000.jpg", "clip.avi", "c.pcx", "notes.txt", "-o", "out", *MR)
    assert result.returncode == 1 and "cannot read clip.avi" in result.stderr and "no images in notes" in result.stderr
    assert files_in(Path("out")) == ["000.png", "c.png"]


def test_other_files_in_a_folder_are_counted(detect):
    make_photos(1)
    Path("in/raw.cr2").write_text("raw")
    assert "passed over 1 files that are not images (.cr2)" in detect().stderr


def test_links_lose_no_folder_and_pull_in_no_sibling(detect):
    expected = make_photos(2) + [f"linked/{name}" for name in make_photos(1, "sibling/inner")]
    make_photos(1, "sibling/other")
    for link, target in {"self": "self", "up": "..", "linked": "../sibling/inner", "linked/up": ".."}.items():
        Path("in", link).symlink_to(target)
    assert detect().returncode == 0 and files_in(Path("out")) == expected


def test_a_shell_pattern_makes_no_maps_of_maps(run):
    make_photos(2)
    for _ in range(2):
        result = run("detect", *Path("in").glob("[!.]*"), "-o", "in", *MR, "--save", "map,mask,cutout,overlay,objects")
    assert result.stdout.startswith("0 done, 2 up to date, 0 failed") and len([*Path("in").glob("[!.]*")]) == 12


@pytest.mark.parametrize("form", ["png", "webp", "jpg"])
def test_each_format_is_protected_and_resumable(detect, form):
    make_photos(2)
    command = "--save", "map,cutout", "--format", form
    Path("out").mkdir()
    save_scene(Path(f"out/001.cutout.{form}"))
    assert detect(*command).stdout.startswith("1 done, 0 up to date, 1 failed")
    assert detect(*command, "--overwrite").stdout.startswith("1 done, 1 up to date, 0 failed, 1 replaced")
    assert Image.open(f"out/000.cutout.{form}").mode == ("RGB" if form == "jpg" else "RGBA")
    saved = torch.from_numpy(np.array(Image.open(f"out/000.{form}").convert("L"))) / 255
    assert difference(saved, torchsal.detect("in/000.jpg", "mr")) < 0.005
    Path(f"out/000.{form}").write_bytes(Path(f"out/000.{form}").read_bytes()[:-1])
    assert detect(*command).stdout.startswith("1 done, 1 up to date")
    for more in ("--crop",), ("--crop", "--margin", "0.2"), ("--background", "red"):
        assert detect(*command, *more).stdout.startswith("2 done")


def test_one_photo_may_go_to_a_named_file(run):
    make_photos(2)
    for expected in "1 done", "0 done, 1 up to date":
        assert run("detect", "in/000.jpg", "-o", "cut.webp", "--crop", *MR).stdout.startswith(expected)
    assert (
        Image.open("cut.webp").format == "WEBP"
        and Image.open("cut.webp").size == torchsal.cutout("in/000.jpg", "mr", crop=True).size
    )
    assert "another file" in run("detect", "in/001.jpg", "-o", "cut.webp", "--crop", *MR).stderr
    assert "is an input" in run("detect", "in/000.jpg", "-o", "in/000.jpg", "--overwrite", *MR).stderr


def test_each_photo_is_decoded_once(detect, monkeypatch):
    make_photos(3)
    decoded, prepare = [], JpegImageFile.load_prepare
    monkeypatch.setattr(JpegImageFile, "load_prepare", lambda image: decoded.append(1) or prepare(image))
    assert detect("--save", "map,mask,overlay,cutout,objects").returncode == 0 and len(decoded) == 3


@pytest.mark.parametrize(("form", "width"), [("webp", 16_384), ("jpg", 65_501)])
def test_a_photo_too_wide_for_the_format_is_one_failure(detect, form, width):
    make_photos(2)
    Image.new("L", (width, 2)).save("in/0.png")
    result = detect("--format", form)
    assert result.stdout.startswith("2 done, 0 up to date, 1 failed") and "pixels a side" in result.stderr


@pytest.mark.parametrize("form", ["png", "webp", "jpg"])
def test_a_cutout_keeps_its_resolution_and_its_pixels(detect, form):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_scene(Path("in/a.jpg"), dpi=(300, 150), exif=exif)
    detect("--save", "cutout", "--format", form)
    assert read_photo(f"out/a.cutout.{form}").dpi == pytest.approx((150, 300), abs=0.1)
    assert form == "jpg" or np.array_equal(Image.open(f"out/a.cutout.{form}"), torchsal.cutout("in/a.jpg", "mr"))


def test_own_cutouts_are_read_when_asked_for_and_counted_when_not(run):
    make_photos(2)
    run("detect", "in", "-o", "cut", *MR, "--save", "cutout,map")
    for index, given in enumerate((["cut"], ["cut/000.cutout.png", "cut/001.cutout.png"])):
        assert run("detect", *given, "-o", f"again{index}", *MR).stdout.startswith("2 done")
    assert run("detect", "cut/000.cutout.png", "-o", ".", *MR).stdout.startswith("1 done")
    shutil.copytree("cut", "in/cut")
    result = run("detect", "in", "-o", "out", *MR)
    assert result.stdout.startswith("2 done") and "passed over 4 of torchsal's own outputs" in result.stderr
