"""The docs' snippets, the notebooks and the scripts run."""

import ast
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from PIL import Image

import torchsal
from benchmarks import stage, table2
from examples import train_from_maps
from recipes import clicks, refiner
from tests.clips import moving_disc, write_clip
from tests.helpers import ROOT, SAMPLES, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def workplace(in_empty_folder, vgg_file, run):
    """A folder with all that the snippets name."""
    for folder in "samples", "photos", "train/things", "images":
        shutil.copytree(SAMPLES, folder, ignore=shutil.ignore_patterns("*.md"))
    os.symlink(vgg_file, "vgg19.safetensors")
    os.mkdir("masks")
    write_clip("clip.mp4", moving_disc(2))
    for path in SAMPLES.glob("*.jpg"):
        Image.open(path).convert("L").point(lambda level: 255 * (level > 128)).save(f"masks/{path.stem}.png")
    run("detect", "photos", "-o", "maps", "--method", "sr")
    for name, folder in itertools.product(("ECSSD", "SOD"), ("masks", "ours", "theirs")):
        shutil.copytree("masks", f"{name}/{folder}")


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name)
def test_snippets(page, workplace, run, monkeypatch):
    # Otherwise it would serve until it is interrupted.
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    names = {"__name__": "__main__"}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        if language == "json":
            Path("hints.jsonl").write_text(code)
            continue
        # Commands that need a whole data set are set as text.
        for program, *arguments in (
            shlex.split(line, comments=True) for line in code.splitlines() if language != "text"
        ):
            if program == "make":
                # Really running these would start the tests again.
                subprocess.run([program, "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
            else:
                result = run(*arguments) if program == "torchsal" else python("-m", "torch.distributed.run", *arguments)
                assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_notebooks(path, vgg_file, monkeypatch):
    monkeypatch.setenv("TORCHSAL_VGG19", str(vgg_file))
    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=path.parent, timeout=120)
    assert any("image/png" in output.get("data", {}) for output in notebook.cells[-1].outputs)


@pytest.mark.parametrize(
    ("script", "arguments", "words"),
    [(table2, [".", "--methods", "mr"], "| mr | ."), (train_from_maps, ["photos", ".", "--steps", "3"], "live")],
)
def test_scripts(script, arguments, words, workplace, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", *arguments])
    monkeypatch.setattr(train_from_maps, "BATCH", 2)
    script.main()
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "options", "part"),
    [
        (refiner, "--steps 2 2 --max-images 2", "refiner"),
        (refiner, "--steps 2 2 --max-images 2 --masks masks", "refiner"),
        (clicks, "--steps 2 --views 3 --masks masks", "clicks"),
    ],
)
def test_a_recipe_replaces_only_its_own_part(workplace, monkeypatch, recipe, options, part):
    monkeypatch.setattr(sys, "argv", f"script photos -o p.safetensors --prior label-free {options}".split())
    monkeypatch.setattr(clicks, "IN_PLAY", clicks.BATCH)
    # It sets this for its whole process.
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
    recipe.main()
    new, old = (torchsal.load(prior=prior).recipe() for prior in ("p.safetensors", "label-free"))
    assert {key for key in new if new[key] != old[key]} == {part}


def test_all_code_can_be_staged_for_an_older_python(tmp_path):
    stage.write_code(tmp_path / "code.zip")
    with zipfile.ZipFile(tmp_path / "code.zip") as code:
        assert b"except (FileNotFoundError, NotADirectoryError):" in code.read("torchsal/io/finding.py")


def test_imports_point_downwards():
    rows = re.findall(
        r"^\| [\w ]+ \| (`.*`) \|", (ROOT / "docs/architecture.md").read_text().split("##")[0], re.MULTILINE
    )
    depth = {name: level for level, row in enumerate(rows) for name in re.findall(r"`(\w+)/?`", row)}
    for path in (ROOT / "torchsal").rglob("*.py"):
        module = path.relative_to(ROOT / "torchsal").parts[0].removesuffix(".py")
        imports = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        for name in imports if not module.startswith("__") else ():
            assert not name.startswith("torchsal.") or depth[name.split(".")[1]] >= depth[module], (path, name)
