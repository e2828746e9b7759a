"""Iterables and shards, and the threads that read them."""

import functools
import io
import itertools
import json
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image, ImageSequence

import torchsal
from tests.helpers import MR, RED, as_pil, difference, files_in, iou, make_photos, one_line, python, scene
from torchsal.runtime import threads
from torchsal.runtime.threads import Workers

pytestmark = pytest.mark.usefixtures("in_empty_folder")

SCENES = [scene((25 + 6 * seed, 30, 14, RED), size=(60, 80), seed=seed) for seed in range(6)]


def jpeg(seed):
    as_pil(SCENES[seed][0]).save(buffer := io.BytesIO(), "JPEG", quality=95)
    return buffer.getvalue()


def write_shard(path, members, mode="w"):
    with tarfile.open(path, mode) as shard:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))


def offsets(path):
    with tarfile.open(path) as shard:
        return {member.name: member.offset for member in shard}


def test_an_iterable_may_mix_every_kind_of_image():
    make_photos(2)
    image = SCENES[0][0]
    given = [image, "in", as_pil(image), np.asarray(as_pil(image)), jpeg(0), io.BytesIO(jpeg(0)), Path("in/001.jpg")]
    keys, maps = zip(*torchsal.detect_all(iter(given), "mr"), strict=True)
    assert keys == (0, Path("in/000.jpg"), Path("in/001.jpg"), 2, 3, 4, 5, Path("in/001.jpg"))
    for key, saliency in zip(keys, maps, strict=True):
        assert difference(saliency, torchsal.detect(given[key] if isinstance(key, int) else key, "mr")) < 1e-3


def test_an_endless_source_that_reuses_its_frame_is_read_lazily():
    drawn = []

    def frames():
        frame = np.empty((60, 80, 3), np.uint8)
        for index in itertools.count():
            frame[:] = SCENES[index % 6][0].permute(1, 2, 0)
            drawn.append(index)
            yield frame

    for index, saliency in itertools.islice(torchsal.detect_all(frames(), "mr", "cpu", workers=2), 12):
        assert iou(saliency, SCENES[index % 6][1][0]) > 0.85
    assert len(drawn) < 100 and not any(thread.name.startswith("torchsal") for thread in threading.enumerate())


def test_the_frames_of_an_animation_each_get_their_own_map():
    first, *others = (as_pil(image) for image, _ in SCENES)
    first.save("a.tif", save_all=True, append_images=others)
    results = list(torchsal.detect_all(ImageSequence.Iterator(Image.open("a.tif")), "mr"))
    assert [iou(saliency, SCENES[index][1][0]) > 0.85 for index, saliency in results] == [True] * 6


def test_failures_keep_their_place_and_lose_nothing_before_them():
    def source():
        yield from (jpeg(0), b"words", 7, "gone.jpg", jpeg(1))
        raise KeyError("the source broke")

    seen = []
    with pytest.raises(KeyError, match="broke"):
        for key, _ in torchsal.detect_all(source(), "mr", on_error=lambda key, error: seen.append(f"bad {key}")):
            seen.append(key)
    assert seen == [0, "bad 1", "bad 2", "bad gone.jpg", 4]


def test_a_script_with_no_guard_works_under_spawn():
    make_photos(12)
    Path("script.py").write_text(
        "import multiprocessing, torchsal\n"
        "from PIL import Image\n"
        "multiprocessing.set_start_method('spawn')\n"
        "for path, saliency in torchsal.detect_all('in', 'sr'):\n"
        "    Image.fromarray(saliency.numpy() > 0.5).save(path.with_suffix('.png'))\n"
        "print(torchsal.evaluate('in', 'in')['in'].figures()['images'], torchsal.features.vgg.VGG.__name__)\n"
    )
    result = python("script.py")
    assert result.stdout == "12 VGG\n", result.stderr


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_bounds_the_workers(tmp_path, monkeypatch, files, cores):
    Path("cpu").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    assert threads.usable_cores() == cores and Workers().count == min(cores, 16)


def test_workers_take_one_core_each_and_leave_other_threads_theirs(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    with Workers(3) as workers:
        counts = []
        later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert set(workers.map(lambda _: torch.get_num_threads(), range(9))) == {1}
        assert [torch.get_num_threads(), *counts] == [2, 2]


def test_a_queue_is_bounded_in_bytes():
    drawn = itertools.count()
    with Workers(8) as workers:
        results = workers.map(str, drawn, weigh=lambda _: workers.most_bytes // 3)
        assert next(results) == "0" and next(drawn) == 4


def test_webdataset_reads_the_output_of_its_own_shards(run, device):
    with webdataset.TarWriter("part-7.tar") as shard:
        for seed in range(6):
            shard.write({"__key__": f"a.b/{seed:03}", "jpg": jpeg(seed), "txt": "a caption", "json": {"seed": seed}})
    command = "detect", "part-7.tar", "-o", "out", *MR, "--save", "map,mask,objects", "--device", device
    assert run(*command).stdout.startswith("6 done")
    samples = list(webdataset.WebDataset("out/part-7.tar", shardshuffle=False).decode("l"))
    assert [sample["__key__"] for sample in samples] == [f"a.b/{seed:03}" for seed in range(6)]
    for sample, (_, (disc,)) in zip(samples, SCENES, strict=True):
        assert all(iou(torch.from_numpy(sample[kind]), disc) > 0.85 for kind in ("png", "mask.png"))
        assert len(sample["objects.json"]["objects"]) == 1
    assert [path.name for path, _ in torchsal.detect_all("part-7.tar", "mr")] == [f"{i:03}.jpg" for i in range(6)]


@pytest.mark.parametrize("name", ["s.tar.gz", "s.tar.zst"])
def test_compressed_shards(run, name):
    write_shard(name, {f"{seed}.jpg": jpeg(seed) for seed in range(2)}, f"w:{name.rpartition('.')[2]}")
    assert run("detect", name, "-o", "out", *MR).returncode == 0 and list(offsets("out/s.tar")) == ["0.png", "1.png"]


def test_bad_members_are_named_and_no_name_becomes_a_path(run, tmp_path):
    members = {"a.jpg": jpeg(0), "bad.jpg": b"words", "../up.jpg": jpeg(1), f"{tmp_path}/abs.jpg": jpeg(1)}
    write_shard("s.tgz", members | {"z.png": jpeg(2), "z.jpg": jpeg(3), "._z.jpg": b""}, "w:gz")
    result = run("detect", "s.tgz", "-o", "deep/out", *MR, "--report", "failed.jsonl")
    assert result.stdout.startswith("3 done, 0 up to date, 3 failed") and "bad.jpg in s.tgz" in result.stderr
    assert files_in(tmp_path) == ["deep/out/s.tar", "failed.jsonl", "s.tgz"]
    assert list(offsets("deep/out/s.tar")) == ["a.png", "z.png", "z.png.png"]
    assert json.loads(Path("failed.jsonl").read_text().splitlines()[0])["path"] == "s.tgz/bad.jpg"


@pytest.mark.parametrize("cut", ["in a member", "between members", "in a header"])
def test_a_cut_shard_gives_no_output(run, cut):
    Path("in").mkdir()
    for name in "ab":
        write_shard(f"in/{name}.tar", {f"{seed}.jpg": jpeg(seed) for seed in range(3)})
    end = offsets("in/a.tar")["2.jpg"] + {"in a member": 900, "in a header": 100}.get(cut, 0)
    Path("in/a.tar").write_bytes(Path("in/a.tar").read_bytes()[:end])
    result = run("detect", "in", "-o", "out", *MR)
    assert result.stdout.startswith("3 done, 0 up to date, 1 failed") and files_in(Path("out")) == ["b.tar"]


def test_a_shard_that_holds_earlier_maps_is_still_an_input(detect, run):
    make_photos(1)
    detect()
    write_shard("both.tar", {"0.map.png": Path("out/000.png").read_bytes(), "0.jpg": jpeg(0)})
    assert run("detect", "both.tar", "-o", "again", *MR).returncode == 0 and "0.png" in offsets("again/both.tar")


def test_a_rerun_skips_finished_shards_and_spares_other_ones(detect, run):
    Path("in").mkdir()
    for name in "ab":
        write_shard(f"in/{name}.tar", {"0.jpg": jpeg(0), "1.jpg": jpeg(1)})
    detect()
    shutil.move("in", "moved")
    assert run("detect", "moved", "-o", "out", *MR).stdout.startswith("0 done, 2 up to date")
    assert list(offsets("out/a.tar")) == ["0.png", "1.png"]
    write_shard("moved/a.tar", {"0.jpg": jpeg(2)})
    assert run("detect", "moved", "-o", "out", *MR).stdout.startswith("1 done, 1 up to date, 0 failed, 1 replaced")
    Path("hints.jsonl").write_text('{"photo": "b/1.jpg", "clicks": [[31, 30]]}')
    assert run("detect", "moved", "-o", "out", *MR, "--hints", "hints.jsonl").stdout.startswith("2 done, 1 up to date")
    write_shard("a.tar", {"0.jpg": jpeg(3)})
    assert "another file" in run("detect", "a.tar", "-o", "out", *MR).stderr
    assert "is an input" in run("detect", "a.tar", "-o", ".", "--overwrite", *MR).stderr
    assert "no images" in one_line(run("detect", "out", "-o", "again", *MR), 1)


def test_a_members_failure_is_reported_until_it_is_mended(run):
    write_shard("s.tar", {"a.jpg": jpeg(0), "b.jpg": b"words"})
    for _ in range(2):
        result = run("detect", "s.tar", "-o", "out", *MR)
        assert result.returncode == 1 and "b.jpg in s.tar" in result.stderr and list(offsets("out/s.tar")) == ["a.png"]


def test_a_shard_keeps_its_other_kinds_of_output_while_they_hold(run, monkeypatch):
    write_shard("s.tar", {"a.jpg": jpeg(0), "b.jpg": jpeg(1)})
    for kind in "map", "objects":
        run("detect", "s.tar", "-o", "out", *MR, "--save", kind)
    with monkeypatch.context() as idle:
        idle.setattr("torchsal.batch.tasks.render", lambda *_, **__: pytest.fail("an output was made again"))
        assert run("detect", "s.tar", "-o", "out", *MR).returncode == 0
    assert list(offsets("out/s.tar")) == ["a.png", "a.objects.json", "b.png", "b.objects.json"]
    write_shard("s.tar", {"a.jpg": jpeg(0), "b.jpg": jpeg(2)})
    run("detect", "s.tar", "-o", "out", *MR)
    assert list(offsets("out/s.tar")) == ["a.png", "a.objects.json", "b.png"]


@pytest.mark.parametrize(
    "names", ["a.jpg a.jpg b.jpg", "a.jpg b.jpg a.jpg", "a.jpg b.jpg ./a.png", "a.jpg a.mask.png b.jpg"]
)
def test_webdataset_pairs_no_output_with_another_members(run, names):
    for seed, name in enumerate(names.split()):
        write_shard("s.tar", {name: jpeg(2 * seed)}, "a")
    assert run("detect", "s.tar", "-o", "out", *MR, "--save", "map,mask").returncode == ("mask" not in names)
    samples = list(webdataset.WebDataset("out/s.tar", shardshuffle=False).decode("l"))
    assert [sample["__key__"] for sample in samples] == ["a", "b"]
    assert all(iou(torch.from_numpy(samples[0][kind]), SCENES[0][1][0]) > 0.85 for kind in ("png", "mask.png"))


def test_a_wrong_checksum_gives_no_output(run):
    write_shard("s.tgz", {"a.jpg": jpeg(0)}, "w:gz")
    content = Path("s.tgz").read_bytes()
    Path("s.tgz").write_bytes(content[:-8] + bytes(4) + content[-4:])
    assert "CRC" in run("detect", "s.tgz", "-o", "out", *MR).stderr and not files_in(Path("out"))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_hard_links_in_a_shard_are_photos(mode):
    make_photos(2)
    Path("in/002.jpg").hardlink_to("in/000.jpg")
    with tarfile.open(name := "s.tar" + ".gz" * (mode != "w"), mode) as shard:
        shard.add("in")
    first, second, linked = (saliency for _, saliency in torchsal.detect_all(name, "mr"))
    assert difference(first, linked) < 1e-3 < difference(second, linked)
