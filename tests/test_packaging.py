import os
import shutil

from tests.helpers import ROOT, SAMPLES, python, read_png


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "torchsal", source / "torchsal")
    for name in "setup.cfg", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, check=True)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"), check=True)
    assert (site / "torchsal/py.typed").exists()
    assert set(os.listdir(site / "torchsal/review/page")) == set(os.listdir(ROOT / "torchsal/review/page"))

    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "check": True}
    assert python("-c", "import torchsal; print(torchsal.__file__)", **installed).stdout.startswith(str(site))
    python(site / "bin/torchsal", "detect", SAMPLES / "coffee.jpg", "-o", "maps", **installed)
    assert read_png(tmp_path / "maps/coffee.png")[200, 300] > 200
