"""Clips as people save them, and the command's outputs for them."""

import json
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.clips import moving_disc, read_clip, read_tone, write_clip
from tests.helpers import MR, RED, files_in, one_line, save_scene
from tests.reviewing import Page, start_browser
from torchsal.batch import clip_outputs
from torchsal.io.clips import read_frames

FRAMES = moving_disc(6)
pytestmark = pytest.mark.usefixtures("in_empty_folder")


def pictures(path):
    return np.stack([frame.photo.pixels[:3].permute(1, 2, 0) for frame in read_frames(path)]).astype(int)


@pytest.mark.parametrize(
    ("name", "saving"),
    [
        ("709.mp4", {"colours": ("ITU709", "MPEG")}),
        ("full.mov", {"colours": ("ITU601", "JPEG")}),
        ("deep.mkv", {"layout": "yuv420p10le", "colours": ("ITU709", "JPEG")}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.avi", {"codec": "mjpeg", "layout": "yuvj420p", "colours": ("ITU601", "JPEG")}),
        ("a.mts", {"sound": "aac"}),
    ],
)
def test_any_coding_gives_the_same_colours(name, saving):
    write_clip(name, FRAMES, **saving)
    found = pictures(name)
    assert len(found) == 6 and np.abs(found[0, 18:26, 16:24].mean((0, 1)) - RED).max() < 4


@pytest.mark.parametrize(("transfer", "white"), [(18, 0.75), (16, 0.58)], ids=["HLG", "PQ"])
def test_high_dynamic_range_is_not_dull(transfer, white):
    """BT.2408 gives each one's level of diffuse white, and 0.38 for an 18% grey."""
    steps = np.repeat([0, 0.38, white], 16)[None, :, None] * np.full((16, 1, 3), 255)
    write_clip("a.mov", [steps.round().astype(np.uint8)], layout="yuv420p10le", transfer=transfer)
    assert pictures("a.mov")[0, 8, 8::16, 1].tolist() == [0, pytest.approx(110, abs=15), pytest.approx(255, abs=5)]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_turned_clip_is_read_as_ffmpeg_defines_it(quarters, mirrored):
    write_clip("a.mov", FRAMES[:1], turn=(90 * quarters, mirrored))
    expected = np.rot90(FRAMES[0], quarters)[:, :: -1 if mirrored else 1]
    assert np.abs(pictures("a.mov")[0] - expected).mean() < 5


@pytest.mark.parametrize(("name", "sound"), [("a.mp4", "aac"), ("a.mov", "pcm_s16le"), ("a.mkv", "libopus")])
def test_videos_keep_timing_sound_and_orientation(run, name, sound):
    times = [0, 33, 100, 120, 300, 460]
    write_clip(name, moving_disc(6, (47, 63)), layout="yuv444p", times=times, sound=sound, turn=(90, False))
    assert run("detect", name, "-o", "out", *MR, "--save", "overlay,cutout").returncode == 0
    for path in "out/a.overlay.mp4", "out/a.cutout.webm":
        found, frames = read_clip(path)
        assert np.subtract(found, found[0]).tolist() == times and abs(found[0]) < 30 and frames[0].shape == (63, 47, 4)
        assert read_tone(path) == (pytest.approx(0.5, abs=0.05), pytest.approx(440, abs=3))
        assert b"48.8584" not in Path(path).read_bytes()
    assert frames[0][2, 2, 3] < 3 and frames[0][42, 22].tolist() == pytest.approx([*RED, 255], abs=8)


def test_videos_play_in_a_browser(run):
    write_clip("odd.mkv", moving_disc(6, (47, 63)), layout="yuv444p", sound="aac")
    write_clip("even.mp4", FRAMES, sound="aac")
    run("detect", "odd.mkv", "even.mp4", "-o", "out", *MR, "--save", "overlay,cutout")
    videos = "".join(f'<video src="out/{name}" muted autoplay></video>' for name in files_in(Path("out")))
    Path("page.html").write_text(videos)
    with start_browser() as browser:
        browser.get(Path("page.html").resolve().as_uri())
        (page := Page(browser)).until(lambda: all(page.all("video", "e.ended")))
        assert page.all("video", "e.videoWidth") == [64, 64, 63, 63]


def test_a_rerun_does_only_what_is_missing_or_stale(run):
    write_clip("a.mp4", FRAMES)
    command = "detect", "a.mp4", "-o", "out", *MR, "--save", "map,objects,cutout", "--background", "white"
    assert run(*command).stdout.startswith("1 done") and run(*command).stdout.startswith("0 done, 1 up to date")
    assert read_clip("out/a.cutout.mp4")[1][5][2, 2].min() > 250
    assert json.loads(Path("out/a/000005.objects.json").read_text())["objects"][0]["box"] == pytest.approx(
        [19, 11, 42, 34], abs=2
    )
    assert "frame of a video file" in run("export", "out", "--coco", "set.json").stderr
    os.remove("out/a/000002.png")
    Path("out/a/notes.txt").write_text("mine")
    assert run(*command).stdout.startswith("1 done") and Path("out/a/000002.png").exists()
    write_clip("a.mp4", FRAMES[:1])
    assert run(*command).stdout.startswith("1 done")
    assert [n for n in files_in(Path("out/a")) if n[0] != "."] == ["000000.objects.json", "000000.png", "notes.txt"]
    write_clip("a.mov", FRAMES)
    assert "made from another" in run("detect", "a.mov", *command[2:]).stderr


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.mov", "garbled.mp4", "text.mp4", "playlist.mp4"])
def test_a_damaged_clip_is_one_failure_and_leaves_nothing(run, name):
    write_clip(
        name, [np.random.default_rng(seed).integers(255, size=(48, 64, 3), dtype=np.uint8) for seed in range(30)]
    )
    shutil.copy(name, "whole.mp4")
    content, middle = Path(name).read_bytes(), os.path.getsize(name) // 2
    damaged = {
        "cut": content[:middle],
        "garbled": content[:middle] + bytes(9000) + content[middle + 9000 :],
        "playlist": b"ffconcat version 1.0\nfile whole.mp4\n",
    }
    Path(name).write_bytes(damaged.get(Path(name).stem, b"no video"))
    result = run("detect", name, "-o", "out", "--method", "ft", "--save", "map,overlay")
    assert result.returncode == 1 and result.stderr.count("error") == 1 and "damaged" in result.stderr
    assert not os.listdir("out")


def test_an_interruption_keeps_the_earlier_outputs(run, monkeypatch):
    write_clip("a.mp4", FRAMES)
    run("detect", "a.mp4", "-o", "out", "--method", "ft", "--save", "map,overlay")
    before = {name: Path("out", name).read_bytes() for name in files_in(Path("out"))}

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(clip_outputs.ClipOutputs, "_switch", stop)
    assert run("detect", "a.mp4", "-o", "out", *MR, "--save", "map,overlay").returncode == 130
    assert {name: Path("out", name).read_bytes() for name in files_in(Path("out"))} == before


def test_clips_among_photos_are_taken_only_when_asked_for(detect):
    save_scene(Path("in/a.jpg"))
    write_clip("in/b.mp4", FRAMES[:1])
    assert "1 of those are clips" in detect().stderr and files_in(Path("out")) == ["a.png"]
    assert detect("--clips").stdout.startswith("1 done, 1 up to date") and Path("out/b/000000.png").exists()


def test_a_folder_of_frames_is_a_clip_in_natural_order_and_keeps_its_corrections(run, detect):
    Path("in/walk").mkdir(parents=True)
    for number, pixels in enumerate(FRAMES, start=7):
        Image.fromarray(pixels).save(f"in/walk/f{number}.png")
    Path("hints.jsonl").write_text('{"photo": "walk/f10.png", "objects": []}')
    assert detect("--sequence", "--fps", "10", "--save", "objects,overlay", "--hints", "hints.jsonl").returncode == 0
    times, frames = read_clip("out/walk.overlay.mp4")
    lefts = [int((frame[22, :, 0] > 180).argmax()) for frame in frames]
    assert times == [0, 100, 200, 300, 400, 500] and lefts == sorted(lefts) and lefts[0] < lefts[-1]
    assert detect("--sequence", "--save", "objects").returncode == 0
    assert run("export", "out", "--coco", "set.json").stdout.startswith("6 photos, 5 objects")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("-o a.png", "one picture"),
        ("-o b.mp4", "--save overlay"),
        ("-o out --crop", "keeps its frame"),
        ("-o out --frame 2", "--frame says"),
    ],
)
def test_options_that_do_not_fit_a_clip(run, more, words):
    write_clip("a.mp4", FRAMES[:1])
    assert words in one_line(run("detect", "a.mp4", *more.split()), 2)


def test_one_video_is_never_written_over_its_input(run):
    write_clip("a.mp4", FRAMES[:1])
    assert run("detect", "a.mp4", "-o", "b.webm", *MR, "--save", "cutout").returncode == 0
    assert "is an input" in run("detect", "a.mp4", "-o", "a.mp4", *MR, "--save", "cutout", "--overwrite").stderr
    with av.open("b.webm") as container:
        assert container.streams.video[0].metadata["alpha_mode"] == "1"
