"""What the review server stores, and whom it serves."""

import json
import os
import socket
import tarfile
from pathlib import Path

import pytest
import torch
from PIL import Image
from starlette.testclient import TestClient

from tests.helpers import BLUE, MR, RED, as_pil, files_in, one_line, scene
from tests.reviewing import corrections
from torchsal.batch.notes import Making
from torchsal.batch.rendering import Style
from torchsal.batch.tasks import SavingFile
from torchsal.errors import raise_error
from torchsal.io.shards import is_shard, read_members
from torchsal.labelling.labels import Labels
from torchsal.review.catalogue import Catalogue
from torchsal.review.editor import Editor
from torchsal.review.server import make_app

TWO = as_pil(scene((42, 60, 26, RED), (118, 60, 20, BLUE))[0])
BLUE_ALONE = [{"clicks": [[118, 60]], "box": None}]
KINDS = "--save", "objects,map,mask,overlay,cutout", "--crop", "--format", "webp"


@pytest.fixture(autouse=True)
def photos(in_empty_folder):
    Path("in/pears").mkdir(parents=True)
    TWO.save("in/pears/a.png")
    TWO.transpose(Image.Transpose.FLIP_TOP_BOTTOM).save("in/pears/b.png")


def connect(folder="out"):
    editor = Editor(Catalogue(Labels(Path(folder)), raise_error), torch.device("cpu"), Making(None, {}, Style()))
    return TestClient(make_app(editor, "token"), "http://127.0.0.1:8000/token/")


def correct(client, number, **fields):
    revision = client.get(f"photos/{number}").json()["revision"]
    answer = client.post(f"photos/{number}/correction", json=fields | {"revision": revision})
    return client.post(f"photos/{number}/outputs", json={}) if answer.is_success else answer


def contents(folder):
    files = {name: Path(folder, name).read_bytes() for name in files_in(Path(folder)) if not name.startswith(".")}
    return {name: dict(read_members(f"{folder}/{name}", bool)) if is_shard(name) else files[name] for name in files}


@pytest.mark.parametrize("form", ["folder", "class", "w", "w:gz"])
def test_it_writes_what_detect_would(run, form):
    source, output = ("in/pears", "out/pears") if form == "class" else ("in", "out")
    if form.startswith("w"):
        with tarfile.open(source := f"photos.tar{form[1:].replace(':', '.')}", form) as shard:
            shard.add("in/pears", "pears")
    command = "detect", source, "-o", output, *MR, *KINDS
    assert run(*command).returncode == 0
    before, client = contents("out"), connect()
    assert client.get("photos/0/thumbnail").is_success and client.get("photos/1/image").is_success
    state = correct(client, 0, objects=BLUE_ALONE).json()
    assert [shape["hints"] for shape in state["shapes"]] == BLUE_ALONE and not state["isBehind"]
    reviewed = contents("out")
    assert run(*command).returncode == 0 and contents("out") == reviewed != before
    for name in before:
        os.remove(f"out/{name}")
    assert run(*command).returncode == 0 and contents("out") == reviewed
    assert client.get("photos/0").json() == state


def test_a_run_beside_it_ends_with_its_corrections(detect, monkeypatch):
    detect("--save", "objects")
    client, use = connect(), SavingFile.use

    def overtaken(task, result):
        if task.job.stem == "pears/a" and task.hints is None:
            correct(client, 0, objects=BLUE_ALONE)
        use(task, result)

    monkeypatch.setattr(SavingFile, "use", overtaken)
    assert detect("--save", "objects", "--threshold", "0.4").stdout.startswith("2 done")
    assert json.loads(Path("out/pears/a.objects.json").read_text())["hints"] == {"objects": BLUE_ALONE}


def test_accepted_objects_outlast_another_method_but_not_another_photo(run, detect):
    detect("--save", "objects")
    assert connect().post("accept", json={"ids": [0]}).json() == {"0": "accepted"}
    before = contents("out")
    run("detect", "in", "-o", "out", "--save", "objects", "--method", "mfmr")
    assert {name for name, content in contents("out").items() if content != before[name]} == {"pears/b.objects.json"}
    TWO.rotate(90).save("in/pears/a.png")
    assert detect("--save", "objects").stdout.startswith("2 done") and not corrections()


def test_two_servers_keep_each_others_work(detect):
    detect("--save", "objects")
    first, second = connect(), connect()
    stale = second.get("photos/0").json()["revision"]
    assert correct(first, 0, status="rejected").is_success and correct(second, 1, objects=[]).json()["shapes"] == []
    assert second.post("photos/0/correction", json={"status": "accepted", "revision": stale}).status_code == 409
    assert second.post("accept", json={"ids": [0, 1]}).json() == {"1": "accepted"}
    assert corrections() == {
        "pears/a.png": {"status": "rejected"},
        "pears/b.png": {"objects": [], "status": "accepted"},
    }


def test_hints_of_a_whole_photo_become_those_of_its_objects(detect):
    Path("hints.jsonl").write_text('{"photo": "pears/a.png", "clicks": [[42, 60], [118, 60], [5, 5, 0]]}')
    detect("--save", "objects", "--hints", "hints.jsonl")
    shapes = connect().get("photos/0").json()["shapes"]
    assert [shape["hints"]["clicks"] for shape in shapes] == [[[42, 60], [5, 5, 0]], [[118, 60], [5, 5, 0]]]


def test_it_serves_its_own_user_and_its_own_photos_alone(detect):
    detect("--save", "objects")
    client = connect()
    assert client.get("").is_success and client.get("photos", headers={"Host": "localhost:9"}).is_success
    for path, headers in (
        ("http://127.0.0.1:8000/", {}),
        ("http://127.0.0.1:8000/tokem/photos", {}),
        ("photos", {"Host": "localhost.example:8000"}),
        ("photos", {"Origin": "http://127.0.0.1:8001"}),
        ("photos", {"Origin": "null"}),
    ):
        assert client.get(path, headers=headers).status_code == 403
    for path in "photos/2/image", "photos/-1", "%2e%2e/server.py", "in/pears/a.png":
        assert client.get(path).is_client_error
    for fields in {"clicks": [[500, 5]]}, {"objects": [{}]}, {"objects": 3}, {"status": "fine"}, {"box": "abcd"}:
        assert correct(client, 0, **fields).status_code == 400
    assert client.post("accept", content="[").status_code == 400 and not corrections()
    Image.new("RGB", (9, 9)).save("in/pears/b.png")
    assert "gone or has changed" in client.get("photos/1/thumbnail").json()["error"]


def test_what_cannot_be_served_is_one_line(run, detect):
    assert "no objects in in" in one_line(run("review", "in"), 1)
    detect("--save", "objects")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in run("review", "out", "--port", taken.getsockname()[1]).stderr
