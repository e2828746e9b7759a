"""Choosing and sharing devices, on a machine whose GPUs are played."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed
from timm.data.random_erasing import RandomErasing

import torchsal
from tests.helpers import SAMPLES, same
from torchsal.inference.checks import RangeCheck
from torchsal.runtime.devices import claim_device
from torchsal.transforms import AddSaliency


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs. Gives a list of those that were made current."""
    current = []
    for name, value in (
        ("is_available", True),
        ("device_count", 2),
        ("get_arch_list", ["sm_75", "sm_80", "compute_100"]),
    ):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    return current


def test_each_process_makes_its_own_gpu_current(gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert gpus == [claim_device()] == [torch.device("cuda", 1)]


@pytest.mark.parametrize(
    ("capability", "runs"), [((6, 1), False), ((7, 0), False), ((9, 0), False), ((8, 9), True), ((12, 0), True)]
)
def test_a_gpu_without_kernels_is_named(gpus, monkeypatch, run, capability, runs):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert ("has no kernels for cuda:1" in run("detect", "nowhere", "-o", "out", "--device", "cuda:1").stderr) != runs


def test_a_default_device_changes_nothing(in_empty_folder):
    photo = SAMPLES / "coffee.jpg"

    def results():
        cutout = torchsal.cutout(photo, "dinov2-fast", "cpu", clicks=[(290, 150)], glance_size=112)
        ((_, saliency),) = torchsal.detect_all(photo, "mr", "cpu")
        (found,) = torchsal.find_objects(photo, "dinov2-fast", "cpu").objects
        return cutout.tobytes(), saliency, found.mask, AddSaliency("mr")(torchsal.read_image(photo))[1]

    with torch.device("meta"):
        cutout, *maps = results()
    expected, *expected_maps = results()
    assert cutout == expected and all(map(torch.equal, maps, expected_maps, strict=True))


@pytest.mark.parametrize("mode", ["pixel", "rand"])
@pytest.mark.parametrize("std", [0.225, 0.5])
def test_random_erasing_is_no_mistake(photos, mode, std):
    model, erase = torchsal.load("ft", mean=0.5, std=std), RandomErasing(1.0, mode=mode, device="cpu")
    assert model(erase((photos.repeat(6, 1, 1, 1) / 255 - 0.5) / std)).isfinite().all()
    with pytest.raises(ValueError, match="by 255"):
        model(photos.float())
    with pytest.raises(ValueError, match="mean= and std="):
        torchsal.load("ft")((photos / 255 - 0.5) / std)


def test_where_the_check_cannot_wait_a_mistake_gives_nan(monkeypatch, photos):
    monkeypatch.setattr(RangeCheck, "_may_read", lambda *_: False)
    model = torchsal.load("mr")
    assert model(photos / 255).isfinite().all() and model(photos.float()).isnan().all()
    assert model(photos, labels=torch.full((3, 8, 8), 200)).isnan().all()
    with pytest.raises(ValueError, match="by 255"):
        torchsal.detect(photos[0].float(), "mr")


def test_threads_take_turns_at_a_compiled_model(monkeypatch, photos):
    running, most = [], []

    def compile_(function, **_):
        def replay(*arguments):
            running.append(1)
            time.sleep(0.02)
            most.append(len(running))
            return running.pop() and function(*arguments)

        return replay

    monkeypatch.setattr(torch, "compile", compile_)
    model, maps = torchsal.load("ft", compile=True), []
    threads = [threading.Thread(target=lambda: maps.append(model(photos[:1]))) for _ in range(4)]
    for action in "start", "join":
        for thread in threads:
            getattr(thread, action)()
    assert most == [1] * 4 and all(same(saliency, torchsal.load("ft")(photos[:1])) for saliency in maps)


def test_a_quick_process_outlives_the_first_ones_work():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    launched = {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True", "WORLD_SIZE": "2"}
    environment = os.environ | launched | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    script = "from torchsal.runtime.torchrun import gather; print(input(), flush=True); print(gather(7))"
    first, second = (
        subprocess.Popen(
            [sys.executable, "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment | {"RANK": rank},
        )
        for rank in "01"
    )
    print("go", file=second.stdin, flush=True)
    second.stdout.readline()
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(2)
    assert first.communicate("go\n", 60)[0] == "go\n[7, 7]\n" and second.wait(60) == 0
